"""Calls torch's fused kernels directly, and finds out once whether that is right on this version of torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._classes.traits import traits_of
from ..._torch import foreach_add_, fused_kernel, on_real_tensors, unhooked_step
from ..children import moment_keys
from ..values import TorchGroup
from .blocks import Piece

# The parameters, the gradients, each moment, and for Adam the step counts, which have been advanced.
Columns = list[Sequence[Tensor]]


def _adam(group: TorchGroup, columns: Columns, found_inf: Tensor | None = None) -> None:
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


def _sgd(group: TorchGroup, columns: Columns, found_inf: Tensor | None = None) -> None:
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


def _step_directly(optimizer: Any) -> None:
    traits, (group,) = traits_of(type(optimizer)), optimizer.param_groups
    entries = [optimizer.state[param] for param in group["params"]]
    columns: Columns = [group["params"], [param.grad for param in group["params"]]]
    columns += [[entry[key] for entry in entries] for key in moment_keys(traits, group)]
    if traits.counts_steps:
        for entry in entries:
            entry["step"] += 1
        columns.append([entries[0]["step"]] * len(entries))  # as `Counters` passes equal counts
    KERNELS[traits.direct_kernel](group, columns)


def _all_tensors(optimizer: Any) -> list[Tensor]:
    params = optimizer.param_groups[0]["params"]
    return [tensor for param in params for tensor in (param, param.grad, *optimizer.state[param].values())]
