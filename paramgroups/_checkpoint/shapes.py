"""Whether a tensor's state has been made for a tensor of its shape."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._classes.traits import Traits


def shape_in_state(entry: dict[Any, Any], param: Tensor, traits: Traits) -> tuple[int, ...] | None:
    """Return the shape for which the state of a torch class was made, if it is not the tensor's."""
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            continue
        shape = list(value.shape)
        if key in traits.factored and len(shape) == param.ndim:
            shape[traits.factored[key]] = param.shape[traits.factored[key]]
        is_known = key in traits.moments or key in traits.factored or key in traits.optional_moments.values()
        if is_known and tuple(shape) != param.shape:
            return tuple(shape)
    return None


def guess_shape_in_state(entry: dict[Any, Any], param: Tensor) -> tuple[int, ...] | None:
    """Guess the same for any other class, whose state may be factored, projected or sliced.

    Only state that agrees with itself on a shape of the tensor's rank, without any of those signs, counts.
    """
    tensors = [value for value in entry.values() if isinstance(value, Tensor) and value.numel() > 1]
    shapes = {tuple(tensor.shape) for tensor in tensors}
    has_helpers = any(not isinstance(value, (Tensor, int, float, str, tuple, type(None))) for value in entry.values())
    if len(shapes) != 1 or has_helpers:
        return None
    (shape,) = shapes
    is_part = len(shape) != param.ndim or all(size <= whole for size, whole in zip(shape, param.shape))
    return None if is_part else shape


def was_resized_too(entry: dict[Any, Any], param: Tensor, old_shape: Any, traits: Traits) -> bool:
    """Return whether the state was resized with the tensor. `shape_in_state` has had no objection."""
    shapes = [value.shape for value in entry.values() if isinstance(value, Tensor) and value.ndim]
    return (param.shape in shapes or not entry.keys().isdisjoint(traits.factored)) and tuple(old_shape) not in shapes
