"""Makes one schedule's curve and timing, for a base value and the sizes of a run."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from .._config.schedules import BUILT_IN, Schedule
from .._errors import Problems
from .curves import Curve, Phase, Phases
from .replay import Function, Replay, WrittenOption
from .sizes import Sizes, lacks, size_for
from .timed_curve import Source, TimedCurve
from .tokens import clock_of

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
    own = Problems()
    steps = sizes.steps_in(schedule, own)
    end = steps.get("steps") if "steps" in schedule.own else None
    whole = end or sizes.steps_after(steps.get("start", 0) if "start" in schedule.own else 0)
    needed = [size for own_block in (schedule, *schedule.inner) for size in own_block.from_run.values()]
    if schedule.is_closed:
        needed.append("total_steps")
    for size in needed:
        if (whole if size == "total_steps" else getattr(sizes, size)) is None and not own.errors:
            own.add(schedule.path, f"{getattr(schedule.type, '__name__', schedule.type)} {lacks(size)}")
    for path, text in own.errors:
        problems.add(path, text)
    if own.errors:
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
