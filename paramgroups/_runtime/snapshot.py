"""Undoes a change that fails halfway, as a load can inside a class's own `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .inner import with_wrapped
from .runtime import runtime_of
from .scheduler import GroupScheduler, scheduling_of


@contextmanager
def all_or_nothing(pairs: Iterable[tuple[Optimizer, Any]]) -> Iterator[None]:
    """Put everything back if the block raises. `pairs` has each optimizer with its scheduler, or with None."""
    # Tensors that are made in inference mode cannot be updated outside it, and a rollback may well run in it.
    with (
        torch.inference_mode(False),
        undone_on_error([restore for optimizer, scheduler in pairs for restore in _remember(optimizer, scheduler)]),
    ):
        yield


@contextmanager
def undone_on_error(restorers: list[Callable[[], None]]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for restore in restorers:
            restore()
        raise


def _remember(optimizer: Optimizer, scheduler: LRScheduler) -> Iterator[Callable[[], None]]:
    runtime = runtime_of(optimizer)
    inner_optimizers = (
        [inner.instance for inner in runtime.inner_optimizers.values() if inner.instance] if runtime else []
    )
    for instance in (optimizer, *inner_optimizers):
        yield from map(remember_optimizer, with_wrapped(instance))
    if scheduler is not None:
        yield remember_attributes(scheduling_of(scheduler) if isinstance(scheduler, GroupScheduler) else scheduler)
    if runtime:
        yield from map(remember_attributes, (runtime, runtime.clock))
        for live in runtime.table.sync_groups(optimizer.param_groups):
            yield remember_attributes(live)
            values = {
                key: value.clone() if key == "lr" and isinstance(value, Tensor) else value
                for key, value in live.group.items()
            }
            yield lambda live=live, values=values: runtime.table.restore(live, values)  # type: ignore[misc]


def remember_attributes(owner: object) -> Callable[[], None]:
    attributes = dict(vars(owner))
    return lambda: vars(owner).update(attributes)


def remember_optimizer(instance: Optimizer) -> Callable[[], None]:
    """Return the function that restores it. References are enough, since a load never writes into a tensor."""
    restore_attributes, groups, entries = (
        remember_attributes(instance),
        list(instance.param_groups),
        dict(instance.state),
    )

    def restore() -> None:
        restore_attributes()
        instance.param_groups[:] = groups
        instance.state.clear()
        instance.state.update(entries)

    return restore
