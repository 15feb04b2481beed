"""State dicts of DeepSpeed's flat shards. Those load by position, so the names serve only as a check."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from .._errors import some
from .._runtime.runtime import Runtime
from .._runtime.universal import mend_groups
from .carry_state import StateCarrier
from .carry_values import carried_values
from .match import Match
from .report import LoadReport
from .saved import read_state_dict


def flat_state_dict(optimizer: Optimizer, runtime: Runtime) -> dict[str, Any]:
    mend_groups(optimizer, runtime)
    state_dict = Optimizer.state_dict(optimizer)
    for record, stored in zip(runtime.table.follow(optimizer.param_groups), state_dict["param_groups"]):
        stored.update(configured=record.configured, optimizer=record.optimizer, param_names=list(record.names))
    return state_dict


def load_flat(optimizer: Optimizer, runtime: Runtime, state_dict: dict[str, Any]) -> LoadReport:
    records, stored = runtime.table.follow(optimizer.param_groups), state_dict["param_groups"]
    theirs = [(group.get("optimizer"), list(group.get("param_names", ()))) for group in stored]
    ours = [(record.optimizer, record.names) for record in records]
    if theirs != ours:
        differing = [record.name for index, record in enumerate(records) if theirs[index : index + 1] != [ours[index]]]
        raise ValueError(
            "DeepSpeed loads by position, and the checkpoint's groups hold other tensors than these, have another "
            f"optimizer or have no names: {some(differing or ['it has more groups'])}. Resume with the config that "
            "saved it, or start the optimizer afresh with load_module_only=True."
        )
    nameless = [{key: value for key, value in group.items() if key != "param_names"} for group in stored]
    saved = read_state_dict({**state_dict, "param_groups": nameless})
    match = Match(sources={record: [group] for record, group in zip(records, saved.groups)})
    carrier, entries, values = StateCarrier(copies=True), {}, {}
    for record, group in zip(records, saved.groups):
        member = runtime.members[record.optimizer]
        values[record] = carried_values(match, record, member.cls)
        for param, found in zip(record.group["params"], group.tensors, strict=True):
            if found.entry:
                entries[param] = carrier.entry(found.entry, param, record.group, member.traits, None)
    runtime.progress.pristine = False
    optimizer.state.clear()
    optimizer.state.update({**saved.loose, **entries})
    for record, taken in values.items():
        runtime.table.set_loaded_values(record, taken)
    if (scheduler := runtime.live_scheduler()) and runtime.progress.placed:
        scheduler._accept_loaded_rates()
        scheduler._write_after_load()
    return match.report
