"""Undoes a change that fails halfway, as a load can inside a class's own `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .members import with_wrapped
from .runtime import runtime_of


@contextmanager
def all_or_nothing(pairs: Iterable[tuple[Optimizer, Any]]) -> Iterator[None]:
    """`pairs` holds each optimizer with its scheduler, or with None."""
    restorers = [restore for optimizer, scheduler in pairs for restore in _remember(optimizer, scheduler)]
    try:
        yield
    except BaseException:
        for restore in restorers:
            restore()
        raise


def _remember(optimizer: Optimizer, scheduler: Any) -> Iterator[Callable[[], None]]:
    runtime = runtime_of(optimizer)
    members = [member.instance for member in runtime.members.values() if member.instance] if runtime else []
    for instance in (optimizer, *members):
        yield from map(remember_optimizer, with_wrapped(instance))
    if scheduler is not None:
        yield remember_attributes(scheduler)
    if runtime:
        yield from map(remember_attributes, (runtime, runtime.progress))
        for record in runtime.table.follow(optimizer.param_groups):
            yield remember_attributes(record)
            values = {
                key: value.clone() if key == "lr" and isinstance(value, Tensor) else value
                for key, value in record.group.items()
            }
            yield lambda record=record, values=values: runtime.table.restore(record, values)  # type: ignore[misc]


def remember_attributes(owner: Any) -> Callable[[], None]:
    attributes = dict(vars(owner))
    return lambda: vars(owner).update(attributes)


def remember_optimizer(instance: Any) -> Callable[[], None]:
    """A load replaces the tensors of the state and never writes into them, so references are enough."""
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
