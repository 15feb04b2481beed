"""Other people's Trainers, each against its own run with hand-written groups. As a script, in two processes."""

import copy
import os
import sys
from pathlib import Path

import datasets
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
import trl
from engines import assert_close
from helpers import NO_DECAY, torchrun
from sentence_transformers.sentence_transformer import losses, modules
from test_transformers import DATA, WithLoss

from paramgroups import OptimizerFactory
from paramgroups.integrations.transformers import Trainer, with_factory

pytestmark = pytest.mark.slow

WORDS = ["<pad>", "</s>", *"abcdefgh"]
TEXTS = [" ".join(WORDS[2 + (row * step) % 8] for step in range(1, 5)) for row in range(16)]
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))
FAST = ("lm_head", "classifier")


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")


def llama(**changes):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=10, **sizes, **changes, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    )


def table(**columns):
    return datasets.Dataset.from_dict(columns)


def sft():
    return (
        trl.SFTTrainer,
        trl.SFTConfig,
        {"model": llama(), "train_dataset": table(text=TEXTS), "processing_class": tokenizer()},
    )


def dpo():
    data = table(prompt=TEXTS, chosen=[" a b"] * 16, rejected=[" c"] * 16)
    parts = {"model": (model := llama()), "ref_model": copy.deepcopy(model), "train_dataset": data}
    return trl.DPOTrainer, trl.DPOConfig, {**parts, "processing_class": tokenizer()}


def count_a(completions, **_):
    return [float(text.count("a")) for text in completions]


def grpo():
    def config(*arguments, **options):
        return trl.GRPOConfig(*arguments, num_generations=2, max_completion_length=6, **options)

    parts = {"model": llama(), "reward_funcs": count_a, "train_dataset": table(prompt=TEXTS)}
    return trl.GRPOTrainer, config, {**parts, "processing_class": tokenizer()}


def seq2seq():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=10, decoder_start_token_id=0, **sizes))
    data = [{"input_ids": ids, "labels": ids[::-1]} for ids in tokenizer()(TEXTS)["input_ids"]]
    return hf.Seq2SeqTrainer, hf.Seq2SeqTrainingArguments, {"model": model, "train_dataset": data}


def sentences():
    embedding = modules.StaticEmbedding(tokenizer().backend_tokenizer, embedding_dim=4)
    model = st.SentenceTransformer(modules=[embedding, modules.Dense(4, 4)], device="cpu")
    data = table(first=TEXTS, second=TEXTS[::-1], label=[row % 3 for row in range(16)])
    parts = {"model": model, "train_dataset": data, "loss": losses.SoftmaxLoss(model, 4, 3)}
    return st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments, parts


def tensors_of(parts):
    own = parts["loss"].classifier.named_parameters("loss.classifier") if "loss" in parts else ()
    return {**dict(parts["model"].named_parameters()), **dict(own)}


class ByHand(hf.TrainerCallback):
    """The Trainer clips and clears only the model's gradients."""

    def __init__(self, tensors):
        self.tensors = tensors

    def on_pre_optimizer_step(self, *_, **__):
        torch.nn.utils.clip_grad_norm_(self.tensors, 0.05)

    def on_step_end(self, *_, **__):
        for tensor in self.tensors:
            tensor.grad = None


def hand_written(tensors, fast):
    """The optimizer and the scheduler for four steps. A name that holds a word of `fast` gets the higher rate."""
    groups = [
        {
            "params": [tensor],
            "lr": 0.05 if any(word in name for word in fast) else 0.01,
            "weight_decay": 0.5 * (tensor.ndim > 1),
        }
        for name, tensor in tensors
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-3)
    return optimizer, hf.get_linear_schedule_with_warmup(optimizer, 1, 4)


def run(make, directory, *, by_hand=False, resume=None):
    torch.manual_seed(0)
    cls, config, parts = make()
    options = {"max_steps": 4, "per_device_train_batch_size": 4 // PROCESSES, "save_steps": 2, "max_grad_norm": 0}
    arguments = config(str(directory), use_cpu=True, bf16=False, disable_tqdm=True, report_to="none", **options)
    tensors = tensors_of(parts)
    if by_hand:
        pair = hand_written(tensors.items(), FAST)
        trainer = cls(**parts, args=arguments, optimizers=pair, callbacks=[ByHand(list(tensors.values()))])
    else:
        fast = {
            "match": [name for name in tensors if any(word in name for word in FAST)] or "none",
            "lr": 0.05,
            "optional": True,
        }
        settings = {"optimizer": {"type": "AdamW", "eps": 1e-3}, "lr": 0.01, "weight_decay": 0.5, "max_grad_norm": 0.05}
        factory = OptimizerFactory(
            **settings, schedule={"type": "linear", "warmup": 1}, groups={"fast": fast}, rules=NO_DECAY
        )
        trainer = with_factory(cls)(**parts, args=arguments, optimizer_factory=factory)
    before = copy.deepcopy(tensors)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert not any(torch.equal(before[name], tensor) for name, tensor in tensors.items() if tensor.ndim > 1)
    return {name: tensor.detach() for name, tensor in tensors.items()}


WAYS = [sft, dpo, grpo, seq2seq, sentences]


@pytest.mark.parametrize("make", WAYS)
def test_it_equals_its_own_run_by_hand_and_resumes(tmp_path, make):
    assert_close(unbroken := run(make, tmp_path), run(make, tmp_path / "hand", by_hand=True))
    assert_close(run(make, tmp_path / "again", resume=tmp_path / "checkpoint-2"), unbroken, 0)


def test_in_two_processes_also_the_losss_tensors_stay_equal(tmp_path):
    torchrun(__file__, tmp_path)
    for make in WAYS:
        first, second = (torch.load(tmp_path / f"{make.__name__}{rank}.pt") for rank in (0, 1))
        assert_close(first, second, 0)
        if make is not grpo:  # whose samples depend on the number of processes
            assert_close(first, run(make, tmp_path / "hand", by_hand=True), 1e-5)


def test_with_factory_takes_trainers_only():
    assert with_factory(hf.Trainer) is Trainer is with_factory(Trainer)
    assert issubclass(with_factory(trl.SFTTrainer), trl.SFTTrainer)
    with pytest.raises(TypeError, match="subclass of transformers.Trainer"):
        with_factory(object)


def test_a_search_over_the_learning_rate_is_refused_and_the_way_that_it_names_works(tmp_path):
    def model_init(trial):
        if trial is not None:
            trainer.optimizer_factory = OptimizerFactory(lr=trial.suggest_categorical("lr", [0.25]))
        return WithLoss()

    arguments = hf.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no")
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    trainer = Trainer(model_init=model_init, args=arguments, **data, optimizer_factory=OptimizerFactory(lr=0.1))
    trainer.hyperparameter_search(lambda trial: {}, n_trials=2, backend="optuna")
    assert trainer.lr_scheduler.get_last_lr() == [0.25]
    with pytest.raises(ValueError, match="The search varies learning_rate"):
        trainer.hyperparameter_search(n_trials=1, backend="optuna")


if __name__ == "__main__":
    for way in WAYS:
        weights = run(way, (folder := Path(sys.argv[1], way.__name__)))
        torch.distributed.barrier()
        assert_close(run(way, folder / "again", resume=folder / "checkpoint-2"), weights, 0)
        torch.save(weights, f"{folder}{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
