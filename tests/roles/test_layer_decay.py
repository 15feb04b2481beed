import sys

import pytest
import transformers as hf
import zoo
from helpers import NO_DECAY, ROOT, Block, Net, box, build, problem, values
from torch import nn

from paramgroups import OptimizerFactory


def blocks_of(model, **rule):
    plan = OptimizerFactory(lr=1, rules={"depth": {"layer_decay": 0.5, **rule}}).plan(model)
    return list(plan.to_dict()["layer_decay"]["depth"])


def test_a_model_without_a_pass_needs_each_part_placed():
    model = box(token=(1,), table=nn.Embedding(2, 2), a=Block(2), down=nn.Linear(2, 2), b=Block(2), last=box(w=(1,)))
    text = problem(model, rules={"depth": {"layer_decay": 0.5, "layers": ["a", "b"]}})
    assert "as it has no forward method: token, down, last." in text
    assert 'rules.depth.layers: {before: [NAME], blocks: ["a", "b"], after: [NAME]}' in text

    layers = {"before": "token", "blocks": ["a", ["down", "b"]], "after": "last"}
    optimizer, _ = build(model, lr=1, rules={"depth": {"layer_decay": 0.5, "layers": layers}, **NO_DECAY})
    assert {group["name"]: (group["lr"], len(group["params"])) for group in optimizer.param_groups} == {
        "default/layer0": (0.125, 1),
        "default/layer1": (0.25, 1),
        "default/layer2": (0.5, 2),
        "default/no_decay/layer0": (0.125, 1),
        "default/no_decay/layer1": (0.25, 3),
        "default/no_decay/layer2": (0.5, 4),
        "default/no_decay/layer3": (1, 1),
    }


def test_roles_and_exclude_place_tensors_too():
    model = box(token=(1,), a=Block(2), b=Block(2), norm=nn.LayerNorm(2), out=nn.Linear(2, 2))
    rule = {"layer_decay": 0.5, "layers": ["a", "b"], "exclude": "norm"}
    found = values(model, "lr", lr=1, roles={"embedding": "token", "head": "out"}, rules={"depth": rule})
    assert [found[name] for name in ("token", "a.fc.bias", "norm.bias", "out.bias")] == [0.125, 0.25, 1, 1]


def test_blocks_are_counted_through_stages():
    assert blocks_of(zoo.resnet((2, 1))) == [f"resnet.encoder.stages.{s}.layers.{b}" for s, b in ("00", "01", "10")]
    swin = hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 1]))
    assert blocks_of(swin) == [f"encoder.layers.{s}.blocks.{b}" for s in "01" for b in "01"]
    convnext = hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 2]))
    assert blocks_of(convnext) == [f"encoder.stages.{s}.layers.{b}" for s, b in ("00", "10", "11")]
    assert blocks_of(nn.Sequential(nn.Embedding(2, 2), Block(2), nn.Dropout(), Block(2), nn.Linear(2, 2))) == ["1", "3"]


@pytest.mark.parametrize("in_a_list", [False, True])
def test_each_of_several_models_can_have_a_pass_of_its_own(in_a_list):
    model = box(towers=nn.ModuleList([Net(), Net()]) if in_a_list else nn.ModuleDict({"a": Net(), "b": Net()}))
    first, second = ("towers.0", "towers.1") if in_a_list else ("towers.a", "towers.b")
    assert f'"{first}.blocks.*" (2), "{second}.blocks.*" (2)' in problem(model, rules={"depth": {"layer_decay": 0.5}})
    expected = [f"{second}.blocks.{i}" for i in "01"]
    assert blocks_of(model, match=second) == blocks_of(model, match=second, layers="*.blocks.*") == expected


def test_annotations_can_name_the_rule():
    model = box({"b": "depth"}, a=Net(), b=Net())
    found = values(model, "lr", lr=1, rules={"depth": {"layer_decay": 0.5}})
    assert (found["a.embed.weight"], found["b.embed.weight"]) == (1, 0.125)


def test_mistakes_in_layers():
    assert "shows no blocks" in problem(nn.Linear(1, 1), rules={"d": {"layer_decay": 0.5}})
    assert 'Did you mean "blocks.*"?' in problem(Net(), rules={"d": {"layer_decay": 0.5, "layers": "block.*"}})
    with pytest.raises(ValueError, match=r'one block of a whole list. Did you mean "blocks.\*"'):
        blocks_of(Net(), layers="blocks")
    text = problem(Net(), rules={"d": {"layer_decay": 0.5, "layers": {"blocks": "blocks.*", "after": "haed"}}})
    assert 'rules.d.layers.after: "haed" matches no parameter. Did you mean "head"?' in text
    assert 'layers.befor: unknown key of layers. Did you mean "before"' in problem(
        rules={"d": {"layer_decay": 0.5, "layers": {"befor": "a"}}}
    )


def test_a_slice_of_all_transformers_architectures(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    from architectures import sweep

    results = list(sweep(every=12))
    assert len(results) > 40
    assert {result.name: result.faults for result in results if result.faults} == {}
    assert any(result.trainer_decays for result in results)  # so the check of norms can fail
