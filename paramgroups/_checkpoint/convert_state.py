"""Carries one tensor's state onto its parameter's device, and into its dtype and layout."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor

from .._classes.traits import Traits
from .._nested import is_wrapper, map_inside, map_tensors
from .._runtime.values import TorchGroup
from .._torch import is_dtensor


class StateConverter:
    """Tensors that were shared stay shared."""

    def __init__(self, *, copies: bool) -> None:
        self._copies = copies  # false for tensors that nobody else holds
        self._done: dict[tuple[int, Any], tuple[Tensor, Tensor]] = {}

    def entry(
        self, entry: dict[Any, Any], param: Tensor, group: TorchGroup, traits: Traits, old_dtype: str | None
    ) -> dict[Any, Any]:
        """State of `old_dtype`, the parameter's at the time, follows the parameter. So do torch's own moments."""
        moments = (*traits.moments, *traits.switched.values(), *traits.factored)
        if not self._copies and old_dtype == str(param.dtype) and _is_in_place(entry, param):
            return entry

        def carry(value: Tensor, key: Any) -> Tensor:
            memo = (id(value), param.device)
            if memo not in self._done:
                if key in moments and (traits.is_torch or old_dtype is None):
                    # SGD's momentum has the dtype of the gradient, which need not be the parameter's.
                    follows = old_dtype is None or value.dtype != getattr(param, "grad_dtype", param.dtype)
                else:
                    follows = old_dtype == str(value.dtype) != str(param.dtype) and value.shape == param.shape
                is_float = value.is_floating_point() and param.is_floating_point()
                dtype = param.dtype if follows and is_float else value.dtype
                self._done[memo] = value, self._tensor(value, key, dtype, param, group, key in moments)
            return self._done[memo][1]

        if not self._copies and all(isinstance(value, Tensor) for value in entry.values()):
            return {key: carry(value, key) for key, value in entry.items()}
        carried: dict[Any, Any] = map_tensors(entry, carry)
        return carried

    def _tensor(self, value: Any, key: Any, dtype: torch.dtype, param: Any, group: TorchGroup, is_moment: bool) -> Any:
        device = param.device
        if key == "step" and not is_wrapper(value):
            on_device = group.get("fused") or group.get("capturable")
            device, dtype = (device, torch.float32) if on_device else (torch.device("cpu"), value.dtype)
        elif is_wrapper(value.to_local() if is_dtensor(value) else value):  # a copy into a plain one would unpack it
            return map_inside(value, lambda part: part.detach().to(device, copy=self._copies))
        elif value.shape == param.shape and value.layout == torch.strided:
            if is_dtensor(param) and not is_dtensor(value):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value.to(device), param.device_mesh, param.placements, src_data_rank=None)
            # The fused kernels pair elements by their place in memory.
            if (is_moment or group.get("fused")) and (self._copies or value.stride() != param.stride()):
                return torch.empty_like(param, dtype=dtype).copy_(value.detach())
        return value.detach().to(device, dtype, copy=True) if self._copies else value.to(device, dtype)


def _is_in_place(entry: dict[Any, Any], param: Tensor) -> bool:
    """The common case, told quickly: everything is on the CPU, contiguous, and of the parameter's dtype."""
    if not (type(param) is torch.nn.Parameter and param.is_cpu and param.is_contiguous()):
        return False
    for key, value in entry.items():
        dtype = torch.float32 if key == "step" else param.dtype
        if type(value) is not Tensor or value.dtype is not dtype or not value.is_cpu or value.is_sparse:
            return False
        if not value.is_contiguous():
            return False
    return True


def without_torchs_cast(given: Any, loaded: Any, param: Tensor) -> Any:
    """What a class has loaded, less the damage of `Optimizer.load_state_dict`, which it calls.

    That casts every tensor to the parameter's dtype, and rebuilds strings and deques wrongly.
    """
    if isinstance(given, Tensor) and isinstance(loaded, Tensor):
        if is_wrapper(given) or given.layout != torch.strided or not given.dtype != loaded.dtype == param.dtype:
            return loaded
        was_only_cast = given.shape == loaded.shape and torch.equal(given.to(loaded), loaded)
        return given if was_only_cast else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        loaded.update({key: without_torchs_cast(given[key], loaded[key], param) for key in given if key in loaded})
    elif type(given) is type(loaded) and type(given) in (list, tuple, deque) and len(given) == len(loaded):
        items = [without_torchs_cast(old, new, param) for old, new in zip(given, loaded)]
        return deque(items, given.maxlen) if type(given) is deque else type(given)(items)
    return given if isinstance(given, str) and str(loaded).startswith("<generator") else loaded
