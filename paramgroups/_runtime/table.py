"""The table of an optimizer's torch groups. Others read it, and only its methods change a group."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from .._config.settings import LABELS
from .._errors import warn
from .._planning.data import unique_name
from .._torch import TorchGroup, write_count
from .._views.view import dtypes_seen
from .groups import LiveGroup, configured_as, get_value, is_builtin, key_of, plain, set_value

Target = tuple[
    LiveGroup, str, int, float
]  # a group, one of its values, the number of a factor, and what that multiplies
_WATCHED = ("lr", "weight_decay", "momentum")


class GroupTable:
    """Anybody may edit `param_groups` at any time, so each use begins with `sync_groups` or `sync_tensors`."""

    def __init__(self, infos: Iterable[LiveGroup], names: TensorNames | None = None) -> None:
        self.infos: list[LiveGroup] = []
        self.version = 0  # rises whenever the groups or their tensors change
        self._names = names or TensorNames()
        self._absent: list[LiveGroup] = []  # taken out of `param_groups`, perhaps to be put back
        self._groups: list[TorchGroup] = []
        self._ids: tuple[list[int], list[int]] = ([], [])  # each group's length, and the ids of all tensors
        self._distinct_ids: set[int] = set()
        self._is_real = False  # no tensor is on the meta device, as of the last look
        self._take(list(infos))

    @property
    def has_repeats(self) -> bool:
        """Whether some tensor is listed twice."""
        return len(self._distinct_ids) < len(self._ids[1])

    @property
    def has_meta_tensors(self) -> bool:
        if not self._is_real:
            self._is_real = not any(param.is_meta for group in self._groups for param in group["params"])
        return not self._is_real

    def has_tensor(self, tensor: Tensor) -> bool:
        return id(tensor) in self._distinct_ids

    # Keeping up with edits

    def sync_groups(self, groups: list[TorchGroup]) -> list[LiveGroup]:
        """Return the info of each of `groups`, whose dicts may have been reordered, replaced, added or removed."""
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            self._find_infos(groups)
        return self.infos

    def sync_tensors(self, groups: list[TorchGroup]) -> list[LiveGroup]:
        """Do as `sync_groups`, and name the tensors that were put into a group by hand."""
        infos = self.sync_groups(groups)
        if _ids_in(groups) != self._ids:
            self._find_names()
        return infos

    def sync_names(self, groups: list[TorchGroup]) -> list[LiveGroup]:
        """Do as `sync_tensors`, and take over edits of `param_names` too."""
        self.sync_groups(groups)
        self._find_names()
        return self.infos

    def _find_infos(self, groups: list[TorchGroup]) -> None:
        everything = [*self.infos, *self._absent]
        by_dict = {id(info.group): info for info in everything}
        found = [by_dict.pop(id(group), None) for group in groups]
        # A dict that we do not know, such as one from a trainer's checkpoint, is told by its tensors or its name.
        unclaimed = dict.fromkeys(by_dict.values())
        by_tensor = {id(identity): info for info in everything for identity in info.identities}
        taken = {info.name for info in everything}
        infos = []
        for group, info in zip(groups, found):
            if info is None:
                sources = list(filter(None, map(by_tensor.get, map(id, identities_of(group["params"])))))
                namesakes = (other for other in unclaimed if other.name == group.get("name"))
                info = next((other for other in chain(sources, namesakes) if other in unclaimed), None)
                if info is None:
                    info = self._new_info(group, sources, taken)
                unclaimed.pop(info, None)
            self._label(info, group)
            infos.append(info)
        for info in unclaimed:
            info.group = {}  # or it would keep the tensors alive
        self.infos, self._absent, self._groups = infos, list(unclaimed), list(groups)
        self._ids = [], []  # so that the names are looked at again
        self.version += 1

    def _new_info(self, group: TorchGroup, sources: list[LiveGroup], taken: set[str]) -> LiveGroup:
        """Describe a dict that was put straight into `param_groups`. `sources` are where its tensors have been."""
        whole = next((source for source in sources if _is_cut_from(group, source)), None)
        name = unique_name(str(group.get("name", whole.name if whole else "added")), taken)
        taken.add(name)
        return self._split_off(group, whole, name) if whole else self._adopt(group, name)

    def _split_off(self, group: TorchGroup, whole: LiveGroup, name: str) -> LiveGroup:
        origin = whole.split_from or whole.name
        info = dataclasses.replace(
            whole, group=group, name=name, split_from=origin, names=[], identities=[], seen=dict(whole.seen)
        )
        if isinstance(group.get("lr"), Tensor):  # shared, it would be scaled once for each group
            group["lr"] = group["lr"].clone()
            self.mark_seen(info, ["lr"])
        return info

    def _adopt(self, group: TorchGroup, name: str) -> LiveGroup:
        """Describe a group of the user's own making, which is stepped as it stands."""
        classes = {info.optimizer for info in (*self.infos, *self._absent)}
        optimizer = classes.pop() if len(classes) == 1 else str(group.get("optimizer"))
        configured, earlier = configured_as(group), group.get("configured")
        if isinstance(earlier, dict) and earlier.keys() >= configured.keys():
            configured = earlier  # it has been ours, as when Lightning's finetuning callbacks resume
            if not any(param.requires_grad for param in group["params"]):
                warn(
                    f'Group "{name}" is back in the optimizer, but its tensors are frozen. Unfreeze them to train them.'
                )
        info = LiveGroup(
            group=group, name=name, owner=name, optimizer=optimizer, names=[], configured=configured, added=True
        )
        like_it = (own for own in self.infos if own.optimizer == optimizer)
        info.rounds_by_default = "precision" not in configured and any(own.rounds_by_default for own in like_it)
        self.mark_seen(info)
        return info

    def _find_names(self) -> None:
        self._names.update(self.infos, self._absent)
        for info in self.infos:
            info.group["param_names"] = list(info.names)
        self._note_tensors()

    def _note_tensors(self) -> None:
        self._ids = _ids_in(self._groups)
        self._distinct_ids, self._is_real = set(self._ids[1]), False
        self.version += 1

    # Changing the groups. The caller puts the table's `groups` into the optimizer afterwards.

    @property
    def groups(self) -> list[TorchGroup]:
        return list(self._groups)

    def add(self, info: LiveGroup) -> None:
        self._enter(info)
        self.infos, self._groups = [*self.infos, info], [*self._groups, info.group]
        ids = list(map(id, info.group["params"]))
        self._ids[0].append(len(ids))
        self._ids[1].extend(ids)
        self._distinct_ids.update(ids)
        self._is_real = False
        self.version += 1

    def replace(self, infos: Sequence[LiveGroup], newer: GroupTable) -> None:
        """Switch to `infos`, which are `newer`'s or ours. A group that remains keeps its dict and its position."""
        old = {info.name: (position, info) for position, info in enumerate(self.infos)}
        for info in infos:
            if info.name in old and (kept := old[info.name][1].group) is not info.group:
                fresh, info.group = info.group, kept
                self.remove_keys(info, kept.keys() - fresh.keys())
                self.set_values(info, {key: value for key, value in fresh.items() if key != "name"})
        self._names, self._absent = newer._names, []
        self._take(sorted(infos, key=lambda info: old.get(info.name, (len(old),))[0]))

    def _take(self, infos: list[LiveGroup]) -> None:
        for info in infos:
            self._enter(info)
        self.infos, self._groups = infos, [info.group for info in infos]
        self._note_tensors()

    def _enter(self, info: LiveGroup) -> None:
        group = info.group
        group.update(param_names=list(info.names), optimizer=info.optimizer, configured=info.configured)
        self._label(info, group)
        info.identities = identities_of(group["params"])
        if len(info.shapes) != len(info.identities):
            self.record_shapes_and_dtypes(info)
        self.mark_seen(info)

    def _label(self, info: LiveGroup, group: TorchGroup) -> None:
        info.group = group
        for key, value in zip(LABELS, (info.name, info.owner, info.optimizer, info.names, info.configured)):
            group.setdefault(key, list(value) if key == "param_names" else value)

    # Changing values

    def set_scheduled(self, targets: list[Target], factors: list[float]) -> list[tuple[LiveGroup, str]]:
        """Set each target's `lr` or other option. Return those that somebody else had edited."""
        edited = []
        for info, what, curve, base in targets:
            group, seen, value = info.group, info.seen, factors[curve] * base
            if what == "lr" and group["lr"] is seen["lr"]:  # the usual case. A tensor is never `seen` as itself.
                group["lr"] = seen["lr"] = value
                continue
            if what not in seen:
                self.mark_seen(info, [what])
            if what not in _WATCHED and type(get_value(group, what)) is int:  # a count, such as Muon's `ns_steps`
                value = round(value)
            if info.was_edited(what):
                edited.append((info, what))
            set_value(group, what, value)
            self.mark_seen(info, [what])
        return edited

    def set_values(self, info: LiveGroup, values: Mapping[str, Any]) -> None:
        """Set keys of the group as they stand in another group or in a checkpoint."""
        group = info.group
        for key, value in values.items():
            if key in ("lr", "weight_decay") or (key == "momentum" and key_of(group, key) == key):
                set_value(group, key, value)
            elif isinstance(group.get(key), tuple) and isinstance(value, (list, tuple)):
                group[key] = _like_tuple(group[key], value)
            else:
                group[key] = value
        self.mark_seen(info)

    def set_loaded_values(
        self, info: LiveGroup, values: Mapping[str, Any], former_names: Iterable[str], scaled_by: float | None
    ) -> None:
        """Set values from other groups. Their lr has the factor `scaled_by`, or with None that of its own run."""
        self.set_values(info, values)
        info.former_names = tuple(former_names)
        if "lr" in values:
            info.scaled_by, info.is_at_zero = scaled_by, None

    def add_keys(self, info: LiveGroup, values: Mapping[str, Any]) -> None:
        """Set keys that we do not watch for edits."""
        info.group.update(values)

    def remove_keys(self, info: LiveGroup, keys: Iterable[str]) -> None:
        for key in keys:
            info.group.pop(key, None)

    def restore(self, info: LiveGroup, values: TorchGroup) -> None:
        """Make the group equal to a copy that was taken earlier."""
        self.remove_keys(info, info.group.keys() - values.keys())
        self.set_values(info, values)

    def undo_writes(self, info: LiveGroup) -> None:
        """Put back the labels and the config's values, and the watched values as we last left them."""
        seen = {what: value[0] if type(value) is tuple else value for what, value in info.seen.items()}
        self.remove_keys(info, LABELS)
        self._label(info, info.group)
        self.set_values(info, info.configured["values"])
        if "initial_lr" in info.group:
            info.group["initial_lr"] = info.configured["values"]["lr"]
        for what, value in seen.items():
            if value is not None:
                set_value(info.group, what, value)
        self.mark_seen(info)

    def pass_on_cycled_momentum(self) -> None:
        """Copy `momentum` into `betas`. On a mix of classes, OneCycleLR and CyclicLR write only the former."""
        for group in self._groups:
            if "max_momentum" in group and "betas" in group and "momentum" in group:
                set_value(group, "momentum", group["momentum"])

    def hold(self, info: LiveGroup, is_held: bool | None) -> None:
        """Say whether a group is frozen, where that goes by tokens and the step cannot tell."""
        info.is_held = is_held

    def hold_lr_as_tensor(self, info: LiveGroup, lr: Tensor) -> None:
        edited = info.was_edited("lr")
        info.group["lr"] = lr
        if not edited:
            self.mark_seen(info, ["lr"])

    def set_unwatched(self, info: LiveGroup, what: str, value: object) -> None:
        """Set one value, and leave an edit that was made before to show as one."""
        set_value(info.group, what, value)

    def mark_seen(self, info: LiveGroup, watched: Iterable[str] | None = None) -> None:
        for what in (info.seen.keys() | _WATCHED) if watched is None else watched:
            value = get_value(info.group, what)
            info.seen[what] = (value, write_count(value)) if isinstance(value, Tensor) else value

    def record_shapes_and_dtypes(self, info: LiveGroup) -> None:
        params = info.group["params"]
        info.shapes = list(map(attrgetter("shape"), params))
        info.dtypes = dtypes_seen(info)


def _ids_in(groups: list[TorchGroup]) -> tuple[list[int], list[int]]:
    lists = list(map(itemgetter("params"), groups))
    return list(map(len, lists)), list(map(id, chain.from_iterable(lists)))


def _is_cut_from(group: TorchGroup, whole: LiveGroup) -> bool:
    """Return whether a dict with some of a group's tensors is a copy of it: it has its labels, or else its rate."""
    if "configured" in group:
        return bool(group["configured"] == whole.configured)
    seen = whole.seen["lr"]
    return bool(plain(group.get("lr")) == plain(seen[0] if type(seen) is tuple else seen))


def _like_tuple(current: tuple[Any, ...], values: Sequence[Any]) -> tuple[Any, ...]:
    """Return `values` as a tuple. Tensors in `current` are filled, because a captured step holds on to them."""
    if len(current) != len(values):
        return tuple(values)
    return tuple(
        old.fill_(plain(new)) if isinstance(old, Tensor) else plain(new) if is_builtin(old) else new
        for old, new in zip(current, values)
    )


# Keeps each tensor's name with the tensor, while users and trainers move, add and replace tensors in the groups.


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

    def update(self, infos: list[LiveGroup], absent: list[LiveGroup]) -> None:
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
        self, changed: dict[LiveGroup, list[Identity]], now: dict[LiveGroup, list[Identity]], absent: list[LiveGroup]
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


def _known_in(info: LiveGroup) -> list[_Known]:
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
