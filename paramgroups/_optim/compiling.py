"""Keeps `torch.compile(optimizer.step)` from compiling anew as the schedule moves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from .._config.optimizers import TORCH_OPTIMIZERS
from .groups import TorchGroup


@dataclass
class CompileGuard:
    fused_by_us: frozenset[str]  # the groups for which the config did not name the kernel
    moves_other_values: bool = False  # weight decay or momentum has a schedule
    _groups_seen: int = 0

    def admits(self, groups: list[TorchGroup], classes: dict[str, type], state: dict[Tensor, Any]) -> bool:
        """Whether the compiler should see this update. If so, the groups are changed to suit it, for good."""
        # torch branches on those values, so each would need a graph of its own.
        if self.moves_other_values:
            return False
        # A step that creates state would be compiled just for itself.
        is_first, self._groups_seen = len(groups) != self._groups_seen, len(groups)
        if is_first and not all(state.get(param) for group in groups for param in group["params"]):
            return False
        for group in groups:
            cls = classes.get(group.get("optimizer", ""))
            if cls not in TORCH_OPTIMIZERS.values():
                continue
            if not isinstance(group["lr"], Tensor):  # a float would be a constant of the graph
                group["lr"] = torch.tensor(group["lr"], dtype=torch.float64, device="cpu")
            if group.get("name") in self.fused_by_us:  # the compiler cannot trace it, and fuses by itself
                group["fused"] = None
            if cls in (optim.Adam, optim.AdamW) and group["foreach"]:  # with it, these refuse a tensor lr
                group["foreach"] = None
        return True
