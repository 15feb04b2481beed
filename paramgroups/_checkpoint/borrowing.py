"""Takes tensors over from a state dict without a second copy, and yet never writes into memory that its owner sees.

torch's own load shares the tensors, so a step changes the state dict too. A copy would double the state's memory
during the load. So we share at first, and copy only if the other tensor still exists at the next step.
torch's own copy on write cannot serve: CUDA's kernels pass it by, and it crashes on tensors from `torch.load`.
"""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.optim import Optimizer

from .._runtime.other_optimizers import STEP_HOOK
from .._runtime.runtime import Runtime
from .._torch import shares_storage

_SMALL = 4096  # bytes up to which a copy costs less than keeping track of the tensor


class Borrower:
    """Serves one load."""

    def __init__(self) -> None:
        self._shared: list[weakref.ref[Tensor]] = []

    def take(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the same values, dtype, device and layout."""
        tensor = tensor.detach()
        is_small = not tensor.ndim or (tensor.is_cpu and tensor.nbytes <= _SMALL)
        if is_small or tensor.is_inference() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            return tensor.clone()
        self._shared.append(weakref.ref(tensor))
        return tensor

    def separate_before_next_step(self, runtime: Runtime) -> None:
        """Copy the shared tensors before any optimizer's next step, since the one that was saved may go on training."""
        if not self._shared:
            return
        STEP_HOOK.listen(self)
        runtime.defer(self._separate)

    def before_any_step(self, optimizer: Optimizer) -> None:
        self._separate()

    def _separate(self) -> None:
        for reference in self._shared:
            if (tensor := reference()) is not None and _may_have_another_owner(tensor):
                tensor.data = tensor.clone()
        self._shared = []
        STEP_HOOK.stop(self)


def _may_have_another_owner(tensor: Tensor) -> bool:
    """Return whether other code may write to this memory: another tensor, numpy, or a file that is mapped."""
    return shares_storage(tensor) or (tensor.is_cpu and not tensor.untyped_storage().resizable())
