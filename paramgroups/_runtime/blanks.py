"""Makes `torch.distributed.checkpoint` work for tensors that have no state yet.

That package loads into the state dict of a fresh optimizer, which it first makes take a dummy step, and each key of
that dict must be in the checkpoint. But a tensor that is frozen until later, or has had no gradient, has no state to
save. So a state dict gives such a tensor a blank entry, which a load drops again.

A blank cannot be marked by a key, which all entries of all checkpoints would then need. It is marked by its values:
every float in it is minus zero. To an optimizer built by hand that is state at step 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.classes import words_in
from .._torch import is_dtensor, own_step
from .members import Member, State, moment_keys, new_state, shallow_copy, tensors_of, with_wrapped
from .nested import map_inside, map_tensors, plain_tensors
from .runtime import Runtime, working
from .snapshot import remember_attributes
from .table import Record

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


def _blanked(entry: dict[Any, Any]) -> dict[Any, Any]:
    def blank(tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.full_like(tensor, complex(-0.0, -0.0))
        return torch.full_like(tensor, -0.0 if tensor.is_floating_point() else 0)

    blanked: dict[Any, Any] = map_tensors(entry, lambda tensor, _: map_inside(tensor, blank))
    return blanked


# The dummy step


def is_dummy_step(optimizer: Optimizer, runtime: Runtime) -> bool:
    """There is no state, somebody has just put 0 in place of every lr, and all gradients are zeros."""
    if optimizer.state or runtime.model.flattened:
        return False
    rated = [record for record in runtime.table.records if "lr" in record.group]
    if not all(record.has_another_lr() and record.group["lr"] == 0 for record in rated):
        return False
    grads = [param.grad for param in tensors_of(optimizer.param_groups) if param.requires_grad]
    return all(grad is not None and not any(map(Tensor.any, plain_tensors(grad))) for grad in grads)


def take_dummy_step(optimizer: Optimizer, runtime: Runtime) -> None:
    """Give every tensor blank state, until the next step or load."""
    undos: list[Any] = []
    runtime.has_taken_dummy_step = True
    for member, records in runtime.by_member(runtime.table.records).items():
        if not member.traits.is_torch:
            # Only its own step shows what it keeps, in its groups too.
            undos += map(remember_attributes, with_wrapped(member.within(optimizer)))
            before = [dict(record.group) for record in records]
            with working(member, optimizer, records) as instance:
                own_step(member.cls)(instance)
            undos += [_undoing(runtime, record, old) for record, old in zip(records, before)]
    made = {param: _blanked(entry) for param, entry in optimizer.state.items() if isinstance(param, Tensor)}
    optimizer.state.update(made)
    _keep_until_next_step(optimizer, runtime, {**_blanks(optimizer, runtime), **optimizer.state}, undos)


def _undoing(runtime: Runtime, record: Record, old: dict[str, Any]) -> Any:
    """Takes back what the class wrote into the group, and leaves alone whatever is set later."""
    written = [key for key, value in record.group.items() if key != "lr" and old.get(key, old) is not value]

    def undo() -> None:
        kept = {key: value for key, value in record.group.items() if key not in written}
        runtime.table.restore(record, {**kept, **{key: old[key] for key in written if key in old}})

    return undo


def _keep_until_next_step(optimizer: Optimizer, runtime: Runtime, entries: State, undos: list[Any]) -> None:
    state, earlier = optimizer.state, runtime.undo_dummy_step
    state.update(entries)

    def undo() -> None:
        for key in entries:
            state.pop(key, None)
        for action in filter(None, (*undos, earlier)):
            action()

    runtime.undo_dummy_step = undo


def end_dummy_step(runtime: Runtime) -> None:
    if undo := runtime.undo_dummy_step:
        runtime.undo_dummy_step = None
        undo()


# Blanks in a state dict


@contextmanager
def filled_with_blanks(optimizer: Optimizer, runtime: Runtime) -> Iterator[None]:
    """Meanwhile, tensors without state have blank state."""
    state, params = optimizer.state, tensors_of(optimizer.param_groups)
    # Without state and gradients the optimizer is fresh, and distributed checkpointing begins with its dummy step.
    is_fresh = not (runtime.progress.updates or state or any(param.grad is not None for param in params))
    blanks = {} if is_fresh or runtime.model.flattened else _blanks(optimizer, runtime)
    if runtime.progress.pristine and any(blanks.values()):
        # A flattened load reads only the keys that the live state has.
        _keep_until_next_step(optimizer, runtime, blanks, [])
        blanks = {}
    state.update(blanks)
    try:
        yield
    finally:
        for param in blanks:
            state.pop(param, None)


def _blanks(optimizer: Optimizer, runtime: Runtime) -> State:
    blanks: State = {}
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
                    blanks.update(_blanks_for(params, record, member, member.within(optimizer)))
    return blanks


def _might_wait_for_other_ranks(member: Member, params: list[Tensor]) -> bool:
    """One rank may ask for a state dict by itself, unless the state is sharded."""
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return not alone and not is_dtensor(params[0]) and bool(words_in(member.cls) & _COLLECTIVES)


def _blanks_for(params: list[Any], record: Record, member: Member, instance: Any) -> State:
    """A copy of the instance steps zeros of each shape, which is the only way to learn what its state looks like."""
    traits, group = member.traits, dict(record.group)
    if traits.is_torch:
        # An option that a schedule holds at 0 for now has its state later.
        group.update({option: group[option] or record.configured["values"].get(option) for option in traits.switched})
        group.update({key: None for key in ("fused", "foreach") if key in group})
        if not traits.counts_steps and not moment_keys(traits, group):
            return {param: {} for param in params}
    kinds = [(param.shape, param.dtype, param.device, getattr(param, "placements", None)) for param in params]
    twins = {kind: torch.zeros_like(param).requires_grad_() for kind, param in dict(zip(kinds, params)).items()}
    for twin in twins.values():
        twin.grad = torch.zeros_like(twin).to_sparse(1) if traits.sparse == "only" else torch.zeros_like(twin)
    containers = {name: value.copy() for name, value in vars(instance).items() if type(value) in (dict, list)}
    own = {"param_groups": [{**group, "params": list(twins.values())}], "state": new_state()}
    stand_in = shallow_copy(instance, member.cls, **{**containers, **own})
    devices = {param.device for param in params if param.is_cuda}
    with torch.random.fork_rng(list(devices), enabled=not traits.is_torch):
        own_step(member.cls)(stand_in)
    blanks = {param: _blanked(stand_in.state[twins[kind]]) for param, kind in zip(params, kinds)}
    return {param: entry for param, entry in blanks.items() if not entry or is_blank(entry)}
