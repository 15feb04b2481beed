"""`example=`. Each model's names and order of declaration mislead, so the expected values come from its `forward`."""

import copy
import dataclasses
import json
import random
import re
import warnings

import numpy as np
import pytest
import torch
from helpers import Block, Net, batch, box, build
from torch import nn

from paramgroups import ConfigError, OptimizerFactory, ParamGroupsWarning, infer_config, lint

DEPTH = {"rules": {"depth": {"layer_decay": 0.5}}}


def plan_of(model, example, **settings):
    return OptimizerFactory(lr=1, **settings).plan(model, example=example)


def with_role(role, model, example, **settings):
    tensors = plan_of(model, example, groups={"chosen": {"match": {"role": role}}}, **settings).to_dict()["tensors"]
    return {name for name, tensor in tensors.items() if tensor["group"] == "chosen"}


def factors(model, example, **settings):
    tensors = plan_of(model, example, **(settings or DEPTH)).to_dict()["tensors"]
    return {name.removesuffix(".weight"): tensor["lr"] for name, tensor in tensors.items() if name.endswith("weight")}


def linears(*names):
    return box(**{name: nn.Linear(8, 8, bias=False) for name in names})


@dataclasses.dataclass
class Outputs:
    value: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: y,
        lambda y: {"a": [None, (y,)]},
        Outputs,
        lambda y: torch.distributions.Normal(y, 1),
        lambda y: y.square().mean(),
    ],
)
def test_the_head_is_what_gives_the_outputs_in_any_nesting(pack):
    model = linears("last", "classifier", "first")

    def example():
        return pack(model.last(model.classifier(model.first(torch.randn(2, 8)))))

    assert with_role("head", model, example) == {"last.weight"}
    assert with_role("hidden", model, example) == {"classifier.weight", "first.weight"}


@pytest.mark.parametrize("way", ["meta", "frozen", "no_grad", "inference_mode"])
def test_it_needs_no_values_and_no_gradients(way):
    with torch.device("meta" if way == "meta" else "cpu"):
        model, x = linears("last", "head", "first"), torch.ones(2, 8)
    model.head.requires_grad_(way != "frozen")
    with getattr(torch, way, torch.enable_grad)():
        assert with_role("head", model, lambda: model.last(model.head(model.first(x)))) == {"last.weight"}


def test_a_vae_has_its_head_in_the_decoder():
    model = linears("encoder", "fc_mu", "fc_var", "decoder")

    def example():
        hidden = model.encoder(torch.ones(2, 8))
        return model.decoder(model.fc_mu(hidden) + model.fc_var(hidden).exp() * torch.randn(2, 8))

    assert with_role("head", model, example) == {"decoder.weight"}


def test_a_table_of_relative_positions_is_not_hidden_although_it_multiplies():
    model = box(a=nn.Linear(8, 8, bias=False), matrix=(5, 8), b=nn.Linear(3, 3, bias=False))

    def example():
        return model.b(model.a(torch.ones(2, 8)) @ model.matrix[torch.tensor([0, 1, 4])].T)

    assert with_role("hidden", model, example) == {"a.weight"}


def test_a_tensor_that_is_not_reached_keeps_its_guess_and_the_plan_says_so():
    model = Net()

    def example():
        return model.blocks(model.embed(batch(0)))

    assert {"head.weight", "head.bias"} <= with_role("head", model, example)
    text = " ".join(str(plan_of(model, example, groups={"top": {"match": {"role": "head"}}})).split())
    assert "reach" in text and "head" in text


def test_the_config_outranks_the_pass():
    model = linears("a", "b")
    assert with_role("head", model, lambda: model.b(model.a(torch.ones(1, 8))), roles={"head": "a"}) == {"a.weight"}


def test_depth_follows_the_data_and_not_the_declaration():
    model = box(
        norm=nn.LayerNorm(8),
        blocks=nn.ModuleList(Block(8) for _ in range(3)),
        out=nn.Linear(8, 8),
        entry=nn.Linear(8, 8),
    )

    def example():
        x = model.entry(torch.randn(2, 8))
        for block in reversed(model.blocks):
            x = block(x)
        return model.out(model.norm(x))

    found = factors(model, example)
    assert [found[name] for name in ("entry", "blocks.2.fc", "blocks.1.fc", "blocks.0.fc", "norm", "out")] == [
        *(1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1)
    ]


def test_a_u_net_needs_no_rules():
    down, up = (nn.ModuleList(Block(8) for _ in range(2)) for _ in range(2))
    model = box(
        down=down,
        up=up,
        middle=box(fc=nn.Linear(8, 8), back=nn.Linear(8, 8)),
        stem=nn.Linear(3, 8),
        out=nn.Linear(8, 3),
    )

    def example():
        first = down[0](model.stem(torch.randn(2, 3)))
        second = down[1](first)
        return model.out(up[1](up[0](model.middle.back(model.middle.fc(second)) + second) + first))

    found = factors(model, example)
    order = ["stem", "down.0.fc", "down.1.fc", "middle.fc", "up.0.fc", "up.1.fc", "out"]
    assert [found[name] for name in order] == [0.5**power for power in range(6, -1, -1)]


def test_two_towers_each_count_back_from_their_own_end():
    def tower(depth):
        return nn.Sequential(nn.Linear(3, 8), nn.Sequential(*(Block(8) for _ in range(depth))))

    model = box(text=tower(2), vision=tower(4))
    found = factors(model, lambda: model.text(torch.randn(2, 3)) @ model.vision(torch.randn(2, 3)).T)
    assert [found[f"text.1.{index}.fc"] for index in range(2)] == [1 / 4, 1 / 2]
    assert [found[f"vision.1.{index}.fc"] for index in range(4)] == [1 / 16, 1 / 8, 1 / 4, 1 / 2]
    assert (found["text.0"], found["vision.0"]) == (1 / 8, 1 / 32)


def test_the_printed_roles_and_layers_give_the_same_plan_without_the_example():
    model = box(blocks=nn.ModuleList(Block(8) for _ in range(3)), b=nn.Linear(8, 8), classifier=nn.Linear(8, 8))

    def example():
        return model.b(model.classifier(model.blocks[0](model.blocks[1](model.blocks[2](torch.randn(2, 8))))))

    settings = {"groups": {"top": {"match": {"role": "head"}, "lr": 3}}, **DEPTH}
    plan = plan_of(model, example, **settings)
    (note,) = [note for note in plan.to_dict()["notes"] if "without the example" in note]
    keys = {key: json.loads(value) for key, value in re.findall(r"([\w.]+): (\[.*?\])", note)}
    pasted = {"roles": {"head": keys["roles.head"]}}
    pasted["rules"] = {"depth": {"layer_decay": 0.5, "layers": keys["rules.depth.layers"]}}
    assert factors(model, None, **{**settings, **pasted}) == factors(model, example, **settings)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.out = nn.Embedding(4, 8, max_norm=0.1), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, fails):
        self.seen = self.seen + 1
        y = self.out(nn.functional.dropout(self.norm(self.table(torch.arange(4))))) * random.random() * np.random.rand()
        if fails:
            raise KeyError("the user's own")
        return y


@pytest.mark.parametrize("fails", [False, True])
def test_weights_buffers_gradients_and_generators_are_as_before(fails):
    model = Restless()
    model.out.weight.grad = torch.ones(2, 8)
    before, states = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state(), random.getstate(), np.random.get_state()),
    )
    if fails:
        with pytest.raises(ConfigError, match="example: raised KeyError") as caught:
            OptimizerFactory(lr=1, groups={"cold": {"match": "out", "frozen": True}})(
                model, example=lambda: model(True)
            )
        assert isinstance(caught.value.__cause__, KeyError) and model.out.weight.requires_grad
    else:
        plan_of(model, lambda: model(False))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model.out.weight.grad, torch.ones(2, 8)) and model.out.bias.grad is None and model.training
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert np.array_equal(np.random.get_state()[1], states[2][1]) and np.random.get_state()[2] == states[2][2]


@pytest.mark.parametrize(
    ("example", "said"),
    [
        (torch.ones(1), "found a Tensor. Pass a function"),
        (Net(), "found a Net. Pass a function"),
        (lambda: None, "it returned no tensor"),
        (lambda: Net()(batch(0)), "no tensor of this model reaches its outputs"),
    ],
)
def test_an_example_that_shows_nothing_is_an_error(example, said):
    with pytest.raises(ConfigError, match=said):
        plan_of(Net(), example)


def test_every_way_in_takes_it():
    model = linears("last", "classifier")

    def example():
        return model.last(model.classifier(torch.ones(1, 8)))

    def top(optimizer):
        return [name for group in optimizer.param_groups if group["group"] == "top" for name in group["param_names"]]

    factory = OptimizerFactory(lr=1, groups={"top": {"match": {"role": "head"}, "lr": 2}}, parts={"all": "*"})
    optimizer, scheduler = factory(model, example=example)
    factory.refresh(model, optimizer, scheduler, example=example)
    others = factory.per_group(model, example=example)["top"][0], factory.per_part(model, example=example)["all"][0]
    assert [top(each) for each in (optimizer, *others)] == [["last.weight"]] * 3
    muon = [torch.optim.Muon([model.last.weight]), torch.optim.AdamW([model.classifier.weight])]
    assert [(finding.kind, finding.name) for finding in lint(model, muon, example=example)] == [("muon", "last.weight")]
    config = infer_config(model, build(model, groups={"top": {"match": "last", "lr": 2}})[0], example=example)
    rates = OptimizerFactory.from_config(config).plan(model, example=example).to_dict()["tensors"]
    assert (rates["last.weight"]["lr"], rates["classifier.weight"]["lr"]) == (2, 0.1)


def attention_and_feed_forward():
    return [layer for _ in range(3) for layer in (nn.MultiheadAttention(8, 2), Block(8))]


def blocks():
    return nn.Sequential(*(Block(8) for _ in range(3)))


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


HEAD = {"groups": {"top": {"match": {"role": "head"}}}}
HIDDEN = {"groups": {"inner": {"match": {"role": "hidden"}}}}
DOUBTFUL = {
    "a graph network": (lambda: box(convs=nn.ModuleList(box(lin=nn.Linear(8, n)) for n in (8, 8, 8, 3))), HIDDEN),
    "two last layers side by side": (lambda: box(body=blocks(), a=nn.Linear(8, 8), b=nn.Linear(8, 8)), HEAD),
    "a VAE": (lambda: box(body=blocks(), fc_mu=nn.Linear(8, 2), later=nn.Sequential(nn.Linear(2, 8), blocks())), HEAD),
    "a projector and a predictor": (
        lambda: box(body=blocks(), proj_head=mlp(8, 6, 4), pred_head=mlp(4, 6, 4)),
        HEAD,
    ),
    "a final norm declared first": (lambda: box(n=nn.LayerNorm(8), blocks=blocks(), head=nn.Linear(8, 2)), DEPTH),
    "an input layer declared last": (lambda: box(blocks=blocks(), first=nn.Linear(3, 8)), DEPTH),
    "halves of blocks": (lambda: box(layers=nn.ModuleList(attention_and_feed_forward()), head=nn.Linear(8, 2)), DEPTH),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_without_an_example_a_doubt_names_it(name):
    make, settings = DOUBTFUL[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ParamGroupsWarning)
        plan_of(make(), None, **settings)
    assert caught and all("example" in str(warning.message) for warning in caught)
