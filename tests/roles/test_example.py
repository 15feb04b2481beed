"""`example=`. Each model's names and order of declaration mislead, so the expected values come from its `forward`."""

import copy
import cProfile
import dataclasses
import pstats
import random

import numpy as np
import pytest
import torch
from helpers import Block, Net, batch, box, build
from omegaconf import OmegaConf
from torch import nn

from paramgroups import ConfigError, OptimizerFactory, infer_config, lint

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


def test_a_layer_that_is_not_reached_has_no_role_unless_its_twins_have_one():
    model = box(
        experts=nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3)),
        **dict(linears("out", "spare").named_children()),
    )

    def example():
        return model.out(model.experts[1](torch.ones(2, 8)))

    assert with_role("head", model, example) == {"out.weight"}
    assert with_role("hidden", model, example) == {f"experts.{index}.weight" for index in range(3)}
    notes = plan_of(model, example, groups={"top": {"match": {"role": "head"}}}).to_dict()["notes"]
    assert "the example does not reach spare.weight, so they are neither head nor hidden." in notes


def test_an_output_that_also_feeds_a_refiner_is_a_head():
    model = box(body=nn.Linear(8, 8), mel=nn.Linear(8, 3), post=nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 3)))

    def example():
        features = model.body(torch.ones(2, 8))
        mel = torch.stack([model.mel(features)] * 2).transpose(0, 1)
        return mel, mel + model.post(mel), features

    assert with_role("head", model, example) == {"mel.weight", "mel.bias", "post.1.weight", "post.1.bias"}


def test_a_layer_that_feeds_others_only_through_detach_is_a_head():
    model = linears("body", "boxes", "second")

    def example():
        boxes = model.boxes(model.body(torch.ones(2, 8))).sigmoid()
        return boxes, model.second(boxes.detach()).detach()

    assert with_role("head", model, example) == {"boxes.weight", "second.weight"}


def test_a_frozen_layer_behind_those_that_train_is_not_taken_for_the_head():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(4, 4).requires_grad_(False))
    for example in (None, lambda: model(torch.ones(2, 8))):
        with pytest.raises(ConfigError, match="roles.head: .* 2.weight gives an output but is frozen"):
            with_role("hidden", model, example)
        assert with_role("hidden", model, example, roles={"head": "1"}) == {"0.weight", "2.weight"}


def test_a_head_that_the_config_has_frozen_is_still_the_head():
    model, factory = Net(), OptimizerFactory(lr=1, groups={"top": {"match": {"role": "head"}, "frozen": True}})
    pair = factory(model)
    assert factory.refresh(model, *pair).changed == [] and len(factory(model)[0].param_groups[0]["params"]) == 9


def test_a_frozen_network_in_the_loss_adds_no_depth():
    model = box(net=Net(), critic=nn.Sequential(*(nn.TransformerEncoderLayer(10, 2, 4) for _ in range(3))))
    model.critic.requires_grad_(False)
    found = factors(model, lambda: model.critic(model.net(batch(0))))
    assert [found[f"net.{name}"] for name in ("embed", "blocks.0.fc", "blocks.1.fc", "head")] == [
        1 / 8,
        1 / 4,
        1 / 2,
        1,
    ]


def test_a_token_that_is_not_used_lies_with_its_neighbours_and_another_part_is_refused():
    model = box(inputs=box(mask=(1, 8), start=(1, 8)), blocks=nn.Sequential(Block(8), Block(8)))

    def example():
        return model.blocks(torch.ones(2, 8) + model.inputs.start)

    assert plan_of(model, example, **DEPTH).to_dict()["tensors"]["inputs.mask"]["lr"] == 1 / 8
    model.spare = nn.Linear(8, 8)
    with pytest.raises(ConfigError, match="as the example does not use them: spare"):
        factors(model, example)


def test_last_blocks_are_those_that_run_last():
    model = box(blocks=nn.ModuleList(Block(8) for _ in range(3)))
    groups = {"chosen": {"match": {"last_blocks": 1, "ndim": 2}}}
    plan = plan_of(model, lambda: model.blocks[0](model.blocks[1](model.blocks[2](torch.ones(2, 8)))), groups=groups)
    assert plan.to_dict()["torch_groups"]["chosen"]["tensors"] == 1
    assert plan.to_dict()["tensors"]["blocks.0.fc.weight"]["group"] == "chosen"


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


@pytest.mark.parametrize("name", ["plain", "a[0]", "\N{WOMAN}", "${x}", "1e3", 'it\'s "so"'])
def test_the_printed_keys_give_the_very_same_plan_without_the_example(name):
    def tower(depth):
        return box(
            entry=nn.Linear(3, 8), blocks=nn.ModuleList(Block(8) for _ in range(depth)), gain=(8,), matrix=(8, 8)
        )

    def run(tower):
        x = tower.entry(torch.randn(2, 3))
        for block in reversed(tower.blocks):
            x = block(x)
        return x * tower.gain @ tower.matrix

    model = box(**{name: tower(4), f"other {name}": tower(2)}, out=nn.Linear(8, 2), spare=nn.Linear(8, 8))
    groups = {role: {"match": {"role": role}, "lr": 3} for role in ("head", "hidden")}
    config = {"lr": 1, "groups": groups, "rules": {"depth": {"layer_decay": 0.5, "exclude": "spare"}}}
    towers = list(model.children())[:2]
    seen = OptimizerFactory(**config).plan(model, example=lambda: model.out(sum(map(run, towers)))).to_dict()
    keys = seen["notes"][-1].removeprefix("to do without the example, write ").split("; ")
    pasted = OmegaConf.merge(config, OmegaConf.from_dotlist([key.replace(": ", "=", 1) for key in keys]))
    assert len(keys) == 3 and OptimizerFactory.from_config(pasted).plan(model).to_dict()["tensors"] == seen["tensors"]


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


def test_the_calls_for_layer_decay_by_an_example_grow_as_the_blocks_do():
    def calls(count):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))
        factory = OptimizerFactory(lr=0.1, rules={"depth": {"layer_decay": 0.999}})
        with cProfile.Profile() as profile:
            factory.plan(model, example=lambda: model(torch.ones(2, 4)))
        return pstats.Stats(profile).total_calls

    calls(3)  # imports
    assert calls(400) < 11 * calls(40)
