"""Makes an optimizer's state dict."""

from __future__ import annotations

import contextlib
import copy
from itertools import count
from typing import Any

from torch.optim import Optimizer

from .._runtime.blanks import filled_with_blanks
from .._runtime.flat import is_flat
from .._runtime.members import moment_keys
from .._runtime.runtime import Runtime, working
from .._runtime.table import Record
from .._torch import hooks, without_hooks
from .flat import flat_state_dict


def state_dict_of(optimizer: Optimizer, runtime: Runtime, *, blanks: bool = True) -> dict[str, Any]:
    """`blanks` are for distributed checkpointing, which may be the caller of any `state_dict()`."""
    if is_flat(optimizer, runtime):
        return flat_state_dict(optimizer, runtime)
    records, progress = runtime.table.follow_names(optimizer.param_groups), runtime.progress
    blanks = blanks and not runtime.share
    with filled_with_blanks(optimizer, runtime) if blanks else contextlib.nullcontext():
        member = next(iter(runtime.members.values()))
        state_dict = _of_instance(member.cls, optimizer) if member.instance is None else _of_several(optimizer, runtime)
    # Distributed checkpointing asks a checkpoint for every key that is here, and those of 0.1.0 have no shapes.
    has_shapes = not (runtime.model.flattened or (blanks and (progress.pristine or progress.is_distributed_load)))
    for record, stored in zip(records, state_dict["param_groups"]):
        stored["configured"] = copy.deepcopy(record.configured)  # distributed checkpointing loads into it
        stored.update(optimizer=record.optimizer, param_names=list(record.names))
        stored["scheduler_step"] = progress.step_for_thawing
        if has_shapes:
            stored["param_shapes"] = [list(param.shape) for param in record.group["params"]]
            stored["param_dtypes"] = list(record.dtypes)
        if not blanks or keeps_state(runtime, record):
            # Merely reading `optimizer.state[p]` leaves an empty entry, and a load would take that for lost state.
            for key in [key for key in stored["params"] if not state_dict["state"].get(key, True)]:
                del state_dict["state"][key]
    return _with_others_state(state_dict, runtime) if runtime.share else state_dict


def _with_others_state(state_dict: dict[str, Any], runtime: Runtime) -> dict[str, Any]:
    assert runtime.share
    if runtime.share.gathered is None and not runtime.progress.pristine:
        raise RuntimeError(
            "This process has only its own part of the state. Call optimizer.consolidate_state_dict(to=rank) on every "
            "process after the last step, and save on that rank."
        )
    for group in state_dict["param_groups"]:
        pairs = zip(group["params"], map((runtime.share.gathered or {}).get, group["param_names"]))
        state_dict["state"].update({key: entry for key, entry in pairs if entry})
    return state_dict


def keeps_state(runtime: Runtime, record: Record, group: dict[str, Any] | None = None) -> bool:
    """Whether each tensor of the group has state once it has been updated. `group` has other values to judge by."""
    traits = runtime.members[record.optimizer].traits
    if not traits.is_torch:
        return not (runtime.has_taken_dummy_step and runtime.progress.pristine)
    return not traits.joint_state and (
        traits.counts_steps or bool(moment_keys(traits, {**record.group, **(group or {})}))
    )


def _of_instance(cls: Any, instance: Any) -> dict[str, Any]:
    state_dict: dict[str, Any] = cls.state_dict(instance)
    if "param_groups" in state_dict:
        return state_dict
    # A wrapper may nest all that it has under keys of its own.
    nested = [
        value["param_groups"] for value in state_dict.values() if isinstance(value, dict) and "param_groups" in value
    ]
    indices = count()
    groups = [
        {**group, "params": [next(indices) for _ in group["params"]]} for group in (*nested, instance.param_groups)[0]
    ]
    return {"state": {}, **state_dict, "param_groups": groups}


def _of_several(optimizer: Optimizer, runtime: Runtime) -> dict[str, Any]:
    """One flat state dict, as from a single optimizer, with each class's say in its own part."""
    for hook in hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    with without_hooks(optimizer):
        state_dict = Optimizer.state_dict(optimizer)
    stored = dict(zip(runtime.table.records, state_dict["param_groups"]))
    for member, records in runtime.by_member(runtime.table.records).items():
        if member.traits.is_torch:
            continue
        with working(member, optimizer, records) as instance:
            own = dict(_of_instance(member.cls, instance))
        entries = dict(own.pop("state"))
        for record, group in zip(records, own.pop("param_groups")):
            indices = stored[record]["params"]
            state_dict["state"].update(
                {ours: entries.pop(key) for ours, key in zip(indices, group["params"]) if key in entries}
            )
            stored[record].clear()
            stored[record].update(group, params=indices)
        if extras := {**own, **({"state": entries} if entries else {})}:
            state_dict.setdefault("extras", {})[records[0].optimizer] = extras
    for hook in hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict
