"""Other people's real optimizer classes. `benchmarks/optimizers.py` runs the first test's checks on all of them."""

import copy
import pkgutil

import optimizers as sweep
import prodigyopt
import pytest
import pytorch_optimizer
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from helpers import (
    MUON,
    Net,
    assert_same_weights,
    batch,
    box,
    build,
    by_name,
    course,
    loss_of,
    problem,
    set_grads,
    train,
)
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from paramgroups import CombinedOptimizer, ConfigError, OptimizerFactory, learning_rates, load_state, save_state

pytestmark = pytest.mark.slow

SOUND = dict.fromkeys(sweep.CHECKS, "equal") | {"heeds_a_second_rate": "heeded"}
ALONE = {"combines": "refused by name"}
ONE_RATE = {"heeds_a_second_rate": sweep.REFUSED}
NO_RATE = {"heeds_a_second_rate": "not by hand"}
NO_COPY = {"survives_a_copy": "not by hand"}
NO_MOVE = {"moves_over": "refused by name"}
SAMPLE = {
    **{f"torch.optim.{name}": {} for name in ("AdamW", "Adafactor", "Muon", "Rprop", "SparseAdam")},
    **{f"pytorch_optimizer.{name}": {} for name in ("Lion", "Muon", "MADGRAD", "SPAM", "EmoNavi")},
    **{f"pytorch_optimizer.{name}": {} for name in ("AdaShift", "FlashAdamW", "SOAP", "SaRA")},
    **{f"pytorch_optimizer.{name}": NO_MOVE for name in ("GrokFastAdamW", "Lookahead", "TRAC")},
    "pytorch_optimizer.SAM": ALONE,
    "pytorch_optimizer.LookSAM": ALONE,
    "pytorch_optimizer.AliG": ALONE | NO_RATE,
    "pytorch_optimizer.DAdaptLion": ONE_RATE,
    "prodigyopt.Prodigy": ONE_RATE,
    "heavyball.AdamW": {},
    "heavyball.PSGDKron": {},
    "heavyball.PSGDLRA": {},
    "heavyball.SAMWrapper": ALONE | NO_COPY | NO_MOVE,
    **{f"torchao.optim.{name}": NO_COPY for name in ("AdamW8bit", "Adam4bit", "AdamFp8")},
    "bitsandbytes.optim.AdamW8bit": {},
    "schedulefree.AdamWScheduleFree": {},
    "galore_torch.GaLoreAdamW": {"resumes_by_save_state": "needs pickle"},
    "transformers.optimization.Adafactor": NO_RATE,
}


@pytest.mark.parametrize("path", SAMPLE)
def test_a_sample_of_the_sweep(path):
    assert sweep.outcomes(path, pkgutil.resolve_name(path)) == SOUND | SAMPLE[path]


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ("pytorch_optimizer.AdamMini", "AdamMini takes the model itself"),
        ("heavyball.SplitOpt", "SplitOpt only combines"),
        ("schedulefree.ScheduleFreeWrapper", "ScheduleFreeWrapper"),
        ("pytorch_optimizer.SAM", "optimizer.base_optimizer: SAM needs this option"),
        ("pytorch_optimizer.Lookahead", "name that as optimizer"),
        ("pytorch_optimizer.Muon", "`use_muon` must be set"),
        ({"type": "pytorch_optimizer.SAM", "base_optimizer": "SGD", "momentun": 0.9}, 'Did you mean "momentum"'),
        ({"type": "pytorch_optimizer.Lookahead", "optimizer": {"type": "SGD", "lr": 1}}, "optimizer.optimizer.lr"),
        ({"type": "heavyball.AdamW", "betaz": [0.9, 0.9]}, "betaz"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer.betaz")
def test_what_cannot_work_is_refused_by_name(block, text):
    assert text in problem(Net(), optimizer=block)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"optimizer": {"type": "pytorch_optimizer.Lion", "betaz": [0.9, 0.9]}}, 'not read.*Did you mean "betas"'),
        ({"optimizer": {"type": "pytorch_optimizer.Lion", "xyz": 1}}, "Lion does not read this option"),
        ({"optimizer": "transformers.Adafactor", "lr": None, "schedule": "cosine"}, "schedule: does nothing"),
        ({"optimizer": "Adagrad", "momentum_schedule": "cosine"}, "momentum_schedule: does nothing"),
        ({"optimizer": "pytorch_optimizer.DAdaptAdam", "rules": {"d": {"layer_decay": 0.5}}}, "at one rate"),
    ],
)
def test_what_a_class_would_ignore_is_refused(settings, text):
    with pytest.raises(ConfigError, match=text):
        build(Net(), 10, **settings)


@pytest.mark.parametrize(("name", "text"), [("AliG", "AliG takes no lr"), ("AdaFactor", "no lr under relative_step")])
def test_a_top_level_rate_that_the_class_does_not_take_is_warned_of(name, text):
    with pytest.warns(UserWarning, match=text):
        build(Net(), 10, optimizer=f"pytorch_optimizer.{name}")


def test_an_option_that_a_class_reads_from_its_spare_keywords_is_no_mistake():
    assert build(Net(), optimizer={"type": "pytorch_optimizer.Lion", "cautious": True})[0].defaults["cautious"]


def test_group_options_amend_those_of_the_top_level():
    groups = {"head": {"match": "head", "group_options": {"scale": "1e-1", "tags": ["a"]}}}
    optimizer, _ = build(Net(), group_options={"scale": 2, "rank": 4}, groups=groups)
    optimizer.add_param_group({"params": box(w=(1,)).w})
    assert [[group.get(key) for key in ("scale", "rank", "tags")] for group in optimizer.param_groups] == [
        [2, 4, None],
        [0.1, 4, ["a"]],
        [2, 4, None],
    ]
    with pytest.warns(UserWarning, match="rank 4 -> None"):
        (fresh := build(Net())[0]).load_state_dict(optimizer.state_dict())
    assert "rank" not in fresh.param_groups[0]
    plan = OptimizerFactory(lr=1, groups=groups).plan(Net())
    assert "scale=0.1" in str(plan) and "scale: 0.1, from group_options" in plan.why("head.bias")


@pytest.mark.parametrize("key", ["lr", "params", "name", "eps"])
def test_group_options_cannot_set_what_has_a_place_of_its_own(key):
    assert f"group_options.{key}:" in problem(group_options={key: 1})


def test_an_lr_that_the_constructor_adjusts_is_kept_as_a_factor():
    rules = {"half": {"match": "embed", "lr_mult": 0.5}}
    pair = build(Net(), 4, optimizer="pytorch_optimizer.GrokFastAdamW", lr=0.3, schedule="linear", rules=rules)
    (by_hand,) = pytorch_optimizer.GrokFastAdamW(Net().parameters(), lr=0.3).param_groups
    assert by_hand["lr"] == pytest.approx(0.1) and course(*pair, 2) == pytest.approx([0.1, 0.075])
    assert learning_rates(pair[0]) == pytest.approx({"default": 0.05, "default/half": 0.025})


@pytest.mark.parametrize("cls", [prodigyopt.Prodigy, pytorch_optimizer.DAdaptAdam])
def test_a_first_group_that_is_frozen_neither_stops_the_others_nor_restarts_d(cls):
    ours, theirs = Net(), Net()
    groups = {"default": {"frozen_until": 6}, "head": {"match": "head"}}
    pair = build(ours, optimizer=cls, lr=1.0, groups=groups)
    body = [*theirs.embed.parameters(), *theirs.blocks.parameters()]
    plain = cls([{"params": body}, {"params": theirs.head.parameters()}], lr=1.0)
    train(theirs, plain, steps=range(6), before_step=lambda: [setattr(p, "grad", None) for p in body])
    train(ours, *pair, range(6))
    assert pair[0].param_groups[0]["d"] == plain.param_groups[0]["d"] > 1e-6
    assert_same_weights(train(ours, *pair, range(6, 9)), train(theirs, plain, steps=range(6, 9)))


def test_sams_two_half_steps_clip_and_leave_frozen_groups_alone():
    def run(model, optimizer, scheduler, before_second):
        for step in range(5):
            loss_of(model, batch(step)).backward()
            before_second(step, False)
            optimizer.first_step(zero_grad=True)
            loss_of(model, batch(step)).backward()
            before_second(step, True)
            optimizer.second_step(zero_grad=True)
            scheduler and scheduler.step()
        return model

    def by_hand(step, clips):
        theirs.head.zero_grad() if step < 2 else None
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1) if clips else None

    ours, theirs = Net(), Net()
    block = {"type": "pytorch_optimizer.SAM", "rho": 0.1, "base_optimizer": {"type": "SGD", "momentum": 0.9}}
    pair = build(ours, optimizer=block, max_grad_norm=0.1, groups={"late": {"match": "head", "frozen_until": 2}})
    plain = pytorch_optimizer.SAM(theirs.parameters(), optim.SGD, rho=0.1, lr=0.1, momentum=0.9)
    assert_same_weights(run(ours, *pair, lambda *_: None), run(theirs, plain, None, by_hand), atol=1e-6)


def test_a_wrapper_takes_options_for_each_group_and_an_added_group():
    block = {"type": "pytorch_optimizer.Lookahead", "k": 2, "optimizer": {"type": "SGD", "momentum": 0.9}}
    model, extra = Net(), box(w=(1,))
    optimizer, _ = build(model, optimizer=block, groups={"head": {"match": "head", "optimizer": {"momentum": 0.5}}})
    optimizer.add_param_group({"params": [extra.w], "momentum": 0})
    assert [group["momentum"] for group in optimizer.optimizer.param_groups] == [0.9, 0.5, 0]
    for _ in range(2):
        set_grads(extra, 1)
        optimizer.step()
    assert extra.w.item() == pytest.approx(0.9)  # half-way back from 0.8
    assert "keeps one k" in problem(model, optimizer=block, groups={"head": {"match": "head", "optimizer": {"k": 3}}})
    with pytest.raises(ValueError, match="Lookahead stores its state by position"):
        build(model, optimizer=block)[0].load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    "block",
    ["pytorch_optimizer.Lion", "heavyball.AdamW", {"type": "pytorch_optimizer.Lookahead", "k": 2, "optimizer": "Adam"}],
)
def test_a_refresh_gives_another_class_new_tensors_and_a_second_class(block):
    ours, theirs = Net(), Net()
    factory = OptimizerFactory(optimizer=block, lr=0.01, groups={"hidden": {**MUON["hidden"], "optional": True}})
    alone = OptimizerFactory(optimizer=block, lr=0.01)
    for model in (ours, theirs):
        model.blocks.requires_grad_(False)
    pair, plain = factory(ours), alone(theirs)[0]
    with torch.compiler.set_stance("force_eager"):
        train(ours, *pair, range(3))
        train(theirs, plain, steps=range(3))
        for model in (ours, theirs):
            model.blocks[0].fc.weight.requires_grad_(True)
        factory.refresh(ours, *pair)
        assert isinstance(pair[0], CombinedOptimizer) and len(set(by_name(pair[0], "optimizer").values())) == 2
        pair[0].load_state_dict(pair[0].state_dict())
        train(theirs, [plain, optim.Muon([theirs.blocks[0].fc.weight], lr=0.02)])
        assert_same_weights(train(ours, *pair), theirs)


@pytest.mark.parametrize("kind", ["SGD", "pytorch_optimizer.Lion"])
def test_the_class_of_our_optimizer_makes_a_plain_one(kind):
    ours, theirs = Net(), Net()
    cls = type(build(Net(), optimizer=kind)[0])
    another = cls(ours.parameters(), lr=0.1)
    another.load_state_dict(copy.deepcopy(another).state_dict())
    assert_same_weights(train(ours, another), train(theirs, cls.__base__(theirs.parameters(), lr=0.1)))


@pytest.mark.parametrize("cls", [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8])
def test_quantised_state_stays_quantised(tmp_path, cls):
    model = box(w=(64, 64))
    old, by_dict, by_file = (build(model, optimizer=cls)[0] for _ in range(3))
    set_grads(model, 1)
    with torch.compiler.set_stance("force_eager"):
        old.step()
    save_state(tmp_path, old)
    load_state(tmp_path, by_file)
    by_dict.load_state_dict(old.state_dict())
    first, *others = (optimizer.state[model.w]["exp_avg"] for optimizer in (old, by_dict, by_file))
    for other in others:
        assert type(other) is type(first) is not torch.Tensor and other.codes.data_ptr() != first.codes.data_ptr()
        assert torch.equal(other.dequantize(), first.dequantize())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stop", [0, 2, 4])
@pytest.mark.parametrize("kind", ["pytorch_optimizer.Lamb", "third_party.Sign"])
@pytest.mark.parametrize("alone", [True, False])
def test_distributed_checkpoints_of_another_class_around_a_thaw(tmp_path, stop, kind, alone):
    def start(model):
        late = {"match": "head", "frozen_until": 3, "optimizer": kind}
        return (model, *build(model, 8, optimizer=kind if alone else "AdamW", schedule="linear", groups={"late": late}))

    def state_of(model, optimizer, scheduler):
        return {"optimizer": get_optimizer_state_dict(model, optimizer), "scheduler": scheduler.state_dict()}

    old, unbroken = start(Net()), train(*start(Net()), range(8))
    new = start(copy.deepcopy(train(*old, range(stop))))
    dcp.save(state_of(*old), checkpoint_id=tmp_path)
    dcp.load(state := state_of(*new), checkpoint_id=tmp_path)
    set_optimizer_state_dict(new[0], new[1], state["optimizer"])
    new[2].load_state_dict(state["scheduler"])
    assert_same_weights(train(*old, range(stop, 8)), unbroken)
    assert_same_weights(train(*new, range(stop, 8)), unbroken)


def test_a_group_that_is_new_on_a_resume_does_not_restart_d():
    model, factory = (
        Net(),
        OptimizerFactory(optimizer=prodigyopt.Prodigy, lr=1, groups={"rest": {"match": "*", "exclude": "embed"}}),
    )
    model.embed.requires_grad_(False)
    train(model, old := factory(model)[0])
    new, _ = factory(model.requires_grad_())
    with pytest.warns(UserWarning, match="embed.weight"):
        new.load_state_dict(old.state_dict())
    assert new.param_groups[0]["name"] == "default" and new.param_groups[0]["d"] == old.param_groups[0]["d"] > 1e-6


def test_a_class_whose_lr_is_optional_is_given_that_of_its_groups():
    optimizer, _ = build(Net(), lr=None, optimizer="pytorch_optimizer.SaRA", groups={"all": {"match": "*", "lr": 0.5}})
    assert optimizer.defaults["lr"] == 0.5


def test_a_class_that_compiles_its_own_step_still_does():
    model, graphs = box(w=(4,)), []
    optimizer, _ = build(model, optimizer=torchao.optim.AdamW8bit)
    set_grads(model, 1)
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph.forward):
        optimizer.step()
    assert graphs and model.w[0].item() == pytest.approx(0.899)
