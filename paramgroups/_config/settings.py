"""What a config says, once it is checked and its inheritance is worked out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .optimizers import OptimizerSettings
from .schedules import Schedule
from .selectors import Selector
from .values import Duration

DEFAULT = "default"
# The keys that we add to each torch group.
LABELS = ("name", "group", "optimizer", "param_names", "configured")
# The options that choose an implementation. They belong to the machine and not to the run, so no checkpoint sets them.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")

Multiplier = float | Callable[[str, torch.Tensor], float]


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    """What groups and rules have in common."""

    name: str
    path: str  # `groups.head`; empty for the top level
    match: Selector | None
    exclude: Selector | None
    optional: bool
    multipliers: dict[str, Multiplier]  # by what they multiply: lr, weight_decay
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
        """The base value of lr, weight_decay or momentum. None where the optimizer has no such thing."""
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
    total_steps: int | None
    strict: bool
    warnings: tuple[str, ...]
    on_nonfinite: str | None = None
    roles: tuple[tuple[str, Selector], ...] = ()  # in place of the inferred ones
