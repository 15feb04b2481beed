"""`max_grad_norm: {each: ...}`: clips each tensor's gradient by its own norm."""

from __future__ import annotations

import torch

from ..engine import Need
from ..group_info import GroupInfo
from ..norms import NormMeter
from ..update import Stage, Update
from .nonfinite import check_before_clipping


class ClippingEach(Stage):
    key = "max_grad_norm_each"
    needs = (Need.MODEL_TENSORS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        engine, meter = update.runtime.engine, NormMeter(in_float32=True)
        measured = [
            # Also without a gradient, since other processes may have a piece of it.
            (grad, limit, engine.norm([param], [update.true_gradient(grad)], meter))
            for part in update.slices
            if (limit := part.info.configured.get(self.key))
            for param, grad in zip(part.params, part.grads)
        ]
        if not update.runtime.peers.stage_keys:  # the stages of a pipeline do not share these norms
            check_before_clipping(update, [norm for _, _, norm in measured])
        for grad, limit, norm in measured:
            if grad is not None:
                update.multiply([grad], torch.clamp(limit / (norm + 1e-6), max=1.0))

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> None:
        return None
