"""`parts` and `per_part`. `test_parts.py` has what they share with `per_group`."""

import copy
import pickle

import pytest
import torch
from fixed_gradients import backward, run, weights
from helpers import assert_same_weights, problem
from torch import nn, optim

from paramgroups import ConfigError, OptimizerFactory, audit, load_state, save_state

PARTS = {"policy": ["encoder", "actor"], "value": ["encoder", "critic"]}
CONFIG = {"lr": 0.1, "max_grad_norm": 0.5, "parts": PARTS, "groups": {"slow": {"match": "encoder", "lr": 0.01}}}


def agent():
    return weights(encoder=(2,), actor=(3,), critic=(4,))


def alternate(model, step_part, steps):
    for step in steps:
        for index, name in enumerate(PARTS):
            model.zero_grad()
            backward(model, 2 * step + index)
            step_part(name)
    return model


def by_hand(steps):
    model = agent()
    optimizers = {
        name: optim.Adam([{"params": model[own]}, {"params": model.encoder, "lr": 0.01}], lr=0.1)
        for name, (_, own) in PARTS.items()
    }

    def step_part(name):
        nn.utils.clip_grad_norm_([model[own] for own in PARTS[name]], 0.5)
        optimizers[name].step()

    return alternate(model, step_part, steps)


@pytest.mark.parametrize("way", [None, "state_dict", "files", "pickle", "refresh"])
def test_overlapping_parts_have_their_own_state_and_one_norm_each(way, tmp_path):
    model, factory = agent(), OptimizerFactory(**CONFIG)
    alternate(model, (parts := factory.per_part(model)).step, range(3))
    if way == "state_dict":
        saved, parts = copy.deepcopy(parts.state_dict()), factory.per_part(model)
        parts.load_state_dict(saved)
    elif way == "files":
        save_state(tmp_path, parts)
        load_state(tmp_path, parts := factory.per_part(model), strict=True)
    elif way == "pickle":
        model, parts = pickle.loads(pickle.dumps((model, parts)))
    elif way == "refresh":
        model["encoder"] = model.encoder.detach().clone()
        factory.refresh(model, parts)
    assert_same_weights(alternate(model, parts.step, range(3, 6)), by_hand(range(6)), atol=1e-6)


def test_a_new_group_stays_in_its_part_and_a_part_may_name_a_group():
    model = weights(mapping=(2,), synthesis=(2,), critic=(2,))
    groups = {"slow": {"match": "mapping", "lr": 0.01}, "D": {"match": "critic"}}
    parts = OptimizerFactory(lr=0.1, groups=groups, parts={"G": ["mapping", "synthesis"], "D": {"group": "D"}})
    held = {
        name: [(group["param_names"], group["lr"]) for group in optimizer.param_groups]
        for name, (optimizer, _) in parts.per_part(model).items()
    }
    assert held == {"G": [(["synthesis"], 0.1), (["mapping"], 0.01)], "D": [(["critic"], 0.1)]}


def test_one_pair_serves_disjoint_parts_and_refuses_overlapping_ones():
    assert "encoder" in problem(agent(), **CONFIG)
    models = agent(), agent()
    for model, parts in zip(models, ({"a": "actor", "b": ["encoder", "critic"]}, None)):
        run(model, *OptimizerFactory(**{**CONFIG, "parts": parts})(model), range(3))
    assert_same_weights(*models)


@pytest.mark.parametrize(
    "parts, text",
    [
        ({"policy": ["encoder", "actor"]}, "critic"),
        ({**PARTS, "more": "actr"}, "actr"),
        ({**PARTS, "more": {"group": "slwo"}}, '"slow"'),
        (None, "parts"),
    ],
)
def test_what_is_wrong_with_parts_is_named(parts, text):
    with pytest.raises(ConfigError, match=text):
        OptimizerFactory(**{**CONFIG, "parts": parts}).per_part(agent())


def test_each_method_takes_a_list_of_names():
    model = agent()
    parts = OptimizerFactory(lr=1, groups={name: {} for name in model}).per_group(dict(model.items()))
    start = copy.deepcopy(model)
    backward(model, 0)
    parts.step(["actor", "critic"])
    parts.zero_grad(["encoder", "actor"])
    parts.step_schedulers(["encoder", "critic"])
    assert [name for name in model if not torch.equal(model[name], start[name])] == ["actor", "critic"]
    assert [name for name in model if model[name].grad is not None] == ["critic"]
    assert [parts[name][1].last_epoch for name in ("encoder", "actor", "critic")] == [1, 0, 1]


def step_some(names, frozen_until=0):
    model = agent()
    groups = {"encoder": {"frozen_until": frozen_until}, "actor": {}, "critic": {}}
    parts = OptimizerFactory(lr=1, groups=groups).per_group(dict(model.items()))
    for step in range(30):
        backward(model, step)
        parts.step(names(step))
        parts.step_schedulers()


def test_per_group_warns_once_of_a_part_that_nobody_steps():
    with pytest.warns(UserWarning, match="encoder keeps getting gradients") as caught:
        step_some(lambda step: ["actor", "critic"])
    assert len(caught) == 1


def test_but_not_of_one_that_is_stepped_seldom_or_still_frozen():
    step_some(lambda step: None if step % 5 == 4 else "critic")
    step_some(lambda step: ["actor", "critic"], frozen_until=100)


def test_a_tensor_in_two_parts_is_no_duplicate_for_an_audit():
    model = agent()
    parts = OptimizerFactory(**CONFIG).per_part(model)
    assert audit(model, parts) == []
    parts["policy"][0].param_groups[0]["params"].append(model.actor)
    assert [(finding.kind, finding.name) for finding in audit(model, parts)] == [("duplicate", "actor")]
