"""The tensors that take part in an update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

from .group_info import GroupInfo

_GRAD = attrgetter("grad")


@dataclass(slots=True, eq=False)
class Slice:
    """Some tensors of one torch group. The lists are parallel. A stage replaces them, and never edits them."""

    info: GroupInfo
    names: list[str]
    params: list[Tensor]
    grads: list[Any]  # of the rows that train, or None for a tensor that is left out of the update


def whole_groups(infos: list[GroupInfo]) -> list[Slice]:
    """Return a slice with all tensors for each group, with the gradients that they have now."""
    slices = []
    for info in infos:
        params = info.group["params"]
        slices.append(Slice(info, info.names, params, [*map(_GRAD, params)]))
    return slices


def joined(slices: Iterable[Slice], name: str) -> list[Any]:
    """Return the list called `name` of all slices, one after another."""
    return list(chain.from_iterable(map(attrgetter(name), slices)))
