"""Adam's step counts on the CPU, where adding 1 to each of them takes half as long as the update of a small tensor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Counters:
    """Moves the `step` tensors into the elements of one array, so that one addition advances them all.

    Each stays the object that it was, with a storage of its own, and can be read, written, saved or replaced.
    """

    def __init__(self, steps: Sequence[Tensor], used: list[bool]) -> None:
        """Make the step counts views of one array. `used` says which of `steps` to take in."""
        self._used = np.array(used)
        self._counts = np.array([float(step) if is_used else 0 for step, is_used in zip(steps, used)], np.float32)
        for place in np.flatnonzero(self._used).tolist():
            steps[place].data = torch.from_numpy(self._counts[place : place + 1].reshape(steps[place].shape))
        self._addresses = list(map(Tensor.data_ptr, steps))

    @staticmethod
    def can_take(all_steps: Sequence[Any], used: list[bool]) -> bool:
        """Return False where somebody else relies on the memory that they are in."""
        steps = list(compress(all_steps, used))
        if (
            set(map(type, all_steps)) != {Tensor}
            or torch.is_inference_mode_enabled()
            or any(map(Tensor.is_inference, steps))
        ):
            return False
        is_own = (step.is_cpu and not step.is_shared() and step.untyped_storage().nbytes() == 4 for step in steps)
        return all(is_own) and len(set(map(Tensor.data_ptr, steps))) == len(steps)

    def still_share_storage(self, steps: Sequence[Any]) -> bool:
        """Return whether `steps` are still the elements of the array."""
        try:
            return list(map(Tensor.data_ptr, steps)) == self._addresses
        except (TypeError, RuntimeError):  # no tensor, or one without a storage
            return False

    def advance(self, steps: Sequence[Tensor], has_grad: list[bool] | None) -> Sequence[Tensor]:
        """Add 1, and return the counts for the kernel. If they are equal, that is one tensor, which stays cached."""
        moving = self._used & np.array(has_grad) if has_grad else self._used
        self._counts += moving
        counts = self._counts[moving]
        return [steps[int(moving.argmax())]] * len(steps) if len(counts) and counts.min() == counts.max() else steps
