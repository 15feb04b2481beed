"""Chooses between torch's fused, foreach and plain implementations."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from .._config.optimizers import OptimizerSettings

_FUSED_DEVICES = {
    optim.Adam: ("cpu", "cuda"),
    optim.AdamW: ("cpu", "cuda"),
    optim.SGD: ("cpu", "cuda"),
    optim.Adagrad: ("cpu",),
}
# On the CPU foreach saves only Python overhead, and costs temporaries: a gain for these classes on small tensors.
_FOREACH_ON_CPU = (*_FUSED_DEVICES, optim.RMSprop, optim.NAdam, optim.Adamax, optim.Adadelta)
_SMALL, _LARGE = 2048, 65536  # elements in the mean tensor
_FIRST_STEPS, _SAMPLE_EVERY = 4, 16
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HALVES = (torch.float16, torch.bfloat16)


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and if nobody has, there are none
    return module is not None and isinstance(value, module.DTensor)


def _is_dense(tensor: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.layout == torch.strided and (
        tensor.is_contiguous() or (tensor.ndim in formats and tensor.is_contiguous(memory_format=formats[tensor.ndim]))
    )


def unfusable(cls: type, tensor: Tensor, sparse: bool) -> str | None:
    """Why the fused kernel would fail on a tensor or, worse, be silently wrong."""
    if sparse:
        return "gets sparse gradients"
    if tensor.dtype not in _FLOATS or (cls is optim.SGD and tensor.dtype in _HALVES and tensor.is_cpu):
        return f"is {tensor.dtype}"
    return None if _is_dense(tensor) else "is not dense in memory"


def split_by_kernel(
    settings: OptimizerSettings, tensors: list[Tensor], sparse: list[bool]
) -> list[tuple[list[int], dict]]:
    """The positions of tensors that can share a kernel, each time with the options that choose it."""
    cls, options = settings.cls, settings.options
    if not settings.is_torch or "foreach" not in settings.values:
        return [(list(range(len(tensors))), {})]
    may_fuse = not (options.keys() & {"fused", "foreach"} or options.get("differentiable"))
    devices = _FUSED_DEVICES.get(cls, ()) if may_fuse else ()
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for index, tensor in enumerate(tensors):
        sharded = is_dtensor(tensor)
        known = sharded or type(tensor) in (Tensor, torch.nn.Parameter)
        fused = known and tensor.device.type in devices and not unfusable(cls, tensor, sparse[index])
        kinds.setdefault((fused, sharded), []).append(index)
    parts = []
    for (fused, _), indices in sorted(kinds.items(), reverse=True):
        kernel = {"fused": True} if fused else {}
        if not fused and _gains_by_foreach(settings, [tensors[i] for i in indices]) and not any(sparse):
            kernel = {"foreach": True}
        parts.append((indices, kernel))
    return parts


def _gains_by_foreach(settings: OptimizerSettings, tensors: list[Tensor]) -> bool:
    """On an accelerator torch chooses foreach by itself."""
    return (
        settings.cls in _FOREACH_ON_CPU
        and not settings.options.keys() & {"fused", "foreach", "differentiable"}
        and all(type(tensor) is torch.nn.Parameter and tensor.is_cpu and _is_dense(tensor) for tensor in tensors)
        and sum(map(Tensor.numel, tensors)) <= _SMALL * len(tensors)
    )


@dataclass
class FusionGuard:
    """Takes a group off the fused kernel for one step if its gradients do not suit that, which no parameter can tell.

    Looking at each gradient would add 7 to 10% to a step on tiny tensors. So for those it looks at the first steps
    and then at samples, until it has found something.
    """

    always: bool
    steps: int = 0

    @classmethod
    def over(cls, params: list[Tensor]) -> FusionGuard:
        return cls(always=sum(map(Tensor.numel, params)) >= _LARGE * len(params))

    def vet(self, groups: list[dict[str, Any]], classes: dict[str, type], state: dict[Tensor, Any]) -> list[Any]:
        looks = self.always or self.steps < _FIRST_STEPS or self.steps % _SAMPLE_EVERY == 0
        self.steps += 1
        late = optim.SGD in classes.values() and len(state) < sum(len(group["params"]) for group in groups)
        if not (looks or late):
            return groups
        vetted = []
        for group in groups:
            cls = classes.get(group.get("optimizer", ""))
            if group.get("fused") and cls in _FUSED_DEVICES:
                unfit = looks and not _suits(cls, group["params"])
                self.always |= unfit
                if unfit or (cls is optim.SGD and _has_latecomer(group, state)):
                    group = {**group, "fused": False, "foreach": False}
            vetted.append(group)
        return vetted


def _has_latecomer(group: dict[str, Any], state: dict[Tensor, Any]) -> bool:
    """Fused SGD fails when a tensor gets its first gradient later than the others."""
    started = {
        "momentum_buffer" in state.get(p, ()) for p in group["params"] if group["momentum"] and p.grad is not None
    }
    return len(started) > 1


def _suits(cls: type, params: list[Tensor]) -> bool:
    if cls is optim.SGD and any(param.dtype in _HALVES and param.is_cpu for param in params):  # cast after the build
        return False
    # On the CPU the kernel pairs elements by their place in memory. A gradient set by hand may have another layout.
    for param in params:
        grad = param.grad
        if grad is not None and (grad.is_sparse or (grad.stride() != param.stride() and not _same_order(grad, param))):
            return False
    return True


def _same_order(grad: Tensor, param: Tensor) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(param.shape, grad.stride(), param.stride()))
