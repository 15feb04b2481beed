"""The length of the run and of its units, which turn durations into steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from .._config import values as parse
from .._config.schedules import Schedule
from .._config.settings import Settings
from .._config.values import Amount, Duration, Percent
from .._errors import Problems

_SIZE_OF = {"epoch": "steps_per_epoch", "token": "tokens_per_step"}


def lacks(key: str) -> str:
    flag = f"--{key.replace('_', '-')}"
    return f"needs {key}. Set it in the config, or pass it to the factory's call. The command takes {flag}."


def size_for(duration: Duration) -> str | None:
    """Return the name of the size that a duration depends on, if any."""
    if isinstance(duration, int):
        return None
    return "total_steps" if isinstance(duration, Percent) else _SIZE_OF.get(duration.unit)


@dataclass(frozen=True)
class Sizes:
    """All in updates. None where nobody has said."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    tokens_per_step: int | None = None
    total_tokens: int | None = None  # where `total_steps` was given in tokens
    # The unit of which the run may keep a count of its own beside the steps: "token", or under a trainer "epoch".
    counted: str = "token"
    ends_by_epochs: bool = False
    made_up: frozenset[str] = frozenset()  # the names of sizes that only stand in for unknown ones

    @property
    def named(self) -> dict[str, int | None]:
        """The sizes that a user gives."""
        return {key: getattr(self, key) for key in parse.SIZES}

    @property
    def ends_by_count(self) -> bool:
        """Whether the run's length is in the unit that is counted."""
        return self.total_tokens is not None if self.counted == "token" else self.ends_by_epochs

    def counting_as(self, other: Sizes) -> Sizes:
        return dataclasses.replace(self, counted=other.counted, ends_by_epochs=other.ends_by_epochs)

    def steps_for(self, tokens: int) -> float:
        """Return the steps that so many tokens take as planned. The whole run takes exactly `total_steps`."""
        if self.total_tokens and self.total_steps:
            return tokens * self.total_steps / self.total_tokens
        return tokens / (self.tokens_per_step or 1)

    def steps(self, duration: Duration, path: str, problems: Problems, interval: int = 1) -> int:
        """Return a duration in steps, rounded up. A plain number counts intervals."""
        if isinstance(duration, int):
            return duration * interval
        size = getattr(self, key) if (key := size_for(duration)) else 1
        if key and size is None and not parse.is_zero(duration):
            problems.add(path, f"{duration} {lacks(key)}")
        count = duration.share if isinstance(duration, Percent) else duration.count
        return math.ceil(count * Fraction(size or 1) ** (-1 if key == "tokens_per_step" else 1))

    def steps_in(self, schedule: Schedule, problems: Problems) -> dict[str, Any]:
        """Return each of a schedule's durations in steps. Percentages are of its own span, where it has one."""
        found: dict[str, Any] = {}
        sizes = self
        for key, value in schedule.durations():
            path, interval = schedule.path_of(key), found.get("interval", 1)
            steps = tuple(sizes.steps(item, path, problems, interval) for item in each(value))
            found[key] = steps if isinstance(value, tuple) else steps[0]
            if key == "start" and key in schedule.own:
                sizes = dataclasses.replace(self, total_steps=self.steps_after(found[key]))
            elif key == "steps" and key in schedule.own:
                sizes = dataclasses.replace(self, total_steps=found[key])
        return found

    def steps_after(self, start: int) -> int | None:
        """Return the length of the rest of the run."""
        return self.total_steps and max(self.total_steps - start, 1)

    def in_units(self, steps: int, unit: str) -> Amount:
        size = Fraction(getattr(self, _SIZE_OF[unit]))
        return Amount(Fraction(f"{float(steps / size if unit == 'epoch' else steps * size):.4g}"), unit)


def each(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def read_sizes(settings: Settings, arguments: Mapping[str, Any], problems: Problems) -> Sizes:
    """Return the sizes of the run. The config's values win over the call's."""
    block = parse.Block(dict(arguments), "", problems)
    sizes = Sizes()
    for key in reversed(parse.SIZES):  # `total_steps` last, as it may need the others
        before = len(problems.errors)
        values = getattr(settings, key), block.get(key, parse.SIZES[key])
        in_config, given = (value and sizes.steps(value, key, problems) for value in values)
        if len(problems.errors) > before:
            problems.raise_any()  # or each schedule would ask for it again
        if in_config and given and in_config != given:
            problems.warn(key, f"using the config's {in_config}, and ignoring the call's {given}.")
        found: dict[str, Any] = {key: in_config or given}
        sizes = dataclasses.replace(sizes, **found)
        if isinstance(length := values[0] or values[1], Amount) and length.unit == "token":
            sizes = dataclasses.replace(sizes, total_tokens=math.ceil(length.count))
    return sizes


# Lets durations in tokens go by the tokens that were really seen, while the others go on counting steps.
#
# Under a trainer whose epochs may differ in length, epochs take the place of tokens. See `Sizes.counted`.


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

    def step_at(self, step: int, by_tokens: float) -> float:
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
