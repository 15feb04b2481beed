"""Puts a model back as it was, after an example or a trial has run it."""

from __future__ import annotations

import random
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._helpers import is_wrapper, plain_tensors

# Their attributes describe work with other processes, which cannot be undone from here.
_ENGINES = ("torch.distributed.", "torch.nn.parallel.", "deepspeed.")


class Snapshot:
    """Has the modules' attributes, with the containers, tensors and generators among them, and the global generators.

    Values are kept in the host's memory. Without `with_weights`, a weight is kept only once `before_write` is told.
    """

    def __init__(self, modules: Iterable[nn.Module], params: Iterable[Tensor], *, with_weights: bool) -> None:
        self._params = {param: (param.requires_grad, param.grad) for param in params}
        self._modes = {module: module.training for module in modules}
        self._containers: dict[int, tuple[Any, Any]] = {}  # by id: each with a copy of its items
        self._data: dict[Tensor, Tensor] = {}  # a view of the memory that each tensor had
        self._copies: dict[Tensor, Tensor] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self.buffers = [buffer for module in self._modes for buffer in module.buffers(recurse=False)]
        self._walk([*self._params, *self.buffers, *(vars(module) for module in self._modes if _is_plain(module))])

        weights = set() if with_weights else set(plain_tensors(list(self._params)))
        self._unkept: dict[int, list[Tensor]] = {}  # by the address of their memory
        for tensor in self._data:
            if tensor in weights:
                self._unkept.setdefault(_address(tensor), []).append(tensor)
            else:
                self._keep(tensor)
        self._random = random.getstate(), np.random.get_state(), torch.get_rng_state()
        devices = {tensor.device for tensor in self._data if not tensor.is_cpu}
        self._of_devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            value = pending.pop()
            if isinstance(value, Tensor):
                if is_wrapper(value):
                    pending += plain_tensors(value)
                elif value not in self._data and not (nn.parameter.is_lazy(value) or value.is_meta):
                    self._data[value] = value.data
            elif isinstance(value, torch.Generator):
                self._generators[value] = value.get_state()
            elif type(value) is tuple:
                pending += value
            elif _is_container(value) and id(value) not in self._containers:
                self._containers[id(value)] = value, (items := dict(value) if isinstance(value, dict) else list(value))
                pending += items.values() if isinstance(items, dict) else items

    def _keep(self, tensor: Tensor) -> None:
        self._copies[tensor] = _without_repeats(self._data[tensor]).to("cpu", copy=True)

    def before_write(self, written: Tensor) -> None:
        """Keep the weights that share memory with a tensor which is about to be changed."""
        for inner in plain_tensors(written):
            for tensor in self._unkept.pop(_address(inner), ()):
                self._keep(tensor)

    def clear_gradients(self) -> None:
        """Set them aside, so that a backward pass does not add to them."""
        for param in self._params:
            param.grad = None

    def restore(self) -> None:
        """Put all back. An error in one part does not stop the others, and Ctrl-C waits."""
        with holding_off_ctrl_c(), ExitStack() as stack:
            for restore in (
                self._restore_generators,
                self._restore_gradients,
                self._restore_tensors,
            ):  # the last is first
                stack.callback(restore)
            self._restore_attributes()

    def _restore_attributes(self) -> None:
        for container, items in self._containers.values():
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(items)
        for module, is_training in self._modes.items():
            module.training = is_training

    def _restore_tensors(self) -> None:
        for tensor, data in self._data.items():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if tensor in self._copies:
                    # Through `.data`, autograd sees no change. So a backward pass that is still to come stays valid.
                    _without_repeats(data).copy_(self._copies[tensor])
                if not _is_same_view(tensor, data):
                    tensor.data = data

    def _restore_gradients(self) -> None:
        for param, (requires_grad, grad) in self._params.items():
            if param.requires_grad != requires_grad:
                param.requires_grad_(requires_grad)
            param.grad = grad

    def _restore_generators(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        torch.set_rng_state(self._random[2])
        for device, state in self._of_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self._generators.items():
            generator.set_state(state)


def _is_plain(module: nn.Module) -> bool:
    """Return whether its attributes can be put back. A lazy module changes its class in its first pass."""
    is_special = isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin))
    is_engine = type(module).__module__.startswith(_ENGINES) and hasattr(module, "module")
    return not (is_special or is_engine)


def _is_container(value: object) -> bool:
    """A subclass from elsewhere may refuse changes, or do more in them."""
    return isinstance(value, (dict, list, set, deque)) and type(value).__module__ in ("builtins", "collections")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _is_same_view(tensor: Tensor, data: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    now, before = ((view.data_ptr(), view.shape, view.stride(), view.dtype) for view in (tensor, data))
    return now == before


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a view with each element once. `expand` shows one in many places, and nothing can be copied into that."""
    for dim in range(tensor.ndim) if tensor.layout == torch.strided else ():
        if not tensor.stride(dim) and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


@contextmanager
def holding_off_ctrl_c() -> Iterator[None]:
    """Pass Ctrl-C on only at the end of the block."""
    handler, presses = signal.getsignal(signal.SIGINT), []
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: presses.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            signal.raise_signal(signal.SIGINT)
