"""`max_grad_norm: {each: ...}`: clips each tensor's gradient by its own norm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..engine import Need
from ..group_info import GroupInfo
from ..norms import NormMeter, float32_norms
from ..slices import Slice
from ..update import Stage, Update
from .nonfinite import check_before_clipping


class ClippingEach(Stage):
    key = "max_grad_norm_each"
    needs = (Need.MODEL_TENSORS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        limited = [(part, limit) for part in update.slices if (limit := part.info.configured.get(self.key))]
        measured = [batch for part, limit in limited for batch in _measure_each(update, part, limit)]
        if not update.runtime.peers.stage_keys:  # the stages of a pipeline do not share these norms
            check_before_clipping(update, [norms.max() for _, _, norms in measured])
        for grads, limit, norms in measured:
            factors = torch.clamp(limit / (norms + 1e-6), max=1.0).unbind()
            update.multiply_each([pair for pair in zip(grads, factors) if pair[0] is not None])

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> None:
        return None


def _measure_each(update: Update, part: Slice, limit: float) -> Iterator[tuple[list[Any], float, Tensor]]:
    """Yield gradients, their limit and a vector of their norms. Whole, dense ones on one device come together."""
    engine, whole = update.runtime.engine, dict[Any, list[Tensor]]()
    for param, grad in zip(part.params, part.grads):
        if engine.shows_shapes and type(grad) is Tensor and not grad.is_sparse:
            whole.setdefault((grad.device, grad.dtype), []).append(grad)
        elif grad is not None or not engine.shows_shapes:  # other processes may have a piece of it
            yield [grad], limit, engine.norm([param], [update.true_gradient(grad)], NormMeter(in_float32=True))[None]
    for grads in whole.values():
        yield grads, limit, torch.stack(float32_norms(list(map(update.true_gradient, grads))))
