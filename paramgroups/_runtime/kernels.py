"""The update for torch's classes that have a fused or a foreach kernel.

Where all suits, we call the fused kernel ourselves, which saves the Python that torch spends on each tensor and each
group. The class's own step takes everything else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.traits import traits_of
from .._torch import (
    TorchGroup,
    check_graph_capture,
    foreach_add_,
    fused_kernel,
    on_real_tensors,
    silence_capturable_warning,
    unhooked_step,
)
from .._views.blocks import Piece
from .._views.showing import without_stage_state
from .engine import Slice
from .inner import InnerOptimizer, complete_state, moment_keys, shallow_copy
from .kernel_check import Batch, Checked, Column, KernelCheck
from .update import Update

_NUMBERS = {float, int}
_OPTIONS = ("lr", "weight_decay", "momentum", "dampening")
_DEFAULT_KERNEL: dict[str, Any] = {"fused": None, "foreach": None}  # as in an optimizer built by hand


class _Checks(dict[Any, KernelCheck]):
    """One optimizer's checks, by class, kernel and the keys of the moments."""


class KernelStep:
    """Updates the tensors of one optimizer class.

    The constructor checks them, and sorts them into `_direct`, for our own call of the fused kernel, and `_by_class`,
    for the class's step. A tensor without state goes to the class, which creates it. `run` updates both kinds.
    """

    def __init__(self, update: Update, inner: InnerOptimizer, slices: list[Slice]) -> None:
        self._update, self._inner, self._slices = update, inner, slices
        self._instance, self._state = inner.within(update.optimizer), update.optimizer.state
        self._groups = groups = list(map(attrgetter("live.group"), slices))
        self._direct: list[tuple[Checked, list[Batch]]] = []  # for our own calls of the kernel
        self._by_class: list[TorchGroup] = []  # for the class's own step
        self._needs_version_bump: list[Column] = []
        self._needs_counts_on_host: list[Tensor] = []
        self.is_all_fused = True  # every tensor goes to a fused kernel, and has state already

        traits, checks = inner.traits, update.runtime.instance_of(_Checks)
        # For Adagrad, or under an option such as amsgrad, add the state that torch would lack.
        if traits.initial_value_option or any(
            any(map(itemgetter(option), groups)) for option in traits.optional_moments
        ):
            for group_slice in slices:
                complete_state(traits, group_slice.live.with_kernel(), self._state)
        for (kernel, keys, is_asked_for), class_slices in self._to_check().items():
            calls_directly = kernel == "fused" and self._may_call_directly()
            if (name := (inner.cls, kernel, keys, calls_directly, is_asked_for)) not in checks:
                all_keys = (*keys, "step") if traits.counts_steps else keys
                checks[name] = KernelCheck(traits, all_keys, calls_directly, is_asked_for)
            self._assign(checks[name].check(class_slices, self._state), kernel, calls_directly)

    def _may_call_directly(self) -> bool:
        # Only the class's step passes a scaler's values on to the kernel.
        return may_call_directly(self._inner.cls, self._groups) and not scaler_is_on_device(self._update.optimizer)

    def _to_check(self) -> dict[tuple[str, tuple[str, ...], bool], list[Slice]]:
        """Sort the slices by kernel, keys of moments and whether the user set `fused`. The rest go to `_by_class`."""
        traits, slices, groups = self._inner.traits, self._slices, self._groups
        deciding = [
            map(attrgetter("live.kernel"), slices),
            *(map(dict.get, groups, repeat(key)) for key in ("fused", "foreach", "differentiable")),
            *(map(bool, map(dict.get, groups, repeat(key))) for key in traits.optional_moments),
        ]
        # Mostly all groups are alike, and then one stands for all.
        batches = [slices] if len(set(zip(*deciding))) == 1 else [[group_slice] for group_slice in slices]
        found: dict[tuple[str, tuple[str, ...], bool], list[Slice]] = {}
        for batch in batches:
            group, kernel = batch[0].live.group, batch[0].live.kernel_in_use
            if kernel and not group["differentiable"] and not self._update.runtime.table.has_repeats:
                found.setdefault((kernel, moment_keys(traits, group), bool(group.get("fused"))), []).extend(batch)
                continue
            self.is_all_fused = False
            for group_slice in batch:
                self._by_class.append({**_with_gradients(group_slice), **(_DEFAULT_KERNEL if kernel else {})})
                if (group_slice.live.kernel == "fused" or kernel) and not group.get("capturable"):
                    self._needs_counts_on_host += group_slice.params
        return found

    def _assign(self, checked: Checked, kernel: str, calls_directly: bool) -> None:
        """Decide for each batch of the checked tensors who updates it, and by which kernel."""
        direct, others = checked.verdicts.ready, checked.verdicts.unready
        if not (calls_directly and _hold_only_numbers(self._groups)):
            direct = [
                batch for batch in direct if calls_directly and suits_call(batch.live.group, batch.verdict.device)
            ]
            chosen = set(map(id, direct))
            others = [batch for batch in checked.verdicts.batches if id(batch) not in chosen]
        if direct:
            self._direct.append((checked, direct))
        for batch in others:
            group, verdict, choice = batch.live.group, batch.verdict, dict(_DEFAULT_KERNEL)
            (params,) = checked.take(batch, checked.columns[:1])
            if kernel == "fused" and verdict.fused:
                self._needs_version_bump.append(params)
                choice["fused"] = True
            elif kernel == "foreach" and verdict.foreach:
                takes_lr = self._inner.traits.foreach_takes_tensor_lr or not isinstance(group["lr"], Tensor)
                choice["foreach"] = takes_lr or None
            elif verdict.counts_on_device and verdict.device.type == "cuda" and "capturable" in group:
                choice["capturable"] = True  # or torch would wait for each count, twice in every step
            elif verdict.counts_on_device:
                self._needs_counts_on_host += params
            if params:
                self.is_all_fused &= bool(choice["fused"]) and verdict.has_state
                self._by_class.append({**group, "params": list(params), **choice})

    def run(self) -> None:
        if self._direct and "capturable" in self._groups[0] and torch.cuda.is_available():
            check_graph_capture(self._copy_with_groups(self._groups))
        if self._by_class:
            with without_stage_state(self._state, [group_slice.live for group_slice in self._slices]):
                _counts_to_host(list(map(self._state.get, self._needs_counts_on_host)))
                step_twin(self._update, self._inner, self._copy_with_groups(self._by_class))
        for checked, batches in self._direct:
            with torch.no_grad():
                self._call_kernel(checked, batches)
            self._needs_version_bump += _by_device(checked, batches, checked.columns[0]).values()
        # The fused kernels do not tell autograd of the change, which would then go on using a stale graph.
        for params in self._needs_version_bump:
            torch.autograd.graph.increment_version(params)

    def _call_kernel(self, checked: Checked, batches: list[Batch]) -> None:
        traits, columns = self._inner.traits, checked.columns
        if traits.counts_steps:
            columns = [*columns[:-1], _advance_steps(checked, batches, self._update)]
        kernel = KERNELS[traits.direct_kernel]
        for batch in batches:
            if (operands := checked.take(batch, columns))[0]:
                kernel(batch.live.group, operands, self._update.found_inf_on(batch.verdict.device))

    def _copy_with_groups(self, groups: list[TorchGroup]) -> Optimizer:
        scaling = {key: vars(self._update.optimizer).get(key) for key in ("grad_scale", "found_inf")}
        twin = shallow_copy(self._instance, self._inner.cls, param_groups=groups, state=self._state, **scaling)
        silence_capturable_warning(twin)
        return twin


def step_twin(update: Update, inner: InnerOptimizer, twin: Any) -> None:
    """Call the class's step on a copy of the optimizer. The fused groups get the update's flag, which others refuse."""
    groups, flag = twin.param_groups, update.found_inf
    if flag is not None and inner.traits.direct_kernel:
        takes = [bool(g["fused"] and g["params"]) and g["params"][0].device.type == flag.device.type for g in groups]
        twin.param_groups, twin.found_inf = list(compress(groups, takes)), flag
        unhooked_step(inner.cls)(twin)
        twin.param_groups, twin.found_inf = [group for group, took in zip(groups, takes) if not took], None
    unhooked_step(inner.cls)(twin)


def scaler_is_on_device(optimizer: Optimizer) -> bool:
    """Return whether a GradScaler has left it to this step to skip, and reading its flag would wait for a device."""
    found_inf = vars(optimizer).get("found_inf")
    return isinstance(found_inf, Tensor) and not found_inf.is_cpu


def _counts_to_host(entries: list[Any]) -> None:
    """Move the step counts to where torch's other kernels read them without waiting."""
    for entry in filter(None, entries):
        if isinstance(step := entry.get("step"), Tensor) and not step.is_cpu:
            entry["step"] = step.cpu()


def _with_gradients(group_slice: Slice) -> TorchGroup:
    """Return a copy of the slice's group that has just the tensors which are to be updated."""
    return {
        **group_slice.live.group,
        "params": [param for param, grad in zip(group_slice.params, group_slice.grads) if grad is not None],
    }


def _hold_only_numbers(groups: list[TorchGroup], apart: str = "") -> bool:
    """Return whether no option is a tensor. Those may need moving or reshaping, which is the class's business."""
    columns = [map(dict.get, groups, repeat(key), repeat(0)) for key in _OPTIONS if key in groups[0] and key != apart]
    betas = chain.from_iterable(map(itemgetter("betas"), groups)) if "betas" in groups[0] else ()
    return set(map(type, chain(*columns, betas))) <= _NUMBERS


def suits_call(group: TorchGroup, device: torch.device) -> bool:
    lr = group["lr"]
    takes_lr = type(lr) in _NUMBERS or (type(lr) is Tensor and lr.ndim == 0 and (lr.is_cpu or lr.device == device))
    return takes_lr and _hold_only_numbers([group], apart="lr")


def _by_device(checked: Checked, batches: list[Batch], column: Column) -> dict[torch.device, Any]:
    """Return a column's entries for those tensors of `parts` that have a gradient."""
    if checked.verdicts.device and len(batches) == len(checked.verdicts.batches):
        return {checked.verdicts.device: list(compress(column, checked.has_grad)) if checked.has_grad else column}
    found: dict[torch.device, list[Tensor]] = {}
    for batch in batches:
        found.setdefault(batch.verdict.device, []).extend(checked.take(batch, [column])[0])
    return found


def _advance_steps(checked: Checked, batches: list[Batch], update: Update) -> Column:
    """Add 1 to the step counts, and return the column of counts for the kernel to read."""
    steps, counters = checked.columns[-1], checked.verdicts.counters
    if counters and len(batches) == len(checked.verdicts.ready):
        return counters.advance(steps, checked.has_grad)
    for device, counts in _by_device(checked, batches, steps).items():
        if counts:
            advance(counts, update.found_inf_on(device))
    return steps


# Calls torch's fused kernels directly, and finds out once whether that is right on this version of torch.


# The parameters, the gradients, each moment, and for Adam the step counts, which have been advanced.
Operands = list[Sequence[Tensor]]


def _adam(group: TorchGroup, columns: Operands, found_inf: Tensor | None = None) -> None:
    params, grads, averages, squares, *maxima, steps = columns
    beta1, beta2 = group["betas"]
    fused_kernel("adamw" if group["decoupled_weight_decay"] else "adam")(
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
        found_inf=found_inf,
    )


def _sgd(group: TorchGroup, columns: Operands, found_inf: Tensor | None = None) -> None:
    params, grads, *buffers = columns
    fused_kernel("sgd")(
        params,
        grads,
        buffers[0] if buffers else buffers,
        lr=group["lr"],
        momentum=group["momentum"],
        dampening=group["dampening"],
        weight_decay=group["weight_decay"],
        nesterov=group["nesterov"],
        maximize=group["maximize"],
        found_inf=found_inf,
        is_first_step=False,
    )


KERNELS: dict[str | None, Callable[..., None]] = {"adam": _adam, "sgd": _sgd}
# For each kernel, options that between them set all that it is passed.
_TRIALS: dict[str | None, list[dict[str, Any]]] = {
    "adam": [{}, {"betas": (0.8, 0.7), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True, "maximize": True}],
    "sgd": [
        {},
        {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.2},
        {"momentum": 0.7, "nesterov": True, "maximize": True},
    ],
}
_KNOWN = {"lr", "decoupled_weight_decay", "foreach", "fused", "capturable", "differentiable"}


def update_block(
    name: str, group: TorchGroup, found_inf: Tensor | None, block: list[Piece], columns: list[list[Tensor]]
) -> None:
    """Call a kernel on the float32 pieces of a block. A tensor's count advances with its first piece."""
    if name != "adam":
        return KERNELS[name](group, columns, found_inf)
    if starting := [piece.flat.entry["step"] for piece in block if not piece.start]:
        advance(starting, found_inf)
    KERNELS[name](group, [*columns, [piece.flat.entry["step"] for piece in block]], found_inf)


def advance(steps: list[Tensor], found_inf: Tensor | None) -> None:
    """Add 1 to the counts, unless the update is skipped."""
    if found_inf is None:
        foreach_add_(steps, 1)
    else:
        foreach_add_(steps, [1 - found_inf] * len(steps))


def may_call_directly(cls: type, groups: Sequence[TorchGroup]) -> bool:
    """Return whether a direct call of the class's kernel is right, and passes on all that these groups set."""
    others = options_for_direct_call(cls)
    return others is not None and all(group.get(key) == value for key, value in others.items() for group in groups)


@functools.cache
def options_for_direct_call(cls: type) -> dict[str, Any] | None:
    """Return the options that a direct call of the kernel does not pass on, with the defaults that a group must have.

    Return None if a trial shows that the call fails, or differs in any bit from the class's own fused step.
    """
    trials = _TRIALS.get(traits_of(cls).direct_kernel)
    if not trials:
        return None
    try:
        with on_real_tensors():
            if not all(_agrees(cls, options) for options in trials):
                return None
            defaults = cls([torch.zeros(1)]).defaults
    except Exception:  # the private kernel is gone, or takes other arguments
        return None
    return {key: value for key, value in defaults.items() if key not in _KNOWN.union(*trials)}


def _agrees(cls: type, options: dict[str, Any]) -> bool:
    waves = torch.arange(5 * 2 * 19, dtype=torch.float32).sin().view(5, 2, 19)  # the weights, and four gradients
    ours, theirs = (cls([row.clone() for row in waves[0]], lr=0.1, fused=True, **options) for _ in range(2))
    for number, grads in enumerate(waves[1:]):
        for optimizer in (ours, theirs):
            for param, grad in zip(optimizer.param_groups[0]["params"], grads):
                param.grad = grad / 2**number
            if optimizer is ours and number:  # the class makes the state
                _step_directly(optimizer)
            else:
                unhooked_step(cls)(optimizer)
    return all(map(torch.equal, _all_tensors(ours), _all_tensors(theirs)))


def _step_directly(optimizer: Optimizer) -> None:
    traits, (group,) = traits_of(type(optimizer)), optimizer.param_groups
    entries = [optimizer.state[param] for param in group["params"]]
    columns: Operands = [group["params"], [param.grad for param in group["params"]]]
    columns += [[entry[key] for entry in entries] for key in moment_keys(traits, group)]
    if traits.counts_steps:
        for entry in entries:
            entry["step"] += 1
        columns.append([entries[0]["step"]] * len(entries))  # as `Counters` passes equal counts
    KERNELS[traits.direct_kernel](group, columns)


def _all_tensors(optimizer: Optimizer) -> list[Tensor]:
    params = optimizer.param_groups[0]["params"]
    return [tensor for param in params for tensor in (param, param.grad, *optimizer.state[param].values())]
