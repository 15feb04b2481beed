"""Reads and sets single values of a torch group, which may be numbers or tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

TorchGroup = dict[str, Any]


def plain(value: Any) -> Any:
    """With numbers in place of tensors, and tuples in place of lists."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return tuple(map(plain, value)) if isinstance(value, (list, tuple)) else value


def is_builtin(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_builtin, value))
    return isinstance(value, (int, float, str, type(None)))


def key_of(group: TorchGroup, what: str) -> str:
    """The key that holds `what`. The momentum is the first of `betas`, where a class has those."""
    return "betas" if what == "momentum" and group.get("betas") else what


def get_value(group: TorchGroup, what: str) -> Any:
    return group["betas"][0] if what == "momentum" and group.get("betas") else group.get(what)


def set_value(group: TorchGroup, what: str, value: Any) -> None:
    """A tensor is filled and not replaced, because a compiled or captured step holds on to it."""
    current = get_value(group, what)
    if isinstance(current, Tensor) and current.numel() == 1 and value is not None:
        current.fill_(plain(value))
    elif key_of(group, what) == "betas":
        group["betas"] = (value, *group["betas"][1:])
    else:
        group[what] = plain(value) if isinstance(current, float) else value
