"""Loads a state file into an optimizer that the factory did not build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._classes.traits import traits_of
from .._config.settings import IMPLEMENTATION
from .._errors import some
from .._runtime.children import with_wrapped
from .._runtime.group_info import GroupInfo, configured_as
from .convert_state import StateConverter
from .convert_values import STORED
from .install import undo_casts
from .load import Load, converted_entries, without_pickles
from .match import match_state
from .report import LoadReport
from .saved import SavedState, read_state_dict


def prepare_plain_load(optimizer: Optimizer, state_dict: Any) -> Load:
    """Prepare a load by position for an optimizer that is not ours, once names and shapes agree."""
    if isinstance(state_dict, dict):
        state_dict = without_pickles(dict(state_dict), optimizer)
        if "param_groups" not in state_dict and len(with_wrapped(optimizer)) > 1:  # a wrapper's own layout
            return Load(LoadReport(), lambda: optimizer.load_state_dict(state_dict))
    saved = read_state_dict(state_dict)
    saved.by_name = None
    infos = [_plain_info(number, group) for number, group in enumerate(optimizer.param_groups)]
    theirs, ours = (
        [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise ValueError(
            f"The checkpoint has {len(theirs)} group(s) of sizes {theirs}, and this optimizer has {ours}. "
            "Only the factory's optimizers load by name."
        )
    match = match_state(infos, {"": type(optimizer)}, _without_classes(saved), {})
    for info, source in zip(infos, saved.groups):
        if any(found and found is not given for found, given in zip(match.saved[info], source.tensors)):
            match.faults.append(f"{info.name} has its tensors in another order")
        if "param_names" in info.group and list(source.values.get("param_names", info.names)) != info.names:
            match.faults.append(f"{info.name} has other names or another order")
    if match.faults:
        raise ValueError(
            f"The checkpoint does not fit: {some(match.faults)}. Only the factory's optimizers load by name."
        )
    converter, state, keys, groups = StateConverter(), {}, dict[Tensor, Any](), []
    for info, source in zip(infos, saved.groups):
        state.update(converted_entries(converter, info, match, traits_of(type(optimizer)), {}))
        keys.update(zip(info.group["params"], source.values["params"]))
        groups.append({key: value for key, value in source.values.items() if key not in STORED})
        groups[-1].update({key: info.group[key] for key in IMPLEMENTATION if key in info.group})

    def commit() -> None:
        has_own_load = type(optimizer).load_state_dict is not Optimizer.load_state_dict
        # torch's own load casts tensors and fails on some containers, so it gets the least, and the rest is put back.
        entries = {keys[param]: entry if has_own_load else _flat_part(entry) for param, entry in state.items()}
        optimizer.load_state_dict({**saved.extras, "state": {**saved.shared_state, **entries}, "param_groups": groups})
        if has_own_load:
            return undo_casts(optimizer, state)
        for param, entry in state.items():
            optimizer.state[param].update({k: v for k, v in entry.items() if k != "step" or isinstance(v, Tensor)})

    return Load(LoadReport(), commit)


def _flat_part(entry: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value if isinstance(value, (Tensor, int, float)) else None for key, value in entry.items()}


def _plain_info(number: int, group: Mapping[str, Any]) -> GroupInfo:
    names = group.get("param_names") or [f"tensor {index} of group {number}" for index in range(len(group["params"]))]
    fields: dict[str, Any] = {"group": group, "names": list(names), "configured": configured_as({})}
    return GroupInfo(name=f"group {number}", owner="", optimizer="", **fields)


def _without_classes(saved: SavedState) -> SavedState:
    for group in saved.groups:
        group.optimizer = None
    return saved
