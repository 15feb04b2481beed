"""`on_nonfinite`: skips an update whose gradients hold inf or NaN, or raises."""

from __future__ import annotations

import torch

from ..._errors import some, warn
from ..._torch import is_fake
from ..engine import Need
from ..gradient_norms import measure, norm_of_waiting
from ..norms import NormMeter
from ..slices import joined
from ..update import Stage, Update


class NonFinite(Stage):
    key = "on_nonfinite"
    needs = (Need.ALL_GRADIENTS,)

    def __init__(self) -> None:
        self._has_warned = False

    def before(self, update: Update) -> None:
        # The norms are the same on all ranks, so all decide alike.
        norms = [measured.norm for measured in measure(update)]
        if update.waiting or update.runtime.peers.gathers:
            norms.append(norm_of_waiting(update))
        if all(is_fake(norm) or norm.isfinite() for norm in norms):
            return
        names = update.runtime.peers.join_names(_nonfinite_names(update))
        if not names:  # a norm has overflowed, although every element is finite
            return
        text = f"The gradients of {some(names)} hold inf or NaN"
        if update.runtime.options[self.key] == "error":
            raise FloatingPointError(
                f"{text}, and nothing was updated. Set on_nonfinite to skip to pass over such steps."
            )
        update.skipped = True
        if not self._has_warned:
            self._has_warned = True
            warn(f"{text}, so this step is skipped. Further such steps are skipped without a warning.")


@torch.no_grad()
def _nonfinite_names(update: Update) -> list[str]:
    engine, names = update.runtime.engine, []
    for name, param, grad in zip(
        *(joined([*update.slices, *update.waiting], key) for key in ("names", "params", "grads"))
    ):
        # Times 0, only an inf or a NaN leaves a trace.
        if engine.norm([param], [None if grad is None else grad * 0], NormMeter()).isnan():
            names.append(name)
    return names
