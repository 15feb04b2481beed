"""The update for torch's classes that have a fused or a foreach kernel.

Where all suits, we call the fused kernel ourselves, which saves the Python that torch spends on each tensor and each
group. The class's own step takes everything else.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import check_graph_capture, foreach_add_, fused_kernel, is_tested_version, own_step
from .gradients import Gradients
from .kernel_check import Batch, check
from .members import Member, complete_state, moment_keys, shallow_copy
from .runtime import Runtime
from .values import TorchGroup

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_NUMBERS = {float, int}
_DEFAULT_KERNEL: dict[str, Any] = {"fused": None, "foreach": None}  # as in an optimizer built by hand


class CheckedUpdate:
    """One member's update. Constructing it checks every tensor, and changes no weight."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime, member: Member, gathered: list[Gradients]) -> None:
        self._member, self._instance, self._state = member, member.within(optimizer), optimizer.state
        self._groups = [own.record.group for own in gathered]
        self._direct: list[Batch] = []  # for our own calls of the kernel
        self._by_class: list[TorchGroup] = []  # for the class's own step
        self._fused: list[list[Tensor]] = []

        traits = member.traits
        by_keys: dict[tuple[str, ...], list[Gradients]] = {}
        for own in gathered:
            group = own.record.group
            keys = moment_keys(traits, group)
            if len(keys) > len(traits.moments) or traits.starts_at:
                complete_state(traits, group, self._state)
            if not group.get("fused") and not (group["foreach"] and own.record.kernel_is_ours):
                self._by_class.append(group)
            elif group["differentiable"] or runtime.table.has_repeats:
                self._by_class.append({**group, **_DEFAULT_KERNEL})
            else:
                by_keys.setdefault(keys, []).append(own)

        # A scaler that leaves unscaling to the optimizer passes its values as attributes, which only the class reads.
        may_call = bool(traits.direct_kernel) and is_tested_version() and "found_inf" not in vars(self._instance)
        cache = runtime.cache.setdefault(f"{__name__} {member.cls.__name__}", {})
        for keys, alike in by_keys.items():
            for batch in check(traits, alike, keys + ("step",) * traits.counts_steps, self._state, cache):
                self._assign(batch, may_call)

    def _assign(self, batch: Batch, may_call: bool) -> None:
        group, verdict, params = batch.gathered.record.group, batch.verdict, batch.columns[0]
        if group.get("fused") and verdict.fused:
            self._fused.append(params)
            if may_call and verdict.has_state and verdict.mesh is None and _has_plain_options(group, verdict.device):
                self._direct.append(batch)
                return
            kernel = {}
        elif not group.get("fused") and verdict.foreach:
            refuses_lr = isinstance(group["lr"], Tensor) and not self._member.traits.foreach_takes_tensor_lr
            kernel = {"foreach": None} if refuses_lr else {}
        else:
            kernel = _DEFAULT_KERNEL
        self._by_class.append({**group, "params": params, **kernel})

    def run(self) -> None:
        if self._direct and not self._direct[0].columns[0][0].is_cpu:
            check_graph_capture(self._holding(self._groups))
        if self._by_class:
            own_step(self._member.cls)(self._holding(self._by_class))
        if self._direct:
            with torch.no_grad():
                (_adam if self._member.traits.direct_kernel == "adam" else _sgd)(self._direct)
        # The fused kernels do not tell autograd of the change, which would then go on using a stale graph.
        torch.autograd.graph.increment_version(chain.from_iterable(self._fused))

    def _holding(self, groups: list[TorchGroup]) -> Any:
        return shallow_copy(self._instance, self._member.cls, param_groups=groups, state=self._state)


def _has_plain_options(group: TorchGroup, device: torch.device) -> bool:
    """Tensors among the options may need moving or reshaping, which is the class's business."""
    lr, others = group["lr"], group.get("betas") or (group["momentum"], group["dampening"])
    if type(lr) not in _NUMBERS and not (type(lr) is Tensor and lr.ndim == 0 and (lr.is_cpu or lr.device == device)):
        return False
    return {type(group["weight_decay"]), *map(type, others)} <= _NUMBERS


def _adam(batches: list[Batch]) -> None:
    steps: dict[torch.device, list[Tensor]] = {}
    for _, verdict, columns in batches:
        steps.setdefault(verdict.device, []).extend(columns[-1])
    for device, own in steps.items():
        if device.type == "cpu":  # there a number would be made into a tensor anew for each of them
            foreach_add_(own, _ONE, alpha=1.0)
        else:
            foreach_add_(own, 1)
    coupled, decoupled = fused_kernel("adam"), fused_kernel("adamw")
    for gathered, _, columns in batches:
        group = gathered.record.group
        (beta1, beta2), amsgrad = group["betas"], bool(group["amsgrad"])
        (decoupled if group["decoupled_weight_decay"] else coupled)(
            *columns[:4],
            columns[4] if amsgrad else [],
            columns[-1],
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=amsgrad,
            maximize=group["maximize"],
        )


def _sgd(batches: list[Batch]) -> None:
    kernel = fused_kernel("sgd")
    for gathered, _, (params, grads, *buffers) in batches:
        group = gathered.record.group
        kernel(
            params,
            grads,
            buffers[0] if buffers else [],
            lr=group["lr"],
            momentum=group["momentum"],
            dampening=group["dampening"],
            weight_decay=group["weight_decay"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=False,
        )
