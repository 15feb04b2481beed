"""What a config trains beside LoRA is in the adapter and in each checkpoint, under the trainers' defaults."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
import trl
from deepspeed_runs import forget_accelerate, weights_of, zero
from engines import assert_close, whole
from processes import PROCESSES, Checks, allow_deepspeed_on_the_cpu, main
from test_fsdp import allow_fsdp_on_the_cpu
from test_with_factory import TEXTS, llama, table, tokenizer

from paramgroups import OptimizerFactory
from paramgroups.integrations.transformers import Trainer, with_factory

pytestmark = pytest.mark.slow

checks = Checks("adapters", __file__, allow_deepspeed_on_the_cpu)
GROUPS = {
    "tokens": {"match": "*.embed_tokens", "frozen": False, "rows": "2:"},
    "norms": {"match": {"role": "norm"}, "frozen": False},
}
FACTORY = OptimizerFactory(optimizer="AdamW", lr=0.05, groups=GROUPS)
IDS = torch.tensor(tokenizer()(TEXTS)["input_ids"])


def base():
    torch.manual_seed(0)
    return llama()


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj"])


def trainer(kind, folder, **options):
    forget_accelerate()
    # DeepSpeed refuses `rows`.
    factory = OptimizerFactory(lr=0.05, groups={"norms": GROUPS["norms"]}) if "deepspeed" in options else FACTORY
    options.update(max_steps=4, save_steps=2, per_device_train_batch_size=4 // PROCESSES, use_cpu=True, bf16=False)
    if kind == "trl":
        parts = {"train_dataset": table(text=TEXTS), "processing_class": tokenizer(), "peft_config": lora()}
        arguments = trl.SFTConfig(str(folder), **options)
        return with_factory(trl.SFTTrainer)(base(), arguments, optimizer_factory=factory, **parts)
    arguments, data = hf.TrainingArguments(folder, **options), [{"input_ids": ids, "labels": ids} for ids in IDS]
    return Trainer(peft.get_peft_model(base(), lora()), arguments, train_dataset=data, optimizer_factory=factory)


def check(kind, folder, gather=lambda model: dict(model.state_dict()), **options):
    runs = []
    for resume in (None, str(folder / "checkpoint-2")):
        (run := trainer(kind, folder, **copy.deepcopy(options))).train(resume_from_checkpoint=resume)
        runs.append(gather(run.model))
    assert_close(*runs, 0)
    assert (runs[0]["base_model.model.model.norm.weight"] - 1).abs().max() > 0.01
    return run, runs[0]


def assert_is_in_the_adapter(weights, folder):
    assert_close(peft.PeftModel.from_pretrained(base(), folder).state_dict(), weights, 0)


@pytest.mark.parametrize("kind", ["transformers", "trl"])
def test_a_resume_and_peft_itself_get_all_that_trained(kind, tmp_path):
    run, weights = check(kind, tmp_path)
    run.save_model(tmp_path / "final")
    for name in ("final", "checkpoint-4"):
        assert_is_in_the_adapter(weights, tmp_path / name)


@checks.each("ddp", "zero2", "zero3", "fsdp2-SHARDED", "fsdp2-FULL")
def under_an_engine(engine, folder):
    gather, options = (lambda model: dict(model.state_dict())), {}
    if engine.startswith("zero"):
        config = zero(int(engine[-1]), train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
        gather, options = weights_of, {"deepspeed": config}
    elif engine != "ddp":
        allow_fsdp_on_the_cpu()
        config = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        config["state_dict_type"] = f"{engine.partition('-')[2]}_STATE_DICT"
        gather, options = whole, {"fsdp": True, "fsdp_config": config}
    run, weights = check("transformers", folder, gather, **options)
    if engine != "fsdp2-SHARDED":  # the Trainer then writes no final model
        run.save_model(folder / "final")
        torch.distributed.barrier()
        run.accelerator.state.deepspeed_plugins = None
        hf.integrations.deepspeed.unset_hf_deepspeed_config()
        assert_is_in_the_adapter(weights, folder / "final")


@pytest.mark.parametrize("safely", [True, False])
def test_a_plain_loop_saves_it_too_also_from_a_copy_and_after_a_later_stage(safely, tmp_path):
    model = peft.get_peft_model(base(), lora())
    optimizer, _ = FACTORY(model)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    OptimizerFactory(lr=0.1, groups={"norms": {"match": {"role": "norm"}, "frozen": True}})(model)
    for name, own in {"same": model, "copy": copy.deepcopy(model), "pickle": pickle.loads(pickle.dumps(model))}.items():
        own.base_model.model.model.norm.weight.data += 1
        own.save_pretrained(tmp_path / name, safe_serialization=safely)
        assert_is_in_the_adapter(own.state_dict(), tmp_path / name)


def test_an_adapter_alone_is_saved_as_ever():
    OptimizerFactory(lr=0.1)(model := peft.get_peft_model(base(), lora()))
    assert "save_pretrained" not in vars(model)


test_in_two_processes = checks.as_test()

if __name__ == "__main__":
    main(checks)
