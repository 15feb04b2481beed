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


def each(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def read_sizes(settings: Settings, arguments: Mapping[str, Any], problems: Problems) -> Sizes:
    """Return the sizes of the run. The config's values win over the call's."""
    block = parse.Block(dict(arguments), "", problems)
    sizes = Sizes()
    for key in reversed(parse.SIZES):  # `total_steps` last, as it may need the others
        before = len(problems.errors)
        values = getattr(settings, key), block.get(key, parse.SIZES[key])
        own, given = (value and sizes.steps(value, key, problems) for value in values)
        if len(problems.errors) > before:
            problems.raise_any()  # or each schedule would ask for it again
        if own and given and own != given:
            problems.warn(key, f"using the config's {own}, and ignoring the call's {given}.")
        found: dict[str, Any] = {key: own or given}
        sizes = dataclasses.replace(sizes, **found)
        if isinstance(length := values[0] or values[1], Amount) and length.unit == "token":
            sizes = dataclasses.replace(sizes, total_tokens=math.ceil(length.count))
    return sizes
