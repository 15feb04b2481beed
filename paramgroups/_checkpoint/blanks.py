"""Blank state, which stands in a distributed checkpoint for a tensor that has no state.

A blank cannot be marked by a key, which all entries of all checkpoints would then need. It is marked by its values:
every float in it is minus zero.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._nested import map_inside, map_tensors, plain_tensors
from .._runtime.forms.entries import CUT
from .._runtime.stages.gathering import COUNT, SUM, has_gathered


def blanked(value: Any) -> Any:
    """Return a blank copy of one tensor's state, or of one value of a group."""
    if type(value) in (int, float):
        return -0.0
    return map_tensors(value, lambda tensor, _: map_inside(tensor, _blank_like))


def is_blank(entry: dict[Any, Any]) -> bool:
    tensors = list(plain_tensors(entry))
    floats = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    if len(floats) < len(tensors) and not any(map(Tensor.numel, floats)):  # a mask, say, and moments of no element
        return False
    return bool(floats) and all(map(_is_minus_zero, floats))


def without_blank(entry: dict[Any, Any]) -> dict[Any, Any] | None:
    """Return None for a blank. Gradients that wait for a later update are real, also beside a blank of the class's."""
    if not has_gathered(entry):
        return None if is_blank(entry) else entry
    own = {key: entry[key] for key in (SUM, COUNT, CUT) if key in entry}
    return own if is_blank({key: value for key, value in entry.items() if key not in own}) else entry


def is_blank_value(value: Any) -> bool:
    """Return whether a group's value is a blank for what its class adds at the first step, such as a count."""
    return is_blank({"": value}) if isinstance(value, Tensor) else isinstance(value, float) and str(value) == "-0.0"


def _blank_like(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.full_like(tensor, complex(-0.0, -0.0))
    return torch.full_like(tensor, -0.0 if tensor.is_floating_point() else 0)


def _is_minus_zero(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta:
        return False
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif tensor.itemsize == 1:
        tensor = tensor.float()
    # Real state nearly always shows itself in its first element.
    if tensor.numel() and str(tensor[(0,) * tensor.ndim].item()) != "-0.0":
        return False
    return bool(tensor.signbit().all()) and not tensor.any()
