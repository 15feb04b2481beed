"""Steps a few tensors at a time, so that only those need float32 values or copies of their pieces at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.engine import Slice
from .._runtime.groups import LiveGroup
from .._runtime.inner import InnerOptimizer, complete_state, moment_keys, new_state, shallow_copy
from .._runtime.kernel_check import judge
from .._runtime.kernels import step_twin
from .._runtime.update import Update
from .._torch import (
    State,
    TorchGroup,
    foreach_add_,
    foreach_lerp_,
    foreach_mul_,
    is_dtensor,
    on_real_tensors,
    silence_capturable_warning,
    unhooked_step,
)
from .precision import Scratch
from .showing import kept_in_halves
from .tensors import ViewTensorsWithValues
from .view import View, view_of

# Elements in one call. On the CPU they should stay in the cache, and on a GPU each call should be worth its launch.
_ON_CPU, _ELSEWHERE = 2**19, 2**24


class _Item(NamedTuple):
    live: LiveGroup
    view: View
    param: Tensor
    grad: Tensor


def step_apart(update: Update, inner: InnerOptimizer, slices: list[Slice]) -> None:
    scratch = Scratch(reuses=inner.traits.is_torch)  # another class might keep a gradient without copying it
    for chunk in _chunks(update, slices):
        scratch.release()
        state, opened = new_state(), []
        places, tensors = [(update.optimizer.state, state)], dict[LiveGroup, list[Tensor]]()
        try:
            for live, view, param, grad in chunk:
                targets = ViewTensorsWithValues(view, param, inner.traits, scratch=scratch)
                if view.precision == "stochastic":
                    targets.count, targets.kept_by_class = update.count, kept_in_halves(update.runtime, live.optimizer)
                targets.open(places)
                opened.append(targets)
                targets.set_gradient(grad, update.deferred_factors.get(id(grad)))
                tensors.setdefault(live, []).extend(targets.tensors)
            step_targets(update, inner, tensors, state)
        finally:
            for targets in opened:
                targets.close(places)
        torch.autograd.graph.increment_version([item.param for item in chunk])  # the fused kernels do not


def _chunks(update: Update, slices: list[Slice]) -> Iterator[list[_Item]]:
    chunk, size = list[_Item](), 0
    for group_slice in slices:
        for name, param, grad in zip(group_slice.names, group_slice.params, group_slice.grads):
            if grad is None:
                continue
            view = view_of(update.runtime.model.cuts, group_slice.live, name, param) or View(name=name)
            chunk.append(_Item(group_slice.live, view, param, grad))
            size += grad.numel()
            if size >= (_ON_CPU if param.is_cpu else _ELSEWHERE):
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def step_targets(update: Update, inner: InnerOptimizer, tensors: dict[LiveGroup, list[Tensor]], state: State) -> None:
    """Have the class step these tensors, with the options of their groups and with this state."""
    groups = [group for live, chosen in tensors.items() for group in _groups(inner, live, chosen, state)]
    if inner.cls is torch.optim.Muon:
        groups = step_in_batches(groups, state)
    if groups:
        instance = inner.within(update.optimizer)
        twin = shallow_copy(instance, inner.cls, param_groups=groups, state=state, grad_scale=None, found_inf=None)
        silence_capturable_warning(twin)
        step_twin(update, inner, twin)


def _groups(inner: InnerOptimizer, live: LiveGroup, tensors: list[Tensor], state: State) -> list[TorchGroup]:
    """Return copies of the group, each with tensors that one kernel can take together."""
    traits, kernel = inner.traits, live.kernel_in_use
    if not traits.is_torch:
        return [{**live.group, "params": tensors}]
    complete_state(traits, {**live.with_kernel(), "params": tensors}, state)
    keys = moment_keys(traits, live.group)
    if traits.counts_steps:
        keys = (*keys, "step")
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        is_fused = has_state = False
        if kernel == "fused":
            entry = state.get(tensor, {})
            verdict = judge(traits, keys, bool(live.group["fused"]), tensor, tensor.grad, *map(entry.get, keys))
            is_fused, has_state = verdict.fused, verdict.has_state
        alike.setdefault((is_fused, has_state, is_dtensor(tensor)), []).append(tensor)
    if kernel != "fused":
        return [{**live.group, "params": chosen} for chosen in alike.values()]
    return [{**live.group, "params": chosen, "fused": key[0] or None} for key, chosen in alike.items()]


# torch's Muon on many matrices of one shape, such as the heads of an attention layer, with batched products.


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
                for tensor, gradient in zip([*ours, *theirs], [*grad, *grad]):
                    tensor.grad = gradient.clone()
                _step(muon.param_groups[0], ours, state)
                unhooked_step(torch.optim.Muon)(muon)
            error = (torch.stack(ours) - torch.stack(theirs)).norm() / (torch.stack(theirs) - start).norm()
            if error > 0.03 or muon.defaults.keys() != _OPTIONS:
                return False
    return True
