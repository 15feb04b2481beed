"""`update_every`: a group is updated in each n-th step, on the mean of the gradients since its last update."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._config.settings import Group
from .._torch import TensorState
from .._views.view import CUT, precision_in
from .clipping import forget_norms
from .engine import Need, Slice
from .groups import LiveGroup, entry_key
from .table import GroupTable
from .update import Stage, Update

CALLS = "gathered_steps"  # a key of the group: the steps since its last update
SUM, COUNT = entry_key("update_every", "sum"), entry_key("update_every", "count")  # of a tensor's gradients in those
_SHARED = "gradients that other parts need"


class Accumulation(Stage):
    key = "update_every"
    needs = (Need.LATER_UPDATE,)

    def select(self, update: Update) -> None:
        slices, update.slices, update.waiting = update.slices, [], []
        for group_slice in slices:
            every = group_slice.live.configured.get(self.key)
            if not every:
                update.slices.append(group_slice)
            elif group_slice.live.group.get(CALLS, 0) + 1 < every:
                update.waiting.append(group_slice)
            else:
                update.slices.append(_with_all_gradients(update, group_slice))

    @torch.no_grad()
    def before(self, update: Update) -> None:
        table = update.runtime.table
        for group_slice in update.waiting:
            _gather(update, group_slice)
            table.add_keys(group_slice.live, {CALLS: group_slice.live.group.get(CALLS, 0) + 1})
        for group_slice in update.slices:
            if group_slice.live.configured.get(self.key):
                _take_mean(update, group_slice, group_slice.live.group.get(CALLS, 0) + 1)
                table.add_keys(group_slice.live, {CALLS: 0})
        forget_norms(update)  # in every step, so that all stages of a pipeline measure equally often

    @torch.no_grad()
    def after(self, update: Update) -> None:
        for grad, before in update.notes.pop(_SHARED, ()):
            grad.copy_(before)


def first_state(like: Tensor) -> dict[str, Any]:
    """Return an empty sum for gradients like this one. It is at least float32, or its last terms would be lost."""
    return {SUM: torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32)), COUNT: 0}


def _with_all_gradients(update: Update, group_slice: Slice) -> Slice:
    """Give a gradient of zeros to the tensors that have none now, but have had one since the last update."""
    grads = list(group_slice.grads)
    for place, param in enumerate(group_slice.params):
        entry = update.optimizer.state.get(param, {})
        if grads[place] is None and entry.get(COUNT):
            grads[place] = torch.zeros_like(entry[SUM], dtype=getattr(param, "grad_dtype", None) or param.dtype)
            if grads[place].shape == param.shape and type(grads[place]) is type(param.detach()):
                param.grad = grads[place]
            if precision_in(group_slice.live, param):
                update.deferred_factors[id(grads[place])] = None
    return dataclasses.replace(group_slice, grads=grads)


def _gather(update: Update, group_slice: Slice) -> None:
    cuts = update.runtime.model.cuts
    for name, param, grad in zip(group_slice.names, group_slice.params, group_slice.grads):
        if grad is None:
            continue
        entry = update.optimizer.state[param]
        if SUM not in entry:
            entry.update(first_state(grad), **({CUT: cuts[name].text} if name in cuts else {}))
        entry[SUM].add_(update.true_gradient(grad))
        entry[COUNT] += 1


def _take_mean(update: Update, group_slice: Slice, calls: int) -> None:
    for place, (param, grad) in enumerate(zip(group_slice.params, group_slice.grads)):
        if grad is None:
            continue
        entry = update.optimizer.state[param]
        if SUM not in entry:
            entry.update(first_state(grad))
        mean = entry[SUM].add_(update.true_gradient(grad)).div_(calls)
        if id(grad) in update.deferred_factors:  # the class gets it in float32, so it need not be rounded
            del update.deferred_factors[id(grad)]
            group_slice.grads[place] = mean.clone()
        else:
            if (
                group_slice.names[place] in update.runtime.model.in_several_parts
            ):  # the next part needs this step's gradient
                update.notes.setdefault(_SHARED, []).append((grad, grad.clone()))
            grad.copy_(mean)
        entry[SUM].zero_()
        entry[COUNT] = 0


def has_gathered(entry: TensorState) -> bool:
    return bool(entry.get(COUNT))


def is_accumulating(*live_groups: LiveGroup) -> bool:
    return any(live.configured.get(Accumulation.key) for live in live_groups)


def first_group_values(settings: Group) -> dict[str, int]:
    """Return what a new torch group needs beside its class's own keys."""
    return {CALLS: 0} if settings.update_every else {}


def join_the_count(table: GroupTable, new: Iterable[LiveGroup], before: Iterable[LiveGroup]) -> None:
    """Have each new torch group update in the same steps as the others of its group."""
    calls = {(live.owner, live.configured.get(Accumulation.key)): live.group.get(CALLS) for live in before}
    for live in new:
        if count := calls.get((live.owner, live.configured.get(Accumulation.key))):
            table.add_keys(live, {CALLS: count})
