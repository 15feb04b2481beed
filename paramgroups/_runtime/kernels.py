"""The update for torch's classes that have a fused or a foreach kernel.

Where all suits, we call the fused kernel ourselves, which saves the Python that torch spends on each tensor and each
group. The class's own step takes everything else.
"""

from __future__ import annotations

from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import check_graph_capture, foreach_add_, fused_kernel, is_tested_version, own_step
from .gradients import Gradients, gather
from .kernel_check import Checked, Column, KernelCheck, Part
from .members import Member, complete_state, moment_keys, shallow_copy
from .runtime import Runtime
from .table import Record
from .values import TorchGroup

_NUMBERS = {float, int}
_OPTIONS = ("lr", "weight_decay", "momentum", "dampening")
_DEFAULT_KERNEL: dict[str, Any] = {"fused": None, "foreach": None}  # as in an optimizer built by hand


class CheckedUpdate:
    """One member's update. Constructing it checks every tensor, and changes no weight."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime, member: Member, gathered: Gradients) -> None:
        self._member, self._instance, self._state = member, member.within(optimizer), optimizer.state
        self._groups = groups = [record.group for record in gathered.records]
        self._direct: list[tuple[Checked, list[Part]]] = []  # for our own calls of the kernel
        self._by_class: list[TorchGroup] = []  # for the class's own step
        self._fused: list[Column] = []

        traits = member.traits
        if traits.starts_at or any(any(map(itemgetter(option), groups)) for option in traits.switched):
            for group in groups:
                complete_state(traits, group, self._state)
        # A scaler that leaves unscaling to the optimizer passes its values as attributes, which only the class reads.
        may_call = traits.direct_kernel and is_tested_version() and "found_inf" not in vars(self._instance)
        for keys, records in self._to_check(gathered.records, runtime.table.has_repeats).items():
            own = gathered if len(records) == len(groups) else gather(records)
            if (name := (__name__, member.cls, keys)) not in runtime.cache:
                runtime.cache[name] = KernelCheck(traits, keys + ("step",) * traits.counts_steps)
            self._assign(runtime.cache[name].check(own, self._state, runtime.table.version), bool(may_call))

    def _to_check(self, records: list[Record], has_repeats: bool) -> dict[tuple[str, ...], list[Record]]:
        """The groups that have a kernel which needs checking, by the keys of their moments."""
        traits, groups = self._member.traits, self._groups
        deciding = [
            map(bool, map(dict.get, groups, repeat(key))) for key in ("fused", "differentiable", *traits.switched)
        ]
        if (
            groups[0].get("fused")
            and not (groups[0]["differentiable"] or has_repeats)
            and len(set(zip(*deciding))) == 1
        ):
            return {moment_keys(traits, groups[0]): records}
        by_keys: dict[tuple[str, ...], list[Record]] = {}
        for record, group in zip(records, groups):
            if not group.get("fused") and not (group["foreach"] and record.kernel_is_ours):
                self._by_class.append(group)
            elif group["differentiable"] or has_repeats:
                self._by_class.append({**group, **_DEFAULT_KERNEL})
            else:
                by_keys.setdefault(moment_keys(traits, group), []).append(record)
        return by_keys

    def _assign(self, checked: Checked, may_call: bool) -> None:
        direct, others = checked.verdicts.ready, checked.verdicts.unready
        if not (may_call and all(map(itemgetter("fused"), self._groups)) and _hold_only_numbers(self._groups)):
            direct = [part for part in direct if may_call and _suits_call(part.record.group, part.verdict.device)]
            chosen = set(map(id, direct))
            others = [part for part in checked.verdicts.parts if id(part) not in chosen]
        if direct:
            self._direct.append((checked, direct))
        for part in others:
            group, verdict = part.record.group, part.verdict
            (params,) = checked.take(part, checked.columns[:1])
            kernel = _DEFAULT_KERNEL
            if verdict.fused and group.get("fused"):
                self._fused.append(params)
                kernel = {}
            elif verdict.foreach and not group.get("fused"):
                refuses_lr = isinstance(group["lr"], Tensor) and not self._member.traits.foreach_takes_tensor_lr
                kernel = {"foreach": None} if refuses_lr else {}
            if params:
                self._by_class.append({**group, "params": list(params), **kernel})

    def run(self) -> None:
        if self._direct:
            check_graph_capture(self._holding(self._groups))
        if self._by_class:
            own_step(self._member.cls)(self._holding(self._by_class))
        for checked, parts in self._direct:
            with torch.no_grad():
                (_adam if self._member.traits.direct_kernel == "adam" else _sgd)(checked, parts)
            self._fused += _by_device(checked, parts, checked.columns[0]).values()
        # The fused kernels do not tell autograd of the change, which would then go on using a stale graph.
        for params in self._fused:
            torch.autograd.graph.increment_version(params)

    def _holding(self, groups: list[TorchGroup]) -> Any:
        return shallow_copy(self._instance, self._member.cls, param_groups=groups, state=self._state)


def _hold_only_numbers(groups: list[TorchGroup], apart: str = "") -> bool:
    """Tensors among the options may need moving or reshaping, which is the class's business."""
    columns = [map(dict.get, groups, repeat(key), repeat(0)) for key in _OPTIONS if key in groups[0] and key != apart]
    betas = chain.from_iterable(map(itemgetter("betas"), groups)) if "betas" in groups[0] else ()
    return set(map(type, chain(*columns, betas))) <= _NUMBERS


def _suits_call(group: TorchGroup, device: torch.device) -> bool:
    lr = group["lr"]
    takes_lr = type(lr) in _NUMBERS or (type(lr) is Tensor and lr.ndim == 0 and (lr.is_cpu or lr.device == device))
    return group["fused"] and takes_lr and _hold_only_numbers([group], apart="lr")


def _by_device(checked: Checked, parts: list[Part], column: Column) -> dict[torch.device, Any]:
    """A column's entries for those tensors of `parts` that have a gradient."""
    if checked.verdicts.device and len(parts) == len(checked.verdicts.parts):
        return {checked.verdicts.device: list(compress(column, checked.busy)) if checked.busy else column}
    found: dict[torch.device, list[Tensor]] = {}
    for part in parts:
        found.setdefault(part.verdict.device, []).extend(checked.take(part, [column])[0])
    return found


def _advance_steps(checked: Checked, parts: list[Part]) -> Column:
    """Gives the column of counts for the kernel to read."""
    steps, counters = checked.columns[-1], checked.verdicts.counters
    if counters and len(parts) == len(checked.verdicts.ready):
        return counters.advance(steps, checked.busy)
    for own in filter(None, _by_device(checked, parts, steps).values()):
        foreach_add_(own, 1)
    return steps


def _adam(checked: Checked, parts: list[Part]) -> None:
    columns = [*checked.columns[:-1], _advance_steps(checked, parts)]
    coupled, decoupled = fused_kernel("adam"), fused_kernel("adamw")
    for part in parts:
        params, grads, averages, squares, *maxima, steps = checked.take(part, columns)
        group = part.record.group
        beta1, beta2 = group["betas"]
        if params:
            (decoupled if group["decoupled_weight_decay"] else coupled)(
                params,
                grads,
                averages,
                squares,
                maxima[0] if maxima else maxima,
                steps,
                lr=group["lr"],
                beta1=beta1,
                beta2=beta2,
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=bool(maxima),
                maximize=group["maximize"],
            )


def _sgd(checked: Checked, parts: list[Part]) -> None:
    kernel = fused_kernel("sgd")
    for part in parts:
        params, grads, *buffers = checked.take(part, checked.columns)
        group = part.record.group
        if params:
            kernel(
                params,
                grads,
                buffers[0] if buffers else buffers,
                lr=group["lr"],
                momentum=group["momentum"],
                dampening=group["dampening"],
                weight_decay=group["weight_decay"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )
