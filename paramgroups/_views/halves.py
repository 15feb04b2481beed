"""`precision` for torch's classes that work element by element: finds the tensors that can be stepped flat."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._planning.limits import PLAIN_TYPES, is_dense
from .._runtime.engine import Slice
from .._runtime.groups import LiveGroup, is_stage_key
from .._runtime.inner import InnerOptimizer, moment_keys, new_state
from .._runtime.kernel_check import is_counter, lie_alike
from .._runtime.kernels import may_call_directly, suits_call, update_block
from .._runtime.update import Update
from .._torch import TensorState, foreach_copy_, is_capturing, is_dtensor
from . import precision
from .apart import step_apart, step_targets
from .blocks import Columns, Flat, Piece, block_size, step_in_blocks
from .one_kernel import has_compiler, step_compiled
from .view import View, view_of


class _Kind(NamedTuple):
    """Tensors of one kind can share a block."""

    live: LiveGroup
    precision: str | None
    dtype: torch.dtype
    grad_dtype: torch.dtype
    device: torch.device
    has_state: bool
    suits_fused_kernel: bool


class _Item(NamedTuple):
    view: View
    param: Tensor
    grad: Tensor


def step_halves(update: Update, inner: InnerOptimizer, slices: list[Slice]) -> None:
    """Update the slices of a class that works element by element. What cannot be stepped flat is stepped apart."""
    alike, others = dict[_Kind, list[_Item]](), []
    for group_slice in slices:
        keys, grads = moment_keys(inner.traits, group_slice.live.group), list(group_slice.grads)
        for place, (name, param, grad) in enumerate(zip(group_slice.names, group_slice.params, group_slice.grads)):
            view = None if grad is None else view_of(update.runtime.model.cuts, group_slice.live, name, param)
            if (
                view
                and not view.cut
                and (kind := _kind(update, inner, group_slice.live, keys, _Item(view, param, grad)))
            ):
                alike.setdefault(kind, []).append(_Item(view, param, grad))
                grads[place] = None
        others.append(dataclasses.replace(group_slice, grads=grads))
    elements = sum(precision.local(item.param).numel() for items in alike.values() for item in items)
    for kind, items in alike.items():
        _step_alike(update, inner, kind, items, block_size(kind.device, elements, kind.precision == "master"))
    step_apart(update, inner, others)


def _kind(update: Update, inner: InnerOptimizer, live: LiveGroup, keys: tuple[str, ...], item: _Item) -> _Kind | None:
    """Return None unless the tensor, its gradient and its state are dense, and lie alike in memory."""
    (view, param, grad), entry = item, update.optimizer.state.get(item.param, {})
    moments = [entry[key] for key in keys if key in entry]
    has_state = len(moments) == len(keys) and ("step" in entry or not inner.traits.counts_steps)
    if not has_state and not all(map(is_stage_key, entry)):
        return None
    wide = torch.float32 if view.precision == "master" else torch.bfloat16
    if not all(isinstance(moment, Tensor) and moment.dtype == wide for moment in moments):
        return None
    tensors: list[Any] = [grad, *moments, *(entry[key] for key in (precision.LOW, precision.MASTER) if key in entry)]
    if is_dtensor(param):
        if not all(is_dtensor(other) and other.placements == param.placements for other in tensors):
            return None
        param, tensors = precision.local(param), list(map(precision.local, tensors))
    if not (type(param) in PLAIN_TYPES and is_dense(param) and not param.is_meta):
        return None
    if not all(
        type(other) is Tensor and other.layout == torch.strided and lie_alike(param, other) for other in tensors
    ):
        return None
    suits = has_state and param.device.type in inner.traits.fused_on and is_counter(entry.get("step"), param)
    return _Kind(live, view.precision, param.dtype, grad.dtype, param.device, has_state, suits)


def _step_alike(update: Update, inner: InnerOptimizer, kind: _Kind, items: list[_Item], size: int) -> None:
    group, state = kind.live.group, update.optimizer.state
    keys, wide = moment_keys(inner.traits, group), torch.float32 if kind.precision == "master" else torch.bfloat16
    with torch.no_grad():
        entries = [
            state.get(param, {}) if kind.has_state else {key: torch.empty_like(param, dtype=wide) for key in keys}
            for _, param, _ in items
        ]
        flats = [_flat(update, inner, item, entry, keys) for item, entry in zip(items, entries)]
    if (name := inner.traits.direct_kernel) and _may_call_directly(inner, kind):
        flag = update.found_inf_on(kind.device)
        is_numbers = not isinstance(group["lr"], Tensor)
        if kind.dtype == torch.bfloat16 and is_numbers and has_compiler(kind.device):
            flats = step_compiled(name, group, flats, flag)
        if flats:
            step_in_blocks(flats, functools.partial(update_block, name, group, flag), size)
    else:
        step_in_blocks(flats, functools.partial(_update_by_class, update, inner, kind), size)
    for (view, param, _), entry in zip(items, entries):
        if not kind.has_state:  # only now, so that an error leaves no half-filled moments
            state[param].update(entry)
        if view.stores_draws and not kind.has_state:
            for key in keys:
                precision.note_narrow(state[param], key)
    torch.autograd.graph.increment_version([item.param for item in items])


def _flat(update: Update, inner: InnerOptimizer, item: _Item, entry: TensorState, keys: tuple[str, ...]) -> Flat:
    (view, param, grad), state, rest = item, update.optimizer.state, None
    count: precision.Count | None = (
        precision.count_in(entry) if "step" in entry else 0 if inner.traits.counts_steps else None
    )
    if view.precision == "master":
        rest = _flattened(precision.rest_of(param, state[param]))
    elif view.stores_draws:
        count = state[param].get(precision.DRAWS, 0)
        state[param][precision.DRAWS] = count + 1
    return Flat(
        weight=_flattened(param),
        grad=_flattened(grad),
        moments=[_flattened(entry[key]) for key in keys],
        rest=rest,
        factor=update.deferred_factors.get(id(grad)),
        entry=entry,
        seed=precision.seed_of(view.name),
        count=update.count - 1 if count is None else count,
    )


def _flattened(tensor: Tensor) -> Tensor:
    """Return a dense tensor's elements in the order of the memory."""
    local = precision.local(tensor)
    return local.as_strided((local.numel(),), (1,)).detach()


def _may_call_directly(inner: InnerOptimizer, kind: _Kind) -> bool:
    if not kind.suits_fused_kernel or kind.live.kernel_in_use != "fused":
        return False
    if is_capturing():  # the class checks whether it may be captured
        return False
    return may_call_directly(inner.cls, [kind.live.group]) and suits_call(kind.live.group, kind.device)


def _update_by_class(update: Update, inner: InnerOptimizer, kind: _Kind, block: list[Piece], columns: Columns) -> None:
    """Have the class step the pieces as tensors of their own. That of a tensor's last piece advances its counts."""
    keys, state = moment_keys(inner.traits, kind.live.group), new_state()
    for piece, weight, grad, *moments in zip(block, *columns):
        weight.grad = grad
        if kind.has_state:
            counts = {
                key: value for key, value in piece.flat.entry.items() if key not in keys and not is_stage_key(key)
            }
            state[weight] = {**(counts if piece.is_last else _copies(counts)), **dict(zip(keys, moments))}
    step_targets(update, inner, {kind.live: columns[0]}, state)
    made, places = [], []
    for piece, weight, _, *moments in zip(block, *columns):
        entry, weight.grad = state.get(weight, {}), None
        for key, moment in zip(keys, moments):
            if entry[key] is not moment:
                made.append(entry[key])
                places.append(moment)
        if piece.is_last:
            piece.flat.entry.update({key: value for key, value in entry.items() if key not in keys})
    if made:
        foreach_copy_(places, made)


def _copies(counts: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in counts.items()}
