import copy
import pickle
from unittest import mock

import pytest
import torch
import zoo
from helpers import MUON, Net, assert_same_weights, box, by_name, set_grads, train
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, StepLR

from paramgroups import CombinedOptimizer, ConfigError, LoadReport, OptimizerFactory, audit, learning_rates


def started(model, **settings):
    factory = OptimizerFactory(**{"lr": 1e-2, "schedule": "linear", **settings})
    optimizer, scheduler = factory(model, total_steps=10)
    train(model, optimizer, scheduler, range(3))
    return factory, optimizer, scheduler


def steps_taken(optimizer):
    named = ((name, p) for group in optimizer.param_groups for name, p in zip(group["param_names"], group["params"]))
    return {name: int(optimizer.state[p]["step"]) for name, p in named if "step" in optimizer.state.get(p, ())}


@pytest.mark.parametrize("settings", [{}, {"groups": MUON}, {"schedule": "OneCycleLR"}, {"optimizer": "Adagrad"}])
def test_a_refresh_of_an_unchanged_model_changes_nothing(settings):
    ours, theirs = Net(), Net()
    factory, optimizer, scheduler = started(ours, max_grad_norm=0.1, **settings)
    held = (optimizer.param_groups, optimizer.param_groups[0], optimizer.state)
    factory.refresh(ours, optimizer, scheduler)
    assert all(a is b for a, b in zip(held, (optimizer.param_groups, optimizer.param_groups[0], optimizer.state)))
    assert_same_weights(
        train(ours, optimizer, scheduler), train(theirs, *started(theirs, max_grad_norm=0.1, **settings)[1:])
    )


def test_an_unfrozen_part_joins_at_the_current_step_although_the_config_froze_it():
    model = Net()
    groups = {"embed": {"match": "embed", "frozen": True, "lr": 1}}
    factory, optimizer, scheduler = started(model, groups=groups)
    model.embed.requires_grad_(True)
    model.head.requires_grad_(False)
    factory.refresh(model, optimizer, scheduler)
    assert learning_rates(optimizer) == pytest.approx({"default": 0.007, "embed": 0.7})
    train(model, optimizer, scheduler, [3])
    assert (steps_taken(optimizer)["embed.weight"], steps_taken(optimizer)["blocks.0.fc.bias"]) == (1, 4)
    assert model.head.weight not in optimizer.state and audit(model, optimizer) == []


def test_replaced_tensors_keep_their_state_only_if_name_and_shape_remain():
    model = Net()
    factory, optimizer, scheduler = started(model)
    moment = optimizer.state[model.blocks[0].fc.weight]["exp_avg"].clone()
    model.blocks[0].fc = nn.Linear(8, 8)
    model.head = nn.Linear(8, 12)
    model.embed.weight.data, model.embed.weight.grad = torch.zeros(12, 8), None  # resized in place
    del model.blocks[1]
    factory.refresh(model, optimizer, scheduler)
    assert torch.equal(optimizer.state[model.blocks[0].fc.weight]["exp_avg"], moment)
    assert set(optimizer.state) == set(model.blocks.parameters())
    train(model, optimizer, scheduler, [3])
    assert steps_taken(optimizer) == {name: 4 if "blocks" in name else 1 for name, _ in model.named_parameters()}


def test_a_resized_vocabulary():
    model, factory = zoo.gpt2(), OptimizerFactory(lr=0.1)
    optimizer, scheduler = factory(model)
    for size in (40, 48):
        set_grads(model, 1)
        optimizer.step()
        optimizer.zero_grad()
        model.resize_token_embeddings(size, mean_resizing=False)
        factory.refresh(model, optimizer, scheduler)
    assert "transformer.wte.weight" not in steps_taken(optimizer) and set(steps_taken(optimizer).values()) == {2}


def test_grown_gaussians_in_separate_parts():
    gaussians = {"means": nn.Parameter(torch.ones(1, 3)), "sky": nn.Parameter(torch.ones(3))}
    factory = OptimizerFactory(lr=0.1, groups={"means": {}})
    parts = factory.per_group(gaussians)
    for count in (5, 9):
        sum(tensor.sum() for tensor in gaussians.values()).backward()
        parts.step()
        gaussians["means"] = nn.Parameter(torch.ones(count, 3))
        for pair in parts.values():
            factory.refresh(gaussians, *pair)
    assert audit(gaussians, parts) == [] and [steps_taken(pair[0]) for pair in parts.values()] == [{"sky": 2}, {}]


def test_a_second_class_turns_the_optimizer_into_a_combined_one_in_place():
    ours, theirs, calls = Net(), Net(), []
    for model in (ours, theirs):
        model.blocks.requires_grad_(False)
    factory, optimizer, scheduler = started(
        ours, schedule=None, groups={"hidden": {**MUON["hidden"], "optional": True}}
    )
    on_top = StepLR(optimizer, 100)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    adam = optim.Adam([*theirs.embed.parameters(), *theirs.head.parameters()], lr=1e-2, fused=True)
    train(theirs, adam, steps=range(3))
    for model in (ours, theirs):
        model.blocks[0].fc.weight.requires_grad_(True)
    factory.refresh(ours, optimizer, scheduler)
    assert type(optimizer) is CombinedOptimizer
    assert_same_weights(
        train(ours, optimizer, on_top), train(theirs, [adam, optim.Muon([theirs.blocks[0].fc.weight], lr=0.02)])
    )
    assert len(calls) == 5


def test_hand_edits_and_groups_from_outside_the_model_survive():
    model, outside = Net(), box(w=(1,))
    factory, optimizer, scheduler = started(model)
    optimizer.param_groups[0]["eps"] = 0.5
    model.extra = nn.Linear(1, 1)
    optimizer.add_param_group({"params": [outside.w, model.extra.weight], "initial_lr": 1.0})
    factory.refresh(model, optimizer, scheduler)
    scheduler.step()
    assert optimizer.param_groups[0]["eps"] == 0.5 and learning_rates(optimizer)["added"] == pytest.approx(0.6)
    assert (
        optimizer.param_groups[1]["param_names"] == ["added.0"]
        and by_name(optimizer, "name")["extra.weight"] == "default"
    )


def test_a_refresh_that_fails_changes_nothing():
    model = Net()
    factory, optimizer, scheduler = started(model, groups={"head": {"match": "head"}})
    before = copy.deepcopy(optimizer.state_dict()["param_groups"])
    del model.head
    with pytest.raises(ConfigError, match="groups.head.match"):
        factory.refresh(model, optimizer, scheduler)
    assert optimizer.state_dict()["param_groups"] == before
    with pytest.raises(TypeError, match="the scheduler that the factory returned"):
        factory.refresh(model, optimizer, StepLR(optimizer, 1))


def test_audit_of_any_optimizer():
    model = Net()
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD([*model.parameters(), model.embed.weight])
    model.head.bias = nn.Parameter(torch.zeros(10))
    model.frozen = nn.Linear(1, 1).requires_grad_(False)
    findings = audit(model, optimizer)
    assert [finding[:2] for finding in findings] == [
        ("stale", "group0[10]"),
        ("duplicate", "embed.weight"),
        ("missing", "head.bias"),
    ]
    assert all(finding.name in str(finding) for finding in findings)


def test_the_report_lists_the_state_that_was_dropped():
    model = Net()
    factory, optimizer, scheduler = started(model)
    model.embed.requires_grad_(False)
    model.head = nn.Linear(8, 12, bias=False)
    model.extra = nn.Linear(1, 1, bias=False)
    report = factory.refresh(model, optimizer, scheduler)
    assert (report.dropped, report.new) == (
        ["embed.weight", "head.bias", "head.weight"],
        ["head.weight", "extra.weight"],
    )
    assert factory.refresh(model, optimizer, scheduler) == LoadReport()


def test_parts_come_go_and_trade_tensors():
    model = Net()
    model.embed.requires_grad_(False)
    groups = {name: {"match": name, "optional": True} for name in ("embed", "head", "moved")}
    groups["embed"]["frozen"] = True
    factory = OptimizerFactory(lr=1, schedule="linear", total_steps=10, groups=groups)
    parts = factory.per_group(model)
    train(model, *zip(*parts.values()), range(3))
    default = parts["default"]
    model.embed.requires_grad_(True)
    model.moved = model.blocks.pop(1)
    del model.head
    report = factory.refresh(model, parts)
    assert (report.new, report.dropped) == (["embed.weight"], ["head.weight", "head.bias"])
    assert learning_rates(parts) == pytest.approx({"default": 0.7, "embed": 0.7, "moved": 0.7})
    assert (
        parts["default"] == default and set(steps_taken(parts["moved"][0]).values()) == {3} and not audit(model, parts)
    )


def test_groups_keep_their_positions_under_a_scheduler_that_goes_by_those():
    model, groups = Net(), {"embed": {"match": "embed", "lr": 1, "optional": True}, "head": {"match": "head", "lr": 2}}
    factory = OptimizerFactory(lr=3, groups=groups)
    optimizer, scheduler = factory(model)
    outside = LambdaLR(optimizer, lambda step: 0.5)
    OptimizerFactory(lr=3, groups=dict(reversed(groups.items()))).refresh(model, optimizer, scheduler)
    train(model, optimizer, outside, [0])
    assert learning_rates(optimizer) == {"default": 1.5, "embed": 0.5, "head": 1}
    del model.embed
    with pytest.raises(ValueError, match=r"remove the torch groups embed.*by position"):
        factory.refresh(model, optimizer, scheduler)


def test_an_added_tensor_keeps_its_moments_from_a_models_tensor_of_its_name():
    model, outside, factory = box(a=(1,)), box(w=(1,)), OptimizerFactory(lr=0.1)
    optimizer, scheduler = factory(model)
    optimizer.add_param_group({"params": outside.named_parameters()})
    set_grads(outside, 1)
    optimizer.step()
    model.w = nn.Parameter(torch.ones(1))
    assert factory.refresh(model, optimizer, scheduler).new == ["w"]
    assert steps_taken(optimizer) == {"added.w": 1}
    assert optimizer.load_state_dict(optimizer.state_dict()) == LoadReport()


@pytest.mark.parametrize(
    "kind", ["AdamW", {"type": "SGD", "momentum": 0.9}, "Adafactor", "RMSprop", "pytorch_optimizer.Lion"]
)
@pytest.mark.parametrize("remedy", ["refresh", "load"])
def test_state_follows_a_cast_of_the_model(kind, remedy):
    model = Net()
    factory, optimizer, scheduler = started(model, optimizer=kind, precision=False)
    if kind == "AdamW":
        with pytest.raises(RuntimeError, match="embed.weight has a gradient of torch.bfloat16.*refresh"):
            train(model.bfloat16(), optimizer)
    before = copy.deepcopy(optimizer.state[model.head.weight])
    model.bfloat16()
    factory.refresh(model, optimizer, scheduler) if remedy == "refresh" else optimizer.load_state_dict(
        optimizer.state_dict()
    )
    expected = {key: value.bfloat16() if value.ndim else value for key, value in before.items()}
    torch.testing.assert_close(optimizer.state[model.head.weight], expected, rtol=0, atol=0)
    weight = model.head.weight.clone()
    assert not torch.equal(train(model, optimizer, scheduler).head.weight, weight)


def test_regular_refreshes_do_not_replay_a_torch_scheduler():
    model = box(a=(1,))
    factory = OptimizerFactory(lr=1, schedule={"type": "StepLR", "step_size": 50})
    optimizer, scheduler = factory(model)
    with mock.patch.object(StepLR, "step", autospec=True, side_effect=StepLR.step) as spy:
        for _ in range(100):
            scheduler.step()
            factory.refresh(model, optimizer, scheduler)
    assert spy.call_count <= 300 and scheduler.get_last_lr() == [pytest.approx(0.01)]  # a replay each time makes 5,050


class Backwards(nn.Module):
    """Its layers run against the order of their definition, and the one called classifier is no head."""

    def __init__(self):
        super().__init__()
        self.unused, self.last = nn.Parameter(torch.ones(1)), nn.Linear(4, 4)
        self.blocks, self.classifier = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 4)

    def forward(self, x):
        for layer in (self.classifier, *reversed(self.blocks), self.last):
            x = layer(x)
        return x


@pytest.mark.parametrize("is_pickled", [False, True])
def test_roles_and_depths_stay_as_the_example_showed_them(is_pickled):
    def example():
        return model(torch.ones(4))

    model = Backwards()
    factory = OptimizerFactory(
        lr=1, groups=MUON, rules={"depth": {"layer_decay": 0.5, "exclude": "unused", "optional": True}}
    )
    pair = factory(model, example=example)
    model, pair = pickle.loads(pickle.dumps((model, pair))) if is_pickled else (model, pair)
    before = by_name(pair[0], "optimizer"), by_name(pair[0], "lr")
    assert before[0]["classifier.weight"] == "Muon" and before[1]["blocks.0.bias"] > before[1]["blocks.2.bias"]
    assert factory.refresh(model, *pair).changed == []
    del model.unused, before[0]["unused"], before[1]["unused"]
    model.last = nn.Linear(4, 4)
    factory.refresh(model, *pair)
    assert (by_name(pair[0], "optimizer"), by_name(pair[0], "lr")) == before
    model.blocks.append(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="example: .* has not seen blocks.3.bias, blocks.3.weight.* example="):
        factory.refresh(model, *pair)
    assert factory.refresh(model, *pair, example=example).new == ["blocks.3.bias", "blocks.3.weight"]
