"""Memory for float32 values that one step uses again, chunk after chunk."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._nested import is_wrapper


class Scratch:
    """On the CPU, a new large tensor costs a page fault for every 4 kB, which is more than the update of its values."""

    def __init__(self, *, reuses: bool = False) -> None:
        self._reuses = reuses
        self._buffer = Tensor()
        self._wanted = 0  # elements, since the last `release`

    def as_float(self, tensor: Any) -> Tensor:
        """Return a float32 copy of a half-precision tensor. It may be overwritten after the next `release`."""
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper(tensor)
        if self._reuses and is_plain and tensor.is_contiguous():
            start, self._wanted = self._wanted, self._wanted + tensor.numel()
            if 0 < self._wanted <= len(self._buffer):
                return self._buffer[start : self._wanted].view(tensor.shape).copy_(tensor)
        copy: Tensor = tensor.to(torch.float32, copy=True)
        return copy

    def release(self) -> None:
        """End a chunk. The next one finds room for as much as this one took."""
        if not self._wanted <= len(self._buffer) <= 4 * self._wanted:
            self._buffer = torch.empty(self._wanted, dtype=torch.float32, device="cpu")
        self._wanted = 0
