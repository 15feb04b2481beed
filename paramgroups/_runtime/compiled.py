"""The backend under `torch.compile(optimizer.step)`, which must not compile anew as the schedule moves."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import some, warn
from .._torch import never_compiled, not_traced, unhooked_step
from .._views.one_kernel import has_compiler
from .._views.view import has_views
from .accumulation import is_accumulating
from .class_step import Apply, class_at_work, slices_by_inner
from .engine import Need, Slice
from .groups import LiveGroup
from .inner import InnerOptimizer, complete_state
from .runtime import Runtime
from .update import Update


class _LastStep:
    active_groups = -1
    has_warned = False


@never_compiled
def suits_compiler(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Return whether the compiler should see the next update."""
    scheduling = runtime.live_scheduling()
    # torch branches on weight decay and momentum, so each of their values would need a graph of its own.
    if scheduling and scheduling.schedules.moves_more_than_lr:
        return False
    if Need.MODEL_TENSORS in runtime.engine.lacks:  # each call would be for other tensors
        return False
    if is_accumulating(*runtime.table.infos):
        return False
    if runtime.options.get("in_backward"):
        return False
    if formed := [info for info in runtime.table.infos if has_views(runtime.model.cuts, info)]:
        _warn_once(runtime, formed)
        return False
    if any(inner.traits.needs_closure for inner in runtime.inner_optimizers.values()):
        return False
    # A step that creates state would be compiled just for itself.
    runtime.do_deferred()
    infos = runtime.table.sync_tensors(optimizer.param_groups)
    active = [info for info in infos if not info.is_frozen_at(runtime.clock.step_in_force)]
    last = runtime.instance_of(_LastStep)
    is_first, last.active_groups = len(active) != last.active_groups, len(active)
    return not is_first or all(optimizer.state.get(param) for info in active for param in info.group["params"])


def _warn_once(runtime: Runtime, formed: list[LiveGroup]) -> None:
    """Say that the step is not compiled, unless it has a compiled kernel of our own."""
    last = runtime.instance_of(_LastStep)
    if last.has_warned:
        return
    last.has_warned = True

    def has_kernel(info: LiveGroup) -> bool:
        params, is_fused = info.group["params"], info.kernel_in_use == "fused"
        is_plain = runtime.model.cuts.keys().isdisjoint(info.names) and all(p.dtype != torch.float16 for p in params)
        is_direct = runtime.inner_optimizers[info.optimizer].traits.direct_kernel and not isinstance(
            info.group["lr"], Tensor
        )
        return bool(is_fused and is_plain and is_direct and has_compiler(params[0].device))

    if names := [info.name for info in formed if not has_kernel(info)]:
        warn(
            f"torch.compile leaves this step as it is, since {some(names)} have half-precision weights, rows or "
            "pieces. Call optimizer.step itself. To compile it, set precision to false, which loses small updates, and "
            "remove rows, split and as_matrices."
        )


def prepare(update: Update, slices: list[Slice]) -> Apply:
    calls = [(unhooked_step(inner.cls), inner, own) for inner, own in slices_by_inner(update.runtime, slices).items()]
    return functools.partial(_apply, update, calls)


@not_traced
def _apply(update: Update, calls: list[tuple[Any, InnerOptimizer, list[Slice]]]) -> None:
    for step, inner, slices in calls:
        view, instance = _open(update, inner, slices)
        try:
            step(instance)
        finally:
            _close(view)


@never_compiled
def _open(update: Update, inner: InnerOptimizer, slices: list[Slice]) -> tuple[ExitStack, Any]:
    if inner.traits.is_torch:
        _fit_groups(update, inner)
    view = ExitStack()
    return view, view.enter_context(class_at_work(update, inner, slices))


@never_compiled
def _close(view: ExitStack) -> None:
    view.close()


def _fit_groups(update: Update, inner: InnerOptimizer) -> None:
    """Change the groups of one of torch's classes, for good, so that its step compiles once."""
    table = update.runtime.table
    for info in update.runtime.by_inner(update.infos)[inner]:
        group = info.group
        complete_state(inner.traits, group, update.optimizer.state)
        if not isinstance(group["lr"], Tensor):  # a float would be a constant of the graph
            table.hold_lr_as_tensor(info, torch.tensor(group["lr"], dtype=torch.float64, device="cpu"))
        if group.get("foreach") and not inner.traits.foreach_takes_tensor_lr:
            table.set_unwatched(info, "foreach", None)
