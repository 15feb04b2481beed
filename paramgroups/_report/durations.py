"""Durations for a reader: in the unit that the config uses, and in steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._config.schedules import Schedule, schedule_key
from .._config.settings import Group
from .._config.values import Amount, Duration
from .._errors import Problems
from .._planning.layout import Layout
from .._schedules.sizes import Sizes, each
from .text import plural


class Unit(NamedTuple):
    name: str
    per_step: float


def units(layout: Layout) -> list[Unit]:
    """Return the units that the config counts in, with that of `total_steps` first."""
    groups, sizes = layout.groups, layout.sizes
    written = [
        layout.settings.total_steps,
        *(value for group in groups for value in (group.frozen_until, group.frozen_after)),
    ]
    written += [value for group in groups for own in group.schedules.values() for _, value in own.durations()]
    used = dict.fromkeys(item.unit for value in written for item in each(value) if isinstance(item, Amount))
    known = {"epoch": sizes.steps_per_epoch and 1 / sizes.steps_per_epoch, "token": sizes.tokens_per_step}
    return [Unit(name, size) for name in used if (size := known.get(name))]


def run_length(layout: Layout) -> str:
    """Describe the length of the run, for the end of the headline."""
    sizes, total = layout.sizes, layout.sizes.total_steps
    rates = {
        "epoch": f"{plural(sizes.steps_per_epoch or 0, 'step')} per epoch",
        "token": f"{plural(sizes.tokens_per_step or 0, 'token')} per step",
    }
    if not total:
        return "".join(f", {rates[unit.name]}" for unit in units(layout))
    others = [f" = {sizes.in_units(total, unit.name)} at {rates[unit.name]}" for unit in units(layout)]
    return f", {plural(total, 'step')}{''.join(others)}"


def in_steps(written: Duration, steps: int) -> str:
    is_plain = isinstance(written, int) or (isinstance(written, Amount) and written.unit == "step")
    return plural(steps, "step") if is_plain else f"{written} = {plural(steps, 'step')}"


def schedule_durations(schedule: Schedule, sizes: Sizes) -> Iterator[str]:
    """Yield a line for each duration that is not written in steps."""
    steps, interval = sizes.steps_in(schedule, Problems()), schedule.own.get("interval", 1)
    for key, value in schedule.durations():
        texts, is_telling = [], False
        for item, count in zip(each(value), each(steps[key])):
            if isinstance(item, int) and key != "interval" and isinstance(interval, Amount):
                item = Amount(item * interval.count, interval.unit)
            texts.append(in_steps(item, count))
            is_telling |= count > 0 and item != count
        if is_telling:
            yield f"{key}: {', '.join(texts)}"


def group_durations(group: Group, sizes: Sizes) -> list[str]:
    schedules = [(what, own) for what, own in group.schedules.items() if group.base(what) and not own.is_flat]
    return [f"{schedule_key(what)}.{line}" for what, own in schedules for line in schedule_durations(own, sizes)]


def moment(duration: Duration, sizes: Sizes) -> str:
    """Return a point of the run, as it was written and as a step."""
    steps = sizes.steps(duration, "", Problems())
    return f"{steps:,}" if isinstance(duration, int) else in_steps(duration, steps)
