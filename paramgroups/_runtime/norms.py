"""The true norm of dense, sparse and sharded tensors."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch import foreach_mul_, foreach_norm, has_layout_test, is_dtensor, layout_test

_KIND = attrgetter("device", "dtype", "is_sparse")
_PIECE = 2**17
_SMALL, _BATCH = 2048, 32768  # elements in a tensor, and in the copy of several


def _mixed_norm(tensors: list[Any], in_float32: bool = False) -> Tensor:
    """Return the norm of tensors of any kind. For DTensors that is the whole one, so every rank must call it."""
    # A row of a sparse gradient that was looked up twice counts as the sum.
    tensors = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None, []).append(tensor)
    norms: list[Any] = list(map(_float32_norm if in_float32 else torch.nn.utils.get_total_norm, alike.values()))
    norms = [norm.full_tensor() if is_dtensor(norm) else norm for norm in norms]
    return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)


def _float32_norm(tensors: list[Tensor]) -> Tensor:
    norms = float32_norms(tensors)
    total: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))
    return total


def float32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """Return each dense tensor's norm, in float32 at least. Tensors of one kind share a call."""
    norms: list[Any] = [None] * len(tensors)
    alike: dict[Any, list[int]] = {}
    for place, tensor in enumerate(tensors):
        alike.setdefault((type(tensor), tensor.device, tensor.dtype), []).append(place)
    for (cls, device, dtype), places in alike.items():
        wide, of_kind = torch.promote_types(dtype, torch.float32), list(map(tensors.__getitem__, places))
        if cls is Tensor and device.type == "cpu" and wide != dtype:
            found = list(map(_norm_in_pieces, of_kind))
        elif cls is Tensor and device.type in ("cpu", "cuda", "xpu"):
            found = list(foreach_norm(of_kind, 2, dtype=wide))
        else:
            found = [torch.linalg.vector_norm(tensor, dtype=wide) for tensor in of_kind]
        for place, norm in zip(places, found):
            norms[place] = norm
    return norms


def _norm_in_pieces(tensor: Tensor) -> Tensor:
    """On the CPU, torch would first make a float32 copy of the whole tensor."""
    if tensor.numel() > _PIECE and tensor.is_contiguous():
        tensor = torch.stack([_norm_in_pieces(piece) for piece in tensor.view(-1).split(_PIECE)])
    norm: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.float32)
    return norm


def multiply_all(tensors: list[Any], factor: Tensor) -> None:
    """Multiply tensors of any kind, on any devices, in place."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.device, []).append(tensor.to_local() if is_dtensor(tensor) else tensor)
    for device, local in by_device.items():
        foreach_mul_(local, factor.to(device))


def _are_uniform(tensors: list[Tensor]) -> bool:
    """Return whether they are plain and dense, of one dtype, and on one device."""
    plain = set(map(type, tensors)) == {Tensor}
    return plain and len(set(map(_KIND, tensors))) == 1 and not tensors[0].is_sparse


class NormMeter:
    """Takes the norm of much the same list of tensors at each step.

    On the CPU the norm of a small tensor is nearly all overhead. So small ones of one shape are copied into the rows of
    a matrix, whose norms come from one call. They are the same numbers, bit for bit.
    """

    def __init__(self, *, in_float32: bool = False) -> None:
        self.in_float32 = in_float32  # also for half-precision tensors
        self.were_uniform = False  # the last tensors were plain and dense, of one dtype, and on one device
        self.each: Tensor | None = None  # their norms, if they were
        self._count = 0
        self._is_unchanged: Callable[..., bool] | None = None
        self._batches: list[list[int]] = []
        self._rest: list[int] = []
        self._order: Tensor | None = None

    def norm(self, tensors: list[Tensor]) -> Tensor:
        """Return the norm of all their elements together."""
        self.each = None
        if self.in_float32:
            return _mixed_norm(tensors, in_float32=True)
        self.were_uniform = True
        if not (self._is_unchanged and self._count == len(tensors) and self._is_unchanged(*tensors)):
            if not _are_uniform(tensors):
                self.were_uniform = False
                return _mixed_norm(tensors)
            # Where other tensors are idle at each step, sorting them would cost more than it saves.
            is_steady, self._count, self._is_unchanged = self._count == len(tensors), len(tensors), None
            if not (is_steady and has_layout_test()):
                return self._total(torch.stack(foreach_norm(tensors)))
            self._sort(tensors)
        if not self._batches:
            return self._total(torch.stack(foreach_norm(tensors)))
        norms = [
            torch.linalg.vector_norm(torch.cat(list(map(tensors.__getitem__, batch))).view(len(batch), -1), dim=1)
            for batch in self._batches
        ]
        if self._rest:
            norms.append(torch.stack(foreach_norm(list(map(tensors.__getitem__, self._rest)))))
        return self._total(torch.cat(norms)[self._order])

    def _total(self, each: Tensor) -> Tensor:
        self.each = each
        total: Tensor = torch.linalg.vector_norm(each)
        return total

    def _sort(self, tensors: list[Tensor]) -> None:
        by_shape: dict[torch.Size, list[int]] = {}
        for position, tensor in enumerate(tensors):
            # With more dimensions `cat` may choose channels_last, and in half precision the rounding may differ.
            is_plain = tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous()
            if is_plain and tensor.ndim in (1, 2, 3) and 1 < tensor.numel() <= _SMALL:
                by_shape.setdefault(tensor.shape, []).append(position)
        self._batches = [
            positions[start : start + _BATCH // shape.numel()]
            for shape, positions in by_shape.items()
            for start in range(0, len(positions), _BATCH // shape.numel())
            if len(positions) > 3
        ]
        batched = [position for batch in self._batches for position in batch]
        self._rest = sorted(set(range(len(tensors))).difference(batched))
        self._order = torch.tensor([*batched, *self._rest], device="cpu").argsort()
        self._is_unchanged = layout_test(tensors)
