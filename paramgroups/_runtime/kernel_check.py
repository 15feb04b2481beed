"""Checks, on every step, that each parameter, its gradient and its state suit the kernel of their group.

The fused kernels pair elements by their place in memory and check nothing, so a mismatch gives wrong updates or kills
the process. A verdict depends only on the tensors' types, dtypes, devices, shapes and strides. So each step fetches
all tensors afresh, and reuses the last verdicts only if all of those are as they were.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, repeat
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._config.classes import Traits
from .._planning.kernels import PLAIN_TYPES, can_fuse
from .._torch import is_dtensor, is_tested_version, layout_test
from .gradients import Gradients
from .members import State

_ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")  # in the place of state that a tensor lacks
_NO_ENTRY: dict[str, Any] = {}


class Verdict(NamedTuple):
    """Tensors of one group with equal verdicts can go to a kernel together."""

    fault: str | None = None  # no kernel can take it
    fused: bool = False  # it suits the fused kernel
    foreach: bool = False
    has_state: bool = False
    device: Any = None
    dtype: Any = None
    mesh: Any = None  # of a DTensor


class Batch(NamedTuple):
    """Tensors of one group that have a gradient and the same verdict."""

    gathered: Gradients
    verdict: Verdict
    columns: list[list[Tensor]]  # the parameters, the gradients, and the state under each key


class _Memory(NamedTuple):
    sizes: list[int]
    is_unchanged: Callable[..., bool]
    parts: list[list[tuple[Verdict, slice | list[int]]]]  # for each group: verdicts, with the tensors' positions


def check(
    traits: Traits, gathered: list[Gradients], keys: tuple[str, ...], state: State, cache: dict[Any, Any]
) -> list[Batch]:
    """`keys` are those of the state that these groups use. Raises, by name, for a tensor that cannot be updated."""
    params = list(chain.from_iterable([own.params for own in gathered]))
    grads = list(chain.from_iterable([own.grads for own in gathered]))
    busy = list(map(is_not, grads, repeat(None)))
    if not (all_busy := all(busy)):
        # An idle tensor stands in for its own gradient, so that the verdicts hold whichever tensors are idle.
        grads = [param.detach() if grad is None else grad for param, grad in zip(params, grads)]
    entries = list(map(state.get, params, repeat(_NO_ENTRY)))
    columns = [params, grads, *[list(map(dict.get, entries, repeat(key), repeat(_ABSENT))) for key in keys]]

    sizes, tensors = [len(own.params) for own in gathered], list(chain.from_iterable(columns))
    memory: _Memory | None = cache.get(keys)
    if memory and memory.sizes == sizes and memory.is_unchanged(*tensors):
        parts = memory.parts
    else:
        parts = _partition([_judge(traits, keys, *own) for own in zip(*columns)], sizes)
        is_plain = set(map(type, tensors)) <= PLAIN_TYPES and all(t.layout == torch.strided for t in tensors)
        cache[keys] = _Memory(sizes, layout_test(tensors), parts) if is_plain and is_tested_version() else None

    batches = []
    for own, found in zip(gathered, parts):
        for verdict, where in found:
            if all_busy and type(where) is slice:
                chosen = [column[where] for column in columns]
            else:
                positions = [at for at in (range(len(busy))[where] if type(where) is slice else where) if busy[at]]
                chosen = [list(map(column.__getitem__, positions)) for column in columns]
            if chosen[0]:
                if verdict.fault:
                    name = next(name for name, param in zip(own.record.names, own.params) if param is chosen[0][0])
                    raise RuntimeError(f"{name} {verdict.fault} Nothing was updated.")
                batches.append(Batch(own, verdict, chosen))
    return batches


def _partition(verdicts: list[Verdict], sizes: list[int]) -> list[list[tuple[Verdict, slice | list[int]]]]:
    parts: list[list[tuple[Verdict, slice | list[int]]]] = []
    start = 0
    for size in sizes:
        alike: dict[Verdict, list[int]] = {}
        for position in range(start, start + size):
            alike.setdefault(verdicts[position], []).append(position)
        parts.append(
            [(verdict, slice(start, start + size) if len(alike) == 1 else own) for verdict, own in alike.items()]
        )
        start += size
    return parts


def _judge(traits: Traits, keys: tuple[str, ...], param: Any, grad: Any, *state: Any) -> Verdict:
    present = {key: value for key, value in zip(keys, state) if value is not _ABSENT and value is not None}
    if not all(isinstance(value, Tensor) for value in present.values()):
        return Verdict()
    is_whole = len(present) in (0, len(keys))
    step = present.pop("step", None)
    others = [grad, *present.values()]
    if fault := _fault(traits, param, grad, present):
        return Verdict(fault)
    kind = {"has_state": bool(present) or not keys, "device": param.device, "dtype": param.dtype}
    foreach = is_whole and all(t.dtype == param.dtype and t.layout == torch.strided for t in others)
    fused = foreach and can_fuse(traits, param) and not param.is_meta and _is_counter(step, param)
    if is_dtensor(param):
        fused = fused and all(is_dtensor(t) and t.placements == param.placements for t in others)
        fused = fused and all(_lie_alike(param.to_local(), t.to_local()) for t in others)
        return Verdict(None, fused and can_fuse(traits, param.to_local()), foreach, **kind, mesh=param.device_mesh)
    return Verdict(None, fused and all(_lie_alike(param, other) for other in others), foreach, **kind)


def _fault(traits: Traits, param: Tensor, grad: Tensor, moments: dict[str, Tensor]) -> str | None:
    remedy = "After such a change of the model, call factory.refresh."
    for moment in moments.values():
        if moment.shape != param.shape:
            return f"has the shape {tuple(param.shape)}, but its state is for {tuple(moment.shape)}. {remedy}"
        if moment.device != param.device:
            return f"is on {param.device}, but its state is on {moment.device}. {remedy}"
        if traits.needs_gradients_dtype and moment.dtype != grad.dtype and param.ndim:
            remedy = remedy if grad.dtype == param.dtype else "Leave its grad_dtype at its own dtype."
            return f"has a gradient of {grad.dtype}, but state of {moment.dtype}. {remedy}"
    if grad.shape != param.shape:
        return f"has the shape {tuple(param.shape)}, but its gradient has {tuple(grad.shape)}. Clear the old gradient."
    return None


def _is_counter(step: Tensor | None, param: Tensor) -> bool:
    if step is None:
        return True
    return type(step) is Tensor and (step.dtype, step.device, step.numel()) == (torch.float32, param.device, 1)


def _lie_alike(param: Tensor, other: Tensor) -> bool:
    """Whether equal places in memory hold elements of equal index."""
    if type(other) not in PLAIN_TYPES or other.device != param.device or other.shape != param.shape:
        return False
    ours, theirs = param.stride(), other.stride()
    return ours == theirs or all(size == 1 or a == b for size, a, b in zip(param.shape, ours, theirs))
