"""The built-in curves, as pure functions from the step to a factor, and the timing around any curve."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .._errors import config_error
from .sizes import TokenClock

# A metric for a plateau scheduler. It comes with its step where that decides whether it is used.
# The first may be a dict with the keys of `PLATEAU`, which stands for the history of torch's own scheduler.
Metric = float | tuple[int, float] | dict[str, float]
PLATEAU = ("factor", "best", "num_bad_epochs", "cooldown_counter")  # the product of its cuts, and its attributes


class Source(Protocol):
    def at(self, step: Any, metrics: Sequence[Metric] = ()) -> float: ...


@dataclass(frozen=True, kw_only=True)
class TimedCurve:
    """All durations are in steps, and all values in the curve's own unit."""

    curve: Source
    begin: int = 0  # the step of the run from which all below count
    offset: int = 0
    interval: int = 1
    end: int | None = None  # from here on the value is held
    delay: int = 0  # the step that is the curve's 0
    stride: int = 1  # the steps in one of the curve's
    warmup: int = 0
    warmup_offset: int = 0
    warmup_curve: str = "linear"
    is_smooth: bool = False  # the warm-up moves at every step, whatever the interval
    target: float | None = 1.0  # where the warm-up leads; None for the curve's present value
    start_factor: float = 0.0  # of the target
    start: float | None = None  # in place of that
    token_clock: TokenClock | None = None  # if some of its durations are in tokens

    def at_tokens(self, step: int, by_tokens: float, metrics: Sequence[Metric] = ()) -> float:
        """Return the value after `step` steps, in which as many tokens were seen as `by_tokens` steps would have."""
        counted = self.token_clock.step_at(step, by_tokens) if self.token_clock else step
        is_continuous = self.interval == 1 and hasattr(self.curve, "corners")  # a built-in curve
        return self.at(counted if is_continuous else math.floor(counted + 1e-9), metrics)

    def at(self, step: float, metrics: Sequence[Metric] = ()) -> float:
        step = max(step - self.begin, 0) + self.offset
        moved = step if self.interval == 1 else step - step % self.interval
        if self.end is not None and step > self.end:
            step, moved = self.end, min(moved, self.end)
        risen = step if self.is_smooth else moved
        if risen >= self.warmup:
            return self.curve.at(self._strides(max(moved - self.delay, 0)), metrics)
        rise = min((risen + self.warmup_offset) / self.warmup, 1.0)
        if self.warmup_curve == "sine":
            rise = math.sin(math.pi / 2 * rise)
        target = self.curve.at(self._strides(moved), metrics) if self.target is None else self.target
        if self.start is None:
            return target * (self.start_factor + (1 - self.start_factor) * rise)
        return self.start + (target - self.start) * rise

    def _strides(self, steps: float) -> float:
        return steps if self.stride == 1 else steps // self.stride

    def corners(self) -> list[int]:
        """Return the steps at which the value may bend or jump."""
        of_curve = [self.delay + step for step in getattr(self.curve, "corners", ())]
        return [self.begin + max(step - self.offset, 0) for step in (0, self.warmup, self.end or 0, *of_curve)]


# The built-in curves, as pure functions from the step to a factor.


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

    def at(self, step: float, metrics: Sequence[Metric] = ()) -> float:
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

    def _closing(self, since: float) -> float:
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

    def at(self, step: float, metrics: Sequence[Metric] = ()) -> float:
        index = bisect_right(self.corners, step) - 1
        if index == len(self.phases):
            return self.phases[-1].end
        kind, start, end, power = self.phases[index]
        begins, ends = self.corners[index : index + 2]
        return start if kind == "constant" else between(kind, start, end, (step - begins) / (ends - begins), power)
