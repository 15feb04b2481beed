"""A saved language model with a tied table, as people fine-tune it: loaded inside the engine, under TRL, with LoRA.

Two real processes run this file as a script. The test holds their weights against one process with hand-written groups.
"""

import copy
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
import trl
from deepspeed_runs import accelerator_with, forget_accelerate, weights_of, zero
from engines import assert_close, share, whole
from helpers import NO_DECAY, torchrun
from processes import allow_deepspeed_on_the_cpu
from test_fsdp import allow_fsdp_on_the_cpu
from test_with_factory import PROCESSES, TEXTS, hand_written, llama, table, tokenizer

from paramgroups import OptimizerFactory
from paramgroups.integrations.accelerate import prepare
from paramgroups.integrations.transformers import with_factory

STEPS, CLIP = 4, 0.05
TASKS = ["sft", "lora", "dpo"]
FACTORY = OptimizerFactory(
    optimizer={"type": "AdamW", "eps": 1e-3},
    lr=0.01,
    weight_decay=0.5,
    max_grad_norm=CLIP,
    schedule={"type": "linear", "warmup": 1},
    groups={"fast": {"match": "**.self_attn", "lr": 0.05}},
    rules=NO_DECAY,
)


def load(directory, task="sft"):
    model = hf.AutoModelForCausalLM.from_pretrained(directory / "model")
    return peft.PeftModel.from_pretrained(model, directory / "lora", is_trainable=True) if task == "lora" else model


def trainer(directory, task, output, *, by_hand=False, **options):
    options.update(max_steps=STEPS, per_device_train_batch_size=4 // PROCESSES, save_steps=2)
    options.update(max_grad_norm=CLIP * by_hand, use_cpu=True, bf16=False, disable_tqdm=True, report_to="none")
    cls, config = (trl.DPOTrainer, trl.DPOConfig) if task == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    arguments = config(str(directory / output), **options)  # first, so that ZeRO 3 partitions the model as it loads
    parts = {"model": load(directory, task), "args": arguments, "processing_class": tokenizer()}
    if task == "dpo":
        data = table(prompt=TEXTS, chosen=[" a b"] * 16, rejected=[" c"] * 16)
        parts.update(ref_model=load(directory), train_dataset=data)
    else:
        parts.update(train_dataset=table(text=TEXTS))
    if by_hand:
        return cls(**parts, optimizers=hand_written(parts["model"].named_parameters(), ["self_attn"]))
    return with_factory(cls)(**parts, optimizer_factory=FACTORY)


def loop(model, optimizer, scheduler, backward):
    for tokens in torch.tensor(tokenizer()(TEXTS)["input_ids"]).chunk(STEPS):
        backward(model(share(tokens), labels=share(tokens)).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@pytest.fixture
def directory(tmp_path):
    (model := llama(tie_word_embeddings=True)).save_pretrained(tmp_path / "model")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "lora")
    return tmp_path


@pytest.mark.parametrize(("way", "engines"), [("under_deepspeed", ["zero2", "zero3"]), ("under_fsdp2", ["fsdp2"])])
def test_trl_in_two_processes(directory, way, engines):
    assert torchrun(__file__, way, directory).count("all checks ran") == 2
    for task in TASKS:
        (expected := trainer(directory, task, "hand", by_hand=True)).train()
        before, after = (dict(model.named_parameters()) for model in (load(directory, task), expected.model))
        assert max((after[name] - before[name]).abs().max() for name in before) > 0.01
        for engine in engines:
            assert_close(torch.load(directory / f"{engine}-{task}.pt"), after, 1e-5)


def test_zero_init_through_accelerate(directory):
    assert torchrun(__file__, "through_accelerate", directory).count("all checks ran") == 2
    model = load(directory).train()

    def backward(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)

    loop(model, *hand_written(model.named_parameters(), ["self_attn"]), backward)
    assert_close(torch.load(directory / "accelerate.pt"), model.named_parameters(), 1e-5)


def keep(weights, path):
    if torch.distributed.get_rank() == 0:
        torch.save(weights, path)


def train_and_resume(directory, engine, gather, **options):
    for task in TASKS:
        runs = []
        for resume in (None, str(directory / f"{engine}-{task}" / "checkpoint-2")):
            forget_accelerate()
            run = trainer(directory, task, f"{engine}-{task}", **copy.deepcopy(options))
            assert (run.model.get_input_embeddings().weight.shape == (0,)) == (engine == "zero3")
            run.train(resume_from_checkpoint=resume)
            runs.append(gather(run.model))
        assert_close(*runs, 0)
        keep(runs[0], directory / f"{engine}-{task}.pt")


def under_deepspeed(directory):
    for stage in (2, 3):
        config = zero(stage, train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
        train_and_resume(directory, f"zero{stage}", weights_of, deepspeed=config)


def under_fsdp2(directory):
    allow_fsdp_on_the_cpu()
    config = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "SHARDED_STATE_DICT"}
    train_and_resume(directory, "fsdp2", whole, fsdp=True, fsdp_config=config)


def through_accelerate(directory):
    accelerator = accelerator_with(zero(3, train_micro_batch_size_per_gpu=2), zero3_init_flag=True)
    model = load(directory).train()
    assert model.lm_head.weight.shape == (0,)
    parts = prepare(accelerator, model, FACTORY, total_steps=STEPS)
    loop(*parts, accelerator.backward)
    keep(weights_of(model), directory / "accelerate.pt")


if __name__ == "__main__":
    allow_deepspeed_on_the_cpu()
    warnings.filterwarnings("error", module="paramgroups")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("all checks ran")
    torch.distributed.destroy_process_group()
