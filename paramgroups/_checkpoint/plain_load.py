"""Loads a state file into an optimizer that the factory did not build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config.classes import traits_of
from .._config.settings import IMPLEMENTATION
from .._errors import some
from .._runtime.members import with_wrapped
from .._runtime.table import CONTROLS, Record
from .carry_state import StateCarrier
from .carry_values import STORED
from .load import Load, carried_entries, undo_casts, without_pickles
from .match import match_state
from .report import LoadReport
from .saved import SavedState, read_state_dict


def prepare_plain_load(optimizer: Optimizer, state_dict: Any) -> Load:
    """By position, once names and shapes agree."""
    if isinstance(state_dict, dict):
        state_dict = without_pickles(dict(state_dict), optimizer)
        if "param_groups" not in state_dict and len(with_wrapped(optimizer)) > 1:  # a wrapper's own layout
            return Load(LoadReport(), lambda: optimizer.load_state_dict(state_dict))
    saved = read_state_dict(state_dict)
    saved.by_name = None
    records = [_plain_record(number, group) for number, group in enumerate(optimizer.param_groups)]
    theirs, ours = (
        [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise ValueError(
            f"The checkpoint has {len(theirs)} group(s) of sizes {theirs}, and this optimizer has {ours}. "
            "Only the factory's optimizers load by name."
        )
    match = match_state(records, {"": type(optimizer)}, _without_classes(saved), {})
    for record, source in zip(records, saved.groups):
        if any(found and found is not given for found, given in zip(match.saved[record], source.tensors)):
            match.faults.append(f"{record.name} has its tensors in another order")
        if "param_names" in record.group and list(source.values.get("param_names", record.names)) != record.names:
            match.faults.append(f"{record.name} has other names or another order")
    if match.faults:
        raise ValueError(
            f"The checkpoint does not fit: {some(match.faults)}. Only the factory's optimizers load by name."
        )
    carrier, state, keys, groups = StateCarrier(copies=False), {}, dict[Tensor, Any](), []
    for record, source in zip(records, saved.groups):
        state.update(carried_entries(carrier, record, match, traits_of(type(optimizer))))
        keys.update(zip(record.group["params"], source.values["params"]))
        groups.append({key: value for key, value in source.values.items() if key not in STORED})
        groups[-1].update({key: record.group[key] for key in IMPLEMENTATION if key in record.group})

    def commit() -> None:
        has_own_load = type(optimizer).load_state_dict is not Optimizer.load_state_dict
        # torch's own load casts tensors and fails on some containers, so it gets the least, and the rest is put back.
        entries = {keys[param]: entry if has_own_load else _flat_part(entry) for param, entry in state.items()}
        optimizer.load_state_dict({**saved.extras, "state": {**saved.loose, **entries}, "param_groups": groups})
        if has_own_load:
            return undo_casts(optimizer, state)
        for param, entry in state.items():
            optimizer.state[param].update({k: v for k, v in entry.items() if k != "step" or isinstance(v, Tensor)})

    return Load(LoadReport(), commit)


def _flat_part(entry: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value if isinstance(value, (Tensor, int, float)) else None for key, value in entry.items()}


def _plain_record(number: int, group: Mapping[str, Any]) -> Record:
    names = group.get("param_names") or [f"tensor {index} of group {number}" for index in range(len(group["params"]))]
    fields: dict[str, Any] = {"group": group, "names": list(names), "configured": {"values": {}, **CONTROLS}}
    return Record(name=f"group {number}", owner="", optimizer="", **fields)


def _without_classes(saved: SavedState) -> SavedState:
    for group in saved.groups:
        group.optimizer = None
    return saved
