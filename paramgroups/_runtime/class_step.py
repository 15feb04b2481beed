"""Backends, which do the update itself, and the plainest one: it calls a class's own methods.

A backend is given the update and this process's slices. It checks them without changing a weight or a gradient, and
returns the function that updates them. The others are torch's fused kernels, and the compiled step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._config.traits import traits_of
from .._torch import unhooked_step
from .._views.showing import in_views
from .engine import Slice, joined
from .groups import LiveGroup, get_value
from .inner import InnerOptimizer, with_wrapped
from .runtime import Runtime, at_work
from .update import Update

Apply = Callable[[], Any]
Backend = Callable[[Update, list[Slice]], Apply]


class _Skipped(BaseException):
    """Leaves a class's step from inside its closure. It is no Exception, so that the class does not catch it."""


def evaluate(closure: Callable[[], Any] | None) -> object:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def slices_by_inner(runtime: Runtime, slices: list[Slice]) -> dict[InnerOptimizer, list[Slice]]:
    if len(runtime.inner_optimizers) == 1 and slices:
        return {next(iter(runtime.inner_optimizers.values())): slices}
    slice_of = {group_slice.live: group_slice for group_slice in slices}
    return {
        inner: list(map(slice_of.__getitem__, its_groups))
        for inner, its_groups in runtime.by_inner(list(slice_of)).items()
    }


def step_class(
    update: Update, inner: InnerOptimizer, slices: list[Slice], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    with class_at_work(update, inner, slices) as instance:
        return unhooked_step(inner.cls)(instance, *args, **kwargs)


def call_method(
    method: str, args: tuple[Any, ...], kwargs: dict[str, Any], update: Update, slices: list[Slice]
) -> Apply:
    """Prepare a call of another method than `step`, on an optimizer of one class."""
    (inner,) = update.runtime.inner_optimizers.values()

    def apply() -> object:
        with class_at_work(update, inner, slices) as instance:
            return getattr(inner.cls, method)(instance, *args, **kwargs)

    return apply


def around_closure(
    closure: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any], update: Update, slices: list[Slice]
) -> Apply:
    """Prepare the step of a class that may call the closure at any time and repeatedly, as LBFGS and SAM do."""
    (inner,) = update.runtime.inner_optimizers.values()
    view, losses = ExitStack(), []

    def closure_with_stages() -> object:
        view.close()  # so that the closure sees the optimizer as it is, and can clear all gradients
        losses.append(closure())
        update.has_gradients = True
        chosen = update.select()
        update.before()
        if update.skipped:
            raise _Skipped
        view.enter_context(class_at_work(update, inner, chosen))
        return losses[-1]

    def apply() -> object:
        if not slices:  # all groups are frozen
            update.has_gradients = True
            return evaluate(closure)
        try:
            with view:
                instance = view.enter_context(class_at_work(update, inner, slices))
                result = unhooked_step(inner.cls)(instance, closure_with_stages, *args, **kwargs)
                update.has_gradients = True  # also if the class has not called the closure
            return result
        except _Skipped:
            if len(losses) > 1:
                text = f"{inner.cls.__name__} met inf or NaN in the middle of its step, when it was too late to skip."
                raise FloatingPointError(f"{text} The weights may have moved: go back to a checkpoint.") from None
            return losses[0]

    return apply


@contextmanager
def class_at_work(update: Update, inner: InnerOptimizer, slices: list[Slice]) -> Iterator[Any]:
    """Yield the inner optimizer's instance with all its groups, in which only `slices` show gradients."""
    runtime = update.runtime
    live_groups = runtime.by_inner(update.live_groups).get(inner, [])
    with (
        _one_rate_in_all_groups(update, inner, live_groups, slices),
        _own_writes_noted(runtime, live_groups),
        only_these_gradients(live_groups, slices),
        at_work(inner, update.optimizer, live_groups) as instance,
        in_views(runtime, inner, instance, live_groups) as targets,
    ):
        if targets:
            for param, grad in zip(joined(slices, "params"), joined(slices, "grads")):
                if param in targets:
                    targets[param].set_gradient(grad, update.deferred_factors.get(id(grad)))
        runtime.class_is_stepping = True
        try:
            yield instance
        finally:
            runtime.class_is_stepping = False
            for view_tensors in targets.values():
                view_tensors.is_update = update.has_gradients


@contextmanager
def _one_rate_in_all_groups(
    update: Update, inner: InnerOptimizer, live_groups: list[LiveGroup], slices: list[Slice]
) -> Iterator[None]:
    """Give the groups that are left out the others' rate. A class with one rate may read it from any group."""
    table, rates = update.runtime.table, {}
    has_one_rate = any(traits_of(type(holder)).one_rate for holder in with_wrapped(inner.within(update.optimizer)))
    if has_one_rate and slices:
        active = {group_slice.live for group_slice in slices}
        rates = {live: live.group["lr"] for live in live_groups if live not in active}
    for live in rates:
        table.set_unwatched(live, "lr", slices[0].live.group["lr"])
    try:
        yield
    finally:
        for live, lr in rates.items():
            table.set_values(live, {"lr": lr})


@contextmanager
def _own_writes_noted(runtime: Runtime, live_groups: list[LiveGroup]) -> Iterator[None]:
    """Keep what a class writes into its groups from counting as an edit by the user."""
    before = [(live, what, get_value(live.group, what)) for live in live_groups for what in live.seen]
    try:
        yield
    finally:
        for live, what, value in before:
            if get_value(live.group, what) is not value:
                runtime.table.mark_seen(live, [what])


# Shows an optimizer class an update: its gradients, and no others.


@contextmanager
def only_these_gradients(live_groups: list[LiveGroup], slices: list[Slice]) -> Iterator[None]:
    """Hide the gradients that the groups have and the slices do not.

    The groups themselves stay, since a class such as Prodigy keeps running values in every group.
    """
    pairs = zip(joined(slices, "params"), joined(slices, "grads"))
    shown = {id(param): param for param, grad in pairs if grad is not None}
    hidden = []
    for live in live_groups:
        for param in live.group["params"]:
            if id(param) not in shown and param.grad is not None:
                hidden.append((param, param.grad))
                param.grad = None
    try:
        yield
    finally:
        # Where the class has cleared the gradients that it saw, it would have cleared these too.
        if hidden and (not shown or any(param.grad is not None for param in shown.values())):
            for param, grad in hidden:
                param.grad = grad
