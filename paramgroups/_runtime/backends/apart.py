"""Steps a few tensors at a time, so that only those need float32 values or copies of their pieces at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import is_dtensor, silence_capturable_warning
from ..children import Child, State, complete_state, moment_keys, new_state, shallow_copy
from ..forms.form import Form, form_of
from ..forms.scratch import Scratch
from ..forms.stepping import kept_in_halves
from ..forms.targets import TargetsWithValues
from ..group_info import GroupInfo
from ..slices import Slice
from ..update import Update
from ..values import TorchGroup
from .kernel_check import judge
from .kernels import step_twin
from .muon import step_in_batches

# Elements in one call. On the CPU they should stay in the cache, and on a GPU each call should be worth its launch.
_ON_CPU, _ELSEWHERE = 2**19, 2**24


class _Item(NamedTuple):
    info: GroupInfo
    form: Form
    param: Tensor
    grad: Tensor


def step_apart(update: Update, child: Child, slices: list[Slice]) -> None:
    scratch = Scratch(reuses=child.traits.is_torch)  # another class might keep a gradient without copying it
    for chunk in _chunks(update, slices):
        scratch.release()
        state, opened = new_state(), []
        places, tensors = [(update.optimizer.state, state)], dict[GroupInfo, list[Tensor]]()
        try:
            for info, form, param, grad in chunk:
                targets = TargetsWithValues(form, param, child.traits, scratch=scratch)
                if form.precision == "stochastic":
                    targets.count, targets.kept_by_class = update.count, kept_in_halves(update.runtime, info.optimizer)
                targets.open(places)
                opened.append(targets)
                targets.set_gradient(grad, update.deferred_factors.get(id(grad)))
                tensors.setdefault(info, []).extend(targets.tensors)
            step_targets(update, child, tensors, state)
        finally:
            for targets in opened:
                targets.close(places)
        torch.autograd.graph.increment_version([item.param for item in chunk])  # the fused kernels do not


def _chunks(update: Update, slices: list[Slice]) -> Iterator[list[_Item]]:
    chunk, size = list[_Item](), 0
    for part in slices:
        for name, param, grad in zip(part.names, part.params, part.grads):
            if grad is None:
                continue
            form = form_of(update.runtime.model.cuts, part.info, name, param) or Form(name=name)
            chunk.append(_Item(part.info, form, param, grad))
            size += grad.numel()
            if size >= (_ON_CPU if param.is_cpu else _ELSEWHERE):
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def step_targets(update: Update, child: Child, tensors: dict[GroupInfo, list[Tensor]], state: State) -> None:
    """Have the class step these tensors, with the options of their groups and with this state."""
    groups = [group for info, own in tensors.items() for group in _groups(child, info, own, state)]
    if child.cls is torch.optim.Muon:
        groups = step_in_batches(groups, state)
    if groups:
        instance = child.within(update.optimizer)
        twin = shallow_copy(instance, child.cls, param_groups=groups, state=state, grad_scale=None, found_inf=None)
        silence_capturable_warning(twin)
        step_twin(update, child, twin)


def _groups(child: Child, info: GroupInfo, tensors: list[Tensor], state: State) -> list[TorchGroup]:
    """Return copies of the group, each with tensors that one kernel can take together."""
    traits, kernel = child.traits, info.kernel_in_use
    if not traits.is_torch:
        return [{**info.group, "params": tensors}]
    complete_state(traits, {**info.with_kernel(), "params": tensors}, state)
    keys = moment_keys(traits, info.group)
    if traits.counts_steps:
        keys = (*keys, "step")
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        is_fused = has_state = False
        if kernel == "fused":
            entry = state.get(tensor, {})
            verdict = judge(traits, keys, bool(info.group["fused"]), tensor, tensor.grad, *map(entry.get, keys))
            is_fused, has_state = verdict.fused, verdict.has_state
        alike.setdefault((is_fused, has_state, is_dtensor(tensor)), []).append(tensor)
    if kernel != "fused":
        return [{**info.group, "params": own} for own in alike.values()]
    return [{**info.group, "params": own, "fused": key[0] or None} for key, own in alike.items()]
