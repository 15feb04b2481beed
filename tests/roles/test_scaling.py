"""Scaling laws. The entries of the data name the code that computed them."""

import io
import json
import pickle

import pytest
import torch
import transformers as hf
from helpers import DATA, Net, box, build, by_name, problem, selected, set_grads, values
from pytest import approx
from torch import nn
from transformers.pytorch_utils import Conv1D

from paramgroups import OptimizerFactory

RECIPES = json.loads((DATA / "scaled_recipes.json").read_text())
MUP = {"mup": {"match": {"grows": 2}, "lr_mult": {"of": "fan_in", "base": "base_shapes", "power": -1}}}


def mlp(width, inner):
    first = {"embed": nn.Embedding(10, width), "inlet": nn.Linear(3, width), "up": nn.Linear(width, inner)}
    return box(**first, down=nn.Linear(inner, width), norm=nn.LayerNorm(width), readout=nn.Linear(width, 10))


def nanochat():
    attention = box(**{name: nn.Linear(48, 48, False) for name in ("c_q", "c_k", "c_v", "c_proj")})
    block = box(attn=attention, mlp=box(c_fc=nn.Linear(48, 192, False), c_proj=nn.Linear(192, 48, False)))
    body = box(wte=nn.Embedding(32, 48), h=nn.ModuleList([block]))
    return box({"lm_head": "head"}, transformer=body, lm_head=nn.Linear(48, 32, False))


MODELS = {
    "completep": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=32, n_positions=8, n_embd=24, n_layer=2, n_head=2)
    ),
    "dinov2_head_in_epochs": lambda: box(mlp=nn.Linear(8, 4), last_layer=nn.Linear(4, 6, False)),
    "moonlight_shapes": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=40,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
        )
    ),
    "mup_sgd": lambda: mlp(32, 192),
    "nanochat": nanochat,
    "yolo_warmup": lambda: box(conv=nn.Conv2d(3, 4, 3, bias=False), bn=nn.BatchNorm2d(4), detect=nn.Conv2d(4, 6, 1)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_tensor_gets_the_peers_values(name):
    model, recipe = MODELS[name](), RECIPES[name]
    assert {name for _, _, names in recipe["values"] for name in names} == dict(model.named_parameters()).keys()
    for step, expected, names in recipe["values"]:
        optimizer, _ = OptimizerFactory(**recipe["config"])(model, start_step=step)
        group_of = {name: group for group in optimizer.param_groups for name in group["param_names"]}
        for group in map(group_of.get, names):
            for key, value in expected.items():
                found = group["betas"][0] if key == "beta1" else group[key]
                assert found == (value if isinstance(value, str) else approx(value, rel=1e-9, abs=1e-20)), (step, key)


def factors(model, multiplier, **settings):
    return values(model, "lr", lr=1, rules={"law": {"match": "*", "lr_mult": multiplier}}, **settings)


def test_fans_are_torchs_own():
    model = box(linear=(3, 5), conv=(4, 2, 3, 3), stacked=(8, 3, 5), table=nn.Embedding(7, 2))
    fans = {name: nn.init._calculate_fan_in_and_fan_out(tensor) for name, tensor in model.named_parameters()}
    model.vector, model.scalar, model.gpt = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(())), Conv1D(9, 2)
    fans |= {"vector": (1, 6), "scalar": (1, 1), "gpt.weight": (2, 9), "gpt.bias": (1, 9)}
    for of, pick in {"fan_in": lambda pair: pair[0], "fan_out": lambda pair: pair[1], "fan_max": max}.items():
        assert factors(model, {"of": of}) == {name: pick(pair) for name, pair in fans.items()}


def test_a_list_is_a_product_and_equal_factors_share_a_torch_group():
    product = [0.5, {"of": 16, "base": 4, "power": 0.5}, {"of": "fan_out", "base": "2"}, lambda name, tensor: 10]
    assert factors(box(a=(4,), b=(6,)), product) == {"a": 20, "b": 30}
    optimizer, _ = build(mlp(32, 64), rules=MUP, base_shapes=mlp(8, 16))
    assert [group["param_names"] for group in optimizer.param_groups][1:] == [["up.weight", "down.weight"]]


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: dict(model.named_children()),
        lambda model: {name: tensor.shape for name, tensor in model.named_parameters()},
        lambda model: {
            name: [None if size in (3, 10) else size for size in p.shape] for name, p in model.named_parameters()
        },
    ],
)
def test_the_forms_of_base_shapes_all_pickle_as_plain_data(form):
    torch.save(OptimizerFactory(lr=1, rules=MUP, base_shapes=form(mlp(8, 16))), file := io.BytesIO())
    file.seek(0)
    model = mlp(32, 128)
    plan = pickle.loads(pickle.dumps(torch.load(file, weights_only=True).plan(model)))
    scaled = {name: lr for name, lr in by_name(plan.build(model)[0], "lr").items() if lr != 1}
    assert scaled == {"up.weight": 1 / 4, "down.weight": 1 / 8}
    assert "rules.mup.lr_mult: (fan_in 128 / base_shapes 16) ^ -1" in plan.why("down.weight")


def test_grows_counts_the_dimensions_that_differ():
    def chosen(match, model):
        rules = {"probe": {"match": match, "lr_mult": 2}}
        return {name for name, lr in values(model, "lr", lr=1, rules=rules, base_shapes=mlp(8, 16)).items() if lr == 2}

    assert chosen({"grows": 0}, mlp(32, 16)) == {"up.bias", "readout.bias"}
    assert chosen({"grows": [1, 2], "name": "up"}, mlp(32, 16)) == {"up.weight"}
    assert chosen({"grows": 2}, mlp(8, 16)) == set()  # the narrow model itself trains under the same config
    wider = mlp(32, 64)
    wider.extra = nn.Linear(2, 2)
    assert chosen({"grows": 2, "name": "up"}, wider) == {"up.weight"}
    assert "no shape for extra.weight, extra.bias" in problem(wider, rules=MUP, base_shapes=mlp(8, 16))
    assert selected(wider, "extra") == {"extra.weight", "extra.bias"}


def test_a_tied_tensor_needs_its_base_shape_under_one_name():
    model = box(embed=nn.Embedding(10, 8), head=nn.Linear(8, 10, False))
    model.head.weight = model.embed.weight
    law = {"of": "fan_in", "base": "base_shapes"}
    assert factors(model, law, base_shapes={"head.weight": [10, 2]}) == {"embed.weight": 4}


@pytest.mark.parametrize(
    ("multiplier", "text"),
    [
        ({"of": "fanin"}, "lr_mult.of: found 'fanin'. Did you mean \"fan_in\"?"),
        ({"base": 2}, "lr_mult.of: is missing"),
        ({"of": 2, "pow": 2}, 'Did you mean "power"?'),
        ({"of": 2, "base": 0}, "above 0"),
        ({"of": 2, "base": "base_shapes"}, "gives a fan"),
        ({"of": "fan_in", "base": "base_shapes"}, "base_shapes: is missing, and rules.law.lr_mult needs it"),
        ([2, {"of": -1}], "lr_mult.1.of"),
        ({"of": 1e300, "power": 9}, "too large"),
        ([], "Write a number"),
    ],
)
def test_bad_laws(multiplier, text):
    assert text in problem(Net(), rules={"law": {"match": "*", "lr_mult": multiplier}})


def test_base_shapes_that_do_not_fit():
    assert "of the same kind" in problem(box(a=(4, 4)), rules=MUP, base_shapes={"a": [2]})
    assert "as a list" in problem(rules=MUP, base_shapes={"a": {"weight": [2]}})
    assert "cannot be built" in problem(rules=MUP, base_shapes={"_target_": "torch.nn.Linear"})
    with pytest.warns(UserWarning, match="no parameter called b"):
        build(box(a=(4, 4)), rules=MUP, base_shapes={"a": [2, 2], "b": [2]})
    with pytest.warns(UserWarning, match="base_shapes: does nothing"):
        build(box(a=(4, 4)), base_shapes={"a": [2, 2]})
    build(nn.BatchNorm1d(4), rules=MUP, base_shapes=nn.BatchNorm1d(2).state_dict())  # its buffers are no mistake


def test_eps_mult_reaches_the_step_the_plan_and_a_resume():
    def run(factor):
        model = box(a=(1,), b=(1,))
        factory = OptimizerFactory(lr=1, optimizer={"eps": 0.5}, rules={"soft": {"match": "b", "eps_mult": factor}})
        optimizer, _ = factory(model)
        set_grads(model, 1)
        optimizer.step()
        return model, optimizer, factory.plan(model)

    model, optimizer, plan = run(6)
    assert [model.a.item(), model.b.item()] == approx([1 - 1 / 1.5, 1 - 1 / 4])
    assert plan.to_dict()["torch_groups"]["default/soft"]["options"]["eps"] == 3
    assert "eps: 3 = 0.5 (given above) x 6" in plan.why("b") and "eps=3.0" in str(plan)
    with pytest.warns(UserWarning, match="eps 3.0 -> 1.0"):
        run(2)[1].load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("optimizer", ["SGD", "Adafactor"])
def test_eps_mult_for_a_class_without_one_eps(optimizer):
    assert "no single eps" in problem(Net(), optimizer=optimizer, rules={"all": {"match": "*", "eps_mult": 2}})
