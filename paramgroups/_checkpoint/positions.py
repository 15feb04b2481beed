"""Pairs saved state with live tensors where the checkpoint has no names, or other ones."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import some
from .._runtime.groups import LiveGroup, plain
from .saved import Saved, SavedState

WAY_OUT = (
    "Load it into the optimizer that saved it, and then load named_state_dict(model, that optimizer), "
    "which works under any grouping."
)
Pairing = dict[LiveGroup, list[Saved | None]]


class Placed(NamedTuple):
    saved: Pairing
    dropped: list[str]  # the model's tensors that had state, and that are frozen now
    doubtful: list[str]  # tensors whose state may be another's


def by_position(live_groups: list[LiveGroup], state: SavedState, model_names: list[str]) -> Placed:
    """Pair state without names with tensors by position. `model_names` follow `model.parameters()`."""
    groups = [list(group.tensors) for group in state.groups if group.tensors]
    ours = [live for live in live_groups if live.names]
    options = list(_pairings(ours, groups, model_names))
    if not options:
        theirs, sizes = [len(group) for group in groups], [f"{live.name}: {len(live.names)}" for live in ours]
        raise ValueError(
            f"The checkpoint has no parameter names, so its groups must be this optimizer's. It has {len(theirs)} "
            f"group(s) of sizes {theirs}, and this optimizer has {len(ours)} ({some(sizes, 12)}). {WAY_OUT}"
        )
    # Where none fits, the first is refused for its shapes.
    pairing = next(filter(_fits, options), None) or _by_shape(options[0]) or options[0]
    if not state.is_distributed:
        pairing = _told_apart_by_values(pairing)
    used = {id(saved) for found in pairing.values() for saved in found}
    dropped = [
        name for name, saved in zip(model_names, groups[0] if groups else ()) if saved.entry and id(saved) not in used
    ]
    empty: Pairing = {live: [] for live in live_groups}
    return Placed(
        empty | pairing, dropped if len(groups) == 1 else [], [] if state.is_distributed else _doubtful(pairing)
    )


def _pairings(live_groups: list[LiveGroup], groups: list[list[Saved]], model_names: list[str]) -> Iterator[Pairing]:
    sizes = [len(live.names) for live in live_groups]
    if list(map(len, groups)) == sizes:
        yield {live: list(group) for live, group in zip(live_groups, groups)}
    elif len(groups) == len(live_groups) == 1 and len(groups[0]) == len(model_names):  # as from `model.parameters()`
        by_name = dict(zip(model_names, groups[0]))
        yield {live_groups[0]: [by_name.get(name) for name in live_groups[0].names]}
    # A frozen tensor that was listed has no state.
    updated = [with_state for group in groups if (with_state := [saved for saved in group if saved.entry])]
    if list(map(len, updated)) == sizes:
        yield {live: list(group) for live, group in zip(live_groups, updated)}
    if (
        not updated
        and len(groups) == len(live_groups)
        and all(len(group) >= size for group, size in zip(groups, sizes))
    ):
        yield {live: list(group[: len(live.names)]) for live, group in zip(live_groups, groups)}


def shape_of_state(saved: Saved | None) -> torch.Size | None:
    """Return the shape of the largest tensor in the state, which for most classes is the parameter's."""
    tensors = [value for value in ((saved and saved.entry) or {}).values() if isinstance(value, Tensor)]
    return max(tensors, key=lambda tensor: (tensor.numel(), tensor.ndim)).shape if tensors else None


def _fits(pairing: Pairing) -> bool:
    pairs = [(param, saved) for live, found in pairing.items() for param, saved in zip(live.group["params"], found)]
    return all(shape_of_state(saved) in (None, param.shape) for param, saved in pairs)


def _by_shape(pairing: Pairing) -> Pairing | None:
    """Pair state with tensors by shape, which works where all shapes in a group differ."""
    found: Pairing = {}
    for live, sources in pairing.items():
        by_shape = {shape_of_state(saved): saved for saved in sources}
        if len(by_shape) < len(sources) or by_shape.keys() != {param.shape for param in live.group["params"]}:
            if not _fits({live: sources}):
                return None
            found[live] = sources
        else:
            found[live] = [by_shape[param.shape] for param in live.group["params"]]
    return found


def _told_apart_by_values(pairing: Pairing) -> Pairing:
    """Pair groups whose tensors have the same shapes by their names or their values, since any order would fit."""
    alike: dict[Any, list[LiveGroup]] = {}
    for live, found in pairing.items():
        if all(found) and len({id(saved.group) for saved in found if saved}) == 1:
            alike.setdefault(tuple(param.shape for param in live.group["params"]), []).append(live)
    for live_groups in [live_groups for live_groups in alike.values() if len(live_groups) > 1]:
        theirs: list[Any] = [pairing[live] for live in live_groups]
        if not any(saved.entry for found in theirs for saved in found):
            continue
        by_name = {found[0].group.name: found for found in theirs}
        if by_name.keys() == {live.name for live in live_groups}:
            pairing = pairing | {live: by_name[live.name] for live in live_groups}
            continue
        ours = {_telling(live.configured["values"]): live for live in live_groups}
        stored = {_telling(found[0].group.values): found for found in theirs}
        paired = dict(zip(map(ours.__getitem__, sorted(ours)), map(stored.__getitem__, sorted(stored))))
        is_settled = len(ours) == len(stored) == len(live_groups) and (
            all(found is pairing[live] for live, found in paired.items())
            or _in_proportion(sorted(ours), sorted(stored))
        )
        if not is_settled:
            names = some([live.name for live in live_groups])
            raise ValueError(
                f"The checkpoint has no parameter names, and the groups {names} have tensors of the same shapes. "
                f"Its stored values do not tell which is which. {WAY_OUT}"
            )
        pairing = pairing | paired
    return pairing


def _telling(values: Mapping[str, Any]) -> tuple[float, float]:
    """Return a group's base rate and its weight decay."""
    return plain(values.get("initial_lr", values.get("lr"))) or 0.0, plain(values.get("weight_decay")) or 0.0


def _in_proportion(ours: list[tuple[float, float]], theirs: list[tuple[float, float]]) -> bool:
    """Return whether one factor on the rates, as of a schedule, explains all that differs."""
    return all(
        math.isclose(mine[0] * theirs[-1][0], other[0] * ours[-1][0], rel_tol=1e-4) and math.isclose(mine[1], other[1])
        for mine, other in zip(ours, theirs)
    )


def _doubtful(pairing: Mapping[LiveGroup, list[Saved | None]]) -> list[str]:
    """Return the tensors that share their shape with another of their group."""
    places = [
        (name, (live, param.shape), saved)
        for live, found in pairing.items()
        for name, param, saved in zip(live.names, live.group["params"], found)
    ]
    counts = Counter(key for _, key, _ in places)
    return [name for name, key, saved in places if counts[key] > 1 and saved and saved.entry]


# Follows tensors that have got new names since a save, as when a module was renamed or wrapped.


class _Place(NamedTuple):
    name: str
    live: LiveGroup
    position: int


Pairs = list[tuple[Saved, _Place]]


def follow_new_names(pairing: Pairing, state: SavedState, model_names: Container[str]) -> list[str]:
    """Give the tensors that have found no state that of the names which the model has lost, if they pair up.

    Return `old -> new` for each.
    """
    taken = {id(saved) for found in pairing.values() for saved in found}
    lost = [saved for saved in state.tensors if id(saved) not in taken and saved.name not in model_names]
    new = [
        _Place(live.names[position], live, position)
        for live, found in pairing.items()
        for position, saved in enumerate(found)
        if saved is None and not live.added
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
        pairing[place.live][place.position] = saved
    return [f"{saved.name} -> {place.name}" for saved, place in pairs]


def _in_order(lost: list[Saved], new: list[_Place]) -> Pairs:
    """Pair them as they stand. The order of the groups is that of the model only as long as the groups are the same."""
    pairs = list(zip(lost, new))
    groups = {(id(saved.group), place.live) for saved, place in pairs}
    has_same_groups = len(groups) == len(dict(groups)) == len({live for _, live in groups})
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
    return shape is None or tuple(shape) == place.live.group["params"][place.position].shape
