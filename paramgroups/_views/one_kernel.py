"""Adam, AdamW and SGD on a bfloat16 tensor as one compiled kernel, which reads and writes each value once.

Each variant is tried against `blocks` at its first use. One that differs, or does not compile, is not used.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import LOGGER
from .._runtime.kernels import advance, update_block
from .._torch import TorchGroup
from . import precision
from .blocks import Flat, step_in_blocks

SMALLEST = 2**16  # elements. Smaller tensors are not worth a launch of their own.
TRIAL_SIZE = precision.PERIOD + 4_099  # across the end of a period, and ragged


class Variant(NamedTuple):
    """All on which the kernel's code depends."""

    kind: str  # "adam" or "sgd"
    switches: tuple[tuple[str, bool], ...]  # the options that are not numbers
    moments: int
    has_masters: bool
    grad_dtype: torch.dtype
    has_factor: bool
    may_skip: bool
    counts_on_device: bool
    device: torch.device


KERNELS: dict[Variant, Any] = {}  # None for those that have failed


@functools.cache
def has_compiler(device: torch.device) -> bool:
    """On the CPU the compiled kernel is no faster than the blocks."""
    return device.type in ("cuda", "xpu") and importlib.util.find_spec("triton") is not None


def step_compiled(kind: str, group: TorchGroup, flats: list[Flat], found_inf: Tensor | None) -> list[Flat]:
    """Update the large ones of these tensors, which are alike and have state. Return the others."""
    left, done, numbers = list[Flat](), list[Flat](), None
    for flat in flats:
        variant = _variant(kind, group, flat, found_inf) if flat.weight.numel() >= SMALLEST else None
        if variant and variant not in KERNELS:
            KERNELS[variant] = _checked_kernel(variant)
        if variant and KERNELS[variant]:
            numbers = _numbers(kind, group, variant.device) if numbers is None else numbers
            (done if _has_run(variant, flat, numbers, found_inf) else left).append(flat)
        else:
            left.append(flat)
    _count(kind, done, found_inf)
    return left


def _has_run(variant: Variant, flat: Flat, numbers: Tensor, found_inf: Tensor | None) -> bool:
    try:
        _call(KERNELS[variant], flat, numbers, found_inf)
    except Exception as error:  # it had to be compiled anew for this tensor, and so nothing was changed
        LOGGER.info("The kernel for half precision does not compile for a tensor, so it is not used: %s", error)
        KERNELS[variant] = None
    return KERNELS[variant] is not None


def _variant(kind: str, group: TorchGroup, flat: Flat, found_inf: Tensor | None) -> Variant:
    switches = tuple((key, bool(group.get(key))) for key in ("maximize", "nesterov", "decoupled_weight_decay"))
    has = (flat.rest is not None, flat.grad.dtype, flat.factor is not None, found_inf is not None)
    return Variant(kind, switches, len(flat.moments), *has, isinstance(flat.count, Tensor), flat.weight.device)


def _numbers(kind: str, group: TorchGroup, device: torch.device) -> Tensor:
    """Return the options as a tensor, so that no schedule compiles anew."""
    numbers = [group["lr"], group["weight_decay"], 1 - group["lr"] * group["weight_decay"]]
    if kind == "sgd":
        numbers += [group["momentum"], 1 - group["dampening"]]
    else:
        numbers += [group["eps"], *(1 - beta for beta in group["betas"])]
        numbers += [math.log(beta) if beta else -math.inf for beta in group["betas"]]
    return torch.tensor(numbers, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


@torch.no_grad()
def _call(kernel: Callable[..., None], flat: Flat, numbers: Tensor, found_inf: Tensor | None) -> None:
    on_host = 0 if isinstance(flat.count, Tensor) else flat.count
    seed = (flat.seed + (on_host + 1) * precision.PER_COUNT) % precision.PERIOD
    seed += precision.PERIOD  # 0 and 1 would compile anew
    factor = None if flat.factor is None else flat.factor.to(numbers.device, torch.float32)
    kernel(flat.weight, flat.grad, flat.moments, flat.rest, flat.entry.get("step"), numbers, factor, found_inf, seed)


def _count(kind: str, flats: list[Flat], found_inf: Tensor | None) -> None:
    if kind == "adam" and flats:
        advance([flat.entry["step"] for flat in flats], found_inf)


# The kernel


def _kernel(
    variant: Variant,
    weight: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    low: Tensor | None,
    step: Any,
    numbers: Tensor,
    factor: Tensor | None,
    found_inf: Tensor | None,
    seed: int,
) -> None:
    switches, value = dict(variant.switches), weight.float()
    if low is not None:
        steps = torch.where(value == 0, 0, low.int())
        value = (value.view(torch.int32) + steps + (steps == precision.TIE)).view(torch.float32)
    grad = grad.float() if factor is None else grad.float() * factor
    before = [value, *(moment.float() for moment in moments)]
    rule = _adam if variant.kind == "adam" else _sgd
    after = rule(switches, numbers, step, -grad if switches["maximize"] else grad, *before)
    if found_inf is not None:
        after = [torch.where(found_inf == 1, old, new) for old, new in zip(before, after)]

    if low is not None:
        bits = _bits(after[0])
        # By hand, since the compiler drops a cast to bfloat16 and back.
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        weight.copy_(rounded.view(torch.float32))
        low.copy_((bits - rounded) - (bits - rounded >= precision.TIE).int())
        for moment, new in zip(moments, after[1:]):
            moment.copy_(new)
        return
    places = torch.arange(weight.numel(), device=weight.device)
    # A shift, since Inductor splits its loop at a division, and then leaves out the last elements.
    places = places + (places >> (precision.PERIOD.bit_length() - 1)) * precision.PER_PERIOD + seed
    if variant.counts_on_device:
        places = places + step.long() * precision.PER_COUNT
    for column, (narrow, new) in enumerate(zip([weight, *moments], after)):
        bits = _bits(new) + precision.draws_at(places + column * precision.PER_COLUMN)
        narrow.copy_((bits & -0x10000).view(torch.float32))


def _bits(value: Tensor) -> Tensor:
    return torch.where(value.isnan(), 0x7FC00000, value.view(torch.int32))


def _adam(
    switches: dict[str, bool], numbers: Tensor, step: Tensor, grad: Tensor, value: Tensor, *moments: Tensor
) -> list[Tensor]:
    lr, decay, shrink, eps, share1, share2, log_beta1, log_beta2 = numbers.unbind()
    if switches["decoupled_weight_decay"]:
        value = value * shrink
    else:
        grad = grad + decay * value
    average = moments[0] + share1 * (grad - moments[0])
    squares = [(1 - share2) * moments[1] + share2 * grad * grad]
    squares += [torch.maximum(highest, squares[0]) for highest in moments[2:]]
    first, second = (-torch.expm1((step + 1) * log_beta) for log_beta in (log_beta1, log_beta2))
    return [value - lr / first * average / (squares[-1].sqrt() / second.sqrt() + eps), average, *squares]


def _sgd(
    switches: dict[str, bool], numbers: Tensor, step: None, grad: Tensor, value: Tensor, *moments: Tensor
) -> list[Tensor]:
    lr, decay, _, momentum, undamped = numbers.unbind()
    grad = grad + decay * value
    buffers = [momentum * buffer + undamped * grad for buffer in moments]
    if buffers:
        grad = grad + momentum * buffers[0] if switches["nesterov"] else buffers[0]
    return [value - lr * grad, *buffers]


# The trial


def _checked_kernel(variant: Variant) -> Callable[..., None] | None:
    """Return the compiled kernel, or None if it fails or differs from the blocks."""
    # A copy of the code, because torch compiles one function only a few times.
    copied = types.FunctionType(_kernel.__code__.replace(), _kernel.__globals__, _kernel.__name__)
    try:
        if not torch.compile(_is_compiled, backend="eager")():  # uncompiled, it would need far more memory
            return None
        kernel = functools.partial(torch.compile(copied, fullgraph=True, dynamic=True), variant)
        if _agrees(kernel, variant):
            return kernel
        LOGGER.info("The compiled kernel for half precision gives other numbers here, so it is not used.")
    except Exception as error:  # whatever the compiler lacks, the blocks do without
        LOGGER.info("The kernel for half precision does not compile here, so it is not used: %s", error)
    return None


def _is_compiled() -> bool:
    return torch.compiler.is_compiling()


def _agrees(kernel: Callable[..., None], variant: Variant) -> bool:
    group = {"lr": 0.01, "weight_decay": 0.3, "eps": 0.01, "betas": (0.8, 0.7), **dict(variant.switches)}
    group |= {"momentum": 0.8 * bool(variant.moments), "dampening": 0.0 if group["nesterov"] else 0.3}
    ours, theirs = _for_trial(variant), _for_trial(variant)
    for skips in (0.0, 1.0, 0.0) if variant.may_skip else (None, None):
        flag = None if skips is None else torch.full((), skips, dtype=torch.float32, device=variant.device)
        _call(kernel, ours, _numbers(variant.kind, group, variant.device), flag)
        _count(variant.kind, [ours], flag)
        step_in_blocks([theirs], functools.partial(update_block, variant.kind, group, flag), precision.PERIOD)
    pairs = list(zip([ours.weight, *ours.moments], [theirs.weight, *theirs.moments]))
    # The last bit of a float32 may differ, and now and then that tips a weight into its neighbour.
    shares = [torch.isclose(one.float(), other.float(), rtol=1e-4, atol=1e-6).float().mean() for one, other in pairs]
    if ours.rest is not None and theirs.rest is not None:
        shares.append(((ours.rest.int() - theirs.rest.int()).abs() < 64).float().mean())
    is_near = all(torch.allclose(one.float(), other.float(), rtol=0.03, atol=0.03) for one, other in pairs)
    return is_near and float(torch.stack(shares).min()) > 0.98


def _for_trial(variant: Variant) -> Flat:
    size, device = TRIAL_SIZE, variant.device
    places = torch.arange(size, dtype=torch.float32, device=device)
    wide = torch.float32 if variant.has_masters else torch.bfloat16
    step = torch.full((), 3, dtype=torch.float32, device=device)
    flat = Flat(
        weight=places.sin().bfloat16(),
        grad=(places * 0.7).cos().to(variant.grad_dtype),
        moments=[(places * (1.3 + index)).sin().square().to(wide) for index in range(variant.moments)],
        rest=(places.cos() * 30_000).short() if variant.has_masters else None,
        factor=torch.full((), 0.6, dtype=torch.float32, device=device) if variant.has_factor else None,
        entry={"step": step} if variant.kind == "adam" else {},
        seed=12_345,
    )
    return dataclasses.replace(flat, count=step if variant.counts_on_device else 3)
