import json

import pytest
import torch
import zoo
from helpers import MUON, NO_DECAY, Net, assert_same_weights, box, build, by_name, set_grads, train
from pytest import approx
from torch import nn, optim

from paramgroups import ConfigError, GroupMonitor, OptimizerFactory, annotate

FACTORY = OptimizerFactory(
    lr=0.1,
    weight_decay=0.5,
    schedule={"type": "linear", "warmup": 2},
    total_steps=10,
    groups={"top": {"lr": 0.2, "optimizer": {"eps": 1e-3}, "exclude": "head.bias"}, **MUON},
    rules={"depth": {"layer_decay": 0.5}, **NO_DECAY, "stem": {"match": "embed", "frozen": True}},
)


def tagged():
    return annotate(Net(), {"head": "top"})


def flowing(text):
    return " ".join(text.split())


def test_the_table_shows_groups_values_blocks_and_what_is_frozen():
    model = tagged()
    text = str(FACTORY.plan(model))
    assert model.embed.weight.requires_grad and max(map(len, text.splitlines())) <= 80 and text.isascii()
    for expected in (
        "Net: 266 elements to train in 10 tensors, 80 frozen in 1, 10 steps",
        "top/layer3 1 80 Adam 0.2 0.5",
        "hidden/layer1..2 2 128 Muon 0.005..0.01 0.5",
        "layer2 blocks.1 0.5",
        "weight decay is coupled L2",
        "In hidden blocks.{0..1}.fc.weight",
        "Frozen embed.weight",
    ):
        assert expected in flowing(text)
    text = flowing(str(OptimizerFactory(optimizer="AdamW", lr=1).plan(zoo.gpt2())))
    assert (
        "transformer.wte.weight = lm_head.weight" in text
        and "0.01 is the default of AdamW" in text
        and "coupled" not in text
    )


def test_folding_keeps_gaps_and_nested_indices():
    model = box(a=nn.ModuleList(nn.ModuleList(box(w=(1,)) for _ in range(2)) for _ in range(6)))
    model.a[2].requires_grad_(False)
    assert "In default a.{0..1,3..5}.{0..1}.w Frozen a.2.{0..1}.w" in flowing(str(OptimizerFactory(lr=1).plan(model)))


def test_why_names_the_annotation_or_key_behind_each_value():
    plan = FACTORY.plan(tagged())
    for name, reasons in {
        "head.weight": [
            'group: top, as annotate(Net)["head"]',
            "0.2 (from groups.top.lr)",
            "eps: 0.001, from groups.top.optimizer.eps",
        ],
        "head.bias": [
            "not in top: groups.top.exclude",
            "x 0 (rules.no_decay.weight_decay_mult)",
            "from top-level schedule",
        ],
        "blocks.0.fc.weight": ["groups.hidden.match: role hidden", "lr: 0.005 = 0.02 (from groups.hidden.lr) x 0.25"],
        "embed.weight": ["frozen: by rules.stem.frozen"],
    }.items():
        assert all(reason in flowing(plan.why(name)) for reason in reasons), plan.why(name)
    with pytest.raises(ConfigError, match='Did you mean "head.bias"'):
        plan.why("head.bais")


def test_the_plan_agrees_with_what_is_built():
    model = tagged()
    plan = FACTORY.plan(model)
    data = json.loads(json.dumps(plan.to_dict()))
    assert list(data["tensors"]) == [name for name, _ in model.named_parameters()]
    optimizer, _ = plan.build(model, start_step=2)
    for ours, theirs in (
        ("lr", "lr"),
        ("weight_decay", "weight_decay"),
        ("optimizer", "optimizer"),
        ("torch_group", "name"),
    ):
        assert {name: row[ours] for name, row in data["tensors"].items() if not row["frozen"]} == by_name(
            optimizer, theirs
        )
    assert {n: v["lr"] for n, v in plan.values_at(6).items()} == {
        g["name"]: g["lr"] / 2 for g in optimizer.param_groups
    }


def test_names_stay_text():
    name = "[bold red]<img src=x>\x1b[2J"
    plan = OptimizerFactory(lr=1, groups={name: {}}).plan({name: nn.Linear(1, 1)})
    for text in (str(plan), plan.why(f"{name}.bias")):
        assert "[bold red]<img src=x>\\x1b[2J" in text and "\x1b" not in text
    assert "<img" not in plan._repr_html_() and "&lt;img src=x&gt;" in plan._repr_html_()


@pytest.mark.parametrize("with_closure", [False, True])
def test_the_monitors_figures(with_closure):
    model = box(w=(4,), idle=(1,), late=(1,))
    optimizer, _ = build(model, optimizer="SGD", max_grad_norm=1, groups={"g": {"match": "w"}})
    monitor, samples = GroupMonitor(optimizer, every=3), []
    for step in range(4):
        optimizer.zero_grad()
        backward = (3 * model.w.sum() + (0 * model.late.sum() if step == 1 else 0)).backward
        optimizer.step(backward) if with_closure else (backward(), optimizer.step())
        samples.append(monitor.read())
    expected = {"lr/g": 0.1, "grad_norm/g": 6, "weight_norm/g": 2, "update_ratio/g": 0.05}
    assert {key: samples[0][key] for key in expected} == approx(expected, rel=1e-5)
    assert list(map(len, samples)) == [12, 0, 0, 13] and monitor.without_gradient() == ["idle", "late"]
    monitor.close()
    for _ in range(3):
        optimizer.step()
    assert monitor.read() == {}


def test_the_monitor_leaves_training_alone_and_runs_no_operator_between_samples():
    ours, theirs = Net(sparse=True), Net(sparse=True)
    watched, plain = (optim.SGD(model.parameters(), 0.1) for model in (ours, theirs))
    monitor = GroupMonitor(watched, every=100)
    assert_same_weights(train(ours, watched), train(theirs, plain))
    assert monitor.read()["grad_norm/group0"] > 0

    def operators(optimizer):
        with torch.profiler.profile() as profile:
            optimizer.step()
        return [event.name for event in profile.events()]

    assert operators(watched) == operators(plain)


def test_the_monitor_takes_parts():
    model = Net()
    parts = OptimizerFactory(lr=0.1, groups=MUON).per_group(model)
    monitor = GroupMonitor(parts)
    set_grads(model, 1)
    parts.step()
    assert monitor.read()["grad_norm/hidden"] == approx(128**0.5)
