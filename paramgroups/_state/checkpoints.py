"""`save_state` and `load_state`."""

from __future__ import annotations

import dataclasses
import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from .._collector import collector_paused
from .._errors import some, warn
from .._optim.kernels import is_dtensor
from .._optim.managed import Managed
from .._optim.parts import GroupOptimizers, prepare_parts
from .._optim.resume import Load, LoadReport, prepare_load
from .._optim.rollback import all_or_nothing
from .._optim.scheduler import GroupScheduler
from .._optim.unwrap import optimizers_in, unwrap
from .codec import SHARDED
from .files import read_step, write_step
from .index import damaged, index_path, steps_in
from .lerobot import read_lerobot
from .plain import prepare_plain


def save_state(
    directory: str | os.PathLike[str],
    optimizer: Optimizer | GroupOptimizers,
    scheduler: Any = None,
    *,
    step: int | None = None,
) -> None:
    """Write the state as one step of `directory`, atomically and without pickle. It replaces that step.

    `step` defaults to the scheduler's, or else to 0.
    """
    optimizer, scheduler = _unwrapped(optimizer, scheduler)
    for inner in optimizers_in(optimizer):
        sharded = any(is_dtensor(param) for group in inner.param_groups for param in group["params"])
        if sharded or (isinstance(inner, Managed) and inner._book.shard_groups):
            raise ValueError(SHARDED)
    state: dict[str, Any]
    if isinstance(optimizer, GroupOptimizers):
        state, position = {"parts": optimizer.state_dict()}, max(pair[1].last_epoch for pair in optimizer.values())
    else:
        state, position = {"optimizer": optimizer.state_dict()}, getattr(scheduler, "last_epoch", 0)
        if scheduler is not None:
            state.update(scheduler=scheduler.state_dict(), scheduler_class=type(scheduler).__name__)
    write_step(Path(directory), _checked(position if step is None else step), state)


@collector_paused()
def load_state(
    directory: str | os.PathLike[str],
    optimizer: Optimizer | GroupOptimizers,
    scheduler: Any = None,
    *,
    step: int | None = None,
    strict: bool = False,
    missing_ok: bool = False,
) -> LoadReport:
    """Load the latest step of `directory`, or the chosen one, by parameter name. If it raises, nothing has changed.

    With `strict`, new or dropped tensors are an error. With `missing_ok`, a directory without any step is not.
    """
    optimizer, scheduler = _unwrapped(optimizer, scheduler)
    directory = Path(directory)
    steps = steps_in(directory)
    lerobot = None if steps else read_lerobot(directory)
    present = [lerobot[0]] if lerobot else steps
    if step is not None and _checked(step) not in present:
        listed = some([str(found) for found in present], 100) or "none"
        raise FileNotFoundError(f"{directory} has no step {step}. Its steps: {listed}.")
    if not present:
        if missing_ok:
            return LoadReport()
        raise FileNotFoundError(f"{directory} holds no saved state. On a first run, pass missing_ok=True.")
    step = present[-1] if step is None else int(step)
    state = lerobot[1] if lerobot else read_step(directory, step)

    source = directory if lerobot else index_path(directory, step)
    try:
        load = _prepare(state, optimizer, scheduler)
        if strict and (lines := load.report._lines()):
            raise ValueError(f"strict is set, and these tensors differ: {'; '.join(lines)}.")
        with all_or_nothing(optimizer.values() if isinstance(optimizer, GroupOptimizers) else [(optimizer, scheduler)]):
            load.commit()
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except torch.OutOfMemoryError:
        raise
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise damaged(source, f"holds state that this optimizer cannot read ({error!r})") from error
    load.report._warn()
    return dataclasses.replace(load.report, step=step)


def _unwrapped(optimizer: Any, scheduler: Any) -> tuple[Any, Any]:
    optimizers_in(optimizer)  # checks its type
    if isinstance(optimizer, GroupOptimizers) and scheduler is not None:
        raise TypeError("GroupOptimizers holds its own schedulers. Pass no other.")
    if scheduler is not None and not hasattr(scheduler, "state_dict"):
        raise TypeError(f"Expected a scheduler, not a {type(scheduler).__name__}. Pass step by keyword.")
    return unwrap(optimizer), unwrap(scheduler)


def _checked(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise ValueError(f"step is {step!r}. Pass a whole number that is not negative.")
    return operator.index(step)


def _prepare(state: dict[str, Any], optimizer: Any, scheduler: Any) -> Load:
    if isinstance(optimizer, GroupOptimizers) != isinstance(state.get("parts"), dict):
        kinds = ["one optimizer", "what factory.per_group returns"]
        saved, given = kinds[::-1] if "parts" in state else kinds
        raise ValueError(
            f"it holds the state of {saved}, and cannot be loaded into {given}. Build as the saved run did."
        )
    if isinstance(optimizer, GroupOptimizers):
        return prepare_parts(optimizer._pairs, state["parts"], copies=False)
    if isinstance(optimizer, Managed):
        load = prepare_load(optimizer, state.get("optimizer"), copies=False)
    else:
        load = prepare_plain(optimizer, state.get("optimizer"))
    if scheduler is None:
        return load
    position = state.get("scheduler")
    if position is None and state.get("optional_scheduler"):
        warn("The checkpoint has no scheduler's state and no step, so the scheduler stays where it is.")
        return load
    if not isinstance(position, dict):
        raise ValueError("it was saved without a scheduler. Load it without one, and pass start_step to the factory.")
    saved = state.get("scheduler_class", type(scheduler).__name__)
    if saved != type(scheduler).__name__ and not isinstance(scheduler, GroupScheduler):
        raise ValueError(f"it holds the state of a {saved}, not of a {type(scheduler).__name__}. Pass that, or none.")

    def commit() -> None:
        load.commit()
        scheduler.load_state_dict(position)

    return dataclasses.replace(load, commit=commit)
