"""Tells a pasted scheduler that was written for one step in each epoch."""

from __future__ import annotations

import math

from torch.optim import lr_scheduler

from .._config.schedules import Schedule, arguments_of
from .._errors import Problems
from .sizes import Sizes, each

# Arguments that say how long the whole curve is.
_LENGTHS = ("T_max", "t_initial", "milestones", "max_epochs", "num_epochs", "total_epochs", "epochs")
# Those that may be short on purpose: a first cycle, or a warm-up.
_PARTS = ("T_0", "total_iters", "warmup_epochs")


def check_interval(schedule: Schedule, sizes: Sizes, problems: Problems) -> None:
    per_epoch = sizes.steps_per_epoch or 1
    has_units = any(key not in schedule.own for key, _ in schedule.durations())
    if per_epoch > 1 and schedule.is_scheduler and "interval" not in schedule.own and not has_units:
        last = schedule.inner[-1] if schedule.inner else schedule
        if sign := _sign(last, per_epoch, sizes.total_steps):
            problems.add(
                schedule.path,
                f"{sign} looks written in epochs, but the scheduler moves at every update, {per_epoch} times an epoch. "
                "Add `interval: epoch` to the block, or `interval: step` if that is meant.",
            )


def _sign(schedule: Schedule, per_epoch: int, total: int | None) -> str | None:
    """Return the argument that suits a count of epochs better than one of steps."""
    values = {**arguments_of(schedule.type).defaults, **schedule.options}
    if values.get("t_in_epochs") is False or "steps_per_epoch" in values:
        return None
    numbers = {
        key: max(items)
        for key, value in values.items()
        if (items := each(value)) and all(type(item) in (int, float) and item > 0 for item in items)
    }
    epochs = math.ceil(total / per_epoch) if total else per_epoch - 1
    halfway = math.sqrt(epochs * total) if total else epochs  # between the two counts, on a logarithmic scale
    lengths = [*_LENGTHS, "total_iters"] if schedule.is_a(lr_scheduler.PolynomialLR) else list(_LENGTHS)
    if key := next((key for key in lengths if key in numbers), None):
        return f"{key}={values[key]}" if numbers[key] <= halfway else None
    if 0 < (gamma := numbers.get("gamma", numbers.get("decay_rate", 1))) < 1 and not schedule.lr_argument:
        key = next((key for key in ("step_size", "decay_t") if key in numbers), "")
        period, run = numbers.get(key, 1), total or epochs * per_epoch
        gone_after = period * math.log(0.01) / math.log(gamma)  # steps until a hundredth is left
        suits_epochs = gamma ** (epochs / period) < 0.9
        is_early = period <= 2 * epochs and gone_after <= (run if suits_epochs and total else run / 4)
        return (f"{key}={values[key]}" if key else f"gamma={gamma}") if is_early else None
    short = [key for key in _PARTS if key in numbers and numbers[key] <= epochs and numbers[key] % per_epoch]
    return f"{short[0]}={values[short[0]]}" if short else None
