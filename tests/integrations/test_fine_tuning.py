"""A saved language model with a tied table, as people fine-tune it: loaded inside the engine, under TRL, with LoRA.

Two real processes run this file as a script. The test holds their weights against one process with hand-written groups.
"""

import copy

import peft
import pytest
import torch
import transformers as hf
import trl
from deepspeed_runs import accelerator_with, forget_accelerate, weights_of, zero
from engines import assert_close, share, whole
from helpers import NO_DECAY
from processes import Checks, allow_deepspeed_on_the_cpu, earlier, main, start_nothing
from test_fsdp import allow_fsdp_on_the_cpu
from test_with_factory import PROCESSES, TEXTS, hand_written, llama, table, tokenizer

from paramgroups import OptimizerFactory
from paramgroups.integrations.accelerate import prepare
from paramgroups.integrations.transformers import with_factory

pytestmark = pytest.mark.slow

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


reference = Checks("reference", __file__, start_nothing, processes=0)
deepspeed, fsdp2, accelerate = (
    Checks(name, __file__, allow_deepspeed_on_the_cpu, after=reference) for name in ("deepspeed", "fsdp2", "accelerate")
)


@reference
def by_hand_in_one_process(directory):
    torch.manual_seed(0)
    (model := llama(tie_word_embeddings=True)).save_pretrained(directory / "model")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(directory / "lora")
    for task in TASKS:
        (expected := trainer(directory, task, "hand", by_hand=True)).train()
        before, after = (dict(model.named_parameters()) for model in (load(directory, task), expected.model))
        assert max((after[name] - before[name]).abs().max() for name in before) > 0.01
        torch.save(after, directory / f"{task}.pt")
    model = load(directory).train()

    def backward(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)

    loop(model, *hand_written(model.named_parameters(), ["self_attn"]), backward)
    torch.save(dict(model.named_parameters()), directory / "loop.pt")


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
        assert_close(runs[0], torch.load(directory / f"{task}.pt"), 1e-5)


@deepspeed.each(2, 3)
def trl_under_zero(stage, folder):
    config = zero(stage, train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
    train_and_resume(earlier(folder), f"zero{stage}", weights_of, deepspeed=config)


@fsdp2
def trl_under_fsdp2(folder):
    allow_fsdp_on_the_cpu()
    config = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "SHARDED_STATE_DICT"}
    train_and_resume(earlier(folder), "fsdp2", whole, fsdp=True, fsdp_config=config)


@accelerate
def zero_init_through_accelerate(folder):
    accelerator = accelerator_with(zero(3, train_micro_batch_size_per_gpu=2), zero3_init_flag=True)
    model = load(earlier(folder)).train()
    assert model.lm_head.weight.shape == (0,)
    loop(*prepare(accelerator, model, FACTORY, total_steps=STEPS), accelerator.backward)
    assert_close(weights_of(model), torch.load(earlier(folder) / "loop.pt"), 1e-5)


test_deepspeed, test_fsdp2, test_accelerate = (checks.as_test() for checks in (deepspeed, fsdp2, accelerate))

if __name__ == "__main__":
    main(reference, deepspeed, fsdp2, accelerate)
