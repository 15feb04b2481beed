"""What a config says, once it is checked and its inheritance is worked out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .laws import Multiplier, Shape
from .optimizers import OptimizerSettings
from .schedules import Schedule
from .selectors import Selector
from .values import Amount, Duration

DEFAULT = "default"
# The keys that we add to each torch group.
LABELS = ("name", "group", "optimizer", "param_names", "configured")
# The options that choose an implementation. They belong to the machine and not to the run, so no checkpoint sets them.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    """What groups and rules have in common."""

    name: str
    path: str  # `groups.head`; empty for the top level
    match: Selector | None
    exclude: Selector | None
    optional: bool
    multipliers: dict[str, Multiplier]  # by what they multiply: lr, weight_decay, eps
    frozen: bool | None
    frozen_stats: bool | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Group(Entry):
    lr: float | None
    lr_like: tuple[torch.dtype, torch.device] | None  # set when lr was given as a tensor
    weight_decay: float | None  # None keeps the class's default
    optimizer: OptimizerSettings
    schedules: dict[str, Schedule]  # by what they drive: lr, weight_decay, momentum
    max_grad_norm: float | None
    clips_alone: bool
    frozen_until: Duration
    sources: dict[str, str]  # for each key that has a value, the path that gave it
    group_options: tuple[tuple[str, Any], ...] = ()

    def base(self, what: str) -> float | None:
        """The base value of lr, weight_decay, momentum or eps. None where the optimizer has no such thing."""
        if what == "eps":
            eps = {**self.optimizer.values, **dict(self.group_options)}.get("eps")
            return eps if isinstance(eps, (int, float)) else None
        if what == "momentum":
            return self.optimizer.momentum
        if what == "weight_decay":
            default = self.optimizer.values.get("weight_decay")
            known = default if isinstance(default, (int, float)) else None
            return known if self.weight_decay is None else self.weight_decay
        return self.lr


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Entry):
    layer_decay: float | None
    layers: tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    top: Group  # the top-level values by themselves
    groups: dict[str, Group]  # `default` first, then in config order
    rules: dict[str, Rule]
    rules_off: frozenset[str]
    total_steps: int | Amount | None
    strict: bool
    warnings: tuple[str, ...]
    on_nonfinite: str | None = None
    roles: tuple[tuple[str, Selector], ...] = ()  # in place of the inferred ones
    steps_per_epoch: int | None = None
    tokens_per_step: int | None = None
    base_shapes: tuple[tuple[str, Shape], ...] = ()
