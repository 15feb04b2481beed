"""Shows an optimizer class an update: its gradients, and no others."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..group_info import GroupInfo
from ..slices import Slice, joined


@contextmanager
def only_these_gradients(infos: list[GroupInfo], slices: list[Slice]) -> Iterator[None]:
    """Hide the gradients that the groups have and the slices do not.

    The groups themselves stay, since a class such as Prodigy keeps running values in every group.
    """
    pairs = zip(joined(slices, "params"), joined(slices, "grads"))
    shown = {id(param): param for param, grad in pairs if grad is not None}
    hidden = []
    for info in infos:
        for param in info.group["params"]:
            if id(param) not in shown and param.grad is not None:
                hidden.append((param, param.grad))
                param.grad = None
    try:
        yield
    finally:
        # Where the class has cleared the gradients that it saw, it would have cleared these too.
        if hidden and (not shown or any(param.grad is not None for param in shown.values())):
            for param, grad in hidden:
                param.grad = grad
