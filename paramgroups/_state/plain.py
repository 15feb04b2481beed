"""Loads a stored state into an optimizer that the factory did not build."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import some
from .._optim.carry import Conformer
from .._optim.groups import IMPLEMENTATION, STORED
from .._optim.resume import Load, LoadReport
from .._optim.stored import by_position, read_stored


def prepare_plain(optimizer: Optimizer, state_dict: Any) -> Load:
    """By position, as torch does, but only once names and shapes have been seen to agree."""
    stored, conformer = read_stored(state_dict), Conformer(copies=False)
    state, groups, faults = {}, [], []
    for number, (group, records) in enumerate(zip(optimizer.param_groups, by_position(stored, optimizer.param_groups))):
        saved = stored.groups[number]
        names = group.get("param_names") or [f"tensor {index} of group {number}" for index in range(len(records))]
        if "param_names" in group and list(saved.get("param_names", names)) != list(names):
            faults.append(f"group {number} has other names or another order")
        for name, param, record in zip(names, group["params"], records):
            faults += record.shape_faults(name, param, type(optimizer))
            if record.entry and not faults:
                state[param] = conformer.entry(record.entry, param, group, record.dtype or "")
        groups.append({key: value for key, value in saved.items() if key not in STORED})
        groups[-1].update({key: group[key] for key in IMPLEMENTATION if key in group})
    if faults:
        raise ValueError(f"The checkpoint does not fit: {some(faults)}. Only the factory's optimizers load by name.")

    def commit() -> None:
        keys = {
            p: key
            for live, saved in zip(optimizer.param_groups, groups)
            for p, key in zip(live["params"], saved["params"])
        }
        entries = {keys[param]: entry for param, entry in state.items()}
        optimizer.load_state_dict({**stored.extras, "state": {**stored.loose, **entries}, "param_groups": groups})
        if type(optimizer).load_state_dict is Optimizer.load_state_dict:  # it casts state, and mangles text
            for param, entry in state.items():
                optimizer.state[param].update({k: v for k, v in entry.items() if k != "step" or isinstance(v, Tensor)})

    return Load(LoadReport(), set(), commit)
