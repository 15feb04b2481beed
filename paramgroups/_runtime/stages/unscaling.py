"""GradScaler's work, which it leaves to an optimizer with `fused: true` so that no step waits for the device.

For one step it sets two attributes of the optimizer: `grad_scale`, by which the gradients are still multiplied, and
`found_inf`, which says whether to skip. torch's fused kernels read both on the device.
"""

from __future__ import annotations

from typing import Any

import torch

from ..slices import joined, whole_groups
from ..update import Stage, Update


def with_scaler(stages: list[Stage]) -> list[Stage]:
    """Add the stages that do what the kernel cannot. They set an attribute to None once they have dealt with it."""
    return [_Unscaling(stages), *stages, _Skipping()]


class _Unscaling(Stage):
    def __init__(self, others: list[Stage]) -> None:
        self._others = others

    @torch.no_grad()
    def before(self, update: Update) -> None:
        optimizer: Any = update.optimizer
        if optimizer.grad_scale is not None and (self._others or not update.kernel_reads_scaler):
            slices = [*update.slices, *update.waiting]
            frozen = set(update.infos).difference(part.info for part in slices)
            grads = joined([*slices, *whole_groups([info for info in update.infos if info in frozen])], "grads")
            update.multiply([grad for grad in grads if grad is not None], optimizer.grad_scale.float().reciprocal())
            optimizer.grad_scale = None
        if not all(stage.tolerates_inf() for stage in self._others):
            _skip_on_host(update)


class _Skipping(Stage):
    """It comes last, because processes may differ in their kernels, and must all join the other stages' sums."""

    def before(self, update: Update) -> None:
        if not update.kernel_reads_scaler:
            _skip_on_host(update)


def _skip_on_host(update: Update) -> None:
    optimizer: Any = update.optimizer
    update.skipped, optimizer.found_inf = bool(optimizer.found_inf), None
