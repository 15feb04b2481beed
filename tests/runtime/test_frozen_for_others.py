"""What is frozen for us is frozen for other people's clipping, scalers and weight averaging too."""

import copy
import gc
import math
import pickle

import pytest
import torch
from helpers import Net, assert_same_weights, batch, box, build, loss_of
from torch import nn, optim
from torch.optim import swa_utils
from torch.optim.optimizer import _global_optimizer_pre_hooks

from paramgroups import OptimizerFactory

WINDOW = {"top": {"match": "head", "frozen_until": 2, "frozen_after": 4}}


def test_the_gradients_of_a_frozen_group_count_in_no_clipping_and_make_no_scaler_skip():
    def run(model, optimizer, scheduler):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            trains = 2 <= step < 4
            model.head.requires_grad_(trains or scheduler is not None)
            optimizer.zero_grad()
            spoilt = 0 if trains else model.head.bias.sum() * math.inf
            scaler.scale(loss_of(model, batch(step)) + spoilt).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            if scheduler:
                scheduler.step()
        return model

    model, expected = Net(), Net()
    run(expected, optim.SGD(expected.parameters(), lr=0.1), None)
    assert_same_weights(run(model, *build(model, optimizer="SGD", groups=WINDOW)), expected, atol=1e-6)
    assert not torch.equal(model.embed.weight, Net().embed.weight)


def test_a_part_that_still_waits_leaves_a_shared_tensors_gradient_to_the_other():
    model = box(shared=(1,), a=(1,), b=(1,))
    groups, parts = {"late": {"match": "shared", "frozen_until": 1}}, {name: ["shared", name] for name in "ab"}
    built = OptimizerFactory(optimizer="SGD", lr=1, groups=groups, parts=parts).per_part(model)
    built.step_schedulers("a")
    model.shared.sum().backward()
    built.step()
    assert model.shared.item() == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_kept_statistics_survive_weight_averaging_and_a_new_initialisation_resets_them(duplicate):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[0].running_mean.fill_(3)
    build(model, rules={"kept": {"match": "0", "frozen_stats": True}})
    average = swa_utils.AveragedModel(duplicate(model))
    swa_utils.update_bn([torch.full((4, 2), 5.0)], average)
    assert [layer.running_mean.tolist() for layer in average.module] == [[3, 3], pytest.approx([2, 2], rel=1e-4)]
    average.module[0].reset_parameters()
    assert average.module[0].running_mean.tolist() == [0, 0] and model[0].running_mean.tolist() == [3, 3]


@pytest.mark.parametrize("key", [{"frozen_until": 9}, {"frozen_after": 1}, {"rows": "0:1"}])
@pytest.mark.parametrize("take_over", [lambda model: optim.SGD(model.parameters(), lr=1), None], ids=["torch", "ours"])
def test_the_next_optimizer_gets_whole_gradients_while_ours_lives_on(key, take_over):
    def step(optimizer):
        model.zero_grad()
        model.w.sum().backward()
        optimizer.step()

    model = box(w=(3, 2), other=(1,))
    old, scheduler = build(model, lr=0, groups={"w": {"match": "w", **key}})
    step(old)
    scheduler.step()
    new = take_over(model) if take_over else build(model, optimizer="SGD", lr=1)[0]
    step(new)  # torch's shows itself only now, when this gradient has been zeroed already
    before = model.w.clone()
    step(new)
    assert torch.equal(model.w, before - 1)


def test_a_wrapper_and_an_optimizer_of_other_tensors_take_nothing_over():
    from pytorch_optimizer import Lookahead

    model, other = box(w=(1,), late=(1,)), box(w=(1,))
    groups = {"late": {"match": "late", "frozen_until": 9}}
    for settings in ({}, {"optimizer": {"type": Lookahead, "optimizer": "SGD"}}):
        optimizer, _ = build(model, groups=groups, **settings)
        for stepper in (optimizer if settings else Lookahead(optimizer), optim.SGD(other.parameters())) * 2:
            model.zero_grad()
            (model.w + model.late).sum().backward()
            assert model.late.grad == 0
            stepper.step()


def test_the_step_hook_is_there_only_while_an_optimizer_needs_it():
    gc.collect()
    before = len(_global_optimizer_pre_hooks)
    _plain = build(Net())
    assert len(_global_optimizer_pre_hooks) == before
    pairs = [build(Net(), groups=WINDOW) for _ in range(2)]
    assert len(_global_optimizer_pre_hooks) == max(before, 1)
    pairs.clear()
    gc.collect()
    assert len(_global_optimizer_pre_hooks) == before


def test_a_tensor_that_waits_in_all_its_parts_counts_in_nobodys_clipping():
    model = box(shared=(1,), a=(1,), b=(1,))
    groups, parts = {"late": {"match": "shared", "frozen_until": 1}}, {name: ["shared", name] for name in "ab"}
    built = OptimizerFactory(optimizer="SGD", lr=1, groups=groups, parts=parts).per_part(model)
    for _ in range(2):
        model.zero_grad()
        (model.shared + 3 * model.a + 4 * model.b).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 100) == 5
        built.step()
