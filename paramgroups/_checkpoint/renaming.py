"""Follows tensors that have got new names since a save, as when a module was renamed or wrapped."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from .._runtime.group_info import GroupInfo
from .positions import Pairing, shape_of_state
from .saved import Saved, SavedState


class _Place(NamedTuple):
    name: str
    info: GroupInfo
    position: int


Pairs = list[tuple[Saved, _Place]]


def follow_new_names(pairing: Pairing, state: SavedState, model_names: Container[str]) -> list[str]:
    """Give the tensors that have found no state that of the names which the model has lost, if they pair up.

    Return `old -> new` for each.
    """
    taken = {id(saved) for found in pairing.values() for saved in found}
    lost = [saved for saved in state.tensors if id(saved) not in taken and saved.name not in model_names]
    new = [
        _Place(info.names[position], info, position)
        for info, found in pairing.items()
        for position, saved in enumerate(found)
        if saved is None and not info.added
    ]
    with_state = [saved for saved in lost if saved.entry]  # a plain optimizer lists frozen tensors too
    if not with_state:
        return []
    pairs = (
        _by_one_change(lost, new)
        or _in_order(lost, new)
        or _by_one_change(with_state, new)
        or _in_order(with_state, new)
    )
    for saved, place in pairs:
        pairing[place.info][place.position] = saved
    return [f"{saved.name} -> {place.name}" for saved, place in pairs]


def _in_order(lost: list[Saved], new: list[_Place]) -> Pairs:
    """Pair them as they stand. The order of the groups is that of the model only as long as the groups are the same."""
    pairs = list(zip(lost, new))
    groups = {(id(saved.group), place.info) for saved, place in pairs}
    has_same_groups = len(groups) == len(dict(groups)) == len({info for _, info in groups})
    return pairs if len(lost) == len(new) and has_same_groups and all(_fits_renamed(*pair) for pair in pairs) else []


def _by_one_change(lost: list[Saved], new: list[_Place]) -> Pairs:
    """Pair them by one new beginning in place of an old one, if exactly one such change serves for all of `lost`."""
    by_name, found = {place.name: place for place in new}, []
    for old, start in dict.fromkeys(_beginnings(str(lost[0].name), place.name) for place in new):
        pairs = []
        for saved in lost:
            name = str(saved.name)
            place = by_name.get(start + name[len(old) :]) if name.startswith(old) else None
            if not place or not _fits_renamed(saved, place):
                break
            pairs.append((saved, place))
        else:
            found.append(pairs)
    return found[0] if len(found) == 1 else []


def _beginnings(old: str, new: str) -> tuple[str, str]:
    """Return the two names without the parts at the end that they have in common."""
    first, second = old.split("."), new.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    common = len(old) - len(".".join(first)) - bool(first)
    return (old, new) if common <= 0 else (old[:-common], new[:-common])


def _fits_renamed(saved: Saved, place: _Place) -> bool:
    shape = shape_of_state(saved) if saved.shape is None else saved.shape
    return shape is None or tuple(shape) == place.info.group["params"][place.position].shape
