"""Keeps `torch.compile(optimizer.step)` from compiling anew as the schedule moves."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from .runtime import Runtime


def suit_compiler(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Whether the compiler should see this update. If so, the groups are changed to suit it, for good."""
    table, scheduler = runtime.table, runtime.live_scheduler()
    # torch branches on weight decay and momentum, so each of their values would need a graph of its own.
    if scheduler and scheduler._schedules.moves_more_than_lr:
        return False
    if any(member.traits.needs_closure for member in runtime.members.values()):
        return False
    # A step that creates state would be compiled just for itself.
    active = [record for record in table.records if record.frozen_until <= runtime.progress.step_for_thawing]
    is_first, runtime.cache[__name__] = len(active) != runtime.cache.get(__name__), len(active)
    if is_first and not all(optimizer.state.get(param) for record in active for param in record.group["params"]):
        return False
    for member, records in runtime.by_member(table.records).items():
        for record in records if member.traits.is_torch else ():
            group = record.group
            if not isinstance(group["lr"], Tensor):  # a float would be a constant of the graph
                table.hold_lr_as_tensor(record, torch.tensor(group["lr"], dtype=torch.float64, device="cpu"))
            if record.kernel_is_ours and group.get("fused"):  # the compiler cannot trace it, and fuses by itself
                table.set_unwatched(record, "fused", None)
            if group.get("foreach") and not member.traits.foreach_takes_tensor_lr:
                table.set_unwatched(record, "foreach", None)
    return True
