"""Blocks in the forms that Hydra projects use, each against what Hydra and a plain loop make of it."""

import dataclasses
import math
import pickle
from typing import Any

import pytest
import torch
import transformers
from helpers import Net, build, by_name, course, problem
from hydra.utils import get_method, instantiate
from omegaconf import MISSING, OmegaConf
from torch import nn

from paramgroups import ConfigError, OptimizerFactory

TORCH = "torch.optim.lr_scheduler"


def ramp(step, *, length=4):
    return min(1, (step + 1) / length)


class Ramp:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return ramp(step, length=self.length)


class Forwarding(torch.optim.lr_scheduler.StepLR):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Told:
    """No LRScheduler: its caller keeps the count, as with timm's. `benchmarks/schedulers.py` runs those."""

    def __init__(self, optimizer, period):
        self.groups, self.period = optimizer.param_groups, period

    def step(self, epoch):
        self.groups[0]["lr"] = 0.1 * abs(math.cos(epoch / self.period))


def factory_of(**settings):
    return instantiate(OmegaConf.create({"_target_": "paramgroups.OptimizerFactory", "_recursive_": False, **settings}))


def ours(block, steps=24):
    factory = pickle.loads(pickle.dumps(factory_of(lr=0.1, schedule=block)))
    return course(*factory(nn.Linear(1, 1), total_steps=25), steps)


def by_hand(block, every=1, steps=24, metric=None, **passed):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters(), 0.1)
    scheduler, found = instantiate(block, optimizer=optimizer, _partial_=False, _convert_="all", **passed), []
    for step in range(1, steps + 1):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step % every == 0:
            scheduler.step(*[step] if isinstance(scheduler, Told) else [] if metric is None else [metric])
    return found


def lambda_lr(**function):
    return {"_target_": f"{TORCH}.LambdaLR", "_partial_": True, "lr_lambda": function}


@pytest.mark.parametrize(
    "block",
    [
        {"_target_": f"{TORCH}.ExponentialLR", "gamma": 0.9, "last_epoch": -1, "optimizer": None},
        {"_target_": f"{TORCH}.MultiStepLR", "milestones": [5, 15], "_convert_": "all", "_partial_": True},
        {"_target_": f"{TORCH}.CyclicLR", "base_lr": 0.1, "max_lr": 0.5, "step_size_up": 4, "step_size_down": None},
        lambda_lr(_target_=f"{__name__}.ramp", _partial_=True, length=8),
        lambda_lr(_target_=f"{__name__}.Ramp", length=6),
        lambda_lr(_target_="hydra.utils.get_method", path=f"{__name__}.ramp"),
        {"_target_": f"{__name__}.Forwarding", "step_size": 5},
        {"_target_": f"{__name__}.Told", "period": 3},
        {"_target_": "transformers.get_constant_schedule_with_warmup", "num_warmup_steps": 5, "last_epoch": -1},
        {"_target_": "transformers.get_scheduler", "name": "cosine", "num_warmup_steps": 3, "num_training_steps": 20},
        {"_target_": "pytorch_optimizer.CosineAnnealingWarmupRestarts", "first_cycle_steps": 9, "max_lr": 0.1},
    ],
    ids=lambda block: block["_target_"].rpartition(".")[2],
)
def test_a_block_keeps_its_meaning(block):
    assert ours(block) == by_hand(block)


@pytest.mark.parametrize(
    ("block", "passed"),
    [
        (
            {"_target_": "transformers.get_linear_schedule_with_warmup", "num_warmup_steps": 4},
            {"num_training_steps": 25},
        ),
        ({"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1, "total_steps": -1}, {"total_steps": 25}),
        (
            {"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1, "epochs": 5, "steps_per_epoch": -1},
            {"steps_per_epoch": 5},
        ),
        ({"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1, "epochs": 5}, {"steps_per_epoch": 5}),
        ({"_target_": f"{TORCH}.CosineAnnealingLR", "T_max": "4 epochs"}, {"T_max": 20}),
        ({"_target_": f"{TORCH}.MultiStepLR", "milestones": ["40%", "3 epochs"]}, {"milestones": [10, 15]}),
    ],
)
def test_what_a_script_would_work_out_is_filled_in(block, passed):
    pair = factory_of(lr=0.1, schedule=block)(nn.Linear(1, 1), total_steps=25, steps_per_epoch=5)
    assert course(*pair, 24) == by_hand(block, **passed)


@pytest.mark.parametrize(
    ("beside", "every"),
    [({}, 4), ({"interval": "epoch", "frequency": 2}, 8), ({"interval": "step", "frequency": 3, "strict": True}, 3)],
)
def test_lightnings_mapping_around_a_scheduler(beside, every):
    block = {"_target_": f"{TORCH}.CosineAnnealingLR", "T_max": 6}
    pair = factory_of(lr=0.1, schedule={"scheduler": block, **beside})(nn.Linear(1, 1), steps_per_epoch=4)
    assert course(*pair, 24) == by_hand(block, every)


def test_a_function_that_makes_a_plateau_scheduler_gets_metrics():
    block = {"_target_": "transformers.optimization.get_reduce_on_plateau_schedule", "patience": 1}
    optimizer, scheduler = factory_of(lr=0.1, schedule=block)(nn.Linear(1, 1))
    for _ in range(5):
        scheduler.step(1.0)
    assert optimizer.param_groups[0]["lr"] == by_hand(block, steps=6, metric=1.0)[-1] < 0.1


def test_leftovers_of_other_types_and_versions():
    block = {"_target_": f"{TORCH}.StepLR", "step_size": 5}
    assert ours({**block, "T_max": None, "verbose": False, "gamma": None}) == by_hand(block)
    assert ours({"type": "constant", "gamma": None, "milestones": None}, 2) == [0.1, 0.1]
    assert factory_of(lr=0.1, optimizer={"type": "SGD", "betas": None})(Net())[0].defaults["momentum"] == 0
    assert ours({**block, "verbose": True}) == by_hand(block)
    assert "Pass start_step" in problem(schedule={**block, "last_epoch": 3})
    assert "gama: unknown" in problem(schedule={**block, "gama": None})
    assert "Move it up" in problem(schedule={"type": "ChainedScheduler", "schedulers": [{**block, "warmup": 2}]})
    assert "lenght" in problem(schedule=lambda_lr(_target_=f"{__name__}.ramp", _partial_=True, lenght=8))


def test_a_function_as_a_bare_target_and_a_change_of_its_options():
    assert ours(lambda_lr(_target_=f"{__name__}.ramp"), 2) == [0.025, 0.05]
    old, new = (factory_of(lr=1, schedule=lambda_lr(_target_=f"{__name__}.ramp", length=n))(Net())[0] for n in (2, 3))
    with pytest.warns(UserWarning, match=r"ramp\(length=2\)\) -> .*ramp\(length=3\)"):
        new.load_state_dict(old.state_dict())


def test_a_scheduler_that_cannot_step_is_refused_before_training():
    assert "failed with" in problem(Net(), schedule={"type": Told, "period": "soon"})


@dataclasses.dataclass
class AdamWConf:
    _target_: str = "torch.optim.AdamW"
    params: Any = MISSING
    lr: float = 0.1
    betas: tuple[float, float] = (0.8, 0.9)


@dataclasses.dataclass
class StepConf:
    _target_: str = f"{TORCH}.StepLR"
    optimizer: Any = MISSING
    step_size: int = 2
    last_epoch: int = -1
    verbose: bool = False


@dataclasses.dataclass
class EntryConf:
    match: Any = None
    lr: float | None = None
    lr_mult: Any = None
    layer_decay: float | None = None


@dataclasses.dataclass
class Root:
    optimizer: Any
    schedule: Any
    groups: Any
    rules: Any


@dataclasses.dataclass
class Doubling:
    def __call__(self, name, parameter):
        return 2


@pytest.mark.parametrize("form", [lambda root: root, vars, OmegaConf.structured], ids=["root", "values", "structured"])
def test_dataclasses(form):
    root = Root(AdamWConf(), StepConf(), {"top": EntryConf("head", lr=1)}, {"bias": EntryConf("*.bias", lr_mult=2)})
    optimizer, _ = OptimizerFactory.from_config(form(root))(Net(), start_step=2)
    assert by_name(optimizer, "lr")["head.bias"] == 0.2 and by_name(optimizer, "betas")["head.bias"] == (0.8, 0.9)
    assert by_name(optimizer, "lr")["embed.weight"] == pytest.approx(0.01)


def test_a_dataclass_that_is_a_function_or_an_option_stays_itself():
    rules = {"all": {"match": "*", "lr_mult": Doubling()}}
    schedule = {"type": lambda step, entry: entry.lr, "entry": EntryConf(lr=0.25)}
    assert OptimizerFactory(lr=1, rules=rules, schedule=schedule)(Net())[1].get_last_lr() == [0.5]


def is_taken_for_epochs(block):
    try:
        OptimizerFactory(lr=0.1, schedule=block).plan(Net(), total_steps=45_000, steps_per_epoch=500)
    except ConfigError as error:
        assert "looks written in epochs" in str(error) and "interval: epoch" in str(error)
        return True
    return False


@pytest.mark.parametrize(
    ("kind", "in_epochs", "in_steps"),
    [
        ("CosineAnnealingLR", {"T_max": 90}, {"T_max": 45_000}),
        ("CosineAnnealingLR", {"T_max": 200}, {"T_max": 10_000}),
        ("CosineAnnealingWarmRestarts", {"T_0": 10}, {"T_0": 500}),
        ("StepLR", {"step_size": 30}, {"step_size": 15_000}),
        ("StepLR", {"step_size": 1, "gamma": 0.95}, {"step_size": 1, "gamma": 0.9999}),
        ("ExponentialLR", {"gamma": 0.98}, {"gamma": 0.9999}),
        ("MultiStepLR", {"milestones": [30, 60]}, {"milestones": [30_000, 40_000]}),
        ("PolynomialLR", {"total_iters": 100}, {"total_iters": 45_000}),
        ("LinearLR", {"total_iters": 5}, {"total_iters": 300}),
    ],
)
def test_a_block_that_looks_written_in_epochs_is_refused(kind, in_epochs, in_steps):
    assert is_taken_for_epochs({"type": kind, **in_epochs})
    assert not is_taken_for_epochs({"type": kind, **in_steps})
    assert not any(is_taken_for_epochs({"type": kind, **in_epochs, "interval": unit}) for unit in ("step", "epoch"))


def test_schedulers_that_count_updates_do_not_warn():
    warm = {"type": transformers.get_cosine_schedule_with_warmup, "num_warmup_steps": 10}
    cycle = {"type": "OneCycleLR", "epochs": 90}
    assert (
        not is_taken_for_epochs(warm)
        and not is_taken_for_epochs("OneCycleLR")
        and not is_taken_for_epochs("ReduceLROnPlateau")
    )
    assert not OptimizerFactory(lr=0.1, schedule=cycle).plan(Net(), steps_per_epoch=500).to_dict()["warnings"]


@pytest.mark.parametrize("target", ["transformers.get_scheduler", "diffusers.optimization.get_scheduler"])
@pytest.mark.parametrize(("name", "length"), [("linear", 12), ("cosine", 12), ("constant_with_warmup", None)])
def test_a_scheduler_that_is_chosen_by_name_gets_the_length_of_the_run(target, name, length):
    if target.startswith("diffusers"):
        pytest.importorskip("diffusers")  # which the quick tests do without
    options = {"name": name, "num_warmup_steps": 3}
    optimizer = torch.optim.SGD(Net().parameters(), lr=0.1)
    theirs = get_method(target)(optimizer=optimizer, num_training_steps=length, **options)
    optimizer.step()
    ours = build(Net(), length, schedule={"_target_": target, **options})
    assert course(*ours, 12) == pytest.approx(course(optimizer, theirs, 12))
