"""Saved state in one form, whether it comes from a state dict or from an optimizer that is being refreshed."""

from __future__ import annotations

import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._helpers import map_inside, map_tensors, plain_tensors
from .._runtime.accumulation import COUNT, SUM, has_gathered
from .._runtime.groups import is_stage_key, plain
from .._runtime.runtime import Runtime
from .._stored.old_state import find_unmarked_blanks, without_mark
from .._torch import State, TensorState, TorchGroup, is_dtensor, walk_as_dict
from .._views.precision import LOW, NARROW
from .._views.view import CUT

Histories = tuple[tuple[str, Any], ...]  # see `Stage.history`
_COUNTS_READ = 4096  # each may be a wait for the device


@dataclass(eq=False)
class SavedGroup:
    values: TorchGroup
    name: str | None
    optimizer: str | None  # None unless an optimizer of ours saved it
    scaled_by: float | None = None  # as in `LiveGroup`; None for a checkpoint
    tensors: list[Saved] = field(default_factory=list)


class Saved(NamedTuple):
    """What there is of one tensor."""

    group_ref: weakref.ref[SavedGroup]  # weak, or a cycle would keep all the state alive after a load
    name: str | None
    entry: TensorState | None  # None where it had no state
    shape: Sequence[int] | None = None
    dtype: str | None = None
    tensor: Tensor | None = None  # itself, in a refresh
    tied: tuple[str, ...] = ()  # its other names, in a refresh
    is_missing: bool = False  # the state dict had no entry for it, not even a blank

    @property
    def group(self) -> SavedGroup:
        group = self.group_ref()
        assert group
        return group


@dataclass(kw_only=True)
class SavedState:
    groups: list[SavedGroup]
    by_name: dict[str, Saved] | None  # None where only the position can tell
    by_id: dict[int, Saved] = field(default_factory=dict)
    shared_state: dict[Any, Any] = field(default_factory=dict)  # state that belongs to no tensor
    extras: dict[str, Any] = field(default_factory=dict)  # what a class keeps beside state and param_groups
    is_distributed: bool = False  # from distributed checkpointing, which has matched the tensors already
    histories: Histories = ()
    called_by_dcp: bool = False  # that package or its like called the load, even if with a plain state dict

    @property
    def tensors(self) -> list[Saved]:
        return [saved for group in self.groups for saved in group.tensors]

    @cached_property
    def step(self) -> int:
        """Where the scheduler stood, or 0 if the checkpoint does not say."""
        steps = [group.values.get("scheduler_step") for group in self.groups]
        return max((step for step in steps if isinstance(step, int)), default=0)

    @property
    def counted_updates(self) -> int:
        """The highest `step` that the class has counted, if the checkpoint is not ours or was flattened. Else 0."""
        if any("scheduler_step" in group.values for group in self.groups):
            return 0
        holders = [*(group.values for group in self.groups), *(saved.entry or {} for saved in self.tensors)]
        counts = [plain(holder.get("step")) for holder in holders[:_COUNTS_READ]]
        return int(max((count for count in counts if isinstance(count, (int, float)) and count < math.inf), default=0))

    def beside_tensors(self, label: str) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Return what one class has stored beside its tensors' state: keys of the state dict, and keys of `state`."""
        if "extras" in self.extras:  # from a CombinedOptimizer
            extras = dict(self.extras["extras"].get(label, {}))
            return extras, extras.pop("state", self.shared_state)
        return self.extras, self.shared_state


def joined_states(states: Iterable[SavedState]) -> SavedState | None:
    """Return the tensors of optimizers that are stepped apart, so that each finds its state in whichever it was."""
    all_parts = SavedState(groups=[], by_name=(by_name := dict[str, Saved]()))
    for state in states:
        if state.by_name is None:
            return None
        all_parts.groups += state.groups
        by_name.update(state.by_name)
        all_parts.by_id.update(state.by_id)
    return all_parts


def movable(states: Mapping[str, SavedState], present: Mapping[str, Collection[str]]) -> SavedState | None:
    """Return the state of the tensors that have left their part for exactly one other. `present` has each part's names.

    Parts may overlap, and a tensor that is still in a part keeps that state to itself.
    """
    all_parts = joined_states(states.values())
    if all_parts is None:
        return None
    arrivals = Counter(
        name
        for part, names in present.items()
        for name in names
        if name not in ((part in states and states[part].by_name) or ())
    )
    staying = {
        id(saved) for part, state in states.items() for saved in state.tensors if saved.name in present.get(part, ())
    }
    left = [saved for saved in all_parts.tensors if id(saved) not in staying and arrivals[str(saved.name)] <= 1]
    # Not the names in groups that the user has added, which say nothing about the model's tensors.
    known = all_parts.by_name or {}
    all_parts.by_name = {name: saved for saved in left for name in (str(saved.name), *saved.tied) if name in known}
    all_parts.by_id = {id(saved.tensor): saved for saved in left if saved.tensor is not None}
    return all_parts


def read_live(optimizer: Optimizer, runtime: Runtime) -> SavedState:
    state = SavedState(groups=[], by_name=(by_name := dict[str, Saved]()))
    for live in runtime.table.sync_names(optimizer.param_groups):
        values = {**live.group, "configured": live.configured}
        state.groups.append(group := SavedGroup(values, live.name, live.optimizer, live.scaled_by))
        for name, param, shape, dtype in zip(live.names, live.group["params"], live.shapes, live.dtypes):
            tied = tuple(runtime.model.other_names.get(name, ()))
            group.tensors.append(
                saved := Saved(weakref.ref(group), name, optimizer.state.get(param) or None, shape, dtype, param, tied)
            )
            state.by_id[id(param)] = saved
            if not live.added:  # those names are the user's, and say nothing about the model's tensors
                by_name.update(dict.fromkeys((name, *tied), saved))
    return state


def read_state_dict(state_dict: Any, *, called_by_dcp: bool = False) -> SavedState:
    _require(isinstance(state_dict, Mapping), f"it is a {type(state_dict).__name__}")
    state, stored = state_dict.get("state"), state_dict.get("param_groups")
    _require(isinstance(state, Mapping) and isinstance(stored, (list, tuple)), "it lacks state or param_groups")
    shared_state = dict(state)
    groups = [_read_group(group, shared_state) for group in stored]
    extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    result = SavedState(
        groups=groups, by_name=None, shared_state=shared_state, extras=extras, called_by_dcp=called_by_dcp
    )
    result.histories = _take_histories(groups)
    has_names = bool(groups) and all("param_names" in group or not group["params"] for group in stored)
    # Distributed checkpointing puts names in place of the indices, and leaves `param_names` in the stored order.
    # torchtitan's copy of it leaves the names out.
    has_names_as_keys = any(isinstance(key, str) for group in stored for key in group["params"])
    result.is_distributed = has_names_as_keys or (called_by_dcp and not has_names)
    if result.is_distributed:
        _drop_unmarked_blanks(result)
    elif has_names:
        by_name = {str(saved.name): saved for saved in result.tensors}
        # Names that repeat are relative to several modules.
        result.by_name = by_name if len(by_name) == len(result.tensors) else None
    return result


def store_histories(stored: list[TorchGroup], histories: Histories) -> None:
    """Put them beside the value of a key that every checkpoint has.

    A distributed load asks for each key that the optimizer has. Under a key of their own, they would keep a run from
    going back to an older checkpoint with such a stage switched on, which is just what one does after a spike.
    """
    if histories:
        stored[0]["configured"]["clips_alone"] = (stored[0]["configured"]["clips_alone"], histories)


def _take_histories(groups: list[SavedGroup]) -> Histories:
    found: Histories = ()
    for group in groups:
        configured = group.values.get("configured", {})
        if isinstance(configured.get("clips_alone"), (tuple, list)):
            _require(len(configured["clips_alone"]) == 2, "configured is damaged")
            value, found = configured["clips_alone"]
            group.values = {**group.values, "configured": {**configured, "clips_alone": value}}
    return found


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"This is no optimizer's state dict: {what}. Pass what optimizer.state_dict() gave.")


def _read_group(values: Any, state: State) -> SavedGroup:
    """Read one group, and take the entries of its tensors out of `state`."""
    _require(isinstance(values, dict) and isinstance(values.get("params"), (list, tuple)), "a group lacks params")
    ids = values["params"]
    # They are the tensors themselves where somebody has passed the live groups.
    _require(all(isinstance(key, (int, str, Tensor)) for key in ids), "a group's params are not indices")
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
        real = None if entry is None else without_blank(from_distributed(entry))
        real = real and without_mark(real)
        group.tensors.append(Saved(weakref.ref(group), name, real, shape, dtype, is_missing=entry is None))
    return group


def _drop_unmarked_blanks(state: SavedState) -> None:
    if any(type(group.values.get("configured", {}).get("clips_alone")) is int for group in state.groups):
        return  # see `state_dict_of`
    entries = [(group.values, [saved.entry for saved in group.tensors if saved.entry]) for group in state.groups]
    if any(is_stage_key(key) for _, group_entries in entries for entry in group_entries for key in entry):
        return  # no release that had such blanks had these keys
    blanks = find_unmarked_blanks(entries)
    for group in state.groups:
        group.tensors[:] = [
            saved._replace(entry=None) if id(saved.entry) in blanks else saved for saved in group.tensors
        ]


# Blank state, which stands in a distributed checkpoint for a tensor that has no state.
#
# A blank cannot be marked by a key, which all entries of all checkpoints would then need. It is marked by its values:
# every float in it is minus zero.


def blanked(value: object) -> Any:
    """Return a blank copy of one tensor's state, or of one value of a group."""
    if type(value) in (int, float):
        return -0.0
    return map_tensors(value, lambda tensor, _: map_inside(tensor, _blank_like))


def is_blank(entry: TensorState) -> bool:
    tensors = list(plain_tensors(entry))
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if len(floats) < len(tensors) and not any(map(Tensor.numel, floats)):  # a mask, say, and moments of no element
        return False
    return bool(floats) and all(map(_is_minus_zero, floats))


def without_blank(entry: TensorState) -> TensorState | None:
    """Return None for a blank. Gradients that wait for a later update are real, also beside a blank of the class's."""
    if not has_gathered(entry):
        return None if is_blank(entry) else entry
    gathered = {key: entry[key] for key in (SUM, COUNT, CUT) if key in entry}
    return gathered if is_blank({key: value for key, value in entry.items() if key not in gathered}) else entry


def is_blank_value(value: object) -> bool:
    """Return whether a group's value is a blank for what its class adds at the first step, such as a count."""
    return is_blank({"": value}) if isinstance(value, Tensor) else isinstance(value, float) and str(value) == "-0.0"


def _blank_like(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.full_like(tensor, complex(-0.0, -0.0))
    return torch.full_like(tensor, -0.0 if tensor.is_floating_point() else 0)


def _is_minus_zero(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif tensor.itemsize == 1:
        tensor = tensor.float()
    # Real state nearly always shows itself in its first element.
    if tensor.numel() and str(tensor[(0,) * tensor.ndim].item()) != "-0.0":
        return False
    return bool(tensor.signbit().all()) and not tensor.any()


# Makes the tensors' state fit every layout of `torch.distributed.checkpoint`.
#
# That package fills tensors in place, and replaces all other values. Its flattened layout takes no text, its gathering
# takes no int16, and it turns integer keys into text. Each key keeps its name and its kind, tensor or not, so that the
# checkpoints of earlier releases still load.


_TEXTS = (CUT, NARROW)


def for_distributed(entry: TensorState) -> TensorState:
    """Return one tensor's state with our texts as numbers, and with sharded low bits as int32.

    `torch.distributed.checkpoint` cannot carry text in every layout, nor gather int16.
    """
    if entry.keys() == {SUM, COUNT, CUT}:  # the blank for it has no text, and a full load needs the same keys
        return {SUM: entry[SUM], COUNT: entry[COUNT]}
    changed: TensorState = {key: int.from_bytes(entry[key].encode(), "big") for key in _TEXTS if key in entry}
    if is_dtensor(entry.get(LOW)):
        changed[LOW] = entry[LOW].to(torch.int32)
    return {**entry, **changed} if changed else entry


def from_distributed(entry: TensorState) -> TensorState:
    """Undo `for_distributed`. Any other state is returned as it is."""
    numbers = {key: entry[key] for key in _TEXTS if type(entry.get(key)) is int}
    changed: TensorState = {
        key: number.to_bytes((number.bit_length() + 7) // 8, "big").decode() for key, number in numbers.items()
    }
    if LOW in entry and entry[LOW].dtype == torch.int32:
        changed[LOW] = entry[LOW].to(torch.int16)
    return {**entry, **changed} if changed else entry


def with_reachable_values(state: State) -> dict[Any, Any]:
    """Return a state dict's `state` in a form into which the package can load values that are no tensors."""
    entries = (entry for entry in state.values() if isinstance(entry, dict))
    has_others = any(not isinstance(value, Tensor) for entry in entries for value in entry.values())
    return _ByIndex(state) if has_others else state


class _ByIndex(OrderedDict[Any, Any]):
    """The package asks for the entry of tensor 0 by `setdefault("0")`, and would fill a new one beside it."""

    def setdefault(self, key: Any, default: object = None) -> Any:
        is_index = isinstance(key, str) and key.isdecimal() and int(key) in self
        return super().setdefault(int(key) if is_index else key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` takes under `weights_only`


walk_as_dict(_ByIndex)
