"""A mapping of models under Accelerate and Fabric, in one process and in two, against one hand-written process."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from deepspeed_runs import forget_accelerate
from engines import share
from helpers import Net, batch, loss_of
from processes import PROCESSES, RANK, Checks, main
from torch import nn

from paramgroups import ConfigError, OptimizerFactory
from paramgroups.integrations.accelerate import prepare
from paramgroups.integrations.fabric import setup

pytestmark = pytest.mark.slow

alone, together = Checks("alone", __file__, lambda: None, processes=0), Checks("together", __file__, lambda: None)
GROUPS = {"table": {"frozen": True}, "body": {}, "head": {"lr": 0.05}, "scale": {"lr": 0.2}}
FACTORY = OptimizerFactory(optimizer={"type": "SGD", "momentum": 0.9}, lr=0.1, groups=GROUPS)


def models():
    table, body, head = Net().children()
    return {"table": table, "body": body, "head": head, "scale": nn.Parameter(torch.ones(()))}


def loss(own, tokens):
    return loss_of(lambda tokens: own["head"](own["body"](own["table"](tokens))) * own["scale"], tokens)


def flat(own):
    tensors = [own["scale"], *(param for name in ("table", "body", "head") for param in own[name].parameters())]
    return nn.utils.parameters_to_vector(tensors).detach()


def loop(own, optimizer, backward, steps, take=share):
    for step in steps:
        backward(loss(own, take(batch(step))))
        optimizer.step()
        optimizer.zero_grad()
    return flat(own)


def by_hand():
    own = models()
    groups = [{"params": own["body"].parameters()}, {"params": own["head"].parameters(), "lr": 0.05}]
    optimizer = torch.optim.SGD([*groups, {"params": [own["scale"]], "lr": 0.2}], lr=0.1, momentum=0.9)
    return loop(own, optimizer, torch.Tensor.backward, range(6), lambda tokens: tokens)


@alone
@together
def accelerate_trains_saves_and_loads_each(folder):
    forget_accelerate()
    accelerator = Accelerator(cpu=True)
    own, optimizer, _ = prepare(accelerator, models(), FACTORY)
    loop(own, optimizer, accelerator.backward, range(3))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    torch.testing.assert_close(unbroken := loop(own, optimizer, accelerator.backward, range(3, 6)), by_hand())
    accelerator.load_state(folder)
    assert torch.equal(loop(own, optimizer, accelerator.backward, range(3, 6)), unbroken)


@alone
@together
def fabric_trains_saves_and_loads_each(folder):
    fabric = lightning.Fabric(accelerator="cpu", devices=PROCESSES, strategy="ddp" if PROCESSES > 1 else "auto")
    fabric.launch()
    start = models()
    start["scale"].data += RANK  # the first process's value holds, as for a module
    own, optimizer, _ = setup(fabric, start, FACTORY)
    loop(own, optimizer, fabric.backward, range(3))
    fabric.save(folder / "last.ckpt", {**own, "optimizer": optimizer})
    torch.testing.assert_close(unbroken := loop(own, optimizer, fabric.backward, range(3, 6)), by_hand())
    fabric.load(folder / "last.ckpt", state := {**own, "optimizer": optimizer})
    own["scale"].data.copy_(state["scale"])
    assert torch.equal(loop(own, optimizer, fabric.backward, range(3, 6)), unbroken)


@alone.each("accelerate", "fabric")
def each_runs_in_the_trainers_precision(trainer, folder):
    AcceleratorState._reset_state(True)
    start, seen = models(), []
    start["head"] = nn.Sequential(start["head"])  # since the trainers cast a model's own output back
    for layer in (start["body"][0].fc, start["head"][0]):
        layer.register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    if trainer == "fabric":
        own, *_ = setup(lightning.Fabric(accelerator="cpu", precision="bf16-mixed"), start, FACTORY)
    else:
        own, *_ = prepare(Accelerator(cpu=True, mixed_precision="bf16"), start, FACTORY)
    loss(own, batch(0))
    assert seen == [torch.bfloat16] * 2


def test_deepspeed_refuses_a_mapping_before_anything_is_frozen():
    from paramgroups.integrations.deepspeed import initialize

    with pytest.raises(ConfigError, match="is a mapping, and DeepSpeed takes one module"):
        initialize(own := models(), FACTORY, config={"train_batch_size": 8})
    assert own["table"].weight.requires_grad


test_in_one_process, test_in_two_processes = alone.as_test(), together.as_test()

if __name__ == "__main__":
    main(alone, together)
