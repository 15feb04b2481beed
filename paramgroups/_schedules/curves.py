"""The built-in curves, as pure functions from the step to a factor."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import config_error
from .timed_curve import Metric

# The share that is left of the way from the final to the base value, at progress p through the closing phase.
_SHARE: dict[str, Callable[[float, float], float]] = {
    "linear": lambda p, _: 1 - p,
    "cosine": lambda p, _: (1 + math.cos(math.pi * p)) / 2,
    "sqrt": lambda p, _: 1 - math.sqrt(p),
    "poly": lambda p, power: (1 - p) ** power,
}


def between(kind: str, start: float, end: float, progress: float, power: float) -> float:
    if kind == "geometric":
        return float(start * (end / start) ** progress)
    return end + (start - end) * _SHARE[kind](progress, power)


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The fields are the schedule's keys, with every duration in steps from the curve's start."""

    type: str
    steps: int = 0
    decay: int = 0
    final_factor: float = 0.0
    cycles: int = 1
    power: float = 1.0
    gamma: float = 1.0
    every: int = 1
    staircase: bool = False
    timescale: int = 1
    milestones: tuple[int, ...] = ()

    def at(self, step: int, metrics: Sequence[Metric] = ()) -> float:
        if self.decay:
            return self._closing(step - (self.steps - self.decay))
        if self.type == "exponential":
            return self._power(step // self.every if self.staircase else step / self.every)
        if self.type == "inverse_sqrt":
            return 1 / math.sqrt(1 + step / self.timescale)
        return self._power(bisect_right(self.milestones, step))

    def _power(self, exponent: float) -> float:
        try:
            return float(self.gamma**exponent)
        except OverflowError:
            text = f"{self.gamma} to the power of {exponent:g} is too large for a number. Write a gamma below 1."
            raise config_error([(f"gamma of the {self.type} schedule", text)]) from None

    def _closing(self, since: int) -> float:
        if since <= 0:
            return 1.0
        if since >= self.decay:
            return self.final_factor
        progress = since * self.cycles % self.decay / self.decay  # in integers, so restarts fall on the exact step
        return between(self.type, 1.0, self.final_factor, progress, self.power)

    @property
    def corners(self) -> tuple[int, ...]:
        return self.steps, *self.milestones


class Phase(NamedTuple):
    type: str
    start: float
    end: float
    power: float


@dataclass(frozen=True)
class Phases:
    corners: tuple[int, ...]  # where each phase begins, and where the last one ends
    phases: tuple[Phase, ...]

    def at(self, step: int, metrics: Sequence[Metric] = ()) -> float:
        index = bisect_right(self.corners, step) - 1
        if index == len(self.phases):
            return self.phases[-1].end
        kind, start, end, power = self.phases[index]
        begins, ends = self.corners[index : index + 2]
        return start if kind == "constant" else between(kind, start, end, (step - begins) / (ends - begins), power)
