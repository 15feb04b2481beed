"""A value of the config that would never act is refused, unless it is inherited and acts in another group."""

import pytest
import torch
from helpers import Net, box, build, problem, train
from torch import nn, optim
from torch.optim import lr_scheduler

from paramgroups import ConfigError, OptimizerFactory

SLOW_HEAD = {"top": {"match": "head", "lr": 0.01}}
WITHOUT_LR = "transformers.optimization.Adafactor"


class OwnDecay(optim.Optimizer):
    """Keeps its weight decay and its momentum out of its groups."""

    def __init__(self, params, lr, weight_decay=0.0, momentum=0.5):
        super().__init__(params, {"lr": lr})
        self.weight_decay, self.momentum = weight_decay, momentum

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.mul_(1 - self.weight_decay).sub_(param.grad, alpha=group["lr"])


@pytest.mark.parametrize("name", ["pytorch_optimizer.Prodigy", "pytorch_optimizer.DAdaptAdam"])
def test_a_class_with_one_rate_takes_two_only_in_two_optimizers(name):
    for lr in (0.01, 0):
        assert "at one rate" in problem(Net(), optimizer=name, groups={"top": {"match": "head", "lr": lr}})
    assert len(OptimizerFactory(lr=1, optimizer=name, groups=SLOW_HEAD).per_group(Net())) == 2


def test_prodigys_own_package_rests_at_a_rate_of_0():
    model = Net()
    train(model, *build(model, lr=1, optimizer="prodigyopt.Prodigy", groups={"top": {"match": "head", "lr": 0}}))
    assert torch.equal(model.head.weight, Net().head.weight) and not torch.equal(model.embed.weight, Net().embed.weight)


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("rules.slow.lr_mult", {"rules": {"slow": {"match": "*.bias", "lr_mult": 0.1}}}),
        ("schedule", {"schedule": "linear"}),
    ],
)
def test_a_multiplier_and_a_schedule_need_a_rate_in_some_group(key, settings):
    assert f"{key}: does nothing" in problem(Net(), 10, lr=None, optimizer=WITHOUT_LR, **settings)
    groups = {"top": {"match": "head", "optimizer": "SGD", "lr": 0.1}}
    assert build(Net(), 10, lr=None, optimizer=WITHOUT_LR, groups=groups, **settings)


def test_a_value_that_the_class_keeps_outside_its_groups_neither_moves_nor_differs():
    settings = {"optimizer": OwnDecay, "weight_decay": 0.1}
    assert "weight_decay_schedule: OwnDecay does not read" in problem(
        Net(), 10, **settings, weight_decay_schedule="linear"
    )
    assert "keeps one weight_decay" in problem(Net(), **settings, groups={"top": {"match": "head", "weight_decay": 0}})
    assert "momentum_schedule: OwnDecay keeps no momentum" in problem(Net(), 10, **settings, momentum_schedule="linear")
    groups = {"top": {"match": "head", "optimizer": "AdamW"}}
    optimizer, scheduler = build(Net(), 2, **settings, momentum_schedule="linear", groups=groups)
    scheduler.step()
    assert optimizer.param_groups[1]["betas"][0] == 0.45


def test_a_momentum_schedule_needs_a_momentum_in_some_group():
    assert "Adagrad has no such option" in problem(optimizer="Adagrad", momentum_schedule="linear")
    assert build(Net(), 10, momentum_schedule="linear", groups={"top": {"match": "head", "optimizer": "Adagrad"}})


@pytest.mark.parametrize(
    "way", [lambda block: {"momentum_schedule": block}, lambda b: {"option_schedules": {"momentum": b}}]
)
def test_momentum_stays_below_1_under_either_key(way):
    settings = way({"type": "linear", "final_factor": 2})
    assert "takes momentum to 1" in problem(optimizer={"type": "SGD", "momentum": 0.9}, **settings)


class Noam(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [1 / (self.last_epoch + 1) for _ in self.base_lrs]


class Staggered(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base / (1 + position + self.last_epoch) for position, base in enumerate(self.base_lrs)]


def test_a_pasted_scheduler_that_would_ignore_a_groups_rate_or_position():
    assert "set the ratio with lr_mult" in problem(Net(), schedule=Noam, groups=SLOW_HEAD)
    assert "a schedule of its own" in problem(Net(), schedule=Staggered, groups=SLOW_HEAD)
    assert build(Net(), schedule="constant", groups={"top": {"match": "head", "schedule": Staggered}})


def test_a_floor_above_a_groups_rate_under_timms_name_for_it():
    class Floored(lr_scheduler.LRScheduler):
        def __init__(self, optimizer, lr_min):
            self.lr_min = lr_min
            super().__init__(optimizer)

        def get_lr(self):
            return [max(base * 0.5**self.last_epoch, self.lr_min) for base in self.base_lrs]

    assert "lr_min: 0.05 is above the lr of top" in problem(
        schedule={"type": Floored, "lr_min": 0.05}, groups=SLOW_HEAD
    )


def test_typos():
    assert 'Did you mean "betas"' in problem(optimizer={"type": "pytorch_optimizer.Lion", "beta": [0.9, 0.9]})
    assert "out of order" in problem(schedule={"type": "multistep", "gamma": 0.1, "milestones": [1, 500, 2, 500]})


def gan():
    return {"G": box(mapping=nn.Linear(2, 2), synthesis=nn.Linear(2, 2)), "D": nn.Linear(2, 1)}


def test_a_match_takes_nothing_from_a_group_that_steps_by_itself():
    groups = {"G": {}, "D": {}, "mapping": {"match": "G.mapping", "lr": 0.01}}
    factory = OptimizerFactory(lr=0.1, groups=groups)
    for call in (
        factory.per_group,
        lambda model: factory(model, only="G"),
        lambda m: factory.plan(m).build(m, only="G"),
    ):
        with pytest.raises(ConfigError, match='groups.mapping.match: takes tensors from the group "G".* parts'):
            call(gan())
    assert len(factory(gan(), only=["G", "mapping"])[0].param_groups) == 2 and factory(gan(), only="D")
    assert list(OptimizerFactory(lr=0.1, groups=groups, parts={"G": "G", "D": "D"}).per_part(gan())) == ["G", "D"]
    apart = OptimizerFactory(lr=0.1, groups={**groups, "G": {"exclude": "G.mapping"}})
    assert list(apart.per_group(gan())) == ["G", "D", "mapping"]
