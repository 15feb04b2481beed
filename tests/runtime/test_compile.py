import types

import pytest
import pytorch_optimizer
import torch
from helpers import MUON, NO_DECAY, Net, assert_same_weights, batch, build, loss_of, train
from torch._dynamo.testing import CompileCounterWithBackend

from paramgroups import GroupMonitor

pytestmark = pytest.mark.slow

SETTINGS = {"optimizer": "AdamW", "lr": 0.01, "weight_decay": 0.1, "schedule": "cosine", "rules": NO_DECAY}


@pytest.mark.parametrize(
    ("more", "backend"),
    [
        ({}, "inductor"),
        ({"max_grad_norm": 0.1}, "aot_eager"),
        ({"weight_decay_schedule": "cosine"}, "aot_eager"),
        ({"schedule": "OneCycleLR"}, "aot_eager"),
        ({"optimizer": {"type": "AdamW", "foreach": True}}, "aot_eager"),
        ({"optimizer": {"type": "SGD", "momentum": 0.9}}, "aot_eager"),
        ({"lr": torch.tensor(0.01)}, "aot_eager"),
        ({"optimizer": "RMSprop"}, "aot_eager"),
        ({"groups": MUON}, "aot_eager"),
    ],
)
def test_a_compiled_step_settles_as_the_schedule_moves(more, backend):
    torch._dynamo.reset()
    ours, theirs = Net(), Net()
    optimizer, scheduler = build(ours, 20, **{**SETTINGS, **more})
    GroupMonitor(optimizer, every=3)
    counter = CompileCounterWithBackend(backend)
    step, counts = torch.compile(optimizer.step, backend=counter), []
    for index in range(12):
        optimizer.zero_grad()
        loss_of(ours, batch(index)).backward()
        step()
        scheduler.step()
        counts.append(counter.frame_count)
    compiles = "weight_decay_schedule" not in more and "schedule" not in more
    assert len(set(counts[1:])) == 1 and (counts[1] > 0 or not compiles), counts
    train(theirs, *build(theirs, 20, **{**SETTINGS, **more}), range(12))
    assert_same_weights(ours, theirs, atol=5e-3 if "groups" in more else 1e-5)


@pytest.mark.parametrize("cls", [pytorch_optimizer.Prodigy, pytorch_optimizer.DAdaptAdam])
def test_a_class_with_one_rate_is_compiled_while_its_first_group_waits(cls):
    torch._dynamo.reset()
    ours, theirs = Net(), Net()
    groups = {"default": {"frozen_until": 20}, "top": {"match": "head"}}
    optimizer, scheduler = build(ours, optimizer=cls, lr=1, groups=groups)
    compiled = types.SimpleNamespace(step=torch.compile(optimizer.step, backend="eager"))
    train(ours, compiled, scheduler, range(8))
    train(theirs, cls(theirs.head.parameters(), lr=1), steps=range(8))
    moved = [model.head.weight - Net().head.weight for model in (ours, theirs)]
    torch.testing.assert_close(*moved, rtol=1e-3, atol=1e-7)
    assert moved[0].abs().max() > 1e-5
