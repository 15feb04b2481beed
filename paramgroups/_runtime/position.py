"""A scheduler's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._schedules.timed_curve import Metric
from .scales import Scales


class Position(NamedTuple):
    step: int
    metrics: list[Metric]
    scales: Scales
    tokens: int | None = None


def read_position(state_dict: Any, *, may_wait: bool = False) -> Position:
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
            case ["scale", str() | None as group, int() | float() as factor]:
                position.scales[group] = factor
            case ["tokens", int() as tokens]:
                position = position._replace(tokens=tokens)
            case _:
                raise ValueError("The scheduler's state is damaged: metrics is not a list of numbers.")
    return position


def position_of_new_part(others: Iterable[Position]) -> Position:
    """Return where a new part joins the others: at their step, with the metrics so far, and without their scales."""
    steps, metrics, _, tokens = zip(*others)
    counted = [count for count in tokens if count is not None]
    return Position(max(steps), list(max(metrics, key=len)), {}, max(counted, default=None))
