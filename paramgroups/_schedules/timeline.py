"""One group's values over the steps: its schedules, bound to its base values and to the length of the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.optim import lr_scheduler

from .._config.schedules import SCHEDULE_KEYS, Schedule
from .._config.settings import Group
from .._config.values import Duration, Percent
from .._errors import Problems
from .curves import Curve
from .replay import CycledMomentum, Function, Replay

NO_TOTAL_STEPS = "needs total_steps. Pass it to the factory's call, or set total_steps in the config."


class Source(Protocol):
    def at(self, step: int, metrics: Sequence[float] = ()) -> float: ...


class Track(NamedTuple):
    """One value of one torch group."""

    what: str  # lr, weight_decay or momentum
    source: Source
    scale: float
    zero_until: int


@dataclass(frozen=True)
class Timeline:
    """A value is `source.at(step) * scale`. Values that never move have no entry."""

    tracks: dict[str, tuple[Source, float]]  # by lr, weight_decay, momentum
    frozen_until: int

    @property
    def takes_metric(self) -> bool:
        return any(isinstance(source, Replay) and source.takes_metric for source, _ in self.tracks.values())

    def listed(self) -> list[Track]:
        return [Track(what, *track, self.frozen_until * (what == "lr")) for what, track in self.tracks.items()]

    def times(self, factors: Mapping[str, float]) -> Timeline:
        tracks = {what: (source, scale * factors.get(what, 1.0)) for what, (source, scale) in self.tracks.items()}
        return Timeline(tracks, self.frozen_until)

    def sharing(self, known: dict[Source, Source]) -> Timeline:
        """With each source replaced by an equal one from `known`, so that it is evaluated and replayed once."""
        tracks = {what: (known.setdefault(source, source), scale) for what, (source, scale) in self.tracks.items()}
        return Timeline(tracks, self.frozen_until)


def values_at(tracks: Iterable[Track], step: int, metrics: Sequence[float] = ()) -> list[float]:
    """Each track's value at `step`. The plan and the scheduler both get theirs here."""
    values, previous = [], None
    for _, source, scale, zero_until in tracks:
        if source is not previous:  # groups that follow each other mostly have the same curve
            previous, factor = source, source.at(step, metrics)
        values.append(factor * scale if step >= zero_until else 0.0)
    return values


def describe(group: Group, timeline: Timeline, total_steps: int | None) -> dict[str, Any]:
    """What a checkpoint keeps of the schedules: the same exactly as long as the values follow the same course."""
    described: dict[str, Any] = {"frozen_until": timeline.frozen_until}
    for what, schedule in group.schedules.items():
        if what in timeline.tracks and not schedule.is_flat:
            relative = any(isinstance(value, Percent) for value in schedule.options.values())
            ends = schedule.is_closed or schedule.lr_argument == "max_lr"
            depends = (relative or ends) and not isinstance(schedule.options.get("steps"), int)
            described[SCHEDULE_KEYS[what]] = f"{schedule} over {total_steps} steps" if depends else str(schedule)
    return described


def make_timeline(group: Group, total_steps: int | None, problems: Problems) -> Timeline:
    tracks: dict[str, tuple[Source, float]] = {}
    for what, schedule in group.schedules.items():
        base = group.base(what)
        if not base or schedule.is_flat:
            continue
        if schedule.is_built_in:
            tracks[what] = (_curve(schedule, base, total_steps, problems), base)
        elif _lacks_total_steps(schedule, total_steps):
            problems.add(schedule.path, f"{schedule.type.__name__} {NO_TOTAL_STEPS}")
        else:
            try:
                tracks.update(_foreign_tracks(group, what, base, total_steps))
            except Exception as error:  # other people's code, on the user's options
                problems.add(schedule.path, f"{schedule} failed with: {error}. Correct its options.")
    frozen_until = _steps(group.frozen_until, total_steps, f"{group.path}.frozen_until", problems)
    if total_steps and frozen_until >= total_steps:
        text = f"step {frozen_until} is not within the run's {total_steps}, so the group never trains. Lower it."
        problems.warn(f"{group.path}.frozen_until", text)
    if frozen_until and group.lr is not None:
        tracks.setdefault("lr", (Curve(type="constant"), group.lr))
    return Timeline(tracks, frozen_until)


def _lacks_total_steps(schedule: Schedule, total_steps: int | None) -> bool:
    given = total_steps or schedule.options.keys() & {"total_steps", "epochs"}
    return schedule.is_a(lr_scheduler.OneCycleLR) and not given


def _foreign_tracks(group: Group, what: str, base: float, total_steps: int | None) -> dict[str, tuple[Source, float]]:
    schedule = group.schedules[what]
    if not schedule.is_scheduler:
        Function(schedule).at(0)
        return {what: (Function(schedule), base)}
    replay = Replay(schedule, {**(group.optimizer.values if what == "lr" else {}), "lr": base}, total_steps)
    momentum: dict[str, tuple[Source, float]] = {"momentum": (CycledMomentum(replay), 1.0)}
    return {what: (replay, 1.0), **(momentum if replay.cycles_momentum else {})}


def _steps(duration: Duration, whole: int | None, path: str, problems: Problems) -> int:
    if not isinstance(duration, Percent):
        return duration
    if whole is None and duration.share:
        problems.add(path, f"{duration} {NO_TOTAL_STEPS}")
    return math.ceil(duration.share * (whole or 1))


def _curve(schedule: Schedule, base: float, total_steps: int | None, problems: Problems) -> Curve:
    given = schedule.options
    fields: dict[str, Any] = dict(given)
    if "steps" in given:
        fields["steps"] = _steps(given["steps"], total_steps, schedule.path_of("steps"), problems)
    elif schedule.is_closed and total_steps is None:
        problems.add(schedule.path, f"{schedule.type} {NO_TOTAL_STEPS}")
        return Curve(type="constant")
    whole = fields.get("steps", total_steps)
    for key in given.keys() & {"warmup", "decay", "every", "timescale"}:
        fields[key] = _steps(given[key], whole, schedule.path_of(key), problems)
    if "milestones" in given:
        path = schedule.path_of("milestones")
        fields["milestones"] = tuple(sorted(_steps(at, whole, path, problems) for at in given["milestones"]))
    if "final_value" in given:
        fields["final_factor"] = fields.pop("final_value") / base
    warmup = fields.get("warmup", 0)
    fields.setdefault("timescale", warmup)
    if whole is not None and warmup > whole:
        problems.warn(schedule.path_of("warmup"), f"{warmup} steps outlast the run's {whole}. Try a percentage.")
    if schedule.is_closed:
        room = max(whole - warmup, 0)
        # Two percentages that fill the run overlap by a step once both are rounded up.
        if fields.get("decay", 0) > room + isinstance(given.get("decay"), Percent):
            text = f"{fields['decay']} steps do not fit after a warm-up of {warmup} in {whole} steps. Shorten one."
            problems.add(schedule.path_of("decay"), text)
        fields.update(steps=whole, decay=min(fields.get("decay", room), room))
    return Curve(type=schedule.type, **fields)
