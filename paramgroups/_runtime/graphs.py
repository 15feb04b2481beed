"""Steps that are traced once and then replayed: under `torch.compile`, and in a CUDA graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.schedules import schedule_key
from .._errors import some, warn
from .._torch import State, never_compiled, not_traced, unhooked_step
from .._views.one_kernel import has_compiler
from .._views.view import has_views
from .accumulation import is_accumulating
from .class_step import Apply, class_at_work, slices_by_inner
from .engine import Need, Slice
from .groups import LiveGroup, get_value
from .inner import InnerOptimizer, complete_state, moment_keys
from .runtime import Runtime
from .stages import ActiveStages
from .update import Update

# The backend under `torch.compile(optimizer.step)`, which must not compile anew as the schedule moves.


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
    if is_accumulating(*runtime.table.live_groups):
        return False
    if runtime.options.get("in_backward"):
        return False
    if viewed := [live for live in runtime.table.live_groups if has_views(runtime.model.cuts, live)]:
        _warn_once(runtime, viewed)
        return False
    if any(inner.traits.needs_closure for inner in runtime.inner_optimizers.values()):
        return False
    # A step that creates state would be compiled just for itself.
    runtime.do_deferred()
    live_groups = runtime.table.sync_tensors(optimizer.param_groups)
    active = [live for live in live_groups if not live.is_frozen_at(runtime.clock.step_in_force)]
    last = runtime.instance_of(_LastStep)
    is_first, last.active_groups = len(active) != last.active_groups, len(active)
    return not is_first or all(optimizer.state.get(param) for live in active for param in live.group["params"])


def _warn_once(runtime: Runtime, viewed: list[LiveGroup]) -> None:
    """Say that the step is not compiled, unless it has a compiled kernel of our own."""
    last = runtime.instance_of(_LastStep)
    if last.has_warned:
        return
    last.has_warned = True

    def has_kernel(live: LiveGroup) -> bool:
        params, is_fused = live.group["params"], live.kernel_in_use == "fused"
        is_plain = runtime.model.cuts.keys().isdisjoint(live.names) and all(p.dtype != torch.float16 for p in params)
        is_direct = runtime.inner_optimizers[live.optimizer].traits.direct_kernel and not isinstance(
            live.group["lr"], Tensor
        )
        return bool(is_fused and is_plain and is_direct and has_compiler(params[0].device))

    if names := [live.name for live in viewed if not has_kernel(live)]:
        warn(
            f"torch.compile leaves this step as it is, since {some(names)} have half-precision weights, rows or "
            "pieces. Call optimizer.step itself. To compile it, set precision to false, which loses small updates, and "
            "remove rows, split and as_matrices."
        )


def prepare_compiled(update: Update, slices: list[Slice]) -> Apply:
    calls = [
        (unhooked_step(inner.cls), inner, class_slices)
        for inner, class_slices in slices_by_inner(update.runtime, slices).items()
    ]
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
    for live in update.runtime.by_inner(update.live_groups)[inner]:
        group = live.group
        complete_state(inner.traits, group, update.optimizer.state)
        if not isinstance(group["lr"], Tensor):  # a float would be a constant of the graph
            table.hold_lr_as_tensor(live, torch.tensor(group["lr"], dtype=torch.float64, device="cpu"))
        if group.get("foreach") and not inner.traits.foreach_takes_tensor_lr:
            table.set_unwatched(live, "foreach", None)


# CUDA graphs. A replay runs no Python, so all that changes from step to step must be a tensor on the device.


class DeviceRates:
    """Gives each `capturable` group its lr as a tensor on its device."""

    def __init__(self) -> None:
        self._made: dict[int, Tensor] = {}
        self._done_for: object = None

    def put_on_device(self, runtime: Runtime) -> None:
        key = runtime.table.version, runtime.clock.updates > 0  # the model may move between the build and a step
        if key == self._done_for and runtime.clock.updates:
            return
        self._done_for = key
        for live in runtime.table.live_groups:
            group = live.group
            if not (group.get("capturable") and group["params"] and not isinstance(group.get("lr"), Tensor)):
                continue
            device = group["params"][0].device
            if runtime.inner_optimizers[live.optimizer].traits.is_torch and device.type not in ("cpu", "meta"):
                lr = torch.full((), group["lr"], dtype=torch.float32, device=device)
                self._made[id(lr)] = lr
                runtime.table.hold_lr_as_tensor(live, lr)

    def as_configured(self, lr: Tensor) -> Tensor | float:
        """Return a number for a tensor that we have made. A distributed load needs the type that was saved."""
        return lr.item() if id(lr) in self._made else lr


def check_capture(runtime: Runtime, live_groups: list[LiveGroup], state: State) -> None:
    """Raise if a replay of this step would not do what the config says."""
    reasons = [
        stage.why_not_captured(live_groups, runtime.clock.step_in_force)
        for stage in runtime.instance_of(ActiveStages).stages_for(runtime, has_halves=True)
    ]
    reasons = list(filter(None, [*reasons, *_fixed_values(runtime, live_groups)])) or [
        *_missing_state(runtime, live_groups, state)
    ]
    if reasons:
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise RuntimeError(f"This step cannot be captured in a CUDA graph, and nothing was updated:{lines}")


def _fixed_values(runtime: Runtime, live_groups: list[LiveGroup]) -> Iterator[str]:
    """Yield a line for each kind of value that has a schedule, and that the graph would keep as it is now."""
    scheduling, fixed = runtime.live_scheduling(), dict[str, list[str]]()
    for live in live_groups:
        if scheduling:
            for what in scheduling.schedules.of(live).tracks:
                value = get_value(live.group, what)
                moves = what != "lr" or live.configured["schedule"]  # else it is only held at 0 by `frozen_until`
                if moves and (not isinstance(value, Tensor) or value.is_cpu):
                    fixed.setdefault(what, []).append(live.name)
    for what, names in fixed.items():
        remedy = "Remove that schedule, or step outside the graph."
        if what == "lr":
            remedy = "Set capturable: true in the optimizer's block. For SGD, give lr as a tensor on the device."
        yield f"{schedule_key(what)}: every replay would use the present {what} of {some(names)}. {remedy}"


def _missing_state(runtime: Runtime, live_groups: list[LiveGroup], state: State) -> Iterator[str]:
    names = []
    for live in live_groups:
        traits = runtime.inner_optimizers[live.optimizer].traits
        if traits.is_torch and (traits.counts_steps or moment_keys(traits, live.group)):
            pairs = zip(live.names, live.group["params"])
            names += [name for name, param in pairs if param.grad is not None and not state.get(param)]
    if names:
        yield f"every replay would create the state of {some(names)} anew. Take a step before the capture."
