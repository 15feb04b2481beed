"""Reads a live scheduler without moving it: its values from here on, and the block that would build it again."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections import Counter
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

from .._config.schedules import arguments_of
from .._config.typed import REQUIRED, dotted_name
from .._runtime.children import shallow_copy
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._runtime.values import get_value, is_builtin
from .._torch import scheduler_arguments
from .._wrappers import innermost
from .blocks import ABSOLUTE, public_name
from .fitting import Curve
from .held import number, same
from .numbers import tidy


def takes_count(scheduler: Any) -> bool:
    """Return whether the scheduler is told the step at each call, as timm's are."""
    return hasattr(scheduler, "step_update")


def position(scheduler: Any) -> int:
    steps = [getattr(scheduler, key, None) for key in ("last_epoch", "last_step")]
    return 0 if takes_count(scheduler) else max(next((step for step in steps if isinstance(step, int)), 0), 0)


def length_of(scheduler: Any) -> int | None:
    """Return the length of the run, if the scheduler knows it."""
    if isinstance(scheduler, GroupScheduler):
        return scheduling_of(scheduler).schedules.sizes.total_steps
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, functools.partial) and function.keywords.get("num_training_steps"):
            return int(function.keywords["num_training_steps"])
    return None


def run_on(schedulers: list[Any], steps: int) -> dict[str, Curve]:
    """Step copies of the schedulers, and return the lr and the momentum by step and group."""
    optimizer = innermost(schedulers[0].optimizer)
    groups = [
        {key: number(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]
    twin = shallow_copy(
        optimizer, type(optimizer), param_groups=[{**group, "params": []} for group in groups], state={}
    )
    rates = {id(lr): number(lr) for scheduler in schedulers for lr in getattr(scheduler, "base_lrs", ())}  # no tensors
    copies = copy.deepcopy(schedulers, {id(optimizer): twin, **rates})
    rows = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of the calls
        for step in range(steps):
            try:
                for scheduler in copies:
                    if takes_count(scheduler):
                        scheduler.step(step)
                        scheduler.step_update(step)
                    elif step:
                        scheduler.step()
            except ValueError:  # OneCycleLR, past its end
                break
            rows.append([[float(get_value(g, what) or 0) for g in twin.param_groups] for what in ("lr", "momentum")])
    for before, after in zip(groups, twin.param_groups):
        moved = [
            key
            for key in before
            if key not in ("lr", "momentum", "betas") and not same(before[key], number(after[key]))
        ]
        if moved:
            raise ValueError(f"The scheduler also moves {moved[0]}. Leave it out, and write the schedules by hand.")
    return dict(zip(("lr", "momentum"), np.array(rows).transpose(1, 0, 2)))


def own_block(scheduler: Any, index: int, base: float) -> dict[str, Any] | None:
    """Write a scheduler as a block for one group, with rates as multiples of `base`. Return None if that fails."""
    cls, group = type(scheduler), innermost(scheduler.optimizer).param_groups[index]
    known = scheduler_arguments(scheduler, group, index)
    block = {"type": public_name(cls)}
    for key, default in arguments_of(cls).defaults.items():
        if key == "last_epoch":
            continue
        value: Any = known.get(key, getattr(scheduler, key, default))
        if key not in known and isinstance(each := getattr(scheduler, f"{key}s", None), list):
            value = each[index]
        if key == "schedulers":
            value = [own_block(inner, index, base) for inner in value]
        if value is REQUIRED or (key == "schedulers" and None in value):
            return None
        value = sorted(value.elements()) if isinstance(value, Counter) else value
        # Stated even as the default, or a config with a momentum of its own would be warned of the cycle.
        if key == "cycle_momentum" or not same(number(value), number(default)):
            block[key] = value if key == "schedulers" else _written(value / base if key in ABSOLUTE else value)
    if isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)):  # the factory gives it the group's lr
        del block["max_lr" if isinstance(scheduler, lr_scheduler.OneCycleLR) else "base_lr"]
    return block


def _written(value: Any) -> Any:
    is_partial = isinstance(value, functools.partial) and isinstance(public_name(value.func), str)
    if is_partial and not value.args and all(map(is_builtin, value.keywords.values())):
        return {"_target_": dotted_name(value.func), "_partial_": True, **value.keywords}
    if inspect.isfunction(value):
        return public_name(value)
    if isinstance(value, (list, tuple)):
        return [_written(item) for item in value]
    return tidy(value, 1e-13) if isinstance(value, float) else value
