"""The table of an optimizer's torch groups. Others read it, and only its methods change a group."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from .._config.settings import IMPLEMENTATION, LABELS
from .._errors import warn
from .._planning.subgroups import unique_name
from .._torch import write_count
from .values import TorchGroup, get_value, is_builtin, plain, set_value

# The entries of a group's `configured`, beside `values`. Distributed checkpoints of earlier releases load only while
# these keys stay as they are.
CONTROLS: dict[str, Any] = {
    "schedule": None,
    "weight_decay_schedule": None,
    "momentum_schedule": None,
    "frozen_until": 0,
    "max_grad_norm": None,
    "clips_alone": False,
}
_WATCHED = ("lr", "weight_decay", "momentum")
_text_of = functools.cache(str)


@dataclass(kw_only=True, eq=False)
class Record:
    """What we know of one torch group. It holds whatever happens to the keys of the group's dict."""

    group: TorchGroup  # the dict in `param_groups`
    name: str
    owner: str  # the config's group
    optimizer: str  # the key of the member that steps it
    names: list[str]
    configured: dict[str, Any]  # what the config set, so that a resumed run can tell what has changed
    defaults: tuple[str, ...] = ()  # entries of the schedules in `configured` that are as good as left out
    added: bool = False  # by the user, and not from the plan
    kernel_is_ours: bool = False
    # The factor from `scheduler.scale` that an lr without a schedule has got. None where the lr was loaded with it.
    scaled_by: float | None = 1.0
    # Of the tensors, as they were when their state was last made to fit them.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    # Ids and not tensors, because trainers swap tensors out of a group in order to free them.
    ids: list[int] = field(default_factory=list)
    seen: dict[str, Any] = field(default_factory=dict)  # each watched value, as we last left it

    @property
    def frozen_until(self) -> int:
        step: int = self.configured["frozen_until"]
        return step

    def was_edited(self, what: str) -> bool:
        """Whether somebody has given it another value since we last set it."""
        value, seen = get_value(self.group, what), self.seen[what]
        if isinstance(value, Tensor):  # comparing values would wait for the device
            return type(seen) is not tuple or seen[0] is not value or seen[1] != write_count(value)
        return bool(value != seen)

    def has_another_lr(self) -> bool:
        """Whether somebody has assigned to its lr, if only an equal number."""
        lr = self.group.get("lr")
        return self.was_edited("lr") if isinstance(lr, Tensor) else lr is not self.seen["lr"]


def new_record(group: TorchGroup, *, controls: Mapping[str, Any] | None = None, **fields: Any) -> Record:
    """For a group that its class has just filled in."""
    values = {key: plain(value) for key, value in group.items() if key not in ("params", *IMPLEMENTATION, *LABELS)}
    values = {key: value for key, value in values.items() if is_builtin(value)}
    return Record(group=group, configured={"values": values, **CONTROLS, **(controls or {})}, **fields)


class GroupTable:
    """Users and trainers may edit `param_groups` at any time, so each use begins with `follow` or `follow_tensors`."""

    def __init__(self, records: Iterable[Record], known_names: Mapping[int, tuple[str, Any]] | None = None) -> None:
        self.records: list[Record] = []
        self.has_repeats = False  # some tensor is listed twice
        self.last_thaw = 0  # the latest `frozen_until`
        self.version = 0  # rises whenever the groups or their tensors change
        self._known_names = known_names or {}  # the model's tensors by id, each with its name and shape
        self._absent: list[Record] = []  # taken out of `param_groups`, perhaps to be put back
        self._groups: list[TorchGroup] = []
        self._ids: tuple[list[int], list[int]] = ([], [])
        self._take(list(records))

    # Keeping up with edits

    def follow(self, groups: list[TorchGroup]) -> list[Record]:
        """The record of each of `groups`, whose dicts may have been reordered, replaced, added or removed."""
        if len(groups) != len(self._groups) or not all(map(is_, groups, self._groups)):
            self._find_records(groups)
        return self.records

    def follow_tensors(self, groups: list[TorchGroup]) -> list[Record]:
        """As `follow`, and tensors that were put into a group by hand get a name."""
        records = self.follow(groups)
        if _ids_in(groups) != self._ids:
            self._find_names()
        return records

    def follow_names(self, groups: list[TorchGroup]) -> list[Record]:
        """As `follow_tensors`, and edits of `param_names` count too."""
        self.follow(groups)
        self._find_names()
        return self.records

    def _find_records(self, groups: list[TorchGroup]) -> None:
        everything = [*self.records, *self._absent]
        by_dict = {id(record.group): record for record in everything}
        found = [by_dict.pop(id(group), None) for group in groups]
        # A dict that we do not know, such as one from a trainer's checkpoint, is told by its tensors or its name.
        left = dict.fromkeys(by_dict.values())
        by_tensor = {key: record for record in left for key in record.ids}
        taken = {record.name for record in everything}
        records = []
        for group, record in zip(groups, found):
            candidates = chain(
                (by_tensor.get(id(param)) for param in group["params"]),
                (other for other in left if other.name == group.get("name")),
            )
            if record := record or next((other for other in candidates if other in left), None):
                left.pop(record, None)
                self._label(record, group)
            else:
                record = self._adopt(group, taken)
            records.append(record)
        for record in left:
            record.group = {}  # or it would keep the tensors alive
        self.records, self._absent, self._groups = records, list(left), list(groups)
        self.version += 1

    def _adopt(self, group: TorchGroup, taken: set[str]) -> Record:
        """For a dict that was put straight into `param_groups`. It is stepped as it stands."""
        taken.add(name := unique_name(str(group.get("name", "added")), taken))
        classes = {record.optimizer for record in (*self.records, *self._absent)}
        optimizer = classes.pop() if len(classes) == 1 else str(group.get("optimizer"))
        record = new_record(group, name=name, owner=name, optimizer=optimizer, names=[], added=True)
        if isinstance(earlier := group.get("configured"), dict) and earlier.keys() == record.configured.keys():
            record.configured = earlier  # it has been ours, as when Lightning's finetuning callbacks resume
            if not any(param.requires_grad for param in group["params"]):
                warn(
                    f'Group "{name}" is back in the optimizer, but its tensors are frozen. Unfreeze them to train them.'
                )
        self._label(record, group)
        self.mark_seen(record)
        return record

    def _find_names(self) -> None:
        known = {key: facts for record in self.records for key, *facts in zip(*_columns(record))}
        taken = {name for record in self.records for name in record.names}
        for record in self.records:
            params = record.group["params"]
            ids = list(map(id, params))
            if ids != record.ids:
                # With as many tensors as before, new ones have taken the old ones' places.
                if len(ids) != len(record.ids) or set(ids) == set(record.ids):
                    facts = [known.get(id(param)) or self._newcomer(record, param, taken) for param in params]
                    names, record.shapes, record.dtypes = ([fact[column] for fact in facts] for column in range(3))
                    if list(record.group.get("param_names", ())) == record.names:
                        record.group["param_names"] = names
                    record.names = names
                record.ids = ids
            if len(given := record.group.get("param_names", ())) == len(params):
                record.names = list(given)
            record.group["param_names"] = list(record.names)
        self._note_tensors()

    def _newcomer(self, record: Record, param: Tensor, taken: set[str]) -> list[Any]:
        name, shape = self._known_names.get(id(param), ("", None))
        if shape != param.shape or name in taken:
            index = next(index for index, other in enumerate(record.group["params"]) if other is param)
            name = unique_name(f"{record.name}.{index}", taken)
        taken.add(name)
        return [name, tuple(param.shape), str(param.dtype)]

    def _note_tensors(self) -> None:
        self._ids = _ids_in(self._groups)
        self.has_repeats = len(set(self._ids[1])) < len(self._ids[1])
        self.version += 1

    # Changing the groups. The caller puts the table's `groups` into the optimizer afterwards.

    @property
    def groups(self) -> list[TorchGroup]:
        return list(self._groups)

    def add(self, record: Record) -> None:
        self._enter(record)
        self.records, self._groups = [*self.records, record], [*self._groups, record.group]
        self._note_tensors()

    def replace(self, records: Sequence[Record], newer: GroupTable) -> None:
        """Hold `records`, which are `newer`'s or ours. A group that remains keeps its dict and its position."""
        old = {record.name: (position, record) for position, record in enumerate(self.records)}
        for record in records:
            if record.name in old and (kept := old[record.name][1].group) is not record.group:
                fresh, record.group = record.group, kept
                self.remove_keys(record, kept.keys() - fresh.keys())
                self.set_values(record, {key: value for key, value in fresh.items() if key != "name"})
        self._known_names, self._absent = newer._known_names, []
        self._take(sorted(records, key=lambda record: old.get(record.name, (len(old),))[0]))

    def _take(self, records: list[Record]) -> None:
        self.last_thaw = max(record.frozen_until for record in records)
        for record in records:
            self._enter(record)
        self.records, self._groups = records, [record.group for record in records]
        self._note_tensors()

    def _enter(self, record: Record) -> None:
        group = record.group
        group.update(param_names=list(record.names), optimizer=record.optimizer, configured=record.configured)
        self._label(record, group)
        record.ids = list(map(id, group["params"]))
        if len(record.shapes) != len(record.ids):
            self.mark_state_fitted(record)
        self.mark_seen(record)

    def _label(self, record: Record, group: TorchGroup) -> None:
        record.group = group
        for key, value in zip(LABELS, (record.name, record.owner, record.optimizer, record.names, record.configured)):
            group.setdefault(key, list(value) if key == "param_names" else value)

    # Changing values

    def set_scheduled(self, targets: list[tuple[Record, str]], values: list[float]) -> list[tuple[Record, str]]:
        """Set each target's `lr`, `weight_decay` or `momentum`. Gives the targets that somebody else had edited."""
        edited = []
        for (record, what), value in zip(targets, values):
            group, seen = record.group, record.seen
            if what != "momentum" and group.get(what) is seen[what]:  # a tensor is never `seen` as itself
                group[what] = seen[what] = value
                continue
            if record.was_edited(what):
                edited.append((record, what))
            set_value(group, what, value)
            self.mark_seen(record, [what])
        return edited

    def set_values(self, record: Record, values: Mapping[str, Any]) -> None:
        """Set keys of the group as they stand in another group or in a checkpoint."""
        group = record.group
        for key, value in values.items():
            if key in ("lr", "weight_decay") or (key == "momentum" and "betas" not in group):
                set_value(group, key, value)
            elif isinstance(group.get(key), tuple) and isinstance(value, (list, tuple)):
                group[key] = _like_tuple(group[key], value)
            else:
                group[key] = value
        self.mark_seen(record)

    def set_loaded_values(self, record: Record, values: Mapping[str, Any]) -> None:
        """A loaded lr already has its factor from `scheduler.scale`."""
        self.set_values(record, values)
        if "lr" in values:
            record.scaled_by = None

    def add_keys(self, record: Record, values: Mapping[str, Any]) -> None:
        """For keys that we do not watch."""
        record.group.update(values)

    def remove_keys(self, record: Record, keys: Iterable[str]) -> None:
        for key in keys:
            record.group.pop(key, None)

    def restore(self, record: Record, values: TorchGroup) -> None:
        """Make the group equal to a copy that was taken earlier."""
        self.remove_keys(record, record.group.keys() - values.keys())
        self.set_values(record, values)

    def undo_writes(self, record: Record) -> None:
        """Put back the labels and the config's values, and the watched values as we last left them."""
        seen = {what: value[0] if type(value) is tuple else value for what, value in record.seen.items()}
        self.remove_keys(record, LABELS)
        self._label(record, record.group)
        self.set_values(record, record.configured["values"])
        if "initial_lr" in record.group:
            record.group["initial_lr"] = record.configured["values"]["lr"]
        for what, value in seen.items():
            if value is not None:
                set_value(record.group, what, value)
        self.mark_seen(record)

    def pass_on_cycled_momentum(self) -> None:
        """On a mix of classes, torch's OneCycleLR and CyclicLR write `momentum` even into groups that read `betas`."""
        for group in self._groups:
            if "max_momentum" in group and "betas" in group and "momentum" in group:
                set_value(group, "momentum", group["momentum"])

    def hold_lr_as_tensor(self, record: Record, lr: Tensor) -> None:
        edited = record.was_edited("lr")
        record.group["lr"] = lr
        if not edited:
            self.mark_seen(record, ["lr"])

    def set_unwatched(self, record: Record, what: str, value: Any) -> None:
        """Set one value, and leave an edit that was made before to show as one."""
        set_value(record.group, what, value)

    def mark_seen(self, record: Record, watched: Iterable[str] = _WATCHED) -> None:
        for what in watched:
            value = get_value(record.group, what)
            record.seen[what] = (value, write_count(value)) if isinstance(value, Tensor) else value

    def mark_state_fitted(self, record: Record) -> None:
        params = record.group["params"]
        record.shapes = list(map(attrgetter("shape"), params))
        record.dtypes = list(map(_text_of, map(attrgetter("dtype"), params)))

    def copies(self) -> list[Record]:
        """The records without what points into this process, for a pickle."""
        return [dataclasses.replace(record, group={}, ids=[], seen={}) for record in self.records]


def _ids_in(groups: list[TorchGroup]) -> tuple[list[int], list[int]]:
    lists = [group["params"] for group in groups]
    return list(map(len, lists)), list(map(id, chain.from_iterable(lists)))


def _columns(record: Record) -> tuple[list[Any], ...]:
    return record.ids, record.names, record.shapes, record.dtypes


def _like_tuple(current: tuple[Any, ...], values: Sequence[Any]) -> tuple[Any, ...]:
    """JSON makes a list of `betas`, and a captured step holds on to any tensors in them."""
    if len(current) != len(values):
        return tuple(values)
    return tuple(
        old.fill_(plain(new)) if isinstance(old, Tensor) else plain(new) if is_builtin(old) else new
        for old, new in zip(current, values)
    )
