"""Loads state by parameter name, in two phases, so that a load that fails changes nothing."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from .._config.optimizers import TORCH_OPTIMIZERS
from .._errors import some, warn
from . import dcp
from .carry import Conformer, carried_values
from .construct import prime
from .groups import IMPLEMENTATION, TorchGroup, configured, set_value
from .stored import Record, Stored, by_position, read_stored

if TYPE_CHECKING:
    from .managed import Managed

_HOOKS = [f"_optimizer_{what}_{when}_hooks" for what in ("state_dict", "load_state_dict") for when in ("pre", "post")]


@dataclass(frozen=True)
class LoadReport:
    """How a checkpoint differed from the optimizer that it was loaded into."""

    new: list[str] = field(default_factory=list)
    """Tensors that start afresh: the checkpoint lacks them, or has them under another optimizer class."""
    dropped: list[str] = field(default_factory=list)
    """Tensors in the checkpoint that the optimizer does not hold."""
    changed: list[str] = field(default_factory=list)
    """One line for each value that the config has changed, such as `head: lr 0.1 -> 0.01`."""
    step: int | None = None
    """From `load_state`: the step that was loaded, or None if there was none."""

    def _lines(self) -> list[str]:
        lines = [f"new, starting afresh: {some(self.new, 20)}"] * bool(self.new)
        return lines + [f"dropped, as the optimizer does not hold them: {some(self.dropped, 20)}"] * bool(self.dropped)

    def _warn(self) -> None:
        lines = self._lines() + [f"changed, and the config holds: {some(self.changed, 12)}"] * bool(self.changed)
        if lines:
            warn("The checkpoint differs from this optimizer.\n  " + "\n  ".join(lines))


@dataclass(frozen=True)
class Load:
    report: LoadReport
    used: set[str]  # the stored names that found their tensor
    commit: Callable[[], None]  # to be called under `all_or_nothing`


def prepare_load(
    optimizer: Managed, state_dict: Any, *, pool: dict[str, Record] | None = None, copies: bool = True
) -> Load:
    """`pool` has the tensors of optimizers that were saved beside this one, in case some have moved here."""
    state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    stored = read_stored(state_dict)
    pairing = _Pairing(optimizer, stored, pool)
    conformer = Conformer(copies=copies)
    state = copy.deepcopy(stored.loose)
    values = []
    for group, records in zip(optimizer.param_groups, pairing.records):
        for param, record in zip(group["params"], records):
            if record and record.entry:
                # Without a record of dtypes, do as torch does for its own classes, and trust any other's.
                is_torch = pairing.class_of(group) in TORCH_OPTIMIZERS.values()
                state[param] = conformer.entry(record.entry, param, group, record.dtype or (None if is_torch else ""))
            elif optimizer._book.pristine and (entry := optimizer.state.get(param)) and not entry.get(dcp.BLANK):
                state[param] = {key: value for key, value in entry.items() if key != dcp.BLANK}  # the constructor's
        values.append(pairing.values(group, records))

    def commit() -> None:
        _install(optimizer, state, values, stored)
        for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            hook(optimizer)

    return Load(pairing.report, pairing.used, commit)


class _Pairing:
    """For each live tensor its record, or None. Raises where the checkpoint does not fit."""

    def __init__(self, optimizer: Managed, stored: Stored, pool: dict[str, Record] | None) -> None:
        self._book, self._stored = optimizer._book, stored
        self.report, self.used = LoadReport(), set[str]()
        self._said: set[str] = set()
        groups = optimizer.param_groups
        named = stored.named if pool is None else {**pool, **(stored.named or {})}
        self.records: list[list[Record | None]]
        if named is None:
            self.records = [list(records) for records in by_position(stored, groups)]
        else:
            self.records = [[self._find(name, named) for name in _names(group)] for group in groups]
            self.report.dropped.extend(name for name in stored.named or () if name not in self.used)
            if not self.used and not any("configured" in group for group in stored.groups) and named:
                raise ValueError(
                    f"The checkpoint's parameter names ({some(list(named), 3)}) are none of this optimizer's "
                    f"({some(_names(groups[0]), 3)}). Rename them, or delete param_names to load by position."
                )
        faults = [fault for group, records in zip(groups, self.records) for fault in self._check(group, records)]
        if faults:
            raise ValueError(
                f"The checkpoint does not fit, and nothing was loaded: {some(faults)}. Restore the model as it was "
                "saved, load, change the model and call factory.refresh."
            )

    def class_of(self, group: TorchGroup) -> type:
        return self._book.classes.get(group.get("optimizer", "")) or next(iter(self._book.classes.values()))

    def _find(self, name: str, named: dict[str, Record]) -> Record | None:
        # Which name of a tied tensor comes first depends on the order of definition.
        for key in (name, *self._book.other_names.get(name, ())):
            if key in named:
                self.used.add(key)
                return named[key]
        self.report.new.append(name)
        return None

    def _check(self, group: TorchGroup, records: list[Record | None]) -> Iterator[str]:
        cls, label = self.class_of(group), group.get("optimizer")
        judged: set[int] = set()
        for index, (name, param, record) in enumerate(zip(_names(group), group["params"], records)):
            if record is None:
                continue
            was = record.group.get("optimizer", label) if "configured" in record.group else label
            if was != label:
                records[index] = None
                self.report.new.append(name)
                self._changed(f"{group.get('name')}: optimizer {was} -> {label}")
                continue
            if "configured" not in record.group and id(record.group) not in judged:
                judged.add(id(record.group))
                yield from _other_class(group, record.group, cls)
            yield from record.shape_faults(name, param, cls)
        if issubclass(cls, torch.optim.LBFGS) and any(record and record.entry for record in records):
            saved = self._stored.groups[0].get("param_names", _names(group))
            if list(saved) != _names(group):
                yield "LBFGS keeps one history over all its tensors in order, and those have changed"

    def values(self, group: TorchGroup, records: list[Record | None]) -> dict[str, Any]:
        """The values that a group takes: from its namesake, or else from where its first tensor was."""
        sources = list({id(record.group): record.group for record in records if record}.values())
        sources.sort(key=lambda source: source.get("name") != group.get("name"))
        carried = [carried_values(group, source) for source in sources]
        for _, changes in carried:
            for change in changes:
                self._changed(f"{group.get('name')}: {change}")
        return carried[0][0] if carried else {}

    def _changed(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.report.changed.append(line)


def _names(group: TorchGroup) -> list[str]:
    names: list[str] = group.get("param_names", [])
    if len(names) != len(group["params"]):
        raise ValueError(
            f"Group {group.get('name')!r} was edited by hand, and its param_names no longer match its params. "
            "Call factory.refresh after changing the model."
        )
    return names


def _other_class(group: TorchGroup, stored: TorchGroup, cls: type) -> Iterator[str]:
    """A plain checkpoint does not name its class, but its options give it away."""
    options = configured(group)["values"].keys() - {"maximize", "decoupled_weight_decay", *IMPLEMENTATION}
    if cls in TORCH_OPTIMIZERS.values() and (missing := sorted(options - stored.keys())):
        yield f"group {group.get('name')} is {cls.__name__}, but was saved from a class without {some(missing)}"


def _install(optimizer: Managed, state: dict[Any, Any], values: list[dict[str, Any]], stored: Stored) -> None:
    """In place, because trainers hold on to `state`, `param_groups` and the dicts in it."""
    book, groups, live = optimizer._book, optimizer.param_groups, optimizer.state
    for group, taken in zip(groups, values):
        for key, value in taken.items():
            set_value(group, key, value)
    for label, member in optimizer._member_optimizers().items():
        own = optimizer._groups_labelled(label, groups)
        extras = stored.extras if member is optimizer else stored.extras.get("extras", {}).get(label, {})
        state.update(_let_class_load(member, book.classes[label], own, state, extras, stored.loose))
        for group in own:
            prime(book.classes[label], group, state)
    live.clear()
    live.update(state)
    optimizer.param_groups, optimizer.state = groups, live
    book.padded = book.pristine = False
    book.fusion.steps = 0
    steps = [group.get("scheduler_step") for group in stored.groups]
    book.loaded_step = max((step for step in steps if isinstance(step, int)), default=0)
    if (scheduler := book.live_scheduler()) and scheduler._placed:
        scheduler._write(groups)


def _let_class_load(
    member: Any,
    cls: Any,
    groups: list[TorchGroup],
    state: dict[Any, Any],
    extras: dict[str, Any],
    loose: dict[Any, Any],
) -> dict[Any, Any]:
    """Give the class its say: `__setstate__` updates old state, and some classes have a load of their own."""
    params = [param for group in groups for param in group["params"]]
    if cls.load_state_dict is Optimizer.load_state_dict:
        own = defaultdict(dict, {param: state[param] for param in params if param in state})
        cls.__setstate__(member, {"state": own, "param_groups": groups})
        return {key: entry for key, entry in member.state.items() if entry}
    index = {param: position for position, param in enumerate(params)}
    positional = {
        "state": {**loose, **{index[param]: state[param] for param in params if param in state}},
        "param_groups": [{**group, "params": [index[param] for param in group["params"]]} for group in groups],
    }
    with _without_hooks(member):
        cls.load_state_dict(member, {**extras, **positional})
    for group, loaded in zip(groups, member.param_groups):
        group.update(loaded)
    return dict(member.state)


@contextmanager
def _without_hooks(optimizer: Optimizer) -> Iterator[None]:
    hooks = {name: vars(optimizer)[name] for name in _HOOKS}
    vars(optimizer).update({name: OrderedDict() for name in _HOOKS})
    try:
        yield
    finally:
        vars(optimizer).update(hooks)


def extras_of(member: Optimizer) -> dict[str, Any]:
    """What a class with a state_dict of its own stores beside `state` and `param_groups`."""
    if type(member).state_dict is Optimizer.state_dict:
        return {}
    shared, params = member.state, {param for group in member.param_groups for param in group["params"]}
    member.state = defaultdict(dict, {key: entry for key, entry in shared.items() if key in params})
    try:
        return {key: value for key, value in member.state_dict().items() if key not in ("state", "param_groups")}
    finally:
        member.state = shared
