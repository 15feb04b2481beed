"""The step under DeepSpeed, which puts one flat shard in place of each group's tensors.

It calls `step` once for each group, with the others hidden or emptied, and has clipped by then. So nothing is counted
or clipped here, and the table is not asked to follow the groups.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import config_error
from .._planning.kernels import can_fuse
from .._torch import own_step
from .members import Member, complete_state, tensors_of
from .runtime import Runtime
from .universal import mend_counts, mend_groups
from .values import TorchGroup


def hand_to_engine(optimizer: Optimizer, runtime: Runtime) -> None:
    """Before the engine takes the tensors."""
    runtime.is_flat = True
    for param in tensors_of(optimizer.param_groups):  # a constructor may have made state for what it never sees again
        optimizer.state.pop(param, None)
    for record in runtime.table.records:
        for param in record.group["params"] if record.frozen_until else ():
            param.register_hook(_ZeroUntil(runtime, record.frozen_until))


class _ZeroUntil:
    """Keeps a tensor that does not train yet out of the norm by which the engine clips."""

    def __init__(self, runtime: Runtime, step: int) -> None:
        self._runtime, self._step = weakref.ref(runtime), step

    def __call__(self, grad: Tensor) -> Tensor | None:
        runtime = self._runtime()
        return torch.zeros_like(grad) if runtime and runtime.progress.step < self._step else None


def is_flat(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Also if somebody has passed the optimizer to DeepSpeed by hand. Raises if the config cannot hold then."""
    if runtime.is_flat:
        return True
    if "deepspeed" not in sys.modules or not runtime.progress.pristine:
        return False
    records, params = runtime.table.records, tensors_of(optimizer.param_groups)
    known = {key for record in records for key in record.ids}
    is_one_each = all(len(group["params"]) <= 1 for group in optimizer.param_groups)
    if not (params and is_one_each and all(param.ndim == 1 and id(param) not in known for param in params)):
        return False
    if all(len(record.shapes) == 1 and record.shapes[0] == record.group["params"][0].shape for record in records):
        return False  # a trainer has swapped each vector for another
    unfit = [key for key in ("max_grad_norm", "frozen_until") if any(record.configured[key] for record in records)]
    unfit += ["on_nonfinite"] * bool(runtime.on_nonfinite)
    unfit += ["optimizer"] * any(not m.traits.is_torch or m.traits.needs_shapes for m in runtime.members.values())
    if unfit:
        remedy = "Build through paramgroups.integrations.deepspeed.initialize, or one of the other integrations."
        raise config_error(
            [(key, f"would act on each of DeepSpeed's flat shards by itself. {remedy}") for key in unfit]
        )
    runtime.is_flat = True
    return True


def take_flat_step(optimizer: Optimizer, runtime: Runtime) -> None:
    mend_groups(optimizer, runtime)
    shown, step = optimizer.param_groups, runtime.progress.step
    present = set(map(id, shown))
    active = [
        r for r in runtime.table.records if id(r.group) in present and r.group["params"] and r.frozen_until <= step
    ]
    mend_counts(runtime, active, optimizer.state)
    try:
        for member, records in runtime.by_member(active).items():
            groups = [_with_kernel(member, record.group, optimizer.state) for record in records]
            if member.instance is None:
                optimizer.param_groups = groups
            try:
                own_step(member.cls)(member.lend(optimizer, groups))
            finally:
                member.take_back(optimizer)
    finally:
        optimizer.param_groups = shown
    runtime.progress.pristine = False


def _with_kernel(member: Member, group: TorchGroup, state: Any) -> TorchGroup:
    """The group itself, unless its fused kernel does not suit the shards."""
    if not member.traits.is_torch:
        return group
    complete_state(member.traits, group, state)
    for param in group["params"] if group.get("fused") else ():
        moments = [value for key, value in state.get(param, {}).items() if key != "step"]
        kinds = {
            (t.layout, t.dtype, t.device, t.shape, t.is_sparse or t.stride())
            for t in (param, param.grad, *moments)
            if t is not None
        }
        if len(kinds) > 1 or not can_fuse(member.traits, param):
            return {**group, "fused": None}
    return group
