import copy

import pytest
import torch
from helpers import Net, assert_same_weights, batch, box, loss_of, set_grads, train
from pytorch_optimizer import Prodigy
from torch import optim

from paramgroups import ConfigError, OptimizerFactory, audit, learning_rates

FACTORY = OptimizerFactory(
    lr=0.1, schedule="linear", total_steps=10, groups={"a": {"optimizer": "SGD"}, "b": {"lr": 0.2}}
)


def two():
    return {"a": box(w=(1,)), "b": box(w=(1,))}


def test_only_gives_independent_pairs_and_checks_the_whole_model():
    ours, theirs = Net(), Net()
    factory = OptimizerFactory(
        lr=0.1, groups={"head": {"match": "head", "optimizer": "SGD"}, "embed": {"match": "embed"}}
    )
    head, rest = factory(ours, only="head")[0], factory(ours, only=["default", "embed"])[0]
    assert isinstance(head, optim.SGD) and isinstance(rest, optim.Adam)
    assert_same_weights(train(ours, [head, rest]), train(theirs, factory(theirs)[0]))
    with pytest.raises(ConfigError, match='only: there is no group "haed". Did you mean "head"'):
        factory(ours, only="haed")
    del ours.embed
    with pytest.raises(ConfigError, match="groups.embed.match"):
        factory(ours, only="head")


def test_one_name_or_all():
    model = two()
    parts = FACTORY.per_group(model)
    assert list(parts) == ["a", "b"] and audit(model, parts) == []
    for module in model.values():
        set_grads(module, 1)
    parts.step("a")
    parts.step_schedulers("a")
    parts.zero_grad("a")
    assert (model["a"].w.item(), model["b"].w.item()) == pytest.approx((0.9, 1))
    parts.step()
    parts.step_schedulers()
    parts.zero_grad()
    assert (model["a"].w.item(), model["b"].w.item()) == pytest.approx((0.9, 0.8))
    assert learning_rates(parts) == pytest.approx({"a": 0.08, "b": 0.18}) and model["b"].w.grad is None
    with pytest.raises(KeyError, match="Choose from: a, b"):
        parts.step("c")


def test_a_scaler_skips_an_idle_part_and_one_with_an_inf():
    model, scaler = two(), torch.amp.GradScaler("cpu", init_scale=1024)
    parts = FACTORY.per_group(model)
    for loss, scale in ((model["a"].w.sum(), 1024), (model["b"].w.sum() * torch.inf, 512)):
        parts.zero_grad()
        scaler.scale(loss).backward()
        parts.step(scaler=scaler)
        scaler.update()
        assert (model["a"].w.item(), model["b"].w.item(), scaler.get_scale()) == (pytest.approx(0.9), 1, scale)


def test_the_metric_goes_to_the_parts_that_read_one():
    plateau = {"type": "ReduceLROnPlateau", "patience": 0}
    parts = OptimizerFactory(lr=1, groups={"a": {}, "b": {"schedule": plateau}}).per_group(two())
    with pytest.raises(TypeError, match="metric="):
        parts.step_schedulers()
    for metric in (1, 2):
        parts.step_schedulers(metric=metric)
    assert learning_rates(parts) == {"a": 1, "b": 0.1} and parts["a"][1].last_epoch == 2


def run(model, parts, steps):
    for step in steps:
        parts.zero_grad()
        loss_of(model, batch(step)).backward()
        parts.step()
        parts.step_schedulers()
    return model


SPLIT = OptimizerFactory(lr=0.1, schedule="OneCycleLR", total_steps=10, groups={"head": {"match": "head"}})


def test_state_dict_resumes_exactly():
    model = Net()
    parts = SPLIT.per_group(model)
    resumed = copy.deepcopy(run(model, parts, range(3)))
    others = SPLIT.per_group(resumed)
    others.load_state_dict(parts.state_dict())
    assert_same_weights(run(resumed, others, range(3, 9)), run(model, parts, range(3, 9)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("head"),
        lambda state: state["head"].pop("scheduler"),
        lambda state: state["head"].update(scheduler={"last_epoch": "x"}),
        lambda state: state["head"]["optimizer"]["state"][0].update(exp_avg=torch.ones(1)),
    ],
)
def test_a_failed_load_changes_no_part(damage):
    model = Net()
    parts, fresh = SPLIT.per_group(model), SPLIT.per_group(Net())
    run(model, parts, range(3))
    state, before = parts.state_dict(), fresh.state_dict()
    damage(state)
    with pytest.raises(ValueError):
        fresh.load_state_dict(state)
    assert fresh.state_dict() == before


def with_a_late_part(**settings):
    model = Net()
    model.head.requires_grad_(False)
    factory = OptimizerFactory(lr=1, groups={"top": {"match": "head", "optional": True}}, **settings)
    return model, factory, factory.per_group(model)


def test_a_late_part_makes_an_estimate_of_its_own():
    model, factory, parts = with_a_late_part(optimizer=Prodigy)
    train(model, parts, steps=range(10))
    factory.refresh(model.requires_grad_(True), parts)
    twin = copy.deepcopy(model.head)
    plain = Prodigy(twin.parameters(), lr=1)

    def step_the_twin():
        for ours, theirs in zip(model.head.parameters(), twin.parameters()):
            theirs.grad = ours.grad.clone()
        plain.step()

    train(model, parts, steps=range(10, 13), before_step=step_the_twin)
    assert_same_weights(model.head, twin)


def test_a_late_part_has_the_plateau_cuts_so_far():
    model, factory, parts = with_a_late_part(schedule={"type": "ReduceLROnPlateau", "patience": 0})
    for _ in range(3):
        parts.step_schedulers(metric=1.0)
    factory.refresh(model.requires_grad_(True), parts)
    assert learning_rates(parts) == pytest.approx({"default": 0.01, "top": 0.01})


def test_tensors_that_are_added_to_two_parts_keep_their_own_state():
    def start():
        parts = OptimizerFactory(lr=0.1, groups={"top": {"match": "head"}}).per_group(Net())
        extra = {name: torch.nn.Parameter(torch.ones(2)) for name in parts}
        for name, (optimizer, _) in parts.items():
            optimizer.add_param_group({"params": [extra[name]]})
        return parts, extra

    (old, extra), (new, resumed) = start(), start()
    for value, param in enumerate(extra.values(), 1):
        param.grad = torch.full((2,), 10.0 * value)
    old.step()
    new.load_state_dict(old.state_dict())
    assert [new[name][0].state[param]["exp_avg"][0].item() for name, param in resumed.items()] == pytest.approx([1, 2])
