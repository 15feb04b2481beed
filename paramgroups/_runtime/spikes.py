"""`skip_spikes`: skips an update whose gradient norm lies far above those of the last steps.

Clipping shrinks such a gradient, and still lets its direction into the weights and the moments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch import is_fake
from .clipping import all_norms
from .engine import Need
from .update import Stage, Update

_ROUNDING = 1.001  # where all norms are equal, their mean may come out a little lower


class SkipSpikes(Stage):
    """The norm of a skipped step counts like any other. So after a few steps a lasting rise is the new normal."""

    key = "skip_spikes"
    needs = (Need.ALL_GRADIENTS,)
    needs_every_norm = True

    @staticmethod
    def may_skip(value: Any) -> bool:
        return True

    def __init__(self) -> None:
        self.set_history(None)

    def history(self) -> tuple[int, tuple[float, ...]] | None:
        return None if self._norms is None else (self._tensors, tuple(self._norms.tolist()))

    def set_history(self, history: Any) -> None:
        self._tensors: int = history[0] if history else 0  # how many were training when the norms were taken
        self._norms = torch.tensor(history[1], dtype=torch.float32, device="cpu") if history else None

    @torch.no_grad()
    def before(self, update: Update) -> None:
        # The norms are the same in all processes, so all decide alike.
        norms, settings = all_norms(update), update.runtime.options[self.key]
        if not norms or is_fake(norms[0]):
            return
        norm = norms[0].float()
        for other in norms[1:]:
            norm = torch.hypot(norm, other.to(norm))
        self._forget_after_a_thaw(update)
        earlier = norm.new_zeros(0) if self._norms is None else self._norms.to(norm.device, non_blocking=True)
        # Inf and NaN are for `on_nonfinite` or a GradScaler. They are no spike, and the last norm takes their place.
        is_finite = norm < torch.inf
        norm = torch.where(is_finite, norm, earlier[-1] if len(earlier) else 0.0)
        self._norms = torch.cat([earlier[1 - settings["window"] :], norm[None]])
        if len(earlier) >= settings["window"] // 2:
            deviation, mean = torch.std_mean(earlier)
            self._skip_if(update, is_finite & (norm > mean * _ROUNDING + settings["sigmas"] * deviation))

    def _forget_after_a_thaw(self, update: Update) -> None:
        """The norm of other tensors says nothing. The stages of a pipeline cannot know of each other's thaws."""
        tensors = sum(len(part.params) for part in (*update.slices, *update.waiting))
        if tensors != self._tensors and not update.runtime.peers.stage_keys:
            self._norms = None
        self._tensors = tensors

    def _skip_if(self, update: Update, is_spike: Tensor) -> None:
        engine = update.runtime.engine
        # Under the other engines, processes differ in their kernels and must all skip in the same way.
        is_whole = engine.shows_shapes and not engine.divides
        can_go_on = is_whole and update.kernels_can_skip and all(stage.tolerates_inf() for stage in update.stages)
        if is_spike.is_cpu or not can_go_on or any(param.is_cpu for part in update.slices for param in part.params):
            update.skipped = bool(is_spike)
            return
        update.skip_on_device(is_spike.float())
        if update.kernel_reads_scaler:  # a kernel takes only one flag
            update.skip_on_device(vars(update.optimizer)["found_inf"].to(is_spike.device).reshape(()).clamp(max=1))

    def tolerates_inf(self) -> bool:
        return True
