"""A scheduler's state, and its place where that state was not loaded or is another scheduler's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import some
from .._schedules.curves import PLATEAU, Metric
from .clock import SKIPPED
from .groups import plain
from .schedules import Scales

if TYPE_CHECKING:
    from .scheduler import Scheduling


class Position(NamedTuple):
    step: int
    metrics: list[Metric]
    scales: Scales
    tokens: int | None = None


def read_position(state_dict: object, *, may_wait: bool = False) -> Position:
    """Check a state dict, and return its position. With `may_wait`, the step may be -1, as in a SequentialLR."""
    state = state_dict if isinstance(state_dict, Mapping) else {}
    step, given = state.get("last_epoch"), state.get("metrics", [])
    if type(step) is not int or step < -may_wait:
        raise ValueError(
            f"This is no scheduler's state: last_epoch is {step!r}. Pass what scheduler.state_dict() gave."
        )
    position = Position(step, [], {})
    for item in given if isinstance(given, (list, tuple)) else [None]:
        match item:
            case int() | float():
                position.metrics.append(item)
            case ["metric", int() as at, int() | float() as value]:
                position.metrics.append((at, value))
            case ["plateau", *values] if len(values) == len(PLATEAU) and all(isinstance(v, Real) for v in values):
                position.metrics.append(dict(zip(PLATEAU, values)))
            case ["scale", str() | None as group, int() | float() as factor]:
                position.scales[group] = factor
            case ["tokens", int() as tokens]:
                position = position._replace(tokens=tokens)
            case _:
                raise ValueError("The scheduler's state is damaged: metrics is not a list of numbers.")
    return position


def stored_metric(metric: Metric) -> float | tuple[str | float, ...]:
    """Return the item of the state dict that `read_position` reads as this metric."""
    if isinstance(metric, dict):
        return "plateau", *map(metric.__getitem__, PLATEAU)
    return ("metric", *metric) if isinstance(metric, tuple) else metric


def plateau_of(state_dict: Mapping[str, Any], highest_base: float) -> list[Metric]:
    """Return where torch's ReduceLROnPlateau stood, as a first metric. Another scheduler's state gives none."""
    if "best" not in state_dict:
        return []
    if not state_dict.keys() >= {"_last_lr", *PLATEAU[1:]}:
        raise ValueError(
            "This is the state of a plateau scheduler that does not say how far it has cut the rates. Do not load it: "
            "pass start_step to the factory, and give the cuts so far to scheduler.scale."
        )
    factor = float(max(state_dict["_last_lr"])) / highest_base
    return [{"factor": factor, **{key: state_dict[key] for key in PLATEAU[1:]}}]


def position_of_new_part(others: Iterable[Position]) -> Position:
    """Return where a new part joins the others: at their step, with the metrics so far, and without their scales."""
    steps, metrics, _, tokens = zip(*others)
    counted = [count for count in tokens if count is not None]
    return Position(max(steps), list(max(metrics, key=len)), {}, max(counted, default=None))


# Finds a schedule's place where the scheduler's own state was not loaded, or was written by another scheduler.


_REMEDY = (
    "Load the scheduler's state too, or pass start_step to the factory: {step} to go on there, or 0 to keep the "
    "moments and start the schedule again."
)


class Resume:
    """What the last load of an optimizer has shown of the run that saved it."""

    def __init__(self) -> None:
        self.rates: dict[str, float] = {}  # by torch group, the rates in force then. Changes of `lr` are applied.
        self.changed: list[str] = []  # the torch groups whose schedule was another
        self.tokens: int | None = None


def catch_up(scheduling: Scheduling) -> None:
    """Go on from the optimizer's stored step, if nobody has loaded the scheduler. Raise if that could be wrong."""
    runtime = scheduling.runtime
    clock, resume = runtime.clock, runtime.instance_of(Resume)
    if not clock.missed_steps:
        return
    if reason := _why_not_by_step(scheduling, resume, clock.missed_steps):
        raise RuntimeError(
            f"The optimizer was resumed from step {clock.missed_steps} without its scheduler, but {reason}. "
            + _REMEDY.format(step=clock.missed_steps)
        )
    tokens = None if resume.tokens is None else resume.tokens + (clock.tokens or 0)
    clock.expect_updates(0)
    scheduling.load(scheduling.position._replace(step=clock.step_in_force, tokens=tokens))


def _why_not_by_step(scheduling: Scheduling, resume: Resume, step: int) -> str | None:
    schedules = scheduling.schedules
    scheduled = [live for live in scheduling.live_groups() if schedules.drives_lr(live)]
    if scheduling.takes_metric:
        return "ReduceLROnPlateau needs the metrics so far"
    if resume.changed:
        return f"the schedule of {some(resume.changed)} has changed"
    if scheduled and step >= (schedules.sizes.total_steps or math.inf):
        return "the schedule has ended there"
    for live in [live for live in scheduled if live.name in resume.rates]:
        # A checkpoint may be written before the scheduler's step, and a class's own count leaves out skipped updates.
        by_tokens = scheduling.steps_for(resume.tokens)
        near = [scheduling.rate_at(live, max(step + shift, 0), by_tokens) or 0.0 for shift in (-1, 0, 1)]
        stored = plain(resume.rates[live.name])
        if not min(near) * 0.999 <= stored <= max(near) * 1.001:
            return f'the schedule gives "{live.name}" the lr {near[1]:.3g} there, and {stored:.3g} was stored'
    return None


def convert_epochs(scheduling: Scheduling, per_epoch: float | None) -> None:
    """Go to the optimizer's count of updates, if the loaded step is that count in epochs of `per_epoch` updates."""
    clock, position = scheduling.runtime.clock, scheduling.position
    if not (per_epoch and clock.loaded_updates and _disagree(position.step, clock.loaded_updates)):
        return
    if abs(clock.loaded_updates / per_epoch - position.step) <= 1:
        # The count lags after skipped updates.
        step = max(clock.loaded_updates, round(position.step * per_epoch))
        scheduling.load(Position(step, *position[1:]))


def refuse_other_unit(scheduling: Scheduling, resumed_at: int) -> None:
    """Raise if the loaded step does not fit the optimizer's count. It takes two moves to know the scheduler's pace."""
    clock = scheduling.runtime.clock
    if clock.step - resumed_at < 2 or not clock.updates_per_move:
        return
    fitting = clock.loaded_updates // clock.updates_per_move
    if _disagree(resumed_at, fitting) and any(timeline.tracks for timeline in scheduling.schedules.timelines.values()):
        raise RuntimeError(
            f"The scheduler resumed at step {resumed_at}, but the optimizer's own count puts the run at {fitting}. "
            "The old scheduler may have counted epochs, or batches. In place of loading it, pass the right step as "
            f'start_step, or load {{"last_epoch": {fitting}, "metrics": []}}.'
        )
    clock.expect_updates(0)


def _disagree(step: int, count: int) -> bool:
    # The count lags after skipped updates, so a step that is somewhat higher proves nothing.
    return count > 1.5 * step + 1 or step > 1.5 * count + SKIPPED
