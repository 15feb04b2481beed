"""A bfloat16 language model under each trainer, with no key for it, learns as the float32 one does by hand."""

import functools

import lightning
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from deepspeed_runs import forget_accelerate, weights_of, zero
from engines import whole
from processes import PROCESSES, Checks, allow_deepspeed_on_the_cpu, main
from test_fsdp import allow_fsdp_on_the_cpu
from test_lightning import fit
from torch import nn

from paramgroups import ConfigError, OptimizerFactory
from paramgroups.integrations.accelerate import prepare
from paramgroups.integrations.deepspeed import initialize
from paramgroups.integrations.fabric import setup
from paramgroups.integrations.lightning import configure_optimizers
from paramgroups.integrations.transformers import Trainer

pytestmark = pytest.mark.slow

alone = Checks("alone", __file__, allow_deepspeed_on_the_cpu, processes=0)
together = Checks("together", __file__, allow_deepspeed_on_the_cpu)
STEPS, SETTINGS = 12, {"optimizer": "AdamW", "lr": 1e-5, "weight_decay": 0}
FACTORY = OptimizerFactory(**SETTINGS)
IDS = torch.arange(16).view(1, 16)  # every batch, so that no order of the data matters


def llama(dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **sizes)).bfloat16().to(dtype)


def loop(model, optimizer, backward):
    for _ in range(STEPS):
        backward(model(IDS, labels=IDS).loss)
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


@functools.cache
def by_hand(dtype):
    model = llama(dtype)
    return loop(model, torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0), torch.Tensor.backward)


def share_of_float32s_change(params):
    start, expected, found = (
        torch.cat([param.detach().double().flatten() for param in own])
        for own in (llama().parameters(), by_hand(torch.float32), params)
    )
    return float((found - start) @ (expected - start) / (expected - start).square().sum())


def test_by_hand_most_of_it_is_lost():
    assert share_of_float32s_change(by_hand(torch.bfloat16)) < 0.4


def assert_learns(params):
    assert share_of_float32s_change(params) == pytest.approx(1, abs=0.05)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama(torch.float32)

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self):
        return configure_optimizers(self, FACTORY)


@alone
@together
def under_lightning(folder):
    options = {"devices": 2, "strategy": "ddp"} if PROCESSES > 1 else {}
    module = fit(Module(), 1, tokens=IDS.repeat(STEPS * PROCESSES, 1), precision="bf16-true", **options)
    assert_learns(module.parameters())


@alone
def under_fabric(folder):
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-true")
    assert_learns(loop(*setup(fabric, llama(torch.float32), FACTORY)[:2], fabric.backward))


@alone
@together
def under_accelerate(folder):
    forget_accelerate()
    accelerator = Accelerator(cpu=True)
    assert_learns(loop(*prepare(accelerator, llama(), FACTORY)[:2], accelerator.backward))


@alone.each(("plain", None))
@together.each(("plain", None), ("fsdp2", None), ("fsdp2", "master"), ("fsdp2", "stochastic"))
def under_the_trainer_with_a_resume(engine, precision, folder):
    options, runs = {"max_steps": STEPS, "save_steps": 6, "per_device_train_batch_size": 1, "use_cpu": True}, []
    if engine == "fsdp2":
        allow_fsdp_on_the_cpu()
        options.update(fsdp=True, fsdp_config={"version": 2})
    for checkpoint in (None, str(folder / "checkpoint-6")):
        forget_accelerate()
        arguments, data = hf.TrainingArguments(folder, **options), [{"input_ids": IDS[0], "labels": IDS[0]}] * 24
        factory = OptimizerFactory(**SETTINGS, precision=precision)
        (run := Trainer(llama(), arguments, train_dataset=data, optimizer_factory=factory)).train(checkpoint)
        runs.append(list(whole(run.model).values() if engine == "fsdp2" else run.model.parameters()))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    if precision == "master":  # its weights are float32's, rounded
        expected = share_of_float32s_change([param.bfloat16() for param in by_hand(torch.float32)])
        assert share_of_float32s_change(runs[0]) == pytest.approx(expected, abs=0.05)
    else:
        assert_learns(runs[0])


@together.each("bf16", "fp16")
def deepspeed_keeps_its_own_masters_and_needs_no_key(kind, folder):
    config = zero(2, train_micro_batch_size_per_gpu=1, **{kind: {"enabled": True}})
    config[kind].update({"loss_scale": 128} if kind == "fp16" else {})
    dtype = torch.float16 if kind == "fp16" else torch.bfloat16
    engine = initialize(llama(dtype), FACTORY, config)[0]
    for _ in range(STEPS):
        engine.backward(engine(IDS, labels=IDS).loss)
        engine.step()
    expected = share_of_float32s_change([param.to(dtype) for param in by_hand(torch.float32)])
    assert share_of_float32s_change(weights_of(engine.module).values()) == pytest.approx(expected, abs=0.05)


def test_what_deepspeed_does_only_for_its_own_optimizer_is_refused():
    config = zero(3)
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "ratio": 0.5}
    with pytest.raises(ConfigError, match="DeepSpeed offloads in part"):
        initialize(nn.Linear(2, 2), FACTORY, config)


test_alone, test_in_two_processes = alone.as_test(), together.as_test()

if __name__ == "__main__":
    main(alone, together)
