"""When a group is updated, and what its schedules count. `test_table.py` has each key under each way of stepping."""

import copy
import math

import pytest
import torch
from fixed_gradients import WAYS_TO_RESUME, backward, gradient, resumed, run, weights
from helpers import Net, assert_same_weights, build, by_name, course, problem
from torch import nn, optim

from paramgroups import OptimizerFactory, learning_rates

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SELDOM = {"seldom": {"match": "b", "update_every": 3}}


def mean_by_hand(batches, make=lambda params: optim.Adam(params, lr=0.1)):
    param = weights(b=(4,)).b
    optimizer = make([param])
    for steps in batches:
        param.grad = sum(gradient("b", param, step) for step in steps if step is not None) / len(steps)
        optimizer.step()
    return param


@pytest.mark.parametrize("stop", range(5))
@pytest.mark.parametrize("way", WAYS_TO_RESUME)
def test_a_resume_between_two_updates_is_exact(way, stop, tmp_path):
    factory, model = OptimizerFactory(lr=0.1, groups=SELDOM), weights(a=(4,), b=(4,))
    pair = factory(model)
    other = resumed(way, factory, run(model, *pair, range(stop)), *pair, tmp_path)
    assert_same_weights(run(*other, range(stop, 10)), run(model, *pair, range(stop, 10)))
    torch.testing.assert_close(model.b, mean_by_hand([(0, 1, 2), (3, 4, 5), (6, 7, 8)]))


@pytest.mark.parametrize("spoilt", [1, 2, 3])
@pytest.mark.parametrize("how", ["scaler", "fused", "on_nonfinite"])
@pytest.mark.filterwarnings("ignore:.*the gradients of")
def test_a_skipped_step_does_not_count_and_spoils_nothing(how, spoilt):
    model = weights(a=(4,), b=(4,))
    settings = {"fused": {"optimizer": {"type": "Adam", "fused": True}}, "on_nonfinite": {"on_nonfinite": "skip"}}
    optimizer, _ = build(model, groups=SELDOM, **settings.get(how, {}))
    scaler = torch.amp.GradScaler("cpu", enabled=how != "on_nonfinite")  # its scale changes between two updates
    for step in range(7):
        optimizer.zero_grad()
        loss = (model.b * gradient("b", model.b, step)).sum() * (math.inf if step == spoilt else 1)
        scaler.scale(loss + model.a.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    good = [step for step in range(7) if step != spoilt]
    torch.testing.assert_close(model.b, mean_by_hand([good[:3], good[3:]]))


def test_a_step_without_a_gradient_counts_as_zeros():
    model = weights(a=(4,), b=(4,))
    optimizer, _ = build(model, optimizer="SGD", groups=SELDOM)
    for step in range(3):
        optimizer.zero_grad()
        backward(model, step)
        model.b.grad = model.b.grad if step == 0 else None
        optimizer.step()
    torch.testing.assert_close(model.b, mean_by_hand([(0, None, None)], lambda params: optim.SGD(params, lr=0.1)))


def test_update_every_refuses_what_it_cannot_gather():
    assert "update_every" in problem(groups={"g": {"update_every": 0}})
    assert "embed" in problem(Net(sparse=True), optimizer="SGD", groups={"g": {"match": "embed", "update_every": 2}})
    assert "LBFGS" in problem(Net(), optimizer="LBFGS", groups={"default": {"update_every": 2}})


def test_a_group_trains_between_frozen_until_and_frozen_after():
    model = weights(a=(4,), b=(4,))
    groups = {"window": {"match": "b", "frozen_until": 2, "frozen_after": "50%"}}
    optimizer, scheduler = build(model, 10, optimizer="AdamW", groups=groups)
    run(model, optimizer, scheduler, range(10))
    torch.testing.assert_close(model.b, mean_by_hand([[2], [3], [4]], lambda params: optim.AdamW(params, lr=0.1)))
    assert learning_rates(optimizer) == {"default": 0.1, "window": 0}
    assert "frozen_after" in problem(model, groups={"g": {"match": "b", "frozen_until": 5, "frozen_after": 5}})


# Tokens

IN_TOKENS = {"lr": 1.0, "schedule": {"type": "linear", "warmup": "100 tokens"}, "total_steps": "1100 tokens"}


def rates_after(pair, counts):
    found = []
    for tokens in counts:
        pair[0].step()
        pair[1].step(tokens=tokens)
        found += pair[1].get_last_lr()[-1:]
    return found


def test_the_schedule_goes_by_the_tokens_seen_and_last_epoch_by_the_calls():
    pair = OptimizerFactory(**IN_TOKENS)(weights(w=(1,)), tokens_per_step=10)
    assert rates_after(pair, [25, torch.tensor(75), 0, 333, None]) == pytest.approx([0.25, 1, 1, 0.667, 0.657])
    assert pair[1].last_epoch == 5


@pytest.mark.parametrize("way", WAYS_TO_RESUME[:3])
def test_a_resume_with_another_batch_goes_on_at_the_same_place_and_says_nothing(way, tmp_path):
    model = weights(w=(1,))
    pair = OptimizerFactory(**IN_TOKENS, tokens_per_step=10)(model)
    backward(model, 0)
    rates_after(pair, [10, 490])
    model.zero_grad()
    _, *pair = resumed(way, OptimizerFactory(**IN_TOKENS, tokens_per_step=50), model, *pair, tmp_path)
    assert [*pair[1].get_last_lr(), *rates_after(pair, [None, 100])] == pytest.approx([0.6, 0.55, 0.45])


def test_durations_in_steps_go_on_counting_calls():
    groups = {"a": {"match": "a", "frozen_until": 2}, "b": {"match": "b", "frozen_until": "500 tokens"}}
    model = weights(a=(1,), b=(1,))
    optimizer, scheduler = OptimizerFactory(lr=1.0, groups=groups, tokens_per_step=10)(model)
    moved = []
    for step, tokens in enumerate([600, 0, 0]):
        before = copy.deepcopy(model)
        backward(model, step)
        optimizer.step()
        scheduler.step(tokens=tokens)
        moved.append([name for name in model if model[name] != before[name]])
    assert moved == [[], ["b"], ["a", "b"]]


def test_a_warm_up_in_steps_hands_over_to_a_decay_in_tokens():
    config = {**IN_TOKENS, "schedule": {"type": "linear", "warmup": 2}, "total_steps": "1020 tokens"}
    pair = OptimizerFactory(**config)(weights(w=(1,)), tokens_per_step=10)
    assert rates_after(pair, [1, 19, 500]) == pytest.approx([0.5, 1, 0.5])


def test_tokens_are_passed_over_where_nothing_counts_them_and_must_be_whole():
    _, scheduler = build(Net(), 10, schedule="linear")
    scheduler.step(tokens=5)
    assert scheduler.state_dict() == {"last_epoch": 1, "metrics": []}
    _, scheduler = OptimizerFactory(**IN_TOKENS)(Net(), tokens_per_step=10)
    for tokens in (-1, 0.5, "many"):
        with pytest.raises(ValueError, match="tokens"):
            scheduler.step(tokens=tokens)
    assert scheduler.last_epoch == 0


def test_a_resume_of_another_length_says_how_far_the_rate_jumps():
    model = weights(w=(1,))
    old, scheduler = build(model, 10, lr=1.0, schedule="linear")
    run(model, old, scheduler, range(8))
    new, _scheduler = build(model, 20, lr=1.0, schedule="linear")
    with pytest.warns(UserWarning, match="jumps from 0.2 to 0.6, by a factor of 3"):
        new.load_state_dict(old.state_dict())


# Other options


def test_any_numeric_option_has_a_schedule_in_the_groups_that_have_it():
    schedules = {"eps": "linear", "beta2": {"type": "linear", "final_value": 0.8}, "dampening": "linear"}
    groups = {"sgd": {"match": "b", "optimizer": {"type": "SGD", "momentum": 0.5, "dampening": 0.4}}}
    optimizer = {"type": "Adam", "eps": 0.01, "betas": [0.5, 0.9]}
    pair = build(weights(a=(1,), b=(1,)), 4, optimizer=optimizer, option_schedules=schedules, groups=groups)
    course(*pair, 2)
    adam, sgd = pair[0].param_groups
    assert [adam["eps"], *adam["betas"], sgd["dampening"], sgd["momentum"]] == pytest.approx(
        [5e-3, 0.5, 0.85, 0.2, 0.5]
    )
    assert "eps" not in sgd


def test_a_key_from_group_options_has_a_schedule_and_a_group_may_have_its_own():
    groups = {"own": {"match": "b", "option_schedules": {"temperature": {"type": "linear", "final_value": 3}}}}
    settings = {"group_options": {"temperature": 4.0}, "option_schedules": {"temperature": "linear"}, "groups": groups}
    optimizer, scheduler = build(weights(a=(1,), b=(1,)), 4, **settings)
    scheduler.step()
    assert by_name(optimizer, "temperature") == pytest.approx({"a": 3.0, "b": 3.75})


@pytest.mark.parametrize("option, key", [("weight_decay", "weight_decay_schedule"), ("momentum", "momentum_schedule")])
def test_the_two_older_keys_are_the_same_mechanism(option, key):
    settings = {"optimizer": {"type": "SGD", "momentum": 0.8}, "weight_decay": 0.8}
    for spelling in ({key: "linear"}, {"option_schedules": {option: "linear"}}):
        assert course(*build(Net(), 4, **settings, **spelling), 3, option) == pytest.approx([0.8, 0.6, 0.4])
    assert key in problem(Net(), 4, **settings, **{key: "linear"}, option_schedules={option: "cosine"})


@pytest.mark.parametrize("option, text", [("epz", '"eps"'), ("amsgrad", "no number"), ("betas", "no number")])
def test_an_option_that_cannot_be_scheduled_is_an_error(option, text):
    assert text in problem(Net(), 4, option_schedules={option: "linear"})


def test_torch_groups_by_shape():
    model = weights(a=(2, 3), b=(3, 2), c=(2, 3), d=(2, 3))
    optimizer, _ = build(model, groups={"stacked": {"match": ["a", "b", "c"], "group_by": "shape"}})
    assert {group["name"]: group["param_names"] for group in optimizer.param_groups} == {
        "default": ["d"],
        "stacked/2x3": ["a", "c"],
        "stacked/3x2": ["b"],
    }


def test_each_tensor_is_clipped_by_itself():
    model = nn.ParameterDict({name: torch.zeros(2) for name in "ab"})
    optimizer, _ = build(model, optimizer="SGD", lr=1, max_grad_norm={"each": 2.0})
    model.a.grad, model.b.grad = torch.tensor([6.0, 8.0]), torch.tensor([0.6, 0.8])
    optimizer.step()
    assert [*model.a.tolist(), *model.b.tolist()] == pytest.approx([-1.2, -1.6, -0.6, -0.8])


def test_a_tensor_in_two_parts_gives_each_its_own_mean():
    model = nn.ParameterDict({"shared": torch.zeros(1)})
    groups = {"all": {"match": "shared", "update_every": 2}}
    parts = OptimizerFactory(optimizer="SGD", lr=1, groups=groups, parts={"a": "shared", "b": "shared"}).per_part(model)
    for value in (1.0, 3.0):
        model.shared.grad = torch.tensor([value])
        parts.step()
    assert model.shared.item() == -4


def test_a_tensor_that_a_refresh_adds_is_updated_with_its_group():
    rules = {"own": {"match": "b", "lr_mult": 2, "optional": True}}
    factory = OptimizerFactory(optimizer="SGD", lr=1, groups={"default": {"update_every": 4}}, rules=rules)
    pair, moves = factory(model := weights(a=(2,))), []
    run(model, *pair, range(2))
    model["b"] = torch.zeros(2)
    factory.refresh(model, *pair)
    for step in range(2, 12):
        before = copy.deepcopy(model)
        run(model, *pair, [step])
        moves += [(step, name) for name in model if not torch.equal(model[name], before[name])]
    assert moves == [(step, name) for step in (3, 7, 11) for name in "ab"]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch before 2.10 has no grad_dtype")
def test_a_missing_gradient_counts_as_zeros_of_the_gradients_dtype():
    model = nn.ParameterDict({"b": torch.zeros(2, dtype=torch.bfloat16)})
    model.b.grad_dtype = torch.float32
    optimizer, _ = build(model, optimizer="SGD", lr=1, precision="master", groups={"default": {"update_every": 2}})
    for grad in (torch.ones(2), None):
        model.b.grad = grad
        optimizer.step()
    assert model.b.tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("option", ["beta1", "beta2"])
def test_a_schedule_may_not_take_a_beta_to_one(option):
    rising = {option: {"type": "exponential", "gamma": 1.01}}
    assert f"takes {option} to 1." in problem(Net(), 100, option_schedules=rising)
    assert build(Net(), 10, option_schedules={option: {"type": "exponential", "gamma": 1.00001}})
