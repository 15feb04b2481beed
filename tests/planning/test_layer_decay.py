import copy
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


@pytest.mark.parametrize("block", [lambda: Block(2), lambda: nn.Linear(2, 2)])
@pytest.mark.parametrize("frozen_copy", [False, True])
def test_tokens_count_as_the_stem(block, frozen_copy):
    model = box(
        cls_token=(1,),
        reg_token=(1,),
        patch=nn.Linear(3, 2),
        blocks=nn.Sequential(block(), block()),
        head=nn.Linear(2, 5),
    )
    if frozen_copy:
        model.teacher = copy.deepcopy(model).requires_grad_(False)
    expected = {
        "cls_token": 0.001,
        "reg_token": 0.001,
        "patch": 0.001,
        "blocks.0": 0.002,
        "blocks.1": 0.004,
        "head": 0.008,
    }
    found = values(model, "lr", lr=0.008, rules={"depth": {"layer_decay": 0.5}})
    assert len(found) == sum(parameter.requires_grad for parameter in model.parameters())
    for name, lr in found.items():
        assert [lr] == [value for start, value in expected.items() if name.startswith(start)]


def test_between_blocks_is_the_next_block_and_groups_are_named_by_depth():
    model = box(a=Block(2), down=nn.Linear(2, 2), b=Block(2), last=box(w=(1,)))
    optimizer, _ = build(model, lr=1, rules={"depth": {"layer_decay": 0.5, "layers": ["a", "b"]}, **NO_DECAY})
    assert {group["name"]: (group["lr"], len(group["params"])) for group in optimizer.param_groups} == {
        "default/layer1": (0.25, 1),
        "default/layer2": (0.5, 2),
        "default/no_decay/layer1": (0.25, 3),
        "default/no_decay/layer2": (0.5, 4),
        "default/no_decay/layer3": (1, 1),
    }


def test_blocks_are_counted_through_stages():
    assert blocks_of(zoo.resnet((2, 1))) == [f"resnet.encoder.stages.{s}.layers.{b}" for s, b in ("00", "01", "10")]
    swin = hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 1]))
    assert blocks_of(swin) == [f"encoder.layers.{s}.blocks.{b}" for s in "01" for b in "01"]
    convnext = hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 2]))
    assert blocks_of(convnext) == [f"encoder.stages.{s}.layers.{b}" for s, b in ("00", "10", "11")]
    numbered = box(conv1=nn.Conv2d(1, 1, 1), layer1=nn.Sequential(Block(2), Block(2)), layer2=nn.Sequential(Block(4)))
    assert blocks_of(numbered) == ["layer1.0", "layer1.1", "layer2.0"]


def test_lists_inside_a_block_are_no_stages():
    def moe():
        return box(norm=nn.LayerNorm(2), experts=nn.ModuleList(Block(2) for _ in range(4)))

    assert blocks_of(box(layers=nn.ModuleList([Block(2), moe(), moe()]))) == ["layers.0", "layers.1", "layers.2"]
    assert blocks_of(box(layers=nn.ModuleList([moe()]))) == ["layers.0"]
    assert blocks_of(nn.Sequential(nn.Embedding(2, 2), Block(2), nn.Dropout(), Block(2), nn.Linear(2, 2))) == ["1", "3"]


@pytest.mark.parametrize("in_a_list", [False, True])
def test_several_stacks_are_listed_and_not_guessed(in_a_list):
    model = box(towers=nn.ModuleList([Net(), Net()]) if in_a_list else nn.ModuleDict({"a": Net(), "b": Net()}))
    first, second = ("towers.0", "towers.1") if in_a_list else ("towers.a", "towers.b")
    text = problem(model, rules={"depth": {"layer_decay": 0.5}})
    assert f'"{first}.blocks.*" (2 blocks), "{second}.blocks.*" (2 blocks). Set rules.depth.layers' in text
    assert (
        blocks_of(model, match=second)
        == blocks_of(model, match=second, layers="*.blocks.*")
        == [f"{second}.blocks.{i}" for i in "01"]
    )


def test_annotations_can_name_the_rule():
    model = box({"b": "depth"}, a=Net(), b=Net())
    found = values(model, "lr", lr=1, rules={"depth": {"layer_decay": 0.5}})
    assert (found["a.embed.weight"], found["b.embed.weight"]) == (1, 0.125)


def test_mistakes_in_layers():
    assert "no stack of repeated blocks" in problem(nn.Linear(1, 1), rules={"d": {"layer_decay": 0.5}})
    assert 'Did you mean "blocks.*"?' in problem(Net(), rules={"d": {"layer_decay": 0.5, "layers": "block.*"}})
    with pytest.raises(ValueError, match=r'one block of a whole list. Did you mean "blocks.\*"'):
        blocks_of(Net(), layers="blocks")


def test_a_slice_of_all_transformers_architectures(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    from architectures import sweep

    results = list(sweep(every=12))
    assert len(results) > 40
    assert {result.name: result.faults for result in results if result.faults} == {}
    assert sum(bool(result.blocks) for result in results) > len(results) / 2
    assert any(result.trainer_decays for result in results)  # so the check of norms can fail
