"""Puts back what running a model changes beside its weights: buffers, gradients, modes and random generators."""

from __future__ import annotations

import random
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from .._torch import is_dtensor, local_shard, own_buffers


class OnTheHost:
    """The values of some tensors, kept in the host's memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        real = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor) and not tensor.is_meta]
        self._kept = {tensor: _local(tensor).to("cpu", copy=True) for tensor in real}

    def restore(self) -> None:
        with torch.inference_mode(False):
            for tensor, kept in self._kept.items():
                if not tensor.is_inference() and _local(tensor).shape == kept.shape:  # a cache may have grown in place
                    _local(tensor).copy_(kept)


def _local(tensor: Tensor) -> Tensor:
    return local_shard(tensor.detach()) if is_dtensor(tensor) else tensor.detach()


class Surroundings:
    def __init__(self, modules: Iterable[nn.Module], params: Iterable[Tensor]) -> None:
        self._layers = {module: (module.training, dict(own_buffers(module))) for module in modules}
        self.buffers = [tensor for _, own in self._layers.values() for tensor in own.values() if tensor is not None]
        self._copies = OnTheHost(self.buffers)
        self._grads = {param: param.grad for param in params}
        self._generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        devices = {tensor.device for tensor in (*self._grads, *self.buffers) if not (tensor.is_cpu or tensor.is_meta)}
        self._of_devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def clear_gradients(self) -> None:
        """Set them aside, so that a backward pass does not add to them."""
        for param in self._grads:
            param.grad = None

    def restore(self) -> None:
        for module, (is_training, buffers) in self._layers.items():
            module.training = is_training
            # An empty or lazy cache that the pass has filled may have a note of that beside it, so it stays.
            own_buffers(module).update({name: own for name, own in buffers.items() if _is_like(own, module, name)})
        self._copies.restore()
        for param, grad in self._grads.items():
            param.grad = grad
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        torch.set_rng_state(self._generators[2])
        for device, state in self._of_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def _is_like(before: Tensor | None, module: nn.Module, name: str) -> bool:
    now = own_buffers(module).get(name)
    return before is not None and now is not None and (before is now or before.shape == now.shape)
