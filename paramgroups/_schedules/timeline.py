"""One group's values over the steps: its schedules, bound to its base values and to the length of the run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._config.schedules import Schedule
from .._config.settings import Group
from .._errors import Problems
from .curves import Curve
from .replay import Replay, WrittenOption, is_from_torch
from .sizes import Sizes, each, size_for
from .sources import Tracks, make_tracks
from .timed_curve import Metric, TimedCurve
from .tokens import is_in_tokens


class Track(NamedTuple):
    """One value of one torch group."""

    what: str  # lr, weight_decay, momentum or another option
    source: TimedCurve
    scale: float
    zero_in: Timeline | None  # the value is 0 while this is frozen


@dataclass(frozen=True)
class Timeline:
    """A value is `source.at(step) * scale`. Values that never move have no entry."""

    tracks: Tracks  # by lr, weight_decay, momentum or another option
    frozen_until: int
    counts_epochs: bool = False
    frozen_after: int | None = None
    freezes_by_tokens: tuple[bool, bool] = (False, False)  # which of the two were given in tokens

    def is_frozen_at(self, step: int, by_tokens: float | None = None) -> bool:
        until, after = (step if by_tokens is None or not flag else by_tokens for flag in self.freezes_by_tokens)
        return is_frozen(self.frozen_until, until) or has_stopped(self.frozen_after, after)

    @property
    def counts_tokens(self) -> bool:
        return any(self.freezes_by_tokens) or any(source.token_clock for source, _ in self.tracks.values())

    @property
    def listeners(self) -> list[Replay]:
        """The schedulers that take a metric."""
        curves = [source.curve for source, _ in self.tracks.values()]
        return [curve for curve in curves if isinstance(curve, Replay) and curve.takes_metric]

    def listed(self) -> list[Track]:
        zero_in = self if self.frozen_until or self.frozen_after else None
        return [Track(what, *track, zero_in if what == "lr" else None) for what, track in self.tracks.items()]

    @property
    def replay(self) -> Replay | None:
        """The pasted scheduler that gives the lr, if there is one."""
        curve = self.tracks["lr"][0].curve if "lr" in self.tracks else None
        return curve if isinstance(curve, Replay) else None

    def with_late_options(self, values: Mapping[str, Any]) -> Timeline:
        """Add the options that a pasted scheduler has only now begun to set. `values` are the torch group's own."""
        if not (replay := self.replay):
            return self
        late: Tracks = {}
        for what in sorted(replay.written - self.tracks.keys()):
            multiplier = values[what] / replay.defaults[what] if what in values and replay.defaults[what] else 1.0
            late[what] = replace(self.tracks["lr"][0], curve=WrittenOption(replay, what), warmup=0), multiplier
        return replace(self, tracks={**self.tracks, **late})

    def times(self, factors: Mapping[str, float]) -> Timeline:
        tracks = {what: (source, scale * factors.get(what, 1.0)) for what, (source, scale) in self.tracks.items()}
        return replace(self, tracks=tracks)

    def sharing(self, known: dict[TimedCurve, TimedCurve]) -> Timeline:
        """Return a timeline that reuses equal sources from `known`, so that each is evaluated and replayed once."""
        tracks = {what: (known.setdefault(source, source), scale) for what, (source, scale) in self.tracks.items()}
        return replace(self, tracks=tracks)


def is_frozen(frozen_until: int, step: float) -> bool:
    """Return whether a group still waits at `step`. The schedules and the step both ask here."""
    return step < frozen_until


def has_stopped(frozen_after: int | None, step: float) -> bool:
    return frozen_after is not None and step >= frozen_after


def values_at(
    tracks: Iterable[Track], step: int, metrics: Sequence[Metric] = (), by_tokens: float | None = None
) -> list[float]:
    """Return each track's value at `step`. The plan and the scheduler both get theirs here.

    `by_tokens` is the number of steps that the tokens so far would have taken, where they are counted.
    """
    values, previous = [], None
    for _, source, scale, zero_in in tracks:
        if source is not previous:  # groups that follow each other mostly have the same curve
            previous = source
            factor = source.at(step, metrics) if by_tokens is None else source.at_tokens(step, by_tokens, metrics)
        values.append(0.0 if zero_in and zero_in.is_frozen_at(step, by_tokens) else factor * scale)
    return values


def _seen_by(schedule: Schedule, group: Group) -> tuple[dict[str, Any], float | None]:
    """Return the values of the group that a pasted scheduler sees, and the optimizer's own rate."""
    if not schedule.is_scheduler or is_from_torch(schedule):  # so that equal groups share one replay
        return group.optimizer.values, None
    decay = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
    return {**group.optimizer.values, **decay, **dict(group.group_options), "name": group.name}, group.top_lr


def make_timeline(group: Group, sizes: Sizes, problems: Problems) -> Timeline:
    tracks: Tracks = {}
    for what, schedule in group.schedules.items():
        if (base := group.base(what)) and not schedule.is_flat:
            values, top_lr = _seen_by(schedule, group) if what == "lr" else ({}, None)
            own = make_tracks(schedule, what, base, values, sizes, problems, top_lr)
            if what == "momentum" and own and "momentum" not in group.options:
                tracks.pop("beta1", None)  # which the scheduler of the lr sets
            tracks |= own
    frozen_until = sizes.steps(group.frozen_until, group.path_of("frozen_until"), problems)
    if sizes.total_steps and frozen_until >= sizes.total_steps:
        text = f"step {frozen_until} is not within the run's {sizes.total_steps}, so the group never trains. Lower it."
        problems.warn(group.path_of("frozen_until"), text)
    frozen_after = group.frozen_after and sizes.steps(group.frozen_after, group.path_of("frozen_after"), problems)
    if frozen_after and frozen_after <= frozen_until and _trains_in_a_longer_run(group, sizes):
        problems.warn(group.path_of("frozen_after"), f"leaves the group no step in a run of {sizes.total_steps}.")
    elif frozen_after and frozen_after <= frozen_until:
        text = f"step {frozen_after} is not after frozen_until, so the group would never train. Raise it."
        problems.add(group.path_of("frozen_after"), text)
    _check_starts(group, tracks, frozen_until, sizes, problems)
    _check_below_one(group, tracks, sizes, problems)
    if (frozen_until or frozen_after) and group.lr is not None:
        tracks.setdefault("lr", (TimedCurve(curve=Curve(type="constant")), group.lr))
    written = [value for schedule in group.schedules.values() for _, value in schedule.durations()]
    used = {size_for(item) for value in (*written, group.frozen_until, group.frozen_after or 0) for item in each(value)}
    by_tokens = is_in_tokens(group.frozen_until, sizes), is_in_tokens(group.frozen_after, sizes)
    return Timeline(tracks, frozen_until, "steps_per_epoch" in used, frozen_after or None, by_tokens)


def _trains_in_a_longer_run(group: Group, sizes: Sizes) -> bool:
    """Return whether only the shortness of this run, as of a smoke test, leaves no step between the two keys."""
    longer = replace(sizes, total_steps=10**9)
    until, after = (longer.steps(own or 0, "", Problems()) for own in (group.frozen_until, group.frozen_after))
    return until < after


def _check_below_one(group: Group, tracks: Tracks, sizes: Sizes, problems: Problems) -> None:
    """Refuse a curve that takes a moment's decay rate to 1, from where the moment grows without end."""
    for what in tracks.keys() & group.schedules.keys() & {"momentum", "beta1", "beta2"}:
        (source, scale), schedule = tracks[what], group.schedules[what]
        if not schedule.is_built_in:  # whose values are known only by running it
            continue
        end = (sizes.total_steps or 2**40) - 1
        steps = {*(step for step in source.corners() if step < end), *(2**n for n in range(end.bit_length())), end}
        step = next((step for step in sorted(steps) if source.at(step) * scale >= 1), None)
        if step is not None:
            problems.add(
                schedule.path, f"takes {what} to {source.at(step) * scale:.4g} by step {step}. Keep it below 1."
            )


def _check_starts(group: Group, tracks: Tracks, frozen_until: int, sizes: Sizes, problems: Problems) -> None:
    """Report a `start` after the run, and a warm-up that was written for this group and that it would sleep through."""
    for what in group.schedules.keys() & tracks.keys():
        schedule, timing = group.schedules[what], tracks[what][0]
        if sizes.total_steps and frozen_until != timing.begin >= sizes.total_steps:
            text = f"step {timing.begin} is not within the run's {sizes.total_steps}, so the value never moves."
            problems.warn(schedule.path_of("start"), f"{text} Lower it.")
        path, end = schedule.path_of("warmup"), timing.begin + timing.warmup - timing.offset
        if timing.warmup and 0 < end <= frozen_until and path.startswith(f"{group.origins[-1].path}."):
            text = f"ends at step {end}, and the group is frozen until step {frozen_until}."
            problems.add(path, f"{text} To warm up from there, set {schedule.path}.start to thaw. Or remove it.")
