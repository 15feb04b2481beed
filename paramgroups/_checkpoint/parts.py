"""Loads the state of optimizers that are stepped apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._runtime.position import position_of_new_part, read_position
from .._runtime.runtime import runtime_of
from .._runtime.scheduler import scheduling_of
from .load import Load, prepare_load, read_for
from .report import merged
from .saved import SavedState, movable, read_state_dict


def prepare_parts(pairs: Mapping[str, Any], state_dict: Mapping[str, Any], *, from_file: bool) -> Load:
    """Prepare a load for all parts. A tensor finds its state in whichever part it was saved."""
    saved = {}
    for name, part in state_dict.items():
        if not isinstance(part, Mapping) or not {"optimizer", "scheduler"} <= part.keys():
            raise ValueError(f'The state of part "{name}" lacks its optimizer or its scheduler.')
        own = part["optimizer"]
        saved[name] = read_for(pairs[name][0], own, from_file=from_file) if name in pairs else read_state_dict(own)
    present = {name: _names_in(optimizer) for name, (optimizer, _) in pairs.items()}
    all_parts = movable(saved, present)
    positions = [read_position(part["scheduler"]) for part in state_dict.values()]
    loads, found = [], set()
    for name, (optimizer, _) in pairs.items():
        runtime = runtime_of(optimizer)
        assert runtime
        own = saved.get(name) or SavedState(groups=[], by_name=None)
        load, match = prepare_load(optimizer, runtime, own, all_parts=all_parts, caller_keeps_state=not from_file)
        loads.append(load)
        found.update(match.found)

    def commit() -> None:
        for load in loads:
            load.commit()
        for name, (_, scheduler) in pairs.items():
            if name in state_dict:
                scheduler.load_state_dict(state_dict[name]["scheduler"])
            else:
                scheduling_of(scheduler).load(position_of_new_part(positions))

    dropped = [str(tensor.name) for tensor in all_parts.tensors if id(tensor) not in found] if all_parts else []
    return Load(merged([load.report for load in loads], dropped), commit)


def _names_in(optimizer: Any) -> set[str]:
    runtime = runtime_of(optimizer)
    assert runtime
    return {name for info in runtime.table.sync_names(optimizer.param_groups) for name in info.names}
