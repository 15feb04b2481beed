"""One step's gradients. They are gathered once, for the checks, the clipping and the kernels."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from .table import Record

_GRAD = attrgetter("grad")


class Gradients(NamedTuple):
    """Flat, since objects for each group would set off Python's cycle collector at every few steps."""

    records: list[Record]
    params: list[Tensor]  # those of one group after another
    grads: list[Any]  # None for a tensor that is idle in this step

    @property
    def names(self) -> list[str]:
        return [name for record in self.records for name in record.names]


def gather(records: list[Record]) -> Gradients:
    params = list(chain.from_iterable([record.group["params"] for record in records]))
    return Gradients(records, params, list(map(_GRAD, params)))


def joined(parts: Collection[Gradients]) -> Gradients:
    if len(parts) <= 1:
        return next(iter(parts), Gradients([], [], []))
    return Gradients._make(list(chain.from_iterable(column)) for column in zip(*parts))


class HiddenGradients:
    """Keeps the gradients of groups that are still frozen out of a class's sight.

    The groups themselves stay, since a class such as Prodigy keeps running values in every group.
    """

    def __init__(self, frozen: list[Record], active: list[Record]) -> None:
        self._frozen = [param for record in frozen for param in record.group["params"]]
        self._active = [param for record in active for param in record.group["params"]] if frozen else []
        self._hidden: dict[Tensor, Tensor] = {}
        self._had_any = False

    def hide(self) -> None:
        for param in self._frozen:
            if param.grad is not None:
                self._hidden[param], param.grad = param.grad, None
        self._had_any = self._any_active()

    def show(self) -> None:
        """Where the class has cleared the gradients that it saw, it would have cleared these too."""
        if self._any_active() or not self._had_any:
            for param, grad in self._hidden.items():
                param.grad = grad

    def _any_active(self) -> bool:
        return any(param.grad is not None for param in self._active)
