"""Reads an optimizer's state dict, and pairs its tensors with those of a live optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from . import dcp
from .carry import misfit
from .groups import TorchGroup


class Record(NamedTuple):
    """What a checkpoint holds of one tensor."""

    group: TorchGroup
    entry: dict[Any, Any]
    shape: list[int] | None
    dtype: str | None

    def shape_faults(self, name: str, param: Tensor, cls: type) -> list[str]:
        shape = misfit(self.entry, param, cls) if self.shape is None else self.shape
        if shape is None or tuple(shape) == param.shape:
            return []
        return [f"{name} has the shape {tuple(param.shape)}, but its state is for {tuple(shape)}"]


@dataclass(frozen=True)
class Stored:
    groups: list[TorchGroup]
    records: list[list[Record]]  # by group and position
    named: dict[str, Record] | None  # None for a checkpoint without names
    loose: dict[Any, Any]  # state that belongs to no tensor
    extras: dict[str, Any]  # what a class keeps beside state and param_groups


def read_stored(state_dict: Any) -> Stored:
    def require(condition: object, what: str) -> None:
        if not condition:
            raise ValueError(f"This is no optimizer's state dict: {what}. Pass what optimizer.state_dict() gave.")

    require(isinstance(state_dict, Mapping), f"it is a {type(state_dict).__name__}")
    state, groups = state_dict.get("state"), state_dict.get("param_groups")
    require(isinstance(state, Mapping) and isinstance(groups, (list, tuple)), "it lacks state or param_groups")
    loose = dict(state)
    records = []
    for group in groups:
        require(isinstance(group, dict) and isinstance(group.get("params"), (list, tuple)), "a group lacks params")
        ids = group["params"]
        require(all(isinstance(key, (int, str)) for key in ids), "a group's params are not indices")
        settings = group.get("configured", {"values": {}})
        require(isinstance(settings, dict) and isinstance(settings.get("values"), dict), "configured is damaged")
        require(_is_number(group.get("lr", 0)) and _is_number(group.get("initial_lr", 0)), "an lr is not a number")
        columns = [group.get(key, [None] * len(ids)) for key in ("param_shapes", "param_dtypes")]
        require(all(isinstance(c, (list, tuple)) and len(c) == len(ids) for c in columns), "shapes and params differ")
        entries = [loose.pop(key, {}) for key in ids]
        require(all(isinstance(entry, dict) for entry in entries), "a tensor's state is not a dict")
        records.append([Record(group, _without_padding(entry), *rest) for entry, *rest in zip(entries, *columns)])

    named = None
    # Distributed checkpointing has matched by name already, and leaves the stored names in the stored order.
    if groups and all("param_names" in group for group in groups) and not dcp.is_calling():
        for group in groups:
            names = group["param_names"]
            require(isinstance(names, (list, tuple)) and len(names) == len(group["params"]), "names and params differ")
            require(all(isinstance(name, str) for name in names), "a parameter's name is not text")
        named = {name: record for group, own in zip(groups, records) for name, record in zip(group["param_names"], own)}
        if len(named) < sum(map(len, records)):  # names relative to several modules: only the position can tell
            named = None
    extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    return Stored(list(groups), records, named, loose, extras)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__")


def _without_padding(entry: dict[Any, Any]) -> dict[Any, Any]:
    if dcp.BLANK not in entry:
        return entry
    return {} if entry[dcp.BLANK] else {key: value for key, value in entry.items() if key != dcp.BLANK}


def by_position(stored: Stored, groups: list[TorchGroup]) -> list[list[Record]]:
    theirs, ours = [len(records) for records in stored.records], [len(group["params"]) for group in groups]
    if theirs != ours:
        sizes = ", ".join(
            f"{group.get('name', index)}: {size}" for index, (group, size) in enumerate(zip(groups, ours))
        )
        raise ValueError(
            f"The checkpoint has no parameter names, so its groups must be this optimizer's. It has {len(theirs)} "
            f"group(s) of sizes {theirs}, and this optimizer has {len(ours)} ({sizes}). Load it under a config with "
            "the same groups and save it again: that checkpoint has names, and loads under any grouping."
        )
    return stored.records
