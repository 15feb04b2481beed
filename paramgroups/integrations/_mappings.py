"""A mapping of models under a trainer that prepares one module at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import config_error


def prepare_each(
    model: Any, prepare_module: Callable[[nn.Module], Any], device: torch.device, processes: int
) -> tuple[Any, list[Tensor]]:
    """Return the model in its own shape with each module prepared, and the bare tensors that it has.

    No trainer prepares a bare tensor. So we move those, and keep them equal on all processes.
    """
    prepared: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: visit(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return [visit(inner) for inner in item]
        if item is not None and id(item) not in prepared:
            is_bare = isinstance(item, Tensor)
            prepared[id(item)] = _replicated(item, device, processes) if is_bare else prepare_module(item)
        return prepared.get(id(item))

    return visit(model), [item for item in prepared.values() if isinstance(item, Tensor)]


def require_one_module(model: Any, engine: str) -> None:
    if isinstance(model, Mapping):
        text = f"is a mapping, and {engine} takes one module. Put them into an nn.Module whose forward calls them."
        raise config_error([("model", text)])


def _replicated(tensor: Tensor, device: torch.device, processes: int) -> Tensor:
    def average(grad: Tensor) -> Tensor:
        dist.all_reduce(mean := grad.contiguous() / processes)
        return mean

    tensor.data = tensor.data.to(device)
    if processes > 1:
        dist.broadcast(tensor.data, 0)
        if tensor.requires_grad:
            tensor.register_hook(average)
    return tensor


class BareTensors:
    """Lets a trainer's checkpoint hold them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": [tensor.detach() for tensor in self._tensors]}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for tensor, saved in zip(self._tensors, state_dict["tensors"], strict=True):
            tensor.copy_(saved)
