"""Gives a scheduler the tokens of each update, where a trainer calls its `step` without arguments."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import config_error
from .._runtime.backward import has_other_processes
from .._runtime.scheduler import GroupScheduler, scheduling_of


class TokenCounter:
    """Sums the tokens over the batches since the scheduler's last step, and over all processes."""

    def __init__(self, scheduler: GroupScheduler, device: torch.device) -> None:
        if not scheduling_of(scheduler).schedules.sizes.tokens_per_step:
            text = "no duration counts tokens. Write total_steps in tokens, and tokens_per_step as an estimate."
            raise config_error([("count_tokens", text)])
        self._device = device
        self._tokens: Any = 0
        scheduling_of(scheduler).count_tokens = self._take

    def add(self, tokens: Any) -> None:
        self._tokens = self._tokens + tokens

    def _take(self) -> int:
        tokens, self._tokens = self._tokens, 0
        if has_other_processes():
            tokens = torch.as_tensor(tokens, dtype=torch.int64, device=self._device)
            torch.distributed.all_reduce(tokens)
        return int(tokens)
