"""What `infer_config`, `compare` and `lint` make of the things around each tensor's values."""

import copy
import warnings

import pytest
import torch
import yaml
from fixed_gradients import run, weights
from helpers import Block, Net, assert_same_weights, box, build, by_name, train
from omegaconf import OmegaConf
from torch import nn, optim

from paramgroups import OptimizerFactory, compare, infer_config, lint, named_state_dict

MOVED = pytest.mark.filterwarnings("ignore:In param_groups, the positions")


def held_by_parts(model, config):
    parts = OptimizerFactory.from_config(config).per_part(model)
    return [set(by_name(optimizer, "lr")) for optimizer, _ in parts.values()]


def test_optimizers_of_one_class_become_parts_which_may_overlap():
    model = box(encoder=(2,), actor=(2,), critic=(2,))
    apart = [optim.Adam([model.encoder, model.actor]), optim.Adam([model.critic])]
    shared = [optim.Adam([model.encoder, own]) for own in (model.actor, model.critic)]
    assert held_by_parts(model, infer_config(model, apart)) == [{"encoder", "actor"}, {"critic"}]
    assert held_by_parts(model, infer_config(model, shared)) == [{"encoder", "actor"}, {"encoder", "critic"}]
    assert "parts" not in infer_config(model, [apart[0], optim.SGD([model.critic])])
    with pytest.warns(UserWarning, match="can be stepped apart, and in the config they cannot"):
        assert compare(model, apart, OptimizerFactory(lr=1e-3)) == []
    assert compare(model, apart, OptimizerFactory(lr=1e-3, groups={"critic": {"match": "critic"}})) == []


class Stacking(optim.Optimizer):
    """It keeps the momenta of a whole group as one stack, in the state of the group's first tensor."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            grads = self.scaled(torch.stack([param.grad for param in group["params"]]))
            momenta = self.state[group["params"][0]].setdefault("momenta", torch.zeros_like(grads)).lerp_(grads, 0.1)
            torch._foreach_sub_(group["params"], list(momenta), alpha=group["lr"])

    def scaled(self, grads):
        return grads


class Normalising(Stacking):
    def scaled(self, grads):
        return grads / grads.norm()


def stacked_model():
    return weights(a=(2, 3), b=(3, 2), c=(2, 3), d=(2, 3))


def grouped(cls, model, *groups):
    optimizer = cls([{"params": [model[name] for name in names]} for names in groups], lr=0.1)
    return optimizer, optim.lr_scheduler.ConstantLR(optimizer, 1.0)


@MOVED
@pytest.mark.parametrize("cls, key", [(Stacking, "shapes in its group"), (Normalising, "tensors in its group")])
def test_which_tensors_share_a_group_is_kept_where_the_class_depends_on_it(cls, key):
    model, expected = stacked_model(), stacked_model()
    old = grouped(cls, expected, "ac", "b", "d")
    assert {difference.key for difference in compare(expected, old[0], OptimizerFactory(optimizer=cls, lr=0.1))} == {
        key
    }
    factory = OptimizerFactory.from_config(infer_config(expected, old[0]))
    assert_same_weights(run(model, *factory(model), range(3)), run(expected, *old, range(3)))


def test_stacked_state_follows_its_tensors_into_another_order_and_is_refused_for_other_tensors():
    factory = OptimizerFactory(optimizer=Stacking, lr=0.1, groups={"default": {"group_by": "shape"}})
    for groups in (("dac", "b"), ("ac", "b", "d")):
        old = grouped(Stacking, expected := stacked_model(), *groups)
        model = copy.deepcopy(run(expected, *old, range(3)))
        pair, state = factory(model), copy.deepcopy(named_state_dict(expected, old[0]))
        if len(groups) == 3:
            with pytest.raises(ValueError, match="Stacking keeps one stack of state"):
                pair[0].load_state_dict(state)
        else:
            pair[0].load_state_dict(state)
            assert_same_weights(run(model, *pair, range(3, 6)), run(expected, *old, range(3, 6)))


def test_a_class_that_takes_only_groups_gets_a_weight_decay_of_0_too():
    class OnlyGroups(optim.Optimizer):
        def __init__(self, param_groups):
            super().__init__(param_groups, {})

    model = Net()
    config = infer_config(model, OnlyGroups([{"params": model.parameters(), "lr": 0.1, "weight_decay": 0.0}]))
    assert OptimizerFactory.from_config(config)(model)[0].param_groups[0]["weight_decay"] == 0


def test_labels_stay_and_other_keys_and_positions_are_told():
    model = Net()
    biases, rest = ([p for p in model.parameters() if (p.ndim == 1) == flag] for flag in (True, False))
    groups = [{"params": biases, "kind": "bias", "lr_scale": 0.5}, {"params": rest, "kind": "weight", "warm": 3}]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = infer_config(model, old := optim.SGD(groups, lr=0.1))
    optimizer, _ = OptimizerFactory.from_config(config)(model)
    assert by_name(optimizer, "kind") == {n: "bias" if p.ndim == 1 else "weight" for n, p in model.named_parameters()}
    assert by_name(optimizer, "lr")["head.bias"] == 0.05
    assert "lr_scale, warm" in str(caught[0].message) and "kind" not in str(caught[0].message)
    swapped = {"default": {"group_options": {"kind": "weight"}}, "b": {"match": {"ndim": 1}, "lr": 0.05}}
    with pytest.warns(UserWarning) as caught:
        assert compare(model, old, OptimizerFactory(optimizer="SGD", lr=0.1, groups=swapped)) == []
    assert "kind" in str(caught[0].message) and "[0] is [1], [1] is [0]" in str(caught[1].message)


def rates_after_yaml(model, config, reverse=False):
    config = OmegaConf.to_container(OmegaConf.create(yaml.safe_dump(config)), resolve=True)
    config["groups"] = dict(sorted(config.get("groups", {}).items(), reverse=reverse))
    return by_name(OptimizerFactory.from_config(config)(model)[0], "lr")


@MOVED
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("reverse", [False, True])
def test_a_config_means_the_same_in_any_order_of_its_groups(seed, reverse):
    torch.manual_seed(seed)
    words = [["blocks", "blocks.1", "fc", "norm", "bias", "head"][index] for index in torch.randperm(6)[:4]]
    model = Net()
    rates = {
        name: 0.1 * (1 + max((i for i, word in enumerate(words, 1) if word in name), default=0))
        for name in model.state_dict()
    }
    old = optim.SGD([{"params": [param], "lr": rates[name]} for name, param in model.named_parameters()])
    assert rates_after_yaml(model, infer_config(model, old), reverse) == pytest.approx(rates)


@MOVED
@pytest.mark.parametrize("name", ["1e3", "${x}", "null", "on", "007", "1_0", "???", "a: b", "[0]", "#"])
def test_a_config_reads_back_for_any_name_of_a_module(name):
    model = box(other=nn.Linear(2, 2), more=nn.Linear(2, 2), **{name: nn.Linear(2, 2)})
    rates = {own: 0.5 if own.startswith(name + ".") else 0.1 for own in model.state_dict()}
    old = optim.SGD([{"params": [param], "lr": rates[own]} for own, param in model.named_parameters()])
    assert rates_after_yaml(model, infer_config(model, old)) == rates


def test_nothing_is_frozen_by_a_guessed_role():
    model = Net()
    model.head.requires_grad_(False)
    config = infer_config(model, optim.SGD([param for param in model.parameters() if param.requires_grad]))
    assert config["rules"]["frozen"] == {"match": "head", "frozen": True}


def two_towers(image_depth, text_depth):
    """As open_clip's CLIP, which has the text tower's tables at its top."""

    def tower(depth):
        return box(resblocks=nn.ModuleList(Block(4) for _ in range(depth)))

    visual = box(
        class_embedding=(4,), conv1=nn.Conv2d(3, 4, 2), transformer=tower(image_depth), ln_post=nn.LayerNorm(4)
    )
    tables = {"positional_embedding": (6, 4), "token_embedding": nn.Embedding(9, 4)}
    model, rates = box(**tables, visual=visual, transformer=tower(text_depth), ln_final=nn.LayerNorm(4)), {}
    for name, _ in model.named_parameters():
        depth = image_depth if name.startswith("visual") else text_depth
        layer = (
            int(name.split("resblocks.")[1].split(".")[0]) + 1 if "resblocks" in name else (depth + 1) * ("ln_" in name)
        )
        rates[name] = 0.1 * 0.75 ** (depth + 1 - layer)
    return model, optim.SGD([{"params": [p], "lr": rates[name]} for name, p in model.named_parameters()]), rates


@pytest.mark.parametrize("depths", [(8, 4), (4, 7)])
def test_two_towers_of_one_depth_do_not_take_each_others_tables(depths):
    config = infer_config(*two_towers(4, 4)[:2])
    model, _, rates = two_towers(*depths)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of guesses
        assert by_name(OptimizerFactory.from_config(config)(model)[0], "lr") == pytest.approx(rates)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_selector_reaches_the_magnitude_of_a_weight_norm(apply):
    model = Net()
    magnitude = next(param for param in apply(model.head).parameters() if param.shape == (10, 1))
    optimizer, _ = build(model, rules={"fixed": {"match": "head.weight:g", "frozen": True}})
    assert [param is magnitude for param in model.parameters() if not param.requires_grad] == [True]
    assert compare(model, optimizer, OptimizerFactory.from_config(infer_config(model, optimizer))) == []


@pytest.mark.parametrize("name, is_named", [("critic_target", False), ("ema", False), ("critic2", True)])
def test_lint_knows_a_target_network_from_a_forgotten_one(name, is_named):
    model = box(critic=nn.Linear(2, 1), **{name: nn.Linear(2, 1)})
    assert bool(lint(model, optim.Adam(model.critic.parameters()))) == is_named


class MixedMuon(optim.SGD):
    def kinds(self):
        return [group["kind"] for group in self.param_groups]


@pytest.mark.parametrize("kind, names", [("adamw", []), ("muon", ["embed.weight", "head.weight"])])
def test_lint_tells_the_groups_of_a_mixed_muon_class_apart(kind, names):
    model = Net()
    findings = lint(model, MixedMuon([{"params": model.parameters(), "kind": kind}]))
    assert [finding.name for finding in findings] == names


# Settings that go elsewhere, or nowhere


@pytest.mark.parametrize(
    "settings, text",
    [
        ({"groups": {"all": {"match": "*", "lr": 0.5}}}, "top-level lr reaches no tensor, since each group"),
        ({"schedule": {"type": "OneCycleLR", "max_lr": 0.5}}, "since schedule.max_lr takes its place"),
        ({"groups": {"top": {"match": "head", "lr": 0.5}}}, None),
    ],
)
def test_the_plan_says_when_the_top_level_rate_reaches_no_tensor(settings, text):
    notes = OptimizerFactory(lr=0.1, **settings).plan(Net(), total_steps=10).to_dict()["notes"]
    assert text in notes[0] if text else notes == []


@pytest.mark.parametrize("classes", [("AdamW", "bitsandbytes.optim.AdamW"), ("bitsandbytes.optim.AdamW", "AdamW")])
def test_a_resume_under_another_class_of_the_same_name_starts_afresh(classes):
    model = Net()
    old, _ = build(model, optimizer=classes[0])
    expected = copy.deepcopy(train(model, old))
    new, _ = build(model, optimizer=classes[1])
    with pytest.warns(UserWarning, match="another class of that name"):
        assert len(new.load_state_dict(old.state_dict()).new) == 11
    assert_same_weights(train(model, new), train(expected, build(expected, optimizer=classes[1])[0]))


def test_momentum_schedule_moves_the_momentum_of_a_class_that_has_betas_too():
    class Both(optim.Adam):
        def __init__(self, params, lr, momentum=0.8, betas=(0.9, 0.99)):
            super().__init__(params, lr, betas)
            self.defaults["momentum"] = self.param_groups[0]["momentum"] = momentum

    optimizer, scheduler = build(Net(), 4, optimizer=Both, momentum_schedule="linear")
    scheduler.step()
    assert [optimizer.param_groups[0][key] for key in ("momentum", "betas")] == [pytest.approx(0.6), (0.9, 0.99)]


def test_the_plan_notes_norm_weights_that_bfloat16_cannot_move():
    notes = OptimizerFactory(optimizer="AdamW", lr=1e-4).plan(nn.RMSNorm(4).bfloat16()).to_dict()["notes"]
    assert "bfloat16" in notes[0] and "precision" in notes[0]


def test_lint_says_nothing_of_a_head_that_it_does_not_know():
    model = box(blocks=nn.Sequential(Block(4), Block(4)), head=nn.Linear(4, 3))
    muon = optim.Muon([param for param in model.parameters() if param.ndim == 2])
    assert [finding.name for finding in lint(model, muon) if finding.kind == "muon"] == []
    seen = lint(model, muon, example=lambda: model.head(model.blocks(torch.ones(1, 4))))
    assert [finding.name for finding in seen if finding.kind == "muon"] == ["head.weight"]
