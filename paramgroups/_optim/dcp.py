"""Makes `torch.distributed.checkpoint` work for tensors that have no state yet.

It loads into the state dict of a fresh optimizer, and needs that to have the very keys of the checkpoint. A tensor
that is held by `frozen_until`, or has had no gradient, has state in some checkpoints and not in others. So when that
package asks, every such tensor gets blank state, marked as blank. The next step or load removes it again.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

BLANK = "_blank"


def is_calling() -> bool:
    """It uses the ordinary methods, so only the stack can tell."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(12):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return True
        frame = frame.f_back
    return False


def pad(member: Optimizer, groups: list[dict[str, Any]], state: dict[Any, Any], step: Callable[[], Any]) -> None:
    """`step` runs `member`'s own update, which is the only way to learn what its state looks like."""
    kept = member.param_groups, member.state
    try:
        for group in groups:
            twins = {param: torch.zeros_like(param) for param in group["params"] if not state.get(param)}
            for twin in twins.values():
                zeros = torch.zeros_like(twin)
                twin.grad = zeros.to_sparse(1) if isinstance(member, torch.optim.SparseAdam) else zeros
            if twins:
                member.param_groups, member.state = [{**group, "params": list(twins.values())}], defaultdict(dict)
                step()
                state.update({param: {**member.state[twin], BLANK: 1} for param, twin in twins.items()})
            for param in group["params"]:
                state[param].setdefault(BLANK, 0)
    finally:
        member.param_groups, member.state = kept


def unpad(state: dict[Any, Any]) -> None:
    for key, entry in list(state.items()):
        if isinstance(entry, dict) and BLANK in entry:
            if entry[BLANK]:
                del state[key]
            else:
                del entry[BLANK]
