"""The built-in schedules, as pure functions from the step to a factor."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# The share that is left of the way from the final to the base value, at progress p through the closing phase.
_SHARE: dict[str, Callable[[float, float], float]] = {
    "linear": lambda p, _: 1 - p,
    "cosine": lambda p, _: (1 + math.cos(math.pi * p)) / 2,
    "sqrt": lambda p, _: 1 - math.sqrt(p),
    "poly": lambda p, power: (1 - p) ** power,
}


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The fields are the schedule's keys, with every duration in steps."""

    type: str
    warmup: int = 0
    warmup_from: float = 0.0
    warmup_curve: str = "linear"
    steps: int | None = None
    decay: int = 0
    final_factor: float = 0.0
    cycles: int = 1
    power: float = 1.0
    gamma: float = 1.0
    every: int = 1
    staircase: bool = False
    timescale: int = 1
    milestones: tuple[int, ...] = ()

    def at(self, step: int, metrics: Sequence[float] = ()) -> float:
        if self.steps is not None and step > self.steps:
            step = self.steps
        factor = self.gamma ** bisect_right(self.milestones, step) if self.milestones else 1.0
        if step < self.warmup:
            rise = step / self.warmup
            if self.warmup_curve == "sine":
                rise = math.sin(math.pi / 2 * rise)
            return factor * (self.warmup_from + (1 - self.warmup_from) * rise)
        if self.decay and self.steps:
            return self._closing(step - (self.steps - self.decay))
        since = step - self.warmup
        if self.type == "exponential":
            return float(self.gamma ** (since // self.every if self.staircase else since / self.every))
        if self.type == "inverse_sqrt":
            return 1 / math.sqrt(1 + since / self.timescale)
        return factor

    def _closing(self, since: int) -> float:
        if since <= 0:
            return 1.0
        if since >= self.decay:
            return self.final_factor
        progress = since * self.cycles % self.decay / self.decay  # in integers, so restarts fall on the exact step
        if self.type == "geometric":
            return float(self.final_factor**progress)
        return self.final_factor + (1 - self.final_factor) * _SHARE[self.type](progress, self.power)
