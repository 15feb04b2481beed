"""A scheduler's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from .._schedules.timed_curve import PLATEAU, Metric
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
            case ["plateau", *values] if len(values) == len(PLATEAU) and all(isinstance(v, Real) for v in values):
                position.metrics.append(dict(zip(PLATEAU, values)))
            case ["scale", str() | None as group, int() | float() as factor]:
                position.scales[group] = factor
            case ["tokens", int() as tokens]:
                position = position._replace(tokens=tokens)
            case _:
                raise ValueError("The scheduler's state is damaged: metrics is not a list of numbers.")
    return position


def stored_metric(metric: Metric) -> Any:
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
