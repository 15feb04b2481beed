"""Checkpoints of hand-written runs, with names and without."""

import copy

import pytest
import torch
from helpers import NO_DECAY, Net, assert_same_weights, box, build, set_grads, train
from torch import nn, optim
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, infer_config, learning_rates, named_state_dict

GUESS = "ignore:The checkpoint has no parameter names"


def assert_goes_on(model, old, state, **settings):
    moved = copy.deepcopy(model)
    new, _ = build(moved, **{"optimizer": "AdamW", "lr": 0.001, **settings})
    assert not any(vars(new.load_state_dict(state)).values())
    assert_same_weights(train(moved, new, steps=range(5, 8)), train(model, old, steps=range(5, 8)), 1e-6)


def test_names_carry_each_moment_whatever_the_order_and_with_frozen_tensors_and_empty_groups():
    model = Net()
    model.embed.requires_grad_(False)
    groups = [{"params": []}, *({"params": [p]} for p in reversed(list(model.parameters())))]
    train(model, old := optim.AdamW(groups))
    state = named_state_dict(model, old)
    assert "param_names" not in old.param_groups[1]
    assert_goes_on(model, old, state, groups={"top": {"match": "head"}})


@pytest.mark.filterwarnings("ignore:The groups hold lr_scale", "ignore:In param_groups, the positions")
def test_lr_scale_is_counted_once():
    model = Net()
    old = optim.AdamW(
        [{"params": model.head.parameters()}, {"params": [*model.parameters()][:-2], "lr_scale": 0.5}], 0.1
    )
    scheduler = lr_scheduler.LambdaLR(old, lambda step: 1)
    old.param_groups[1]["lr"] *= 0.5  # as timm's schedulers do
    train(model, old)
    new, _ = OptimizerFactory.from_config(infer_config(model, scheduler.optimizer))(model)
    new.load_state_dict(named_state_dict(model, old))
    assert sorted(learning_rates(new).values()) == [0.05, 0.1] and "lr_scale" not in str(new)


@pytest.mark.filterwarnings(GUESS)
def test_frozen_tensors_that_model_parameters_listed_beside_one_that_is_unused():
    model = Net()
    model.blocks[0].requires_grad_(False)
    model.blocks[1].unused = nn.Parameter(torch.ones(8))
    train(model, old := optim.AdamW(model.parameters()))
    assert_goes_on(model, old, old.state_dict())


@pytest.mark.filterwarnings(GUESS)
def test_groups_that_are_empty_wholly_frozen_or_partly_frozen():
    model = Net()
    model.embed.requires_grad_(False)
    model.blocks[0].requires_grad_(False)
    matrices, vectors = ([p for p in [*model.parameters()][1:] if p.ndim == ndim] for ndim in (2, 1))
    groups = [
        {"params": [model.embed.weight]},
        {"params": matrices},
        {"params": []},
        {"params": vectors, "weight_decay": 0},
    ]
    train(model, old := optim.AdamW(groups))
    assert_goes_on(model, old, old.state_dict(), rules=NO_DECAY)


@pytest.mark.parametrize("order", [1, -1])
def test_tensors_of_different_shapes_leave_no_doubt(order):
    model = box(a=(2,), b=(3,), c=(2, 3))
    old = optim.Adam(list(model.parameters())[::order], 0.1)
    set_grads(model, 1)
    old.step()
    new, _ = build(model)
    new.load_state_dict(old.state_dict())
    assert all(torch.equal(new.state[p]["exp_avg"], old.state[p]["exp_avg"]) for p in model.parameters())


def test_equal_shapes_in_groups_of_one_size_are_refused_and_state_of_a_tensor_frozen_since_is_reported():
    model = box(a=(2,), b=(2,), c=(3,))
    set_grads(model, 1)
    (old := optim.Adam([{"params": [p]} for p in (model.b, model.a, model.c)], 0.1)).step()
    with pytest.raises(ValueError, match="groups default, b have tensors of the same shapes.*named_state_dict"):
        build(model, groups={"b": {"match": "b"}, "c": {"match": "c"}})[0].load_state_dict(old.state_dict())
    (old := optim.Adam(model.parameters(), 0.1)).step()
    with pytest.warns(UserWarning, match="dropped, as the optimizer does not hold them: a"):
        build(model, rules={"still": {"match": "a", "frozen": True}})[0].load_state_dict(old.state_dict())


def test_tensors_without_a_name_are_refused():
    model = Net()
    with pytest.raises(ValueError, match=r"param_groups\[0\] has tensors that the model lacks"):
        named_state_dict(model.head, optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="head.weight, head.bias stand in several groups"):
        named_state_dict(model, [optim.Adam(model.parameters()), optim.SGD(model.head.parameters())])
