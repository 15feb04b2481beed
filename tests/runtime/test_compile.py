import pytest
import torch
from helpers import MUON, NO_DECAY, Net, assert_same_weights, batch, build, loss_of, train
from torch._dynamo.testing import CompileCounterWithBackend

from paramgroups import GroupMonitor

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
