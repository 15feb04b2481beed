"""`max_grad_norm`: clips as `clip_grad_norm_` does, bit for bit where that works."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._torch import foreach_mul_, is_dtensor
from ..engine import Need
from ..gradient_norms import measure
from ..update import Stage, Update


class Clipping(Stage):
    key = "max_grad_norm"
    needs = (Need.ALL_GRADIENTS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        for scope, norm, grads in measure(update):
            if not scope.max_norm:
                continue
            factor = torch.clamp(scope.max_norm / (norm + 1e-6), max=1.0)
            if factor.is_cpu and factor == 1:  # on an accelerator, asking would stall the queue
                continue
            present = [grad for grad in grads if grad is not None]
            if scope.meter.were_uniform:
                foreach_mul_(present, factor)
            else:
                _multiply_by_device(present, factor)


def _multiply_by_device(grads: list[Any], factor: Tensor) -> None:
    by_device: dict[torch.device, list[Tensor]] = {}
    for grad in grads:
        by_device.setdefault(grad.device, []).append(grad.to_local() if is_dtensor(grad) else grad)
    for device, local in by_device.items():
        foreach_mul_(local, factor.to(device))
