"""Every step goes through `run`. Its callers differ in the update and the backend that they give it.

`run` selects the tensors, lets the backend check them, runs each stage's `before` (such as clipping), updates the
tensors, and runs each stage's `after`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch import is_capturing, never_compiled, not_traced
from .._views.apart import step_apart
from .._views.halves import step_halves
from .._views.showing import APART, stepping_of
from .._views.view import has_halves, has_views
from . import class_step
from .accumulation import is_accumulating
from .class_step import Apply, Backend, evaluate, slices_by_inner, step_class
from .engine import Slice
from .graphs import DeviceRates, check_capture, prepare_compiled
from .groups import LiveGroup
from .inner import InnerOptimizer
from .kernels import KernelStep, scaler_is_on_device
from .resuming import catch_up
from .runtime import Runtime
from .scheduler import ScheduleWatch
from .stages import ActiveStages, with_scaler
from .untrained import Untrained
from .update import Update

Closure = Callable[[], Any]
_GROUP, _PARAMS = attrgetter("group"), itemgetter("params")


@not_traced  # so that the compiler sees the class's step, and none of our counters
def run(update: Update, backend: Backend) -> object:
    """Take one update through the stages and the backend, and return what the backend does."""
    apply = _prepare(update, backend)
    result = None if update.skipped else apply()
    _finish(update)
    return result


@never_compiled
def _prepare(update: Update, backend: Backend) -> Apply:
    # The backend checks its tensors first, so that an error leaves the gradients as they were.
    apply = backend(update, update.select())
    update.before()
    return apply


@never_compiled
def _finish(update: Update) -> None:
    if not update.skipped:
        update.runtime.engine.share_update()
    update.after()


# The callers


@never_compiled
def take_step(
    optimizer: Optimizer, runtime: Runtime, closure: Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    """Do what `optimizer.step(closure, *args, **kwargs)` asks for."""
    first = next(iter(runtime.inner_optimizers.values()))
    if (
        closure is not None
        and first.is_the_optimizer
        and first.traits.takes_closure
        and not _needs_gradients_first(runtime)
    ):
        update = _next_update(optimizer, runtime)
        update.has_gradients = False
        return run(update, functools.partial(class_step.around_closure, closure, args, kwargs))
    loss = evaluate(closure)  # first, since a closure may change the groups
    result = run(_next_update(optimizer, runtime), functools.partial(prepare_usual, args, kwargs))
    return result if closure is None else loss


def _needs_gradients_first(runtime: Runtime) -> bool:
    """Return whether the class may be called several times in a step, or not at all."""
    return APART in runtime.stepping.values() or is_accumulating(*runtime.table.live_groups)


def take_step_of_one(optimizer: Optimizer, runtime: Runtime, live: LiveGroup, name: str, param: Tensor) -> None:
    """Update one tensor from its backward hook. The `step` that follows counts the update."""
    update = _new_update(optimizer, runtime, [live], runtime.clock.step_in_force, [param])
    update.only = Slice(live, [name], [param], [param.grad])
    run(update, functools.partial(prepare_usual, (), {}))


@not_traced
def take_compiled_step(optimizer: Optimizer, runtime: Runtime, closure: Closure | None) -> object:
    """Do the same under `torch.compile`, once `suits_compiler` has agreed."""
    loss = evaluate(closure)
    run(_next_update(optimizer, runtime), prepare_compiled)
    return loss


@never_compiled
def take_half_step(optimizer: Optimizer, runtime: Runtime, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call SAM's `first_step` or `second_step`, which people use in place of `step`. The second is the update."""
    (inner,) = runtime.inner_optimizers.values()
    if runtime.class_is_stepping:  # called by the class's own step
        return getattr(inner.cls, method)(optimizer, *args, **kwargs)
    if method == "first_step":
        runtime.do_deferred()
        live_groups = runtime.table.sync_tensors(optimizer.param_groups)
        update = _new_update(optimizer, runtime, live_groups, runtime.clock.step_in_force)
        update.has_gradients = False
    else:
        update = _next_update(optimizer, runtime)
    return run(update, functools.partial(class_step.call_method, method, args, kwargs))


@never_compiled
def _next_update(optimizer: Optimizer, runtime: Runtime) -> Update:
    """Count an update, and return it."""
    runtime.do_deferred()
    if runtime.clock.loaded_step and (scheduling := runtime.live_scheduling()):
        catch_up(scheduling)
    if is_capturing():
        check_capture(runtime, runtime.table.sync_tensors(optimizer.param_groups), optimizer.state)
    else:
        runtime.instance_of(DeviceRates).put_on_device(runtime)
        if runtime.watched and runtime.engine.shows_shapes:
            runtime.instance_of(Untrained).check(runtime.watched, runtime.table, runtime.clock.updates)
    live_groups, step = runtime.engine.begin_step(optimizer, runtime.table, runtime.clock)
    runtime.instance_of(ScheduleWatch).check(optimizer, runtime, live_groups, step)
    if len(runtime.inner_optimizers) > 1:
        runtime.table.pass_on_cycled_momentum()
    return _new_update(optimizer, runtime, live_groups, step)


def _new_update(
    optimizer: Optimizer, runtime: Runtime, live_groups: list[LiveGroup], step: int, params: list[Tensor] | None = None
) -> Update:
    if runtime.table.has_meta_tensors:
        raise RuntimeError(
            "This optimizer holds tensors on the meta device, and would train nothing. "
            "Give the model real tensors first, then call plan.build(model) or factory.refresh."
        )
    halves = has_halves(params or chain.from_iterable(map(_PARAMS, map(_GROUP, live_groups))))
    stages = runtime.instance_of(ActiveStages).stages_for(runtime, halves)
    if "found_inf" in vars(optimizer):
        stages = with_scaler(stages)
    return Update(optimizer, runtime, stages, live_groups, step)


# The usual backend: our checked kernels for torch's classes that have some, and each other class's own step.


def prepare_usual(args: tuple[Any, ...], kwargs: dict[str, Any], update: Update, slices: list[Slice]) -> Apply:
    """Check the tensors, and return the function that updates them. `args` and `kwargs` go to the classes' `step`."""
    steps: list[Apply] = []
    is_all_fused = True
    has_arguments = bool(args or kwargs)
    for inner, class_slices in slices_by_inner(update.runtime, slices).items():
        apart = [] if has_arguments else _to_step_apart(update, inner, class_slices)
        if apart:
            step = step_halves if inner.traits.is_elementwise and update.has_views else step_apart
            steps.append(functools.partial(step, update, inner, apart))
            is_all_fused = False
            taken = set(apart)
            class_slices = [group_slice for group_slice in class_slices if group_slice not in taken]
            if not class_slices:
                continue
        if inner.traits.has_kernels and not has_arguments:
            steps.append((kernel_step := KernelStep(update, inner, class_slices)).run)
            is_all_fused &= kernel_step.is_all_fused
        else:
            is_all_fused = False
            steps.append(functools.partial(step_class, update, inner, class_slices, args, kwargs))
    update.kernel_reads_scaler = is_all_fused and scaler_is_on_device(update.optimizer)
    inners = update.runtime.inner_optimizers.values()
    update.kernels_can_skip = is_all_fused and all(inner.traits.direct_kernel for inner in inners)

    def apply() -> object:
        results = [step() for step in steps]
        return results[0] if results and len(update.runtime.inner_optimizers) == 1 else None

    return apply


def _to_step_apart(update: Update, inner: InnerOptimizer, slices: list[Slice]) -> list[Slice]:
    """Return the slices whose tensors the class gets a few at a time."""
    runtime = update.runtime
    if update.only or runtime.options.get("in_backward"):
        return slices
    if not update.has_views:
        return []
    viewed = {live for live in runtime.by_inner(update.live_groups)[inner] if has_views(runtime.model.cuts, live)}
    if not viewed or stepping_of(runtime, slices[0].live.optimizer) != APART:
        return []
    # Our own calls of a kernel can leave groups out. A class's step would meet their tensors without their views.
    return [group_slice for group_slice in slices if group_slice.live in viewed] if inner.traits.has_kernels else slices
