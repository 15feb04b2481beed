"""Carries one tensor's state onto its parameter's device, and into its dtype and layout."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._classes.traits import Traits
from .._nested import is_wrapper, map_inside, map_tensors, plain_tensors
from .._planning.kernels import is_narrow_moment
from .._runtime.values import TorchGroup
from .._torch import is_dtensor, local_shard
from .borrowing import Borrower

Taken = Callable[[Tensor], Tensor]


class StateConverter:
    """Converts saved state to each parameter's device, dtype and layout. A tensor in several entries stays one."""

    def __init__(self, borrower: Borrower | None = None, live: Mapping[Any, Any] | None = None) -> None:
        """Prepare for one load. `borrower` takes the tensors that need no conversion, unless `live` has them."""
        self._borrower, self._live = borrower, live or {}
        self._done: dict[tuple[int, Any], tuple[Tensor, Tensor]] = {}
        self._last: tuple[Tensor | None, set[int]] = None, set()

    def forget(self) -> None:
        """Let go of the tensors so far, where they were only a step on the way."""
        self._done.clear()

    def _ids_in_live_state(self, param: Tensor) -> set[int]:
        if self._last[0] is not param:  # the pieces of one tensor come one after the other
            self._last = param, set(map(id, plain_tensors(self._live.get(param))))
        return self._last[1]

    def entry(
        self,
        entry: dict[Any, Any],
        param: Tensor,
        group: TorchGroup,
        traits: Traits,
        old_dtype: str | None,
        owner: Tensor | None = None,
    ) -> dict[Any, Any]:
        """Move one tensor's state to its device. Cast torch's moments, and state that had `old_dtype`, to its dtype.

        `owner` is the parameter, where `param` only stands for one of its targets.
        """
        moments = (*traits.moments, *traits.optional_moments.values(), *traits.factored)
        if not self._borrower and old_dtype == str(param.dtype) and _is_in_place(entry, param):
            return entry
        own = self._ids_in_live_state(param if owner is None else owner)

        def taken(tensor: Tensor) -> Tensor:
            return self._borrower.take(tensor) if self._borrower and id(tensor) not in own else tensor

        def carry(value: Tensor, key: Any) -> Tensor:
            memo = (id(value), param.device)
            if memo not in self._done:
                if key in moments and (traits.is_torch or old_dtype is None):
                    # SGD's momentum has the dtype of the gradient, which need not be the parameter's.
                    takes_dtype = old_dtype is None or value.dtype != getattr(param, "grad_dtype", param.dtype)
                    if old_dtype == str(param.dtype) and group.get("fused") and is_narrow_moment(traits, param, value):
                        takes_dtype = False
                else:  # only if it has the parameter's shape and old dtype, and that dtype has changed
                    takes_dtype = old_dtype == str(value.dtype) != str(param.dtype) and value.shape == param.shape
                is_float = value.is_floating_point() and param.is_floating_point()
                dtype = param.dtype if takes_dtype and is_float else value.dtype
                self._done[memo] = value, _converted(value, key, dtype, param, group, key in moments, taken)
            return self._done[memo][1]

        if not self._borrower and all(isinstance(value, Tensor) for value in entry.values()):
            return {key: carry(value, key) for key, value in entry.items()}
        carried: dict[Any, Any] = map_tensors(entry, carry)
        return carried


def _converted(
    value: Any, key: Any, dtype: torch.dtype, param: Any, group: TorchGroup, is_moment: bool, taken: Taken
) -> Any:
    """Return the tensor as the parameter needs it. `taken` is applied where it needs no change."""
    device = param.device
    if key == "step" and not is_wrapper(value):
        on_device = group.get("fused") or group.get("capturable")
        device, dtype = (device, torch.float32) if on_device else (torch.device("cpu"), value.dtype)
    elif is_wrapper(value.to_local() if is_dtensor(value) else value):  # a copy into a plain one would unpack it
        return map_inside(value, lambda part: taken(part) if part.device == device else part.detach().to(device))
    elif value.shape == param.shape and value.layout == torch.strided:
        if is_dtensor(param) and not is_dtensor(value):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value.to(device), param.device_mesh, param.placements, src_data_rank=None)
        # The fused kernels pair elements by their place in memory.
        if (is_moment or group.get("fused")) and _layout_of(value) != _layout_of(param):
            return torch.empty_like(param, dtype=dtype).copy_(value.detach())
    if (value.device, value.dtype) != (device, dtype):
        return value.detach().to(device, dtype)
    if value.layout != torch.strided:
        return value.detach().clone()
    return map_inside(value, taken)


def _layout_of(tensor: Any) -> Any:
    if is_dtensor(tensor):
        return tensor.device_mesh, tensor.placements, local_shard(tensor).stride()
    return tensor.stride()


def _is_in_place(entry: dict[Any, Any], param: Tensor) -> bool:
    """Return whether all state is on the CPU, contiguous and of the parameter's dtype, which is the common case."""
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
    """Undo the casts of `Optimizer.load_state_dict` in what a class's own load has stored.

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
