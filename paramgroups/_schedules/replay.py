"""Schedules that are other people's code: torch schedulers, and functions of the step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import lr_scheduler

from .._config.schedules import Schedule


@dataclass(frozen=True, eq=False)
class Function:
    schedule: Schedule

    def at(self, step: int, metrics: Sequence[float] = ()) -> float:
        factor = float(self.schedule.type(step, **self.schedule.options))
        if not 0 <= factor < math.inf:
            text = f"gave the factor {factor} at step {step}. Return a finite number that is not negative."
            raise ValueError(f"{self.schedule.path}: {text}")
        return factor


class _StandIn(torch.optim.Optimizer):
    """One group for a torch scheduler to drive. On the real optimizer it would drive all groups alike."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        # Not the base class's constructor, which imports the compiler and takes seconds to do so.
        self.__setstate__({"defaults": dict(defaults), "state": {}, "param_groups": [{**defaults, "params": []}]})

    def step(self, closure: Any = None) -> Any:
        return None


@dataclass(eq=False)
class Replay:
    """A torch scheduler as a function of the step and the metrics so far.

    It only ever runs forward from a fresh start. So it has no state to store, and cannot decay twice on resume.
    """

    schedule: Schedule
    defaults: dict[str, Any]
    total_steps: int | None

    def __post_init__(self) -> None:
        self.takes_metric = self.schedule.is_a(lr_scheduler.ReduceLROnPlateau)
        self._metrics: Sequence[float] = ()
        self._restart()

    # Equal ones give equal values, so one that has run already can serve for a new one.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replay) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.schedule, repr(self.defaults), self.total_steps

    def _restart(self) -> None:
        optimizer = _StandIn(self.defaults)
        self._group = optimizer.param_groups[0]
        self._scheduler = self._make(self.schedule, optimizer)
        self._done = 0
        optimizer.step()  # or torch warns about the order of the calls

    def _make(self, schedule: Schedule, optimizer: _StandIn) -> Any:
        options = dict(schedule.options)
        if schedule.lr_argument:
            options.setdefault(schedule.lr_argument, self.defaults["lr"])
            options.setdefault("cycle_momentum", "momentum" in self.defaults or "betas" in self.defaults)
        if schedule.is_a(lr_scheduler.OneCycleLR) and "epochs" not in options:
            options.setdefault("total_steps", self.total_steps)
        if "schedulers" in options:
            options["schedulers"] = [self._make(inner, optimizer) for inner in options["schedulers"]]
        if schedule.is_a(lr_scheduler.ChainedScheduler):
            return schedule.type(optimizer=optimizer, **options)
        return schedule.type(optimizer, **options)

    def at(self, step: int, metrics: Sequence[float] = ()) -> float:
        target = len(metrics) if self.takes_metric else step
        if isinstance(self._scheduler, lr_scheduler.OneCycleLR):
            target = min(target, self._scheduler.total_steps)  # it raises past its end, where we hold the last value
        if target < self._done or metrics is not self._metrics:  # another history is replayed from its start
            self._restart()
            self._metrics = metrics
        for index in range(self._done, target):
            self._scheduler.step(*[metrics[index]] if self.takes_metric else ())
        self._done = target
        return max(float(self._group["lr"]), 0.0)

    @property
    def cycles_momentum(self) -> bool:
        return "max_momentum" in self._group

    @property
    def momentum(self) -> float:
        """As of the last `at`."""
        return float(self._group["betas"][0] if "betas" in self._group else self._group["momentum"])


@dataclass(frozen=True)
class CycledMomentum:
    """The momentum that OneCycleLR and CyclicLR set beside the lr."""

    replay: Replay

    def at(self, step: int, metrics: Sequence[float] = ()) -> float:
        self.replay.at(step, metrics)
        return self.replay.momentum
