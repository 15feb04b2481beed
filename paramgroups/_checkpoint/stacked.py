"""State that a class keeps for a whole group, as one stack in the entry of the group's first tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .saved import Saved, SavedGroup


def is_stacked(group: SavedGroup, shape: tuple[int, ...]) -> bool:
    """Return whether the first tensor's entry holds the whole group's state, stacked. Each tensor has `shape`."""
    first, *others = group.tensors
    if not others or not first.entry or any(saved.entry for saved in others):
        return False
    wanted = (len(group.tensors), *shape)
    return any(isinstance(value, Tensor) and value.shape == wanted for value in first.entry.values())


def restacked(group: SavedGroup, taken: list[Saved | None]) -> list[Saved | None] | None:
    """Return the state for the group's tensors in the order of `taken`, or None unless that has just those."""
    places = {id(saved): place for place, saved in enumerate(group.tensors)}
    if set(map(id, taken)) != places.keys():
        return None
    order = [places[id(saved)] for saved in taken]
    if order == sorted(order):
        return taken

    def in_order(value: Any) -> Any:
        return value[order] if isinstance(value, Tensor) and value.shape[:1] == (len(order),) else value

    entry = {key: in_order(value) for key, value in (group.tensors[0].entry or {}).items()}
    return [group.tensors[place]._replace(entry=None if index else entry) for index, place in enumerate(order)]
