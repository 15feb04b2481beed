"""`skip_spikes`: skips an update whose gradient norm lies far above those of the last steps.

Clipping shrinks such a gradient, and still lets its direction into the weights and the moments.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from .._torch import is_fake
from .clipping import all_norms
from .engine import Need
from .update import History, Stage, Update

_ROUNDING = 1.001  # where all norms are equal, their mean may come out a little lower


class SkipSpikes(Stage):
    """A spike counts among the last norms as no more than its limit, or twice the norm before it.

    At its full size it would hide the spikes that follow. And a lasting rise still soon becomes the new normal.
    """

    key = "skip_spikes"
    needs = (Need.ALL_GRADIENTS,)
    needs_every_norm = True

    @staticmethod
    def may_skip(value: object) -> bool:
        return True

    def __init__(self) -> None:
        self.set_history(None)

    def history(self) -> tuple[int, tuple[float, ...]] | None:
        norms = self._norms.tolist() if isinstance(self._norms, Tensor) else self._norms
        return (self._tensors, tuple(norms)) if norms else None

    def set_history(self, history: History | None) -> None:
        self._tensors: int = history[0] if history else 0  # how many were training when the norms were taken
        self._norms: list[float] | Tensor = list(history[1]) if history else []

    def before(self, update: Update) -> None:
        # The norms are the same in all processes, so all decide alike. Inf and NaN are no spike: they are for
        # `on_nonfinite` or a GradScaler, and the last norm takes their place.
        norms, settings = all_norms(update), update.runtime.options[self.key]
        if not norms or is_fake(norms[0]):
            return
        self._forget_after_a_thaw(update)
        if norms[0].is_cpu:
            update.skipped = self._judge_on_host(math.hypot(*map(float, norms)), **settings)
        else:
            self._skip_if(update, self._judge_on_device(norms, **settings))

    def _judge_on_host(self, norm: float, sigmas: float, window: int) -> bool:
        earlier, limit = (self._norms.tolist() if isinstance(self._norms, Tensor) else self._norms), math.inf
        if len(earlier) >= window // 2 and (mean := sum(earlier) / len(earlier)):
            limit = mean * _ROUNDING + sigmas * math.dist(earlier, [mean] * len(earlier)) / math.sqrt(len(earlier) - 1)
        last = earlier[-1] if earlier else 0.0
        self._norms = earlier[1 - window :]
        self._norms.append(min(norm, max(limit, 2 * last)) if norm < math.inf else last)
        return limit < norm < math.inf

    @torch.no_grad()
    def _judge_on_device(self, norms: list[Tensor], sigmas: float, window: int) -> Tensor:
        """Do the same without waiting for the device."""
        norm = functools.reduce(torch.hypot, [norm.to(norms[0].device, torch.float32) for norm in norms])
        is_finite, earlier, limit = norm < math.inf, self._norms, torch.full_like(norm, math.inf)
        if isinstance(earlier, list):
            earlier = torch.tensor(earlier, dtype=torch.float32, device="cpu").to(norm.device, non_blocking=True)
        if len(earlier) >= window // 2:
            deviation, mean = torch.std_mean(earlier)
            limit = torch.where(mean > 0, mean * _ROUNDING + sigmas * deviation, limit)
        last = earlier[-1] if len(earlier) else torch.zeros_like(norm)
        kept = torch.where(is_finite, norm.minimum(limit.maximum(2 * last)), last)
        self._norms = torch.cat([earlier[1 - window :], kept[None]])
        return is_finite & (norm > limit)

    def _forget_after_a_thaw(self, update: Update) -> None:
        """The norm of other tensors says nothing. The stages of a pipeline cannot know of each other's thaws."""
        tensors = sum(len(group_slice.params) for group_slice in (*update.slices, *update.waiting))
        if tensors != self._tensors and not update.runtime.peers.stage_keys:
            self._norms = []
        self._tensors = tensors

    def _skip_if(self, update: Update, is_spike: Tensor) -> None:
        engine = update.runtime.engine
        # Under the other engines, processes differ in their kernels and must all skip in the same way.
        is_whole = engine.shows_shapes and not engine.divides
        can_go_on = is_whole and update.kernels_can_skip and all(stage.tolerates_inf() for stage in update.stages)
        if not can_go_on or any(param.is_cpu for group_slice in update.slices for param in group_slice.params):
            update.skipped = bool(is_spike)
            return
        update.skip_on_device(is_spike.float())
        if update.kernel_reads_scaler:  # a kernel takes only one flag
            update.skip_on_device(vars(update.optimizer)["found_inf"].to(is_spike.device).reshape(()).clamp(max=1))

    def tolerates_inf(self) -> bool:
        return True
