"""Undoes a load that fails halfway, as one can inside a class's own `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .groups import set_value


@contextmanager
def all_or_nothing(pairs: Iterable[tuple[Optimizer, Any]]) -> Iterator[None]:
    """`pairs` holds each optimizer with its scheduler, or with None."""
    restorers = [_remember(optimizer, scheduler) for optimizer, scheduler in pairs]
    try:
        yield
    except BaseException:
        for restore in restorers:
            restore()
        raise


def _remember(optimizer: Optimizer, scheduler: Any) -> Callable[[], None]:
    """A load replaces the tensors of the state and never writes into them, so references are enough."""
    groups, state = optimizer.param_groups, optimizer.state
    entries = dict(state)
    values = [{k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()} for group in groups]
    attributes = [(owner, dict(vars(owner))) for owner in (getattr(optimizer, "_book", None), scheduler) if owner]

    def restore() -> None:
        for owner, old in attributes:
            vars(owner).update(old)
        for group, old in zip(groups, values):
            for key in group.keys() - old.keys():
                del group[key]
            for key, value in old.items():
                set_value(group, key, value)
        state.clear()
        state.update(entries)
        optimizer.param_groups, optimizer.state = groups, state

    return restore
