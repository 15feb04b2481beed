"""Saved state in one form, whether it comes from a state dict or from an optimizer that is being refreshed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._runtime.blanks import is_blank, is_blank_value
from .._runtime.nested import plain_tensors
from .._runtime.norms import whole_norm
from .._runtime.released import without_mark
from .._runtime.runtime import Runtime
from .._runtime.values import TorchGroup
from .._torch import is_dtensor


@dataclass(eq=False)
class SavedGroup:
    values: TorchGroup
    name: str | None
    optimizer: str | None  # None unless an optimizer of ours saved it
    scaled_by: float | None = None  # as in `Record`
    tensors: list[Saved] = field(default_factory=list)


class Saved(NamedTuple):
    """What there is of one tensor."""

    group: SavedGroup
    name: str | None
    entry: dict[Any, Any] | None  # None where it had no state
    shape: Any = None
    dtype: str | None = None
    tensor: Tensor | None = None  # itself, in a refresh
    tied: tuple[str, ...] = ()  # its other names, in a refresh


@dataclass(kw_only=True)
class SavedState:
    groups: list[SavedGroup]
    by_name: dict[str, Saved] | None  # None where only the position can tell
    by_id: dict[int, Saved] = field(default_factory=dict)
    loose: dict[Any, Any] = field(default_factory=dict)  # state that belongs to no tensor
    extras: dict[str, Any] = field(default_factory=dict)  # what a class keeps beside state and param_groups
    is_distributed: bool = False  # from distributed checkpointing, which has matched the tensors already

    @property
    def tensors(self) -> list[Saved]:
        return [saved for group in self.groups for saved in group.tensors]


def pooled(states: Iterable[SavedState]) -> SavedState | None:
    """The tensors of optimizers that are stepped apart, so that each finds its state in whichever it was."""
    pool = SavedState(groups=[], by_name=(by_name := dict[str, Saved]()))
    for state in states:
        if state.by_name is None:
            return None
        pool.groups += state.groups
        by_name.update(state.by_name)
        pool.by_id.update(state.by_id)
    return pool


def read_live(optimizer: Optimizer, runtime: Runtime) -> SavedState:
    state = SavedState(groups=[], by_name=(by_name := dict[str, Saved]()))
    for record in runtime.table.follow_names(optimizer.param_groups):
        values = {**record.group, "configured": record.configured}
        state.groups.append(group := SavedGroup(values, record.name, record.optimizer, record.scaled_by))
        for name, param, shape, dtype in zip(record.names, record.group["params"], record.shapes, record.dtypes):
            tied = tuple(runtime.model.other_names.get(name, ()))
            group.tensors.append(
                saved := Saved(group, name, optimizer.state.get(param) or None, shape, dtype, param, tied)
            )
            state.by_id[id(param)] = saved
            if not record.added:  # those names are the user's, and say nothing about the model's tensors
                by_name.update(dict.fromkeys((name, *tied), saved))
    return state


def read_state_dict(state_dict: Any) -> SavedState:
    _require(isinstance(state_dict, Mapping), f"it is a {type(state_dict).__name__}")
    state, stored = state_dict.get("state"), state_dict.get("param_groups")
    _require(isinstance(state, Mapping) and isinstance(stored, (list, tuple)), "it lacks state or param_groups")
    loose = dict(state)
    groups = [_read_group(group, loose) for group in stored]
    extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    result = SavedState(groups=groups, by_name=None, loose=loose, extras=extras)
    # Distributed checkpointing puts names in place of the indices, and leaves `param_names` in the stored order.
    result.is_distributed = any(isinstance(key, str) for group in stored for key in group["params"])
    if result.is_distributed:
        _drop_unmarked_blanks(result)
    elif groups and all("param_names" in group or not group["params"] for group in stored):
        by_name = {str(saved.name): saved for saved in result.tensors}
        # Names that repeat are relative to several modules.
        result.by_name = by_name if len(by_name) == len(result.tensors) else None
    return result


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"This is no optimizer's state dict: {what}. Pass what optimizer.state_dict() gave.")


def _read_group(values: Any, state: dict[Any, Any]) -> SavedGroup:
    """Takes the entries of its tensors out of `state`."""
    _require(isinstance(values, dict) and isinstance(values.get("params"), (list, tuple)), "a group lacks params")
    ids = values["params"]
    _require(all(isinstance(key, (int, str)) for key in ids), "a group's params are not indices")
    configured = values.get("configured", {"values": {}})
    _require(isinstance(configured, dict) and isinstance(configured.get("values"), dict), "configured is damaged")
    rates = [values.get(key) for key in ("lr", "initial_lr")]
    _require(all(lr is None or hasattr(lr, "__float__") for lr in rates), "an lr is not a number")
    described = {} if any(isinstance(key, str) for key in ids) else values
    names, shapes, dtypes = (
        described.get(key, [None] * len(ids)) for key in ("param_names", "param_shapes", "param_dtypes")
    )
    for column, what in ((names, "names"), (shapes, "shapes"), (dtypes, "dtypes")):
        _require(isinstance(column, (list, tuple)) and len(column) == len(ids), f"{what} and params differ")
    _require("param_names" not in described or all(isinstance(n, str) for n in names), "a parameter's name is not text")
    entries = [state.pop(key, None) for key in ids]
    _require(all(entry is None or isinstance(entry, dict) for entry in entries), "a tensor's state is not a dict")

    values = {key: value for key, value in values.items() if key in configured["values"] or not is_blank_value(value)}
    group = SavedGroup(values, values.get("name"), values.get("optimizer") if "configured" in values else None)
    for name, entry, shape, dtype in zip(names, entries, shapes, dtypes):
        real = None if entry is None or is_blank(entry) else without_mark(entry)
        group.tensors.append(Saved(group, name, real, shape, dtype))
    return group


def _drop_unmarked_blanks(state: SavedState) -> None:
    """0.1.0's blanks are the state after one step on zeros, and the key that marked them is not asked for any more.

    After its first update, a tensor whose gradient was all zeros has that very state. So at that point of a run it
    counts as a blank only in a group with a `frozen_until`.
    """
    entries = [saved.entry for saved in state.tensors if saved.entry]
    suspects = set(map(id, filter(_is_one_step_on_zeros, entries)))
    steps = [entry.get("step", 0) for entry in entries] + [
        group.values.get("scheduler_step", 0) for group in state.groups
    ]
    is_sure = len(suspects) == len(entries) or any(step > 1 for step in steps)
    for group in state.groups:
        was_frozen = group.values.get("configured", {}).get("frozen_until")
        for index, saved in enumerate(group.tensors):
            if saved.entry and id(saved.entry) in suspects and (is_sure or was_frozen or "step" not in saved.entry):
                group.tensors[index] = saved._replace(entry=None)


def _is_one_step_on_zeros(entry: dict[Any, Any]) -> bool:
    moments = [value for value in entry.values() if isinstance(value, Tensor) and value.ndim]
    if (
        not moments
        or float(entry.get("step", 1)) != 1
        or any(type(value) is int and value > 1 for value in entry.values())
    ):
        return False
    # The norm is that of the whole tensor, so all ranks decide alike.
    if any(map(is_dtensor, moments)):
        return "step" in entry and not whole_norm(moments, moments, {})
    return not any(map(Tensor.any, plain_tensors(moments)))
