"""`frozen_stats`, against layers that are put into evaluation mode by hand."""

import copy
import pickle

import pytest
import torch
from helpers import box, build
from torch import nn

from paramgroups import OptimizerFactory, annotate


def network():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.0), nn.BatchNorm1d(3, affine=False))
    return nn.Sequential(body, nn.BatchNorm1d(3))


def modes(model):
    return [layer.training for layer in model.train().modules() if isinstance(layer, nn.BatchNorm1d)]


@pytest.mark.parametrize("kind", ["groups", "rules"])
def test_training_equals_eval_by_hand(kind):
    ours, theirs = network(), network()
    optimizer, _ = build(ours, optimizer="SGD", **{kind: {"body": {"match": "0", "frozen_stats": True}}})
    ours.eval().train()
    theirs[0].eval()
    for model, stepper in ((ours, optimizer), (theirs, torch.optim.SGD(theirs.parameters(), 0.1, fused=True))):
        for seed in range(3):
            stepper.zero_grad()
            model(torch.randn(4, 3, generator=torch.Generator().manual_seed(seed))).exp().sum().backward()
            stepper.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours[0][2].training and not ours[0][1].running_mean.any() and ours[1].running_mean.any()


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"match": "0.3"}, [True, False, True]),
        ({"match": "0.1"}, [False, True, True]),
        ({"match": {"role": "norm"}, "exclude": "1"}, [False, False, True]),
        ({"match": {"type": "BatchNorm1d"}, "exclude": "0.1"}, [True, False, False]),
    ],
)
def test_a_layer_without_parameters_is_selected_like_any(selection, expected):
    model = network()
    build(model, rules={"kept": {**selection, "frozen_stats": True}})
    assert modes(model) == expected


def test_copies_keep_it_and_false_ends_it():
    model = network()
    OptimizerFactory(lr=1, rules={"kept": {"match": "0", "frozen_stats": True}}).plan(model).freeze(model)
    assert b"paramgroups._" not in pickle.dumps(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert modes(twin) == [False, False, True]
        build(twin, rules={"all": {"match": "*", "frozen_stats": False}, "one": {"match": "0.1", "frozen_stats": True}})
        assert modes(twin) == [False, True, True] and modes(model) == [False, False, True]


def test_refresh_reaches_new_layers():
    model, factory = network(), OptimizerFactory(lr=1, rules={"kept": {"match": "0", "frozen_stats": True}})
    pair = factory(model)
    model[0].append(nn.BatchNorm1d(3))
    factory.refresh(model, *pair)
    assert modes(model) == [False, False, False, True]


def test_the_plan_says_that_frozen_layers_still_move():
    def plan(**more):
        return OptimizerFactory(lr=1, groups={"body": {"match": "0", "frozen": True, **more}}).plan(network())

    assert "still update their running statistics in training mode: 0.1, 0.3." in " ".join(str(plan()).split())
    assert plan(frozen_stats=False).to_dict()["notes"] == plan(frozen_stats=True).to_dict()["notes"] == []
    assert plan(frozen_stats=True).to_dict()["frozen_stats"] == ["0.1", "0.3"]
    assert "by groups.body.frozen_stats" in plan(frozen_stats=True).why("0.1.bias")


def test_one_config_serves_a_model_without_statistics_too():
    optimizer, _ = build(box(norm=nn.LayerNorm(2)), rules={"kept": {"match": "norm", "frozen_stats": True}})
    assert optimizer.param_groups[0]["param_names"] == ["norm.weight", "norm.bias"]


@pytest.mark.parametrize("inside_the_head", [True, False])
def test_a_linear_probe_keeps_the_backbones_statistics_and_measures_those_in_front_of_the_head(preset, inside_the_head):
    def start(*overrides):
        body = nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4), nn.BatchNorm1d(4))
        layers = nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)
        model = nn.Sequential(body, *([nn.Sequential(*layers)] if inside_the_head else layers))
        annotate(body, {"self": "body"})
        preset("optim=linear_probe", *overrides)(model, total_steps=10, example=lambda: model(torch.ones(2, 4)))
        model.train()(torch.randn(8, 4))
        return [int(layer.num_batches_tracked) for layer in (body[0], body[2], layers[0])]

    assert start() == [0, 0, 1]
    assert start("optim.groups.default.frozen_stats=false") == start("+optim.groups.body.frozen=false") == [1, 1, 1]
