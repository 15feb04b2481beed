"""`in_backward`: each tensor is updated as soon as its gradient is whole. `_runtime.backward` has the hooks."""

from __future__ import annotations

import math
import weakref

from torch import Tensor

from ..._torch import before_clipping
from ..engine import Need
from ..update import Stage, Update

_SCALER = (
    "in_backward cannot work with a GradScaler: the weights have been updated already, by scaled gradients. "
    "Start again without the scaler, in bfloat16, or without in_backward."
)
_STAGES: weakref.WeakSet[InBackward] = weakref.WeakSet()


class InBackward(Stage):
    key = "in_backward"
    needs = (Need.FINAL_GRADIENTS,)

    def __init__(self) -> None:
        self.updated: set[int] = set()  # the ids of the tensors that a hook has updated since the last `step`
        _STAGES.add(self)
        before_clipping(_refuse_clipping)

    def note_gradient(self, name: str, param: Tensor) -> None:
        """Raise if it is the tensor's second since the last `step`."""
        if id(param) in self.updated:
            param.grad = None
            raise RuntimeError(
                f"{name} has a second gradient before optimizer.step(), but in_backward has updated it already. "
                "Call step after every backward. To accumulate gradients, remove in_backward."
            )
        self.updated.add(id(param))

    def select(self, update: Update) -> None:
        if update.only is None:
            self.updated.clear()
            if "found_inf" in vars(update.optimizer):
                raise RuntimeError(_SCALER)


def _refuse_clipping(params: list[Tensor], limit: float) -> None:
    """Raise if somebody clips tensors that have been updated. Trainers ask for a norm by clipping to inf."""
    if limit != math.inf and any(not stage.updated.isdisjoint(map(id, params)) for stage in _STAGES):
        raise RuntimeError(
            "The loop clips the gradients, but in_backward has used and freed them already, so this step was not "
            "clipped. Remove in_backward, or remove the clipping and set max_grad_norm: {each: ...} in the config."
        )
