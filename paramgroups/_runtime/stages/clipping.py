"""`max_grad_norm`: clips as `clip_grad_norm_` does, bit for bit where that works."""

from __future__ import annotations

import torch

from ..._torch import foreach_mul_, is_fake
from ..engine import Need
from ..gradient_norms import measure
from ..group_info import GroupInfo
from ..update import Stage, Update
from .nonfinite import check_before_clipping


class Clipping(Stage):
    key = "max_grad_norm"
    needs = (Need.ALL_GRADIENTS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        check_before_clipping(update, [norm for _, norm, _ in measure(update)])
        for scope, norm, grads in measure(update):
            if not scope.max_norm:
                continue
            factor = torch.clamp(scope.max_norm / (norm + 1e-6), max=1.0)
            if factor.is_cpu and not is_fake(factor) and factor == 1:  # on an accelerator, asking would stall the queue
                continue
            present = [grad for grad in grads if grad is not None]
            if (
                scope.meter.were_uniform
                and not update.deferred_factors
                and present
                and present[0].device == factor.device
            ):
                foreach_mul_(present, factor)
            else:
                update.multiply(present, factor)

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> None:
        return None
