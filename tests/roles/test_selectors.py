import re

import pytest
import torch
import zoo
from helpers import MUON, NO_DECAY, Net, box, build, by_name, problem, selected, set_grads, values
from torch import nn


def test_globs_respect_the_parts_of_a_name():
    model = box(bias=(1,), blocks=nn.Sequential(*(box(bias=(1,), unbias=(1,)) for _ in range(11))))
    assert selected(model, "blocks.1") == {"blocks.1.bias", "blocks.1.unbias"}
    assert selected(model, "*.bias") == {"bias", *(f"blocks.{index}.bias" for index in range(11))}
    assert selected(model, ["bias", "b*10.un*"]) == {"bias", "blocks.10.unbias"}
    assert selected(model, "blocks.[2-3].b?as") == {"blocks.2.bias", "blocks.3.bias"}
    assert selected(nn.Sequential(box(w=(1,)), box(w=(1,))), 1) == {"1.w"}


def test_entries_of_a_mapping_must_all_hold():
    model = Net()
    model.head.weight.special = True
    assert selected(model, {"regex": r"\d\.fc", "ndim": 2}) == {"blocks.0.fc.weight", "blocks.1.fc.weight"}
    assert selected(model, {"type": "Block", "name": "*.1.*", "role": "bias"}) == {
        "blocks.1.norm.bias",
        "blocks.1.fc.bias",
    }
    assert selected(model, {"type": ["torch.nn.Embedding", nn.LayerNorm], "ndim": [2]}) == {"embed.weight"}
    assert selected(model, nn.Embedding) == selected(model, re.compile("^emb")) == {"embed.weight"}
    assert selected(model, {"attr": "special"}) == {"head.weight"}
    assert selected(model, lambda name, tensor: tensor.shape == (10,)) == {"head.bias"}
    assert selected(model, "head", exclude={"role": "bias"}) == {"head.weight"}


def test_norms_are_told_by_class_and_never_by_spelling():
    norms = {name: nn.LayerNorm(4) for name in ("LayerNorm", "layer_norm", "ln_f")}
    model = box(
        **norms,
        seq=nn.Sequential(nn.ReLU(), nn.LayerNorm(4)),
        norm_proj=nn.Linear(4, 4),
        bias_net=nn.Linear(4, 4),
        home_made=box(weight=(4,)),
        wide=nn.LayerNorm((2, 4)),
    )
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    optimizer, _ = build(model, optimizer="AdamW", weight_decay=0.5, rules=NO_DECAY)
    set_grads(model, 0)
    optimizer.step()
    for name, parameter in model.named_parameters():
        expected = 0.95 if name in ("norm_proj.weight", "bias_net.weight") else 1.0
        torch.testing.assert_close(parameter.detach(), torch.full_like(parameter, expected))


@pytest.mark.parametrize(
    ("name", "base", "is_norm"),
    [
        *((name, nn.Module, True) for name in ("LlamaRMSNorm", "LayerNorm2d", "MambaRMSNormGated", "ConvNextV2GRN")),
        *((name, nn.Module, False) for name in ("NormHead", "LinearNorm", "NormalPrior", "PreNormAttention")),
        ("Anything", nn.GroupNorm, True),
        ("WeightNorm1d", nn.Conv1d, False),
        ("MyNorm", nn.Linear, False),
    ],
)
def test_which_classes_are_norms(name, base, is_norm):
    module = type(name, (base,), {"__init__": nn.Module.__init__})()
    module.weight = nn.Parameter(torch.ones(2, 2))
    assert selected(module, {"role": "norm"}) == ({"weight"} if is_norm else set())


def test_biases():
    model = box(attn=nn.MultiheadAttention(2, 1, add_bias_kv=True), rnn=nn.RNN(1, 1), unbiased=(1,), bias_table=(2, 2))
    expected = {
        "attn.in_proj_bias",
        "attn.out_proj.bias",
        "attn.bias_k",
        "attn.bias_v",
        "rnn.bias_ih_l0",
        "rnn.bias_hh_l0",
    }
    assert selected(model, {"role": "bias"}) == expected


def test_the_head():
    assert selected(zoo.gpt2(), {"role": "head"}) == {"transformer.wte.weight"}
    assert selected(box(lm=zoo.llama()), {"role": "head"}) == {"lm.lm_head.weight"}
    assert selected(zoo.bert(), {"role": "head"}) == {"classifier.weight", "classifier.bias"}
    assert selected(zoo.llama().model, {"role": "head"}) == set()
    assert selected(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), {"role": "head"}) == {
        "2.weight",
        "2.bias",
    }


def test_hidden_is_what_muon_can_take():
    model = box(
        {"head": "head"},
        embed=nn.Embedding(4, 4),
        conv=nn.Conv2d(3, 4, 3),
        hidden=nn.Linear(4, 4),
        norm=nn.LayerNorm(4),
        head=nn.Linear(4, 4),
    )
    assert selected(model, {"role": "hidden"}) == {"hidden.weight"}
    text = problem(model, groups={"hidden": {**MUON["hidden"], "match": ["hidden.weight", "conv.weight"]}})
    assert "groups.hidden.optimizer: Muon" in text and "conv.weight (4, 3, 3, 3)" in text


def test_a_model_declares_what_takes_no_decay():
    class Declaring(nn.Module):
        def no_weight_decay(self):
            return {"token", "absent"}

        def no_weight_decay_keywords(self):
            return {"table"}

    inner = Declaring()
    for name in ("token", "token_mixer", "my_table", "tagged"):
        setattr(inner, name, nn.Parameter(torch.ones(2, 2)))
    inner.tagged._no_weight_decay = True
    model = box(inner=inner, token=(2, 2), table=(2, 2))
    assert selected(model, {"role": "no_decay"}) == {"inner.token", "inner.my_table", "inner.tagged"}
    inner.no_weight_decay = lambda: ["token_mixer"]
    assert selected(model, {"role": "no_decay"}) == {"inner.token_mixer", "inner.my_table", "inner.tagged"}


def test_an_lr_setting_does_not_cancel_no_decay():
    model = box(backbone=box(fc=nn.Linear(2, 2), norm=nn.LayerNorm(2)), head=nn.Linear(2, 2))
    groups = {"backbone": {"match": "backbone", "lr_mult": 0.1}}
    optimizer, _ = build(model, lr=0.01, weight_decay=0.1, groups=groups, rules=NO_DECAY)
    found = [
        (group["name"], group["lr"], group["weight_decay"], len(group["params"])) for group in optimizer.param_groups
    ]
    assert found == [
        ("default", 0.01, 0.1, 1),
        ("default/no_decay", 0.01, 0, 1),
        ("backbone", 0.001, 0.1, 1),
        ("backbone/no_decay", 0.001, 0, 3),
    ]


def test_a_function_as_multiplier_splits_a_group_only_as_far_as_it_must():
    model = box(a=(1,), b=(2,), c=(1,))
    optimizer, _ = build(model, groups={"default": {"lr_mult": lambda name, tensor: tensor.numel()}})
    assert [(g["name"], g["lr"], g["param_names"]) for g in optimizer.param_groups] == [
        ("default", 0.1, ["a", "c"]),
        ("default/2", 0.2, ["b"]),
    ]
    assert "groups.default.lr_mult: for a, found -1" in problem(model, groups={"default": {"lr_mult": lambda *_: -1}})


def test_freezing_and_any_true_wins():
    model = Net().requires_grad_(False)
    rules = {"keep": {"match": "*.bias", "frozen": True}, "thaw": {"match": "head", "frozen": False}}
    assert list(by_name(build(model, rules=rules)[0], "lr")) == ["head.weight"]
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == ["head.weight"]


def test_a_build_that_fails_freezes_nothing():
    model = Net()
    problem(
        model, optimizer="LBFGS", groups={"head": {"match": "head"}}, rules={"r": {"match": "embed", "frozen": True}}
    )
    assert model.embed.weight.requires_grad


def test_a_group_that_arrives_frozen_gets_a_warning():
    model = Net()
    model.head.requires_grad_(False)
    with pytest.warns(UserWarning, match="groups.head: all its parameters are frozen"):
        build(model, groups={"head": {"match": "head"}})


@pytest.mark.parametrize(
    ("selector", "text"),
    [
        ({"match": ["head", "blokcs"]}, 'rules.r.match: "blokcs" matches no parameter. Did you mean "blocks"?'),
        ({"match": "bias"}, 'Did you mean "*.bias"?'),
        ({"match": {"type": "Layernorm"}}, 'Did you mean "LayerNorm"?'),
        ({"match": {"regex": "^fc"}}, "rules.r.match.regex: regex ^fc matches no parameter"),
        ({"match": "*", "exclude": {"attr": "x"}}, "rules.r.exclude.attr: attr x matches no parameter"),
        ({}, "rules.r: has no match, and no annotation names it"),
    ],
)
def test_what_matches_nothing_is_an_error_unless_optional(selector, text):
    assert text in problem(Net(), rules={"r": {**selector, "lr_mult": 2}})
    assert values(Net(), "lr", rules={"r": {**selector, "lr_mult": 1, "optional": True}})["head.bias"] == 0.1


def test_no_decay_spares_stacked_biases_gains_that_broadcast_and_state_matrices():
    experts = box(up=(3, 4, 8), up_bias=(3, 8))
    model = box(experts=experts, gate_bias=(1, 8, 1, 1), scale=(1, 1, 96), A_log=(8, 4), value=nn.Linear(8, 1, False))
    model.position_bias, model.scale_table = nn.Parameter(torch.ones(5, 7)), nn.Parameter(torch.ones(6, 8))
    assert selected(model, {"role": "bias"}) == {"experts.up_bias", "gate_bias"}
    assert selected(model, {"role": "no_decay"}) == {"experts.up_bias", "gate_bias", "scale", "A_log"}
