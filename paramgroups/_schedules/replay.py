"""Schedules that are other people's code: torch schedulers, and functions of the step."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from .._config.schedules import Schedule, arguments_of
from .._config.trials import NotingGroup
from .._config.typed import REQUIRED, signature_of
from .curves import PLATEAU, Metric

_TRIED_STEPS = 3
_BETAS = {"beta1": 0, "beta2": 1}


@dataclass(frozen=True, eq=False)
class Function:
    schedule: Schedule

    def at(self, step: int, metrics: Sequence[Metric] = ()) -> float:
        factor = float(self.schedule.type(step, **self.schedule.options))
        if not 0 <= factor < math.inf:
            text = f"gave the factor {factor} at step {step}. Return a finite number that is not negative."
            raise ValueError(f"{self.schedule.path}: {text}")
        return factor


class _StandIn(torch.optim.Optimizer):
    """A group for a scheduler to drive. On the real optimizer it would drive all groups alike."""

    def __init__(self, defaults: dict[str, Any], groups: list[NotingGroup]) -> None:
        # Not the base class's constructor, which imports the compiler and takes seconds to do so.
        self.__setstate__({"defaults": dict(defaults), "state": {}, "param_groups": groups})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return None


def is_from_torch(schedule: Schedule) -> bool:
    """Return whether it is one of torch's own schedulers, which read and write nothing that we do not know of."""
    return schedule.type.__module__.startswith("torch.") and all(map(is_from_torch, schedule.inner))


def is_plateau(scheduler: LRScheduler) -> bool:
    """Return whether it is a plateau scheduler. This goes by the name, since timm's is no subclass of torch's."""
    return any("Plateau" in base.__name__ for base in type(scheduler).__mro__)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is REQUIRED and parameter.kind == parameter.POSITIONAL_OR_KEYWORD


@dataclass(eq=False)
class Replay:
    """A scheduler as a function of the number of its steps, or of the metrics so far.

    It only ever runs forward from a fresh start. So it has no state to store, and cannot decay twice on resume.
    """

    schedule: Schedule
    defaults: dict[str, Any]  # the group's values
    filled: dict[str, Any]  # the arguments that depend on the run's sizes, by their paths within the block
    # Metrics are ignored up to this step. After it, the first of each interval is used.
    ignores_until: int = 0
    interval: int = 1
    top_lr: float | None = None  # what the optimizer's constructor gets, if that is not the group's own

    def __post_init__(self) -> None:
        self._metrics: Sequence[Metric] = ()
        self._restart()
        step = inspect.signature(self._scheduler.step).parameters
        first = next((name for name, parameter in step.items() if _is_required(parameter)), "")
        # timm's schedulers are told the count, and only one of them reads the metric that all of them accept.
        wants_metric = "metric" in first or "loss" in first
        self._takes_count = bool(first) and not wants_metric
        self.takes_metric = wants_metric or (is_plateau(self._scheduler) and len(step) > self._takes_count)
        self.is_torchs = is_from_torch(self.schedule)
        self.written: set[str] = set()  # the options beside lr that it has set so far
        if not self.is_torchs:  # a class that cannot step says so now
            self.try_steps()
            self.written = self._assigned_options()
            self._restart()

    # Equal ones give equal values, so one that has run already can serve for a new one.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replay) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.schedule, repr((self.defaults, self.filled, self.top_lr)), self.ignores_until, self.interval

    def try_steps(self, steps: int = _TRIED_STEPS) -> None:
        for _ in range(steps):
            if self.takes_metric:
                self._step(1.0)
            else:
                self._step()

    def _assigned_options(self) -> set[str]:
        found = {key for key in self.group.assigned if isinstance(self.defaults.get(key), (int, float))}
        if "betas" in self.group.assigned and self.defaults.get("betas"):
            found |= {"beta1", "beta2"}
        return found - {"lr", *(("momentum", "beta1") if self.cycles_momentum else ())}

    def goes_by_position(self) -> bool:
        """Return whether it gives two equal groups different values."""
        try:
            first, second = self._restart(groups=2)
            self.try_steps()
            return first != second
        except Exception:  # it may have a list with one value for each group
            return False
        finally:
            self._restart()

    def _restart(self, groups: int = 1) -> list[NotingGroup]:
        made = [NotingGroup({**self.defaults, "params": []}) for _ in range(groups)]
        optimizer = _StandIn({**self.defaults, "lr": self.top_lr or self.defaults["lr"]}, made)
        self.group = made[0]
        self._scheduler = self._make(self.schedule, optimizer, "")
        self._done = 0  # calls of its `step`
        self._read, self._last_used = 0, self.ignores_until  # metrics that were looked at, and the last one's step
        optimizer.step()  # or torch warns about the order of the calls
        return made

    def _make(self, schedule: Schedule, optimizer: _StandIn, prefix: str) -> Any:
        options = dict(schedule.options)
        options.update(
            {key: self.filled[prefix + key] for key in (*options, *schedule.from_run) if prefix + key in self.filled}
        )
        if schedule.lr_argument:
            options.setdefault(schedule.lr_argument, self.defaults["lr"])
            options.setdefault("cycle_momentum", "momentum" in self.defaults or "betas" in self.defaults)
            options = {key: value for key, value in options.items() if value != -1}
        if schedule.inner:
            inside = enumerate(schedule.inner)
            options["schedulers"] = [self._make(inner, optimizer, f"{prefix}schedulers.{i}.") for i, inner in inside]
        comes_later = signature_of(schedule.type).first in arguments_of(schedule.type).defaults
        made = schedule.type(optimizer=optimizer, **options) if comes_later else schedule.type(optimizer, **options)
        return made[0] if isinstance(made, tuple) else made  # timm's create_scheduler_v2 adds the number of epochs

    def at(self, step: int, metrics: Sequence[Metric] = ()) -> float:
        if self.takes_metric:
            self._use_metrics(metrics)
        else:
            if isinstance(self._scheduler, lr_scheduler.OneCycleLR):
                step = min(step, self._scheduler.total_steps)  # it raises past its end, where we hold the last value
            if step < self._done:
                self._restart()
            while self._done < step:
                self._step()
        if not self.is_torchs:
            self.written |= self._assigned_options()
        return max(float(self.group["lr"]), 0.0)

    def _step(self, *metric: float) -> None:
        self._done += 1
        if not self._takes_count:
            self._scheduler.step(*metric)
            return
        self._scheduler.step(self._done, *metric)
        if hasattr(self._scheduler, "step_update"):  # each of timm's listens to one of the two
            self._scheduler.step_update(self._done)

    def _use_metrics(self, metrics: Sequence[Metric]) -> None:
        if metrics is not self._metrics or len(metrics) < self._read:  # another history is replayed from its start
            self._restart()
            self._metrics = metrics
        for metric in metrics[self._read :]:
            if isinstance(metric, dict):
                self._take_over(metric)
            elif not isinstance(metric, tuple):
                self._step(metric)
            elif metric[0] > self.ignores_until and (
                self.interval == 1 or metric[0] // self.interval > self._last_used // self.interval
            ):
                self._last_used = metric[0]
                self._step(metric[1])
        self._read = len(metrics)

    def _take_over(self, state: dict[str, float]) -> None:
        plateau = getattr(self._scheduler, "lr_scheduler", self._scheduler)  # timm's holds one of torch's
        vars(plateau).update({key: state[key] for key in PLATEAU[1:]})
        self.group["lr"] = max([self.defaults["lr"] * state["factor"], *getattr(plateau, "min_lrs", ())])

    @cached_property
    def keeps_edits(self) -> bool:
        """Whether it multiplies the present rate, so that by hand an edit of the rate would last."""
        rates = []
        for factor in (1.0, 0.5):
            twin = replace(self)
            twin.try_steps(1)
            twin.group["lr"] *= factor
            twin.try_steps(1)
            rates.append(twin.group["lr"])
        return bool(rates[0] != rates[1])

    @property
    def is_selective(self) -> bool:
        """It takes metrics, but not each one."""
        return self.takes_metric and (self.ignores_until > 0 or self.interval > 1)

    def misses_metric(self, step: int, last_given: int) -> bool:
        """Return whether a metric is overdue at `step`.

        That of an interval may come late, as after a skipped update.
        """
        slack = 0 if self.interval == 1 else 2 * self.interval
        return self.takes_metric and step > max(self.ignores_until, last_given) + slack

    @property
    def cycles_momentum(self) -> bool:
        return "max_momentum" in self.group

    def option(self, what: str) -> float:
        """Return an option as of the last `at`."""
        if what == "momentum" and self.cycles_momentum and "betas" in self.group:
            what = "beta1"
        return float(self.group["betas"][_BETAS[what]] if what not in self.group else self.group[what])


@dataclass(frozen=True)
class WrittenOption:
    """An option that a scheduler sets beside the lr, as OneCycleLR does the momentum."""

    replay: Replay
    what: str = "momentum"

    def at(self, step: int, metrics: Sequence[Metric] = ()) -> float:
        self.replay.at(step, metrics)
        return self.replay.option(self.what)
