"""Keeps each tensor's name with the tensor, while users and trainers move, add and replace tensors in the groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from .._planning.layout import unique_name
from .group_info import GroupInfo

Identity = dict[str, Any]


def identities_of(tensors: Iterable[Tensor]) -> list[Identity]:
    """Return for each tensor an object that stands for it, and that does not keep its memory alive.

    That is its `__dict__`. An `id` would not do, since a new tensor often gets that of one that was just freed. A weak
    reference would make `torch.utils.swap_tensors` fail.
    """
    return list(map(vars, tensors))


class _Known(NamedTuple):
    identity: Identity
    name: str
    shape: Any
    dtype: str


class TensorNames:
    """Names the tensors of one optimizer."""

    def __init__(self, model_identities: Sequence[Identity] = (), model_names: Sequence[str] = ()) -> None:
        self._model = model_identities, model_names  # with the tensors that are frozen, or in another optimizer
        self._removed: dict[int, _Known] = {}  # taken out of the groups, perhaps to be put back

    def update(self, infos: list[GroupInfo], absent: list[GroupInfo]) -> None:
        """Bring the names of `infos` up to date. `absent` are the groups that have left the optimizer."""
        old_names = {tuple(info.names) for info in (*infos, *absent)}
        now = {info: identities_of(info.group["params"]) for info in infos}
        changed = {info: own for info, own in now.items() if not _are_same(own, info.identities)}
        if changed:
            self._follow_tensors(changed, now, absent)
        for info in infos:
            given = tuple(info.group.get("param_names", ()))
            if len(given) == len(info.names) and given not in old_names:  # the user has written them
                info.names = list(given)

    def _follow_tensors(
        self, changed: dict[GroupInfo, list[Identity]], now: dict[GroupInfo, list[Identity]], absent: list[GroupInfo]
    ) -> None:
        before = {info: _known_in(info) for info in (*absent, *now)}
        known = self._removed | {id(item.identity): item for own in before.values() for item in own}
        present = {id(identity) for own in now.values() for identity in own}
        taken = {known[key].name for key in present & known.keys()}
        in_model: dict[int, str] = {}
        if present - known.keys():
            for identity, name in zip(*self._model):
                in_model.setdefault(id(identity), name)
        for info, identities in changed.items():
            old, new = before[info], []
            has_kept_order = _has_kept_order(old, identities)
            for index, (param, identity) in enumerate(zip(info.group["params"], identities)):
                item = known.get(id(identity))
                if item is None and id(identity) not in in_model and has_kept_order:
                    item = _replaced(old, index, param, len(identities), present)
                    known.pop(id(item and item.identity), None)
                if item is None:
                    name = in_model.get(id(identity), "")
                    if not name or name in taken:
                        name = unique_name(f"{info.name}.{index}", taken)
                    item = _Known(identity, name, tuple(param.shape), str(param.dtype))
                taken.add(item.name)
                new.append(item)
            info.identities = identities
            info.names = [item.name for item in new]
            info.shapes, info.dtypes = [item.shape for item in new], [item.dtype for item in new]
        self._removed = {key: item for key, item in known.items() if key not in present and item.name not in taken}


def _are_same(first: list[Identity], second: list[Identity]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _known_in(info: GroupInfo) -> list[_Known]:
    return list(map(_Known, info.identities, info.names, info.shapes, info.dtypes))


def _has_kept_order(old: list[_Known], identities: list[Identity]) -> bool:
    """Return whether each tensor that is still in the group stands where it stood."""
    places = {id(item.identity): index for index, item in enumerate(old)}
    return all(places.get(id(identity), index) == index for index, identity in enumerate(identities))


def _replaced(old: list[_Known], index: int, param: Tensor, count: int, present: set[int]) -> _Known | None:
    """Return the tensor whose place a new one has taken, as when a trainer shards or copies each."""
    if index >= len(old) or id(old[index].identity) in present:
        return None
    return old[index] if count == len(old) or param.shape == old[index].shape else None
