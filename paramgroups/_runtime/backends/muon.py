"""torch's Muon on many matrices of one shape, such as the heads of an attention layer, with batched products."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ..._torch import foreach_add_, foreach_lerp_, foreach_mul_, on_real_tensors, unhooked_step
from ..children import State, new_state
from ..values import TorchGroup

_RATE_FACTORS = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_OPTIONS = {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"}


def step_in_batches(groups: list[TorchGroup], state: State) -> list[TorchGroup]:
    """Update the tensors that have an equal in their group, and return the groups with the others."""
    left = []
    for group in groups:
        alike: dict[object, list[Tensor]] = {}
        for tensor in group["params"]:
            is_plain = type(tensor.data) is Tensor and not tensor.grad.is_sparse and tensor.numel()
            alike.setdefault((tensor.shape, tensor.dtype, tensor.device) if is_plain else id(tensor), []).append(tensor)
        suits = group["adjust_lr_fn"] in _RATE_FACTORS and not isinstance(group["lr"], Tensor) and _equals_torchs()
        for tensors in alike.values():
            if suits and len(tensors) > 1:
                _step(group, tensors, state)
            else:
                left.append({**group, "params": tensors})
    return left


@torch.no_grad()
def _step(group: TorchGroup, tensors: list[Tensor], state: State) -> None:
    for tensor in tensors:
        if "momentum_buffer" not in state[tensor]:
            state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    grads: list[Tensor] = [tensor.grad for tensor in tensors]  # type: ignore[misc]
    buffers, momentum = [state[tensor]["momentum_buffer"] for tensor in tensors], group["momentum"]
    foreach_lerp_(buffers, grads, 1 - momentum)
    directions = torch.stack(buffers)
    if group["nesterov"]:
        directions = torch.stack(grads).lerp_(directions, momentum)
    updates = _orthogonalised(directions.bfloat16(), group).to(tensors[0].dtype, memory_format=torch.contiguous_format)
    foreach_mul_(tensors, 1 - group["lr"] * group["weight_decay"])
    rate = group["lr"] * _RATE_FACTORS[group["adjust_lr_fn"]](*tensors[0].shape)
    foreach_add_(tensors, list(updates), alpha=-rate)


def _orthogonalised(matrices: Tensor, group: TorchGroup) -> Tensor:
    """Return the Newton-Schulz iteration's result for each matrix."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    first, third, fifth = group["ns_coefficients"]
    # Most CPUs multiply float32 many times faster. Rounding each product gives what a bfloat16 kernel does.
    dtype = torch.float32 if wide.is_cpu else torch.bfloat16

    def rounded(product: Tensor) -> Tensor:
        return product.bfloat16().to(dtype)

    wide = wide.to(dtype)
    for _ in range(group["ns_steps"]):
        gram = rounded(wide @ wide.mT)
        polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth))
        wide = rounded(torch.baddbmm(wide, polynomial, wide, beta=first))
    return wide.mT if is_tall else wide


@functools.cache
def _equals_torchs() -> bool:
    """Return whether this torch's Muon still does what `_step` does, within the rounding of bfloat16."""
    with on_real_tensors():
        start, *grads = torch.randn(4, 2, 24, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        for options in ({}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}):
            ours, theirs, state = list(start.clone()), list(start.clone()), new_state()
            muon = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.2, momentum=0.5, **options)  # type: ignore[arg-type]
            for grad in grads:
                for tensor, own in zip([*ours, *theirs], [*grad, *grad]):
                    tensor.grad = own.clone()
                _step(muon.param_groups[0], ours, state)
                unhooked_step(torch.optim.Muon)(muon)
            error = (torch.stack(ours) - torch.stack(theirs)).norm() / (torch.stack(theirs) - start).norm()
            if error > 0.03 or muon.defaults.keys() != _OPTIONS:
                return False
    return True
