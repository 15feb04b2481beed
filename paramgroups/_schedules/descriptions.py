"""What a checkpoint keeps of the schedules, so that a resumed run can tell whether they have changed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._config.keys import FREEZE_TIMES
from .._config.schedules import DEFAULTS, SCHEDULE_KEYS, Schedule, arguments_of
from .._config.settings import Group
from .._config.values import Percent
from .sizes import Sizes, each, size_for
from .timeline import Timeline


def describe_schedules(group: Group, timeline: Timeline, sizes: Sizes) -> dict[str, Any]:
    """Describe each schedule as it was written, with the sizes that it depends on."""
    times = zip(FREEZE_TIMES, timeline.freeze_steps)
    described: dict[str, Any] = {key: step for key, step in times if step is not None}
    return described | _schedules(group, timeline, lambda what, schedule: _with_sizes(schedule, sizes))


def describe_in_tokens(group: Group, timeline: Timeline, sizes: Sizes) -> dict[str, Any]:
    """Return the entries of `describe_schedules` that depend on the batch, in a form that holds for any batch."""

    def text(what: str, schedule: Schedule) -> str:
        if not timeline.tracks[what][0].token_clock:
            return _with_sizes(schedule, sizes)
        length = f"{sizes.total_tokens} tokens" if sizes.total_tokens else f"{sizes.total_steps} steps"
        return f"{schedule} over {length}" if "total_steps" in sizes_used(schedule) else str(schedule)

    if not timeline.counts_tokens:
        return {}
    described = _schedules(group, timeline, text)
    for key, is_in_tokens in zip(FREEZE_TIMES, timeline.freezes_by_tokens):
        if is_in_tokens:
            written = getattr(group, key)
            described[key] = (
                f"{written} of {sizes.total_tokens} tokens" if isinstance(written, Percent) else str(written)
            )
    return described


def _schedules(group: Group, timeline: Timeline, text_of: Callable[[str, Schedule], str]) -> dict[str, Any]:
    texts = {
        what: text_of(what, schedule)
        for what, schedule in group.schedules.items()
        if what in timeline.tracks and not schedule.is_flat
    }
    described: dict[str, Any] = {key: texts.pop(what) for what, key in SCHEDULE_KEYS.items() if what in texts}
    return described | ({"option_schedules": tuple(sorted(texts.items()))} if texts else {})


def _with_sizes(schedule: Schedule, sizes: Sizes) -> str:
    used = sizes_used(schedule) - sizes.made_up
    text = f"{schedule} over {sizes.total_steps} steps" if "total_steps" in used else str(schedule)
    return text + "".join(f", with {key} {getattr(sizes, key)}" for key in sorted(used - {"total_steps"}))


def sizes_used(schedule: Schedule) -> set[str]:
    durations = [item for _, value in schedule.durations() for item in each(value)]
    used = {*filter(None, map(size_for, durations)), *schedule.from_run.values()}
    if schedule.is_closed or schedule.lr_argument == "max_lr":
        used.add("total_steps")
    steps = schedule.own.get("steps", schedule.options.get("steps"))
    is_relative = steps is None or isinstance(steps, Percent) or isinstance(schedule.own.get("start"), Percent)
    return used if is_relative else used - {"total_steps"}


def sizes_used_by(groups: list[Group]) -> set[str]:
    """Return the sizes of the run on which the groups' schedules and timed freezing depend."""
    freezes = [size_for(duration) for group in groups for duration in group.freeze_times]
    return set(filter(None, freezes)).union(
        *(sizes_used(schedule) for group in groups for schedule in group.schedules.values())
    )


def spelt_defaults(group: Group) -> tuple[str, ...]:
    """Return the entries in `describe_schedules`'s texts that only spell out a default."""
    return tuple(entry for schedule in group.schedules.values() for entry in _defaults(schedule))


def _defaults(schedule: Schedule) -> Iterator[str]:
    theirs = {} if schedule.is_built_in else arguments_of(schedule.type).defaults
    for key, value in {**DEFAULTS, **theirs}.items():
        if isinstance(value, (int, float, str)):
            yield f"{key}={value}"
    for inner in schedule.inner:
        yield from _defaults(inner)


def same_description(before: object, now: object, defaults: Collection[str]) -> bool:
    """Return whether two stored descriptions differ in nothing but defaults that one of them spells out."""

    def tokens(text: str) -> list[str]:
        return [token for token in re.split(r"[(), ]+", text) if token and token not in defaults]

    if isinstance(before, tuple) and isinstance(now, tuple) and len(before) == len(now):
        return all(same_description(one, other, defaults) for one, other in zip(before, now))
    if before == now or not (isinstance(before, str) and isinstance(now, str)):
        return bool(before == now)
    # Release 0.1 left out the length of the run where only milestones depended on it.
    return tokens(before) in (tokens(now), tokens(now.partition(" over ")[0]))
