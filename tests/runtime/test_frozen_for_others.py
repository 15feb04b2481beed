"""What is frozen for us is frozen for other people's clipping, scalers and weight averaging too."""

import copy
import math
import pickle

import pytest
import torch
from helpers import Net, assert_same_weights, batch, box, build, loss_of, train
from torch import nn, optim
from torch.optim import swa_utils

from paramgroups import OptimizerFactory, learning_rates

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


def test_an_optimizer_that_is_left_behind_does_not_zero_gradients_for_ever():
    model = nn.Linear(1, 1)
    _pair = build(model, groups={"late": {"match": "bias", "frozen_until": 5}})
    with pytest.warns(UserWarning, match='"late" is frozen in an optimizer that has not stepped'):
        for _ in range(1000):
            model.zero_grad()
            model(torch.ones(1)).backward()
    assert model.bias.grad == 1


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


@pytest.mark.parametrize("keeps_ours", [True, False])
def test_a_group_that_thaws_under_another_scheduler_starts_where_the_others_are(keeps_ours):
    model = Net()
    groups = {"top": {"match": "head", "lr": 0.5, "frozen_until": 7}}
    optimizer, ours = build(model, 10, schedule="linear", groups=groups)
    train(model, optimizer, ours, range(5))
    ours = ours if keeps_ours else None
    theirs = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, theirs, range(2))
    train(model, optimizer, steps=range(1))
    assert learning_rates(optimizer) == pytest.approx({"default": 0.1 * 0.5 * 0.25, "top": 0.5 * 0.5 * 0.25})
