"""One group's values over the steps: its schedules, bound to its base values and to the length of the run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._config.schedules import BUILT_IN, Schedule
from .._config.settings import Group
from .._errors import Problems
from .curves import Curve, Metric, Phase, Phases, Source, TimedCurve
from .replay import Function, Replay, WrittenOption, is_from_torch
from .sizes import Sizes, clock_of, each, is_in_tokens, lacks, size_for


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

    @property
    def freeze_steps(self) -> tuple[int, int | None]:
        return self.frozen_until, self.frozen_after

    def is_frozen_at(self, step: int, by_tokens: float | None = None) -> bool:
        until, after = (step if by_tokens is None or not flag else by_tokens for flag in self.freezes_by_tokens)
        return is_frozen(self.frozen_until, until) or has_stopped(self.frozen_after, after)

    @property
    def counts_tokens(self) -> bool:
        return any(self.freezes_by_tokens) or any(source.token_clock for source, _ in self.tracks.values())

    @property
    def plateau_schedulers(self) -> list[Replay]:
        """The schedulers that take a metric."""
        curves = [source.curve for source, _ in self.tracks.values()]
        return [curve for curve in curves if isinstance(curve, Replay) and curve.takes_metric]

    def listed(self) -> list[Track]:
        zero_in = self if any(self.freeze_steps) else None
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
        if source is not previous:  # tracks that follow each other often have the same curve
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
            found = make_tracks(schedule, what, base, values, sizes, problems, top_lr)
            if what == "momentum" and found and "momentum" not in group.options:
                tracks.pop("beta1", None)  # which the scheduler of the lr sets
            tracks |= found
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
    used = {size_for(item) for value in group.durations for item in each(value)}
    by_tokens = is_in_tokens(group.frozen_until, sizes), is_in_tokens(group.frozen_after, sizes)
    return Timeline(tracks, frozen_until, "steps_per_epoch" in used, frozen_after or None, by_tokens)


def _trains_in_a_longer_run(group: Group, sizes: Sizes) -> bool:
    """Return whether only the shortness of this run, as of a smoke test, leaves no step between the two keys."""
    longer = replace(sizes, total_steps=10**9)
    until, after = (longer.steps(duration, "", Problems()) for duration in group.freeze_times)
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


# Makes one schedule's curve and timing, for a base value and the sizes of a run.


Tracks = dict[str, tuple[TimedCurve, float]]


def make_tracks(
    schedule: Schedule,
    what: str,
    base: float,
    values: dict[str, Any],
    sizes: Sizes,
    problems: Problems,
    top_lr: float | None = None,
) -> Tracks:
    """Return the source and the scale of `what`, and of each other option that a pasted scheduler sets.

    Such a scheduler sees a group with these `values`, in an optimizer whose constructor has got `top_lr`.
    """
    faults = Problems()
    steps = sizes.steps_in(schedule, faults)
    end = steps.get("steps") if "steps" in schedule.own else None
    whole = end or sizes.steps_after(steps.get("start", 0) if "start" in schedule.own else 0)
    needed = [size for own_block in (schedule, *schedule.inner) for size in own_block.from_run.values()]
    if schedule.is_closed:
        needed.append("total_steps")
    for size in needed:
        if (whole if size == "total_steps" else getattr(sizes, size)) is None and not faults.errors:
            faults.add(schedule.path, f"{getattr(schedule.type, '__name__', schedule.type)} {lacks(size)}")
    for path, text in faults.errors:
        problems.add(path, text)
    if faults.errors:
        return {}

    timing = _timing(schedule, {key: value for key, value in steps.items() if key in schedule.own}, whole, problems)
    timing = dataclasses.replace(timing, token_clock=clock_of(schedule, sizes))
    if schedule.is_built_in:
        make = _phases if schedule.phases else _curve
        return {what: (_around(make(schedule, steps, timing, whole, base, problems), timing, schedule, 1 / base), base)}
    timing = dataclasses.replace(timing, stride=timing.interval)
    try:
        if not schedule.is_scheduler:
            Function(schedule).at(0)
            return {what: (_around(Function(schedule), timing, schedule, 1 / base), base)}
        filled = _filled(schedule, steps, timing, whole, sizes)
        ignores_until = timing.begin + max(timing.warmup - timing.offset, 0)
        replay = Replay(schedule, {**values, "lr": base}, filled, ignores_until, timing.interval, top_lr)
        tracks = {what: (_around(replay, dataclasses.replace(timing, target=base), schedule, 1.0), 1.0)}
    except Exception as error:  # other people's code, on the user's options
        problems.add(schedule.path, f"{schedule} failed with: {error}. Correct its options.")
        return {}
    for option in sorted(replay.written | ({"momentum"} if replay.cycles_momentum else set())):
        tracks[option] = dataclasses.replace(timing, curve=WrittenOption(replay, option), warmup=0), 1.0
    return tracks


def _mode(schedule: Schedule) -> str:
    mode: str = schedule.own.get("warmup_mode", "before")
    return mode


def _timing(schedule: Schedule, steps: dict[str, Any], whole: int | None, problems: Problems) -> TimedCurve:
    """Return the warm-up and the timing of a schedule, still around a constant curve."""
    warmup, interval, mode = steps.get("warmup", 0), steps.get("interval", 1), _mode(schedule)
    if whole is not None and warmup > whole:
        problems.warn(schedule.path_of("warmup"), f"{warmup} steps outlast the run's {whole}. Try a percentage.")
    # In stairs the value stays at the warm-up's start, mostly 0, for a whole interval. So that has to be asked for.
    written = schedule.own.get("warmup", 0)
    has_stairs = warmup >= interval and (isinstance(written, int) or size_for(written) == "steps_per_epoch")
    return TimedCurve(
        curve=Curve(type="constant"),
        begin=steps.get("start", 0),
        offset=steps.get("offset", 0),
        interval=interval,
        end=whole if schedule.is_closed else steps.get("steps"),
        delay=warmup if mode == "before" and schedule.type != "multistep" else 0,  # milestones count from step 0
        warmup=warmup,
        warmup_offset=steps.get("warmup_offset", 0),
        warmup_curve=schedule.own.get("warmup_curve", "linear"),
        is_smooth=mode == "multiply" or not has_stairs,
        start_factor=schedule.own.get("warmup_from", 0.0),
    )


def _around(curve: Source, timing: TimedCurve, schedule: Schedule, per_value: float) -> TimedCurve:
    """Put a curve inside its warm-up and timing. `per_value` turns an absolute value into the curve's unit."""
    mode, target = _mode(schedule), timing.target
    start = schedule.own["warmup_from_value"] * per_value if "warmup_from_value" in schedule.own else None
    if mode == "blend" and target is not None:
        start = timing.start_factor * target if start is None else start
        target = curve.at(timing.warmup // timing.stride)
    elif mode == "multiply" or (mode == "before" and schedule.type == "multistep"):
        target = None
    return dataclasses.replace(timing, curve=curve, start=start, target=target)


def _curve(
    schedule: Schedule, steps: dict[str, Any], timing: TimedCurve, whole: int | None, base: float, problems: Problems
) -> Curve:
    given = schedule.options
    fields = {key: steps.get(key, given[key]) for key in BUILT_IN[schedule.type] if key in given}
    fields = {"every": timing.interval, "timescale": timing.warmup, **fields}
    if "milestones" in given:
        fields["milestones"] = tuple(sorted(fields["milestones"]))
    if "final_value" in given:
        fields["final_factor"] = fields.pop("final_value") / base
    if schedule.is_closed and whole:
        room = max(whole - timing.delay, 0)
        # Two durations that fill the run overlap by a step once both are rounded up.
        if fields.get("decay", 0) > room + (not isinstance(given.get("decay"), int)):
            after = f"after a warm-up of {timing.delay} " if timing.delay else ""
            text = f"{fields['decay']} steps do not fit {after}in {whole} steps. Shorten {'one' if after else 'it'}."
            problems.warn(schedule.path_of("decay"), f"{text} For now it takes what is left.")  # as in a smoke run
        fields.update(steps=room, decay=min(fields.get("decay", room), room))
    if schedule.type == "exponential" and given["gamma"] > 1 and whole:
        exponent = max(whole - timing.delay, 0) / fields["every"] * math.log10(given["gamma"])
        if exponent > 30:
            text = f"multiplies the value by 1e{exponent:.0f} within the run. Write a gamma below 1, or raise every."
            problems.warn(schedule.path_of("gamma"), text)
    return Curve(type=schedule.type, **fields)


def _phases(
    schedule: Schedule, steps: dict[str, Any], timing: TimedCurve, whole: int | None, base: float, problems: Problems
) -> Phases:
    ends = {name: steps.get(f"phases.{name}.until", math.inf) for name in schedule.phases}
    corners, phases, level = [0], [], 1.0
    for name in sorted(ends, key=ends.__getitem__):
        given, path = schedule.phases[name], f"{schedule.path_of('phases')}.{name}"
        start = given["from_value"] / base if "from_value" in given else given.get("from", level)
        level = given["to_value"] / base if "to_value" in given else given.get("to", start)
        end = (ends[name] if "until" in given else whole or 0) - timing.delay
        if given["type"] == "geometric" and not (start and level):
            problems.add(path, "a geometric phase cannot start or end at 0. Set from and to above 0.")
        elif whole is not None and ends[name] > whole and "until" in given:
            problems.warn(f"{path}.until", f"step {ends[name]} lies beyond the run's {whole}. Try a percentage.")
        elif end <= corners[-1] and ends[name] and ("until" in given or given["type"] != "constant"):
            problems.warn(
                path, f"has no step of its own, as it would begin at {corners[-1] + timing.delay}. Check until."
            )
        corners.append(max(end, corners[-1]))
        phases.append(Phase(given["type"], start, level, given.get("power", 1.0)))
    return Phases(tuple(corners), tuple(phases))


def _filled(
    schedule: Schedule, steps: dict[str, Any], timing: TimedCurve, whole: int | None, sizes: Sizes
) -> dict[str, Any]:
    """Return, in intervals, those of a scheduler's arguments that are durations or that the block leaves to us."""

    def intervals(value: Any) -> Any:
        return tuple(map(intervals, value)) if isinstance(value, tuple) else math.ceil(value / timing.interval)

    filled = {key: intervals(value) for key, value in steps.items() if key not in schedule.own}
    known = {"total_steps": max((whole or 0) - timing.delay, 1), "steps_per_epoch": sizes.steps_per_epoch}
    for prefix, own_block in [("", schedule), *((f"schedulers.{i}.", inner) for i, inner in enumerate(schedule.inner))]:
        filled |= {prefix + key: intervals(known[size]) for key, size in own_block.from_run.items()}
    return filled
