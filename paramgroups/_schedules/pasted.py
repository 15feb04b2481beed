"""Reports where a pasted scheduler, which drives each group by itself, cannot do what was meant."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from .._config.schedules import schedule_key
from .._config.settings import Group
from .._errors import Problems
from .replay import Replay
from .timeline import Timeline

_MOST_STEPS = 2**14  # that are replayed for a check


def check_pasted(timelines: Mapping[Group, Timeline], total_steps: int | None, problems: Problems) -> None:
    sharers: dict[str, dict[Group, Replay]] = {}
    for group, timeline in timelines.items():
        if not (replay := timeline.replay) or replay.is_torchs:
            continue
        schedule = replay.schedule
        title = getattr(schedule.type, "__name__", "it")
        for what in replay.written & {"beta1" if own == "momentum" else own for own in group.schedules}:
            key = "momentum_schedule" if what == "beta1" and "momentum" in group.schedules else schedule_key(what)
            problems.warn(schedule.path, f"{title} sets {what}, and {key} overrides that. Remove one of the two.")
        sharers.setdefault(f"{schedule.path} {schedule}", {})[group] = replay
    for replays in [replays for replays in sharers.values() if len(replays) > 1]:
        (group, first), *others = replays.items()
        other = next((other for other, _ in others if other.lr != group.lr), None)
        if first.goes_by_position():
            text = f"{first.schedule} treats groups by their position, and here each is its first."
            problems.add(first.schedule.path, f"{text} Give each group a schedule of its own.")
        elif other and _give_the_same(first, replays[other], min(total_steps or _MOST_STEPS, _MOST_STEPS)):
            text = f"{first.schedule} sets absolute rates, so {group.name} and {other.name} would get the same."
            problems.add(first.schedule.path, f"{text} Give them one lr, and set the ratio with lr_mult.")


def _give_the_same(first: Replay, second: Replay, end: int) -> bool:
    if first.takes_metric:
        return False
    steps = itertools.takewhile(lambda step: step < end, (2**power for power in itertools.count()))
    try:
        return all(first.at(step) == second.at(step) for step in steps) and end > 2
    except Exception:  # other people's code, perhaps past its own end
        return True
