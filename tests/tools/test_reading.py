"""`compare`, `describe` and `lint`."""

import copy
import json

import pytest
import pytorch_optimizer
import torch
import zoo
from helpers import MUON, NO_DECAY, Net, box, build, by_name, set_grads, train
from torch import nn, optim
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, compare, describe, infer_config, lint

FACTORY = {"optimizer": "AdamW", "lr": 0.01, "weight_decay": 0.1, "rules": NO_DECAY}


def split(model, is_spared, cls=optim.AdamW, **keys):
    sides = [[p for name, p in model.named_parameters() if is_spared(name, p) == side] for side in (False, True)]
    return cls([{"params": sides[0]}, {"params": sides[1], "weight_decay": 0, **keys}], lr=0.01, weight_decay=0.1)


def usual(model, **keys):
    return split(model, lambda name, p: p.ndim < 2, **keys)


def rows(*arguments):
    return [tuple(row) for row in compare(*arguments)]


def test_an_optimizer_a_plan_and_a_factory_are_the_same_at_any_step():
    model, factory = Net(), OptimizerFactory(**FACTORY, schedule={"type": "cosine", "warmup": "10%"})
    old, ours = usual(model), factory(model, total_steps=100)
    train(model, old, lr_scheduler.OneCycleLR(old, 0.01, 20))
    train(model, *ours)
    sides = [old, factory, factory.plan(model, total_steps=100), ours[0], [old], describe(model, old)]
    assert [compare(model, sides[0], other) for other in sides] == [[]] * 6
    assert [compare(model, factory, other) for other in sides[:4]] == [[]] * 4


def test_each_kind_of_difference():
    model = box(a=(2, 2), b=(2,))
    one = optim.Adam(model.parameters(), 0.1)
    other = optim.Adam([{"params": [model.b], "betas": (0.5, 0.9), "lr": 0.2}, {"params": [model.a]}], 0.1)
    assert rows(model, one, other) == [("b", "lr", 0.1, 0.2), ("b", "betas", (0.9, 0.999), (0.5, 0.9))]
    assert rows(model, one, optim.Adam([model.a], 0.1)) == [("b", "frozen", False, True)]
    assert rows(model, one, [one, optim.Adam([model.b], 0.1)]) == [("b", "times listed", 1, 2)]
    assert rows(model, optim.SGD([model.a], 0.1), optim.Adam([model.a], 0.1)) == [("a", "optimizer", "SGD", "Adam")]
    assert rows(box(a=model.a), one, optim.Adam([model.a], 0.1)) == [("group0[1]", "frozen", False, True)]
    assert rows(model, one, optim.Adam(model.parameters(), torch.tensor(0.1), fused=True)) == []
    with pytest.raises(TypeError, match="Expected an optimizer"):
        compare(model, one, {"lr": 0.1})


def test_schedules_and_clipping_count_between_two_of_ours_and_nothing_is_frozen():
    model, rules = box(a=(1,), b=(1,)), {"still": {"match": "b", "frozen": True}}
    first = OptimizerFactory(lr=1, rules=rules, schedule="cosine")
    second = OptimizerFactory(lr=1, rules=rules, schedule={"type": "linear", "warmup": 0}, max_grad_norm=1)
    assert rows(model, first, second) == [
        ("a", "schedule", "cosine", "linear(warmup=0)"),
        ("a", "max_grad_norm", None, 1),
    ]
    assert model.b.requires_grad


def test_describe_shows_what_a_plan_does():
    model = Net()
    model.embed.requires_grad_(False)
    groups = [{"params": model.blocks.parameters(), "name": "body", "lr_scale": 0.5}, {"params": [model.head.weight]}]
    plan = describe(model, optim.SGD(groups, 0.1, momentum=0.9))
    tensors = json.loads(json.dumps(plan.to_dict()))["tensors"]
    assert [tensors[name]["lr"] for name in ("embed.weight", "blocks.0.fc.bias", "head.weight")] == [None, 0.05, 0.1]
    assert "body 8 176 SGD 0.05 0" in " ".join(str(plan).split()) and "momentum=0.9" in str(plan)
    assert "lr: 0.1, from param_groups[1].lr" in plan.why("head.weight")
    assert "no optimizer has it" in plan.why("head.bias") and "head.bias is trainable but" in str(plan)
    assert plan.values_at(0)["body"] == {"lr": 0.05, "weight_decay": 0, "momentum": 0.9}


def test_describe_reads_wrappers_ties_and_our_own():
    model = zoo.gpt2()
    wrapped = describe(model, pytorch_optimizer.SAM(model.parameters(), optim.SGD, rho=0.2, lr=0.1)).to_dict()
    assert wrapped["tensors"]["transformer.wte.weight"]["tied"] == ["lm_head.weight"]
    assert wrapped["torch_groups"]["group0"]["options"].items() >= {("rho", 0.2), ("base_optimizer", "SGD")}
    factory = OptimizerFactory(**FACTORY, groups=MUON, schedule={"type": "linear", "warmup": 3}, total_steps=9)
    keys = ("torch_group", "optimizer", "lr", "weight_decay")
    planned, found = (
        {name: [tensor[key] for key in keys] for name, tensor in plan.to_dict()["tensors"].items()}
        for plan in (factory.plan(model), describe(model, factory(model)[0]))
    )
    assert planned == found


def found(model, optimizer):
    return sorted((finding.kind, finding.name) for finding in lint(model, optimizer))


@pytest.mark.parametrize("make", [Net, zoo.gpt2, zoo.llama, zoo.resnet, zoo.bert, zoo.lora_llama])
def test_sound_optimizers_have_no_findings(make):
    model = make()
    head = next(name for name, _ in reversed(list(model.named_children())))
    for optimizer in (
        optim.AdamW(model.parameters()),
        usual(model, name="spared", is_last_layer=True, lr_multiplier=2, initial_momentum=1, tag=3),
        split(model, lambda name, p: name.endswith("bias")),
        split(model, lambda name, p: name.startswith(f"{head}.")),
        build(model, **FACTORY, groups={"hidden": {**MUON["hidden"], "optional": True}})[0],
    ):
        assert lint(model, optimizer) == []


def test_tensors_that_should_have_been_spared():
    model = Net()
    missed = split(model, lambda name, p: p.ndim < 2 and name not in ("blocks.1.norm.weight", "head.bias"))
    assert found(model, missed) == [("decayed", "blocks.1.norm.weight"), ("decayed", "head.bias")]
    model.no_weight_decay = lambda: {"embed.weight"}
    model.head.weight._no_weight_decay = True
    assert found(model, usual(model)) == [("declared", "embed.weight"), ("declared", "head.weight")]
    assert found(model, optim.Adam(model.blocks.parameters())) == [
        ("missing", name) for name in ("embed.weight", "head.bias", "head.weight")
    ]


@pytest.mark.parametrize("cls", [optim.AdamW, pytorch_optimizer.Lion])
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("weight_decy", "weight_decay"),
        ("weight_decay_rate", "weight_decay"),
        ("learning_rate", "lr"),
        ("beta", "betas"),
        ("LR", "lr"),
    ],
)
def test_a_misspelt_key(cls, key, meant):
    model = Net()
    (finding,) = lint(model, usual(model, cls=cls, **{key: 0.0}))
    assert finding.kind == "misspelt" and f'"{key}"' in finding.message and f'Rename it to "{meant}"' in finding.message


def test_an_lr_scale_that_nothing_applies():
    model = Net()
    optimizer = usual(model, lr_scale=0.5)
    assert found(model, optimizer) == [("lr_scale", "group1")]
    lr_scheduler.LinearLR(optimizer)
    assert found(model, optimizer) == [("lr_scale", "group1")]
    for lr in (0.0, 0.003):
        for group in optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
        assert found(model, optimizer) == []


def test_an_embedding_or_a_head_on_muon():
    model = Net()
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    expected = [("muon", "embed.weight"), ("muon", "head.weight")]
    assert found(model, [optim.Muon(matrices), optim.AdamW(vectors)]) == expected
    groups = [{"params": matrices[1:-1], "use_muon": True}, {"params": [*vectors, *matrices[::3]], "use_muon": False}]
    assert found(model, pytorch_optimizer.Muon(groups)) == []


@pytest.mark.parametrize("lr", [1e-5, 1e-2])
def test_updates_that_round_away_are_found_where_a_real_step_loses_them(lr):
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False).bfloat16()
    findings, before = (
        lint(model, optimizer := optim.AdamW(model.parameters(), lr, weight_decay=0)),
        copy.deepcopy(model),
    )
    set_grads(model, 1)
    optimizer.step()
    unchanged = float((model.weight == before.weight).float().mean())
    assert [finding.kind for finding in findings] == ["rounding"] * (unchanged > 0.5) == ["rounding"] * (lr < 1e-3)
    assert all(abs(int(f.message.split("%")[0][-3:]) - 100 * unchanged) < 2 for f in findings)
    for subject in (model, copy.deepcopy(model).to("meta")):
        assert len(lint(subject, optim.AdamW(subject.parameters(), lr))) == len(findings)
    assert lint(model, pytorch_optimizer.StableAdamW(model.parameters(), lr, kahan_sum=True)) == []


class Counting(torch.optim.Optimizer):
    """Its state has a key of the same name as an option, and it counts its steps in its groups."""

    def __init__(self, params, lr=0.1, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                self.state[param]["momentum"] = group["momentum"] * self.state[param].get("momentum", 0) + param.grad


def test_a_groups_option_is_read_after_a_step_and_its_count_is_not():
    model = box(a=(1,), b=(2,))
    old = Counting([{"params": [model.a]}, {"params": [model.b], "momentum": 0.5}])
    set_grads(model, 1)
    old.step()
    assert compare(model, old, Counting(model.parameters())) == [("b", "momentum", 0.5, 0.9)]
    assert by_name(OptimizerFactory.from_config(infer_config(model, old))(model)[0], "momentum") == {"a": 0.9, "b": 0.5}


ONE_KEY = [
    {"max_grad_norm": 2},
    {"max_grad_norm": {"each": 1}},
    {"on_nonfinite": "skip"},
    {"on_nonfinite": False},
    {"schedule": "linear"},
    {"weight_decay_schedule": "linear"},
    {"momentum_schedule": "linear"},
    {"option_schedules": {"eps": "linear"}},
    {"precision": "master"},
    *({"groups": {"norm": {"match": "1", **own}}} for own in ({"max_grad_norm": 1}, {"frozen_stats": True})),
    *({"groups": {"norm": {"match": "1", key: 2}}} for key in ("frozen_until", "frozen_after", "update_every")),
    {"groups": {"norm": {"match": "1", "rows": "0:1"}}},
]


@pytest.mark.parametrize("key", ONE_KEY, ids=str)
def test_each_key_shows_in_compare_and_diff_and_survives_infer_config(key):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    base = {"lr": 0.1, "weight_decay": 0.1, "max_grad_norm": 1, "groups": {"norm": {"match": "1"}}}
    before, after = (OptimizerFactory(**own).plan(model, total_steps=10) for own in (base, {**base, **key}))
    assert compare(model, before, after)
    config = infer_config(model, *after.build(model))
    assert config.items() >= {**base, **key}.items()
    assert compare(model, after, OptimizerFactory.from_config(config).plan(model)) == []


def test_infer_config_drops_no_key_of_an_optimizer_of_ours_that_was_edited():
    model = box(a=(1,))
    optimizer, _ = OptimizerFactory(lr=0.1, max_grad_norm=1, on_nonfinite="skip")(model)
    optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(ValueError, match=r"max_grad_norm 1.0 -> None\n.*on_nonfinite skip -> None"):
        infer_config(model, optimizer)


def test_lint_calls_no_hook_of_the_users():
    model, seen = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2)), []
    for param in model.parameters():
        param.register_hook(seen.append)
    assert "masked" not in [found.kind for found in lint(model, torch.optim.AdamW(model.parameters()))] and not seen
