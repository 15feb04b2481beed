"""Reads and sets single values of a torch group, which may be numbers or tensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor

TorchGroup = dict[str, Any]
_PLACE_IN_BETAS = {"momentum": 0, "beta1": 0, "beta2": 1, "beta3": 2}


def plain(value: Any) -> Any:
    """Return the value with numbers in place of tensors, and tuples in place of lists."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return tuple(map(plain, value)) if isinstance(value, (list, tuple)) else value


def is_builtin(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_builtin, value))
    return isinstance(value, (int, float, str, type(None)))


def key_of(group: TorchGroup, what: str) -> str:
    """Return the key that holds `what`. `betas` holds beta1 and beta2, and the momentum of a group without another."""
    if what not in _PLACE_IN_BETAS or not group.get("betas"):
        return what
    # On a mix of classes, OneCycleLR writes a `momentum` into every group.
    has_own = isinstance(group.get(what), (int, float, Tensor)) and "max_momentum" not in group
    return what if has_own else "betas"


def get_value(group: TorchGroup, what: str) -> Any:
    return group["betas"][_PLACE_IN_BETAS[what]] if key_of(group, what) != what else group.get(what)


def set_value(group: TorchGroup, what: str, value: Any) -> None:
    """Set a group's value. A tensor is filled and not replaced, because a compiled or captured step holds on to it."""
    current = get_value(group, what)
    if isinstance(current, Tensor) and current.numel() == 1 and value is not None:
        current.fill_(plain(value))
    elif key_of(group, what) != what:
        group["betas"] = tuple(value if i == _PLACE_IN_BETAS[what] else beta for i, beta in enumerate(group["betas"]))
    else:
        group[what] = plain(value) if isinstance(current, float) else value
