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

    def __init__(self, live_groups: Iterable[LiveGroup], names: TensorNames | None = None) -> None:
        self.live_groups: list[LiveGroup] = []
        self.version = 0  # rises whenever the groups or their tensors change
        self._names = names or TensorNames()
        self._absent: list[LiveGroup] = []  # taken out of `param_groups`, perhaps to be put back
        self._groups: list[TorchGroup] = []
        self._ids: tuple[list[int], list[int]] = ([], [])  # each group's length, and the ids of all tensors
        self._distinct_ids: set[int] = set()
        self._is_real = False  # no tensor is on the meta device, as of the last look
        self._take(list(live_groups))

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
        """Return the live group of each dict. Those may have been reordered, replaced, added or removed."""
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            self._find_live_groups(groups)
        return self.live_groups

    def sync_tensors(self, groups: list[TorchGroup]) -> list[LiveGroup]:
        """Do as `sync_groups`, and name the tensors that were put into a group by hand."""
        live_groups = self.sync_groups(groups)
        if _ids_in(groups) != self._ids:
            self._find_names()
        return live_groups

    def sync_names(self, groups: list[TorchGroup]) -> list[LiveGroup]:
        """Do as `sync_tensors`, and take over edits of `param_names` too."""
        self.sync_groups(groups)
        self._find_names()
        return self.live_groups

    def _find_live_groups(self, groups: list[TorchGroup]) -> None:
        everything = [*self.live_groups, *self._absent]
        by_dict = {id(live.group): live for live in everything}
        found = [by_dict.pop(id(group), None) for group in groups]
        # A dict that we do not know, such as one from a trainer's checkpoint, is told by its tensors or its name.
        unclaimed = dict.fromkeys(by_dict.values())
        by_tensor = {id(identity): live for live in everything for identity in live.identities}
        taken = {live.name for live in everything}
        live_groups = []
        for group, live in zip(groups, found):
            if live is None:
                sources = list(filter(None, map(by_tensor.get, map(id, identities_of(group["params"])))))
                namesakes = (other for other in unclaimed if other.name == group.get("name"))
                live = next((other for other in chain(sources, namesakes) if other in unclaimed), None)
                if live is None:
                    live = self._new_live_group(group, sources, taken)
                unclaimed.pop(live, None)
            self._label(live, group)
            live_groups.append(live)
        for live in unclaimed:
            live.group = {}  # or it would keep the tensors alive
        self.live_groups, self._absent, self._groups = live_groups, list(unclaimed), list(groups)
        self._ids = [], []  # so that the names are looked at again
        self.version += 1

    def _new_live_group(self, group: TorchGroup, sources: list[LiveGroup], taken: set[str]) -> LiveGroup:
        """Describe a dict that was put straight into `param_groups`. `sources` are where its tensors have been."""
        whole = next((source for source in sources if _is_cut_from(group, source)), None)
        name = unique_name(str(group.get("name", whole.name if whole else "added")), taken)
        taken.add(name)
        return self._split_off(group, whole, name) if whole else self._adopt(group, name)

    def _split_off(self, group: TorchGroup, whole: LiveGroup, name: str) -> LiveGroup:
        origin = whole.split_from or whole.name
        live = dataclasses.replace(
            whole, group=group, name=name, split_from=origin, names=[], identities=[], seen=dict(whole.seen)
        )
        if isinstance(group.get("lr"), Tensor):  # shared, it would be scaled once for each group
            group["lr"] = group["lr"].clone()
            self.mark_seen(live, ["lr"])
        return live

    def _adopt(self, group: TorchGroup, name: str) -> LiveGroup:
        """Describe a group of the user's own making, which is stepped as it stands."""
        classes = {live.optimizer for live in (*self.live_groups, *self._absent)}
        optimizer = classes.pop() if len(classes) == 1 else str(group.get("optimizer"))
        configured, earlier = configured_as(group), group.get("configured")
        if isinstance(earlier, dict) and earlier.keys() >= configured.keys():
            configured = earlier  # it has been ours, as when Lightning's finetuning callbacks resume
            if not any(param.requires_grad for param in group["params"]):
                warn(
                    f'Group "{name}" is back in the optimizer, but its tensors are frozen. Unfreeze them to train them.'
                )
        live = LiveGroup(
            group=group, name=name, owner=name, optimizer=optimizer, names=[], configured=configured, added=True
        )
        like_it = (other for other in self.live_groups if other.optimizer == optimizer)
        live.rounds_by_default = "precision" not in configured and any(other.rounds_by_default for other in like_it)
        self.mark_seen(live)
        return live

    def _find_names(self) -> None:
        self._names.update(self.live_groups, self._absent)
        for live in self.live_groups:
            live.group["param_names"] = list(live.names)
        self._note_tensors()

    def _note_tensors(self) -> None:
        self._ids = _ids_in(self._groups)
        self._distinct_ids, self._is_real = set(self._ids[1]), False
        self.version += 1

    # Changing the groups. The caller puts the table's `groups` into the optimizer afterwards.

    @property
    def groups(self) -> list[TorchGroup]:
        return list(self._groups)

    def add(self, live: LiveGroup) -> None:
        self._enter(live)
        self.live_groups, self._groups = [*self.live_groups, live], [*self._groups, live.group]
        ids = list(map(id, live.group["params"]))
        self._ids[0].append(len(ids))
        self._ids[1].extend(ids)
        self._distinct_ids.update(ids)
        self._is_real = False
        self.version += 1

    def replace(self, live_groups: Sequence[LiveGroup], newer: GroupTable) -> None:
        """Switch to `live_groups`, which are `newer`'s or ours. One that remains keeps its dict and its position."""
        old = {live.name: (position, live) for position, live in enumerate(self.live_groups)}
        for live in live_groups:
            if live.name in old and (kept := old[live.name][1].group) is not live.group:
                fresh, live.group = live.group, kept
                self.remove_keys(live, kept.keys() - fresh.keys())
                self.set_values(live, {key: value for key, value in fresh.items() if key != "name"})
        self._names, self._absent = newer._names, []
        self._take(sorted(live_groups, key=lambda live: old.get(live.name, (len(old),))[0]))

    def _take(self, live_groups: list[LiveGroup]) -> None:
        for live in live_groups:
            self._enter(live)
        self.live_groups, self._groups = live_groups, [live.group for live in live_groups]
        self._note_tensors()

    def _enter(self, live: LiveGroup) -> None:
        group = live.group
        group.update(param_names=list(live.names), optimizer=live.optimizer, configured=live.configured)
        self._label(live, group)
        live.identities = identities_of(group["params"])
        if len(live.shapes) != len(live.identities):
            self.record_shapes_and_dtypes(live)
        self.mark_seen(live)

    def _label(self, live: LiveGroup, group: TorchGroup) -> None:
        live.group = group
        for key, value in zip(LABELS, (live.name, live.owner, live.optimizer, live.names, live.configured)):
            group.setdefault(key, list(value) if key == "param_names" else value)

    # Changing values

    def set_scheduled(self, targets: list[Target], factors: list[float]) -> list[tuple[LiveGroup, str]]:
        """Set each target's `lr` or other option. Return those that somebody else had edited."""
        edited = []
        for live, what, curve, base in targets:
            group, seen, value = live.group, live.seen, factors[curve] * base
            if what == "lr" and group["lr"] is seen["lr"]:  # the usual case. A tensor is never `seen` as itself.
                group["lr"] = seen["lr"] = value
                continue
            if what not in seen:
                self.mark_seen(live, [what])
            if what not in _WATCHED and type(get_value(group, what)) is int:  # a count, such as Muon's `ns_steps`
                value = round(value)
            if live.was_edited(what):
                edited.append((live, what))
            set_value(group, what, value)
            self.mark_seen(live, [what])
        return edited

    def set_values(self, live: LiveGroup, values: Mapping[str, Any]) -> None:
        """Set keys of the group as they stand in another group or in a checkpoint."""
        group = live.group
        for key, value in values.items():
            if key in ("lr", "weight_decay") or (key == "momentum" and key_of(group, key) == key):
                set_value(group, key, value)
            elif isinstance(group.get(key), tuple) and isinstance(value, (list, tuple)):
                group[key] = _like_tuple(group[key], value)
            else:
                group[key] = value
        self.mark_seen(live)

    def set_loaded_values(
        self, live: LiveGroup, values: Mapping[str, Any], former_names: Iterable[str], scaled_by: float | None
    ) -> None:
        """Set values from other groups. Their lr has the factor `scaled_by`, or with None that of its own run."""
        self.set_values(live, values)
        live.former_names = tuple(former_names)
        if "lr" in values:
            live.scaled_by, live.is_at_zero = scaled_by, None

    def add_keys(self, live: LiveGroup, values: Mapping[str, Any]) -> None:
        """Set keys that we do not watch for edits."""
        live.group.update(values)

    def remove_keys(self, live: LiveGroup, keys: Iterable[str]) -> None:
        for key in keys:
            live.group.pop(key, None)

    def restore(self, live: LiveGroup, values: TorchGroup) -> None:
        """Make the group equal to a copy that was taken earlier."""
        self.remove_keys(live, live.group.keys() - values.keys())
        self.set_values(live, values)

    def undo_writes(self, live: LiveGroup) -> None:
        """Put back the labels and the config's values, and the watched values as we last left them."""
        seen = {what: value[0] if type(value) is tuple else value for what, value in live.seen.items()}
        self.remove_keys(live, LABELS)
        self._label(live, live.group)
        self.set_values(live, live.configured["values"])
        if "initial_lr" in live.group:
            live.group["initial_lr"] = live.configured["values"]["lr"]
        for what, value in seen.items():
            if value is not None:
                set_value(live.group, what, value)
        self.mark_seen(live)

    def pass_on_cycled_momentum(self) -> None:
        """Copy `momentum` into `betas`. On a mix of classes, OneCycleLR and CyclicLR write only the former."""
        for group in self._groups:
            if "max_momentum" in group and "betas" in group and "momentum" in group:
                set_value(group, "momentum", group["momentum"])

    def hold(self, live: LiveGroup, is_held: bool | None) -> None:
        """Say whether a group is frozen, where that goes by tokens and the step cannot tell."""
        live.is_held = is_held

    def hold_lr_as_tensor(self, live: LiveGroup, lr: Tensor) -> None:
        edited = live.was_edited("lr")
        live.group["lr"] = lr
        if not edited:
            self.mark_seen(live, ["lr"])

    def set_unwatched(self, live: LiveGroup, what: str, value: object) -> None:
        """Set one value, and leave an edit that was made before to show as one."""
        set_value(live.group, what, value)

    def mark_seen(self, live: LiveGroup, watched: Iterable[str] | None = None) -> None:
        for what in (live.seen.keys() | _WATCHED) if watched is None else watched:
            value = get_value(live.group, what)
            live.seen[what] = (value, write_count(value)) if isinstance(value, Tensor) else value

    def record_shapes_and_dtypes(self, live: LiveGroup) -> None:
        params = live.group["params"]
        live.shapes = list(map(attrgetter("shape"), params))
        live.dtypes = dtypes_seen(live)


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
    shape: tuple[int, ...]
    dtype: str


class TensorNames:
    """Names the tensors of one optimizer."""

    def __init__(self, model_identities: Sequence[Identity] = (), model_names: Sequence[str] = ()) -> None:
        self._model = model_identities, model_names  # with the tensors that are frozen, or in another optimizer
        self._removed: dict[int, _Known] = {}  # taken out of the groups, perhaps to be put back

    def update(self, live_groups: list[LiveGroup], absent: list[LiveGroup]) -> None:
        """Bring the names of `live_groups` up to date. `absent` are the groups that have left the optimizer."""
        old_names = {tuple(live.names) for live in (*live_groups, *absent)}
        now = {live: identities_of(live.group["params"]) for live in live_groups}
        changed = {live: identities for live, identities in now.items() if not _are_same(identities, live.identities)}
        if changed:
            self._follow_tensors(changed, now, absent)
        for live in live_groups:
            given = tuple(live.group.get("param_names", ()))
            if len(given) == len(live.names) and given not in old_names:  # the user has written them
                live.names = list(given)

    def _follow_tensors(
        self, changed: dict[LiveGroup, list[Identity]], now: dict[LiveGroup, list[Identity]], absent: list[LiveGroup]
    ) -> None:
        before = {live: _known_in(live) for live in (*absent, *now)}
        known = self._removed | {id(item.identity): item for items in before.values() for item in items}
        present = {id(identity) for identities in now.values() for identity in identities}
        taken = {known[key].name for key in present & known.keys()}
        in_model: dict[int, str] = {}
        if present - known.keys():
            for identity, name in zip(*self._model):
                in_model.setdefault(id(identity), name)
        for live, identities in changed.items():
            old, new = before[live], []
            has_kept_order = _has_kept_order(old, identities)
            for index, (param, identity) in enumerate(zip(live.group["params"], identities)):
                item = known.get(id(identity))
                if item is None and id(identity) not in in_model and has_kept_order:
                    item = _replaced(old, index, param, len(identities), present)
                    known.pop(id(item and item.identity), None)
                if item is None:
                    name = in_model.get(id(identity), "")
                    if not name or name in taken:
                        name = unique_name(f"{live.name}.{index}", taken)
                    item = _Known(identity, name, tuple(param.shape), str(param.dtype))
                taken.add(item.name)
                new.append(item)
            live.identities = identities
            live.names = [item.name for item in new]
            live.shapes, live.dtypes = [item.shape for item in new], [item.dtype for item in new]
        self._removed = {key: item for key, item in known.items() if key not in present and item.name not in taken}


def _are_same(first: list[Identity], second: list[Identity]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _known_in(live: LiveGroup) -> list[_Known]:
    return list(map(_Known, live.identities, live.names, live.shapes, live.dtypes))


def _has_kept_order(old: list[_Known], identities: list[Identity]) -> bool:
    """Return whether each tensor that is still in the group stands where it stood."""
    places = {id(item.identity): index for index, item in enumerate(old)}
    return all(places.get(id(identity), index) == index for index, identity in enumerate(identities))


def _replaced(old: list[_Known], index: int, param: Tensor, count: int, present: set[int]) -> _Known | None:
    """Return the tensor whose place a new one has taken, as when a trainer shards or copies each."""
    if index >= len(old) or id(old[index].identity) in present:
        return None
    return old[index] if count == len(old) or param.shape == old[index].shape else None
