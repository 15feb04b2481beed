"""Lets durations in tokens go by the tokens that were really seen, while the others go on counting steps.

Under a trainer whose epochs may differ in length, epochs take the place of tokens. See `Sizes.counted`.
"""

from __future__ import annotations

from dataclasses import dataclass

from .._config.schedules import Schedule
from .._config.values import Amount, Duration, Percent
from .._errors import Problems
from .sizes import Sizes, each

# The durations that name a point of the run. The others are widths, and follow the curve that they are part of.
_POINTS = ("warmup", "milestones", "until")


@dataclass(frozen=True)
class TokenClock:
    """Which of the two counts a schedule reads. Both are in steps: the tokens' is what they would take as planned.

    A schedule may begin in one unit and end in the other, as a warm-up of 100 steps does in a run of 1e9 tokens.
    It then reads the first until `handover`, and from there on the second.
    """

    ends_in_tokens: bool
    handover: int = 0

    def reading(self, step: int, by_tokens: float) -> float:
        first, second = (step, by_tokens) if self.ends_in_tokens else (by_tokens, step)
        return first if first < self.handover else max(second, self.handover)


def is_in_tokens(duration: Duration | None, sizes: Sizes) -> bool:
    if isinstance(duration, Percent):
        return sizes.ends_by_count
    return isinstance(duration, Amount) and duration.unit == sizes.counted


def clock_of(schedule: Schedule, sizes: Sizes) -> TokenClock | None:
    """Return None for a schedule that has nothing to do with tokens."""
    steps, own_length = sizes.steps_in(schedule, Problems()), schedule.own.get("steps")
    uses_length = own_length is not None or schedule.is_closed or "total_steps" in schedule.from_run.values()
    interval = schedule.own.get("interval")

    def is_counted(duration: Duration | None) -> bool:
        return is_in_tokens(interval if isinstance(duration, int) else duration, sizes)  # a number counts intervals

    length_in_tokens = is_counted(own_length) if own_length is not None else sizes.ends_by_count
    start = steps["start"] if "start" in schedule.own else 0
    starts_by_tokens = is_counted(schedule.own.get("start"))
    points, widths = [(start, starts_by_tokens)] if start else [], list[tuple[int, bool]]()
    for key, value in schedule.durations():
        for duration, step in zip(each(value), each(steps[key])):
            in_tokens = length_in_tokens if isinstance(duration, Percent) else is_counted(duration)
            if step and key.rpartition(".")[2] in _POINTS:
                # Nothing records the step at which the tokens reached the start, so what counts from it counts tokens.
                points.append((start + step, in_tokens or starts_by_tokens))
            elif step and key not in ("start", "steps"):
                widths.append((step, in_tokens))
    _, longest_in_tokens = max(widths or points, default=(0, False))
    is_by_epochs = sizes.counted == "epoch" and is_counted(interval)  # whatever ends the run
    ends_in_tokens = is_by_epochs or (length_in_tokens if uses_length else longest_in_tokens)
    handover = max((step for step, in_tokens in points if in_tokens != ends_in_tokens), default=0)
    return TokenClock(ends_in_tokens, handover) if ends_in_tokens or handover else None
