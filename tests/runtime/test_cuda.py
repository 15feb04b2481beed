import copy

import pytest
import torch
from helpers import MUON, Net, assert_same_weights, batch, build, loss_of
from torch import optim

from paramgroups import load_state, save_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(model, optimizer, steps, scaler=None, before_step=None):
    device = model.head.weight.device
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    for step in steps:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=scaler.is_enabled()):
            loss = loss_of(model, batch(step).to(device))
        scaler.scale(loss).backward()
        if before_step:
            before_step()
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize("cls", [optim.AdamW, optim.SGD])
def test_the_fused_step(cls):
    ours, theirs = Net().cuda(), Net().cuda()
    optimizer, _ = build(ours, optimizer=cls, lr=0.01)
    assert_same_weights(
        run(ours, optimizer, range(5)), run(theirs, cls(theirs.parameters(), lr=0.01), range(5)), atol=1e-5
    )


def test_fp16_scaling_clips_unscaled_gradients_and_skips_overflows():
    ours, theirs = Net().cuda(), Net().cuda()
    scalers = [torch.amp.GradScaler("cuda", init_scale=2.0**22) for _ in range(2)]
    plain = optim.AdamW([{"params": theirs.parameters(), "fused": True}], lr=0.01)

    def clip():
        scalers[1].unscale_(plain)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)

    run(ours, build(ours, optimizer="AdamW", lr=0.01, max_grad_norm=0.1)[0], range(20), scalers[0])
    assert_same_weights(ours, run(theirs, plain, range(20), scalers[1], clip), atol=1e-5)
    assert scalers[0].get_scale() == scalers[1].get_scale() < 2.0**22


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_state_loads_onto_each_parameters_device(tmp_path, source, target):
    model = Net().to(source)
    old, _ = build(model, lr=0.01, groups=MUON)
    moved = copy.deepcopy(run(model, old, range(3))).to(target)
    save_state(tmp_path, old)
    new, _ = build(moved, lr=0.01, groups=MUON)
    load_state(tmp_path, new)
    assert {tensor.device.type for entry in new.state.values() for tensor in entry.values()} == {target}
    assert_same_weights(run(moved, new, [3]).cpu(), run(model, old, [3]).cpu(), atol=1e-3)
