"""Makes `torch.distributed.checkpoint` work for tensors that have no state yet.

That package loads into the state dict of a fresh optimizer, which it first makes take a dummy step, and each key of
that dict must be in the checkpoint. But a tensor that is frozen until later, or has had no gradient, has no state to
save. So a state dict gives such a tensor a blank entry, which a load drops again.

A blank cannot be marked by a key, which all entries of all checkpoints would then need. It is marked by its values:
every float in it is minus zero. To an optimizer built by hand that is state at step 0.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.classes import words_in
from .._config.settings import LABELS
from .._torch import is_dtensor, own_step
from .members import Member, State, moment_keys, new_state, shallow_copy, tensors_of, with_wrapped
from .nested import map_inside, map_tensors, plain_tensors
from .runtime import Runtime, working
from .snapshot import remember_attributes
from .table import GroupTable, Record

_COLLECTIVES = {"all_gather", "all_gather_into_tensor", "all_reduce", "broadcast", "reduce_scatter"}


def is_blank(entry: dict[Any, Any]) -> bool:
    floats = [tensor for tensor in plain_tensors(entry) if tensor.is_floating_point() or tensor.is_complex()]
    return bool(floats) and all(map(_is_minus_zero, floats))


def _is_minus_zero(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor.float() if tensor.itemsize == 1 else tensor
    # Real state nearly always shows itself in its first element.
    if real.numel() and str(real[(0,) * real.ndim].item()) != "-0.0":
        return False
    return bool(real.signbit().all()) and not real.any()


def is_blank_value(value: Any) -> bool:
    """For a key that a class adds to its groups at its first step, such as a count."""
    return is_blank({"": value}) if isinstance(value, Tensor) else isinstance(value, float) and str(value) == "-0.0"


def _blanked(value: Any) -> Any:
    def blank(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.full_like(tensor, complex(-0.0, -0.0))
        return torch.full_like(tensor, -0.0 if tensor.is_floating_point() else 0)

    return -0.0 if type(value) in (int, float) else map_tensors(value, lambda tensor, _: map_inside(tensor, blank))


@dataclass
class _Blanks:
    entries: State = field(default_factory=dict)
    values: dict[Record, dict[str, Any]] = field(default_factory=dict)

    def put_in(self, optimizer: Optimizer, table: GroupTable) -> Callable[[], None]:
        """Gives the function that takes them out again."""
        state = optimizer.state
        state.update(self.entries)
        for record, values in self.values.items():
            table.add_keys(record, values)

        def take_out() -> None:
            for key in self.entries:
                state.pop(key, None)
            for record, values in self.values.items():
                table.remove_keys(record, values)

        return take_out


# The dummy step


def is_dummy_step(optimizer: Optimizer, runtime: Runtime) -> bool:
    """There is no state, somebody has just put 0 in place of every lr, and all gradients are zeros."""
    if optimizer.state:
        return False
    rated = [record for record in runtime.table.records if "lr" in record.group]
    if not all(record.has_another_lr() and record.group["lr"] == 0 for record in rated):
        return False
    grads = [param.grad for param in tensors_of(optimizer.param_groups) if param.requires_grad]
    return all(grad is not None and not any(map(Tensor.any, plain_tensors(grad))) for grad in grads)


def take_dummy_step(optimizer: Optimizer, runtime: Runtime) -> None:
    """Give every tensor blank state, until the next step or load."""
    end_dummy_step(runtime)
    runtime.has_taken_dummy_step = True
    values, undos = {}, list[Callable[[], None]]()
    for member, records in runtime.by_member(runtime.table.records).items():
        if member.traits.is_torch:
            continue
        # Only its own step shows all that it keeps, for every tensor and in its groups.
        undos += map(remember_attributes, with_wrapped(member.within(optimizer)))
        before = [(set(record.group), _own_counters(_values_of(record))) for record in records]
        with working(member, optimizer, records) as instance:
            own_step(member.cls)(instance)
        for record, (keys, old) in zip(records, before):
            values[record] = {key: _blanked(value) for key, value in record.group.items() if key not in keys}
            counters = {key: value for key, value in old.items() if isinstance(value, (int, float, Tensor))}
            runtime.table.add_keys(record, {key: value for key, value in counters.items() if key not in record.seen})
    blanks = _blanks(optimizer, runtime)
    blanks.values.update(values)
    blanks.entries.update(
        {key: _blanked(entry) if isinstance(key, Tensor) else entry for key, entry in optimizer.state.items()}
    )
    _keep_until_next_step(runtime, [blanks.put_in(optimizer, runtime.table), *undos])


def _keep_until_next_step(runtime: Runtime, undos: list[Callable[[], None]]) -> None:
    runtime.undo_dummy_step = [*undos, *runtime.undo_dummy_step]


def end_dummy_step(runtime: Runtime) -> None:
    undos, runtime.undo_dummy_step = runtime.undo_dummy_step, []
    for undo in undos:
        undo()


# Blanks in a state dict


@contextmanager
def filled_with_blanks(optimizer: Optimizer, runtime: Runtime) -> Iterator[None]:
    """Meanwhile, tensors without state have blank state."""
    state, params = optimizer.state, tensors_of(optimizer.param_groups)
    # Without state and gradients the optimizer is fresh, and distributed checkpointing begins with its dummy step.
    is_fresh = not (runtime.progress.updates or state or any(param.grad is not None for param in params))
    # FSDP1's own `optim_state_dict` takes no such step, and Accelerate would then load no moments at all.
    blanks = _Blanks() if is_fresh and not runtime.model.flattened else _blanks(optimizer, runtime)
    take_out = blanks.put_in(optimizer, runtime.table)
    try:
        yield
    finally:
        if runtime.progress.pristine and any(blanks.entries.values()):
            _keep_until_next_step(runtime, [take_out])  # a flattened load reads only the keys that are there
        else:
            take_out()


def _blanks(optimizer: Optimizer, runtime: Runtime) -> _Blanks:
    blanks = _Blanks()
    step, state = runtime.progress.step_for_thawing, optimizer.state
    for member, records in runtime.by_member(runtime.table.records).items():
        traits = member.traits
        if traits.joint_state or len(with_wrapped(member.within(optimizer))) > 1:
            continue
        for record in records:
            params = [param for param in record.group["params"] if param.requires_grad and not state.get(param)]
            # Zeros are not where every class starts, so another's gets blanks only where they are known to be needed.
            if not (traits.is_torch or step <= record.frozen_until > 0 or runtime.has_taken_dummy_step):
                params = list(filter(is_dtensor, params))
            if params and not _might_wait_for_other_ranks(member, params):
                with suppress(*(() if traits.is_torch else (Exception,))):  # then it has none, as by hand
                    _add_blanks(blanks, params, record, member, member.within(optimizer))
    return blanks


def _might_wait_for_other_ranks(member: Member, params: list[Tensor]) -> bool:
    """One rank may ask for a state dict by itself, unless the state is sharded."""
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return not alone and not is_dtensor(params[0]) and bool(words_in(member.cls) & _COLLECTIVES)


def _own_counters(value: Any) -> Any:
    """A copy in which a step can count, in place too, without touching the original."""
    return map_tensors(value, lambda tensor, _: tensor.clone() if tensor.numel() == 1 else tensor)


def _values_of(record: Record) -> dict[str, Any]:
    return {key: value for key, value in record.group.items() if key not in ("params", *LABELS)}


def _add_blanks(blanks: _Blanks, params: list[Any], record: Record, member: Member, instance: Any) -> None:
    """A copy of the instance steps zeros of each shape, which is the only way to learn what its state looks like."""
    traits = member.traits
    group = _own_counters(_values_of(record))
    if traits.is_torch:
        # An option that a schedule holds at 0 for now has its state later.
        group.update({option: group[option] or record.configured["values"].get(option) for option in traits.switched})
        group.update({key: None for key in ("fused", "foreach") if key in group})
        if not traits.counts_steps and not moment_keys(traits, group):
            return blanks.entries.update({param: {} for param in params})
    kinds = [(param.shape, param.dtype, param.device, getattr(param, "placements", None)) for param in params]
    twins = {kind: torch.zeros_like(param).requires_grad_() for kind, param in dict(zip(kinds, params)).items()}
    for twin in twins.values():
        twin.grad = torch.zeros_like(twin).to_sparse(1) if traits.sparse == "only" else torch.zeros_like(twin)
    containers = {
        name: _own_counters(value)
        for name, value in vars(instance).items()
        if type(value) in (dict, list, Tensor) and name != "param_groups"
    }
    own = {"param_groups": [{**group, "params": list(twins.values())}], "state": new_state()}
    stand_in = shallow_copy(instance, member.cls, **{**containers, **own})
    devices = {param.device for param in params if param.is_cuda}
    with torch.random.fork_rng(list(devices), enabled=not traits.is_torch):
        own_step(member.cls)(stand_in)
    entries = {param: _blanked(stand_in.state[twins[kind]]) for param, kind in zip(params, kinds)}
    blanks.entries.update({param: entry for param, entry in entries.items() if not entry or is_blank(entry)})
    added = stand_in.param_groups[0].keys() - {*record.group, *group}
    blanks.values[record] = {key: _blanked(stand_in.param_groups[0][key]) for key in added}
