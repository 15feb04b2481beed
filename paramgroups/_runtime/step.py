"""The step: the closure, then which groups take part, the checks, the clipping and the update."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .._torch import has_torch_scheduler, never_compiled, own_step
from .blanks import end_dummy_step, is_dummy_step, take_dummy_step
from .clipping import check_and_clip
from .compiling import suit_compiler
from .flat import is_flat, take_flat_step
from .gradients import HiddenGradients, gather, joined
from .kernels import CheckedUpdate
from .members import Member, complete_state, with_wrapped
from .runtime import Runtime, runtime_of, working
from .table import Record
from .values import get_value

Closure = Callable[[], Any]


class _Skipped(BaseException):
    """Leaves a class's step from inside its closure. It is no Exception, so that the class does not catch it."""


def take_step(optimizer: Optimizer, closure: Closure | None, *args: Any, **kwargs: Any) -> Any:
    if not (torch.compiler.is_compiling() and not args and not kwargs and _suits_compiler(optimizer)):
        return _step(optimizer, closure, args, kwargs)
    # The compiler sees the classes' own steps, and none of our counters, each change of which would make a new graph.
    loss = evaluate(closure)
    hidden, calls = _before_compiled_update(optimizer)
    for step, instance in calls:
        step(instance)
    _after_compiled_update(optimizer, hidden)
    return loss


@never_compiled
def _step(optimizer: Optimizer, closure: Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    runtime = _runtime(optimizer)
    if is_flat(optimizer, runtime):
        loss = evaluate(closure)
        take_flat_step(optimizer, runtime)
        return loss
    class_calls_it = any(member.instance is None and member.traits.takes_closure for member in runtime.members.values())
    loss = None if class_calls_it else evaluate(closure)  # first, since a closure may change the groups
    records = runtime.table.follow_tensors(optimizer.param_groups)
    if closure is None and is_dummy_step(optimizer, runtime):
        return take_dummy_step(optimizer, runtime)
    active = _begin(optimizer, runtime)
    if closure is not None and class_calls_it:
        if not active:
            return evaluate(closure)
        return _update_around_closure(optimizer, runtime, active, closure, args, kwargs)

    members = runtime.by_member(active)
    gathered = {member: gather(own) for member, own in members.items()}
    checked = {
        member: CheckedUpdate(optimizer, runtime, member, own)
        for member, own in gathered.items()
        if member.traits.has_kernels and not args and not kwargs
    }
    if not check_and_clip(runtime, joined(gathered.values())):
        return loss
    for member, own in members.items():
        if member in checked:
            checked[member].run()
            continue
        with _class_at_work(optimizer, runtime, member, runtime.by_member(records)[member], own) as (instance, _):
            result = own_step(member.cls)(instance, *args, **kwargs)
        if closure is None and instance is optimizer:
            return result
    return loss


@never_compiled
def take_half_step(optimizer: Optimizer, method: str, *args: Any, **kwargs: Any) -> Any:
    """SAM's `first_step` and `second_step`, which people call in place of `step`. The second is the update."""
    runtime = _runtime(optimizer)
    (member,) = runtime.members.values()
    if runtime.class_is_stepping:  # called by the class's own step
        return getattr(member.cls, method)(optimizer, *args, **kwargs)
    records = runtime.table.follow_tensors(optimizer.param_groups)
    if method == "first_step":
        active = [record for record in records if record.frozen_until <= runtime.progress.step_for_thawing]
    elif not check_and_clip(runtime, gather(active := _begin(optimizer, runtime))):
        return None
    with _class_at_work(optimizer, runtime, member, records, active):
        return getattr(member.cls, method)(optimizer, *args, **kwargs)


def _runtime(optimizer: Optimizer) -> Runtime:
    runtime = runtime_of(optimizer)
    assert runtime
    return runtime


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _begin(optimizer: Optimizer, runtime: Runtime) -> list[Record]:
    """Count the update, and give the groups that take part in it."""
    records, progress = runtime.table.records, runtime.progress
    end_dummy_step(runtime)
    if len(runtime.members) > 1:
        runtime.table.pass_on_cycled_momentum()
    if runtime.cache.get(__name__) != runtime.table.version:
        if any(param.is_meta for record in records for param in record.group["params"]):
            raise RuntimeError(
                "This optimizer holds tensors on the meta device, and would train nothing. "
                "Give the model real tensors first, then call plan.build(model) or factory.refresh."
            )
        runtime.cache[__name__] = runtime.table.version
    if progress.pristine and not optimizer.state:  # the model may have been cast since the build
        for record in records:
            runtime.table.mark_state_fitted(record)
    step = progress.begin_update(records, has_torch_scheduler(optimizer))
    if step > progress.step:
        _thaw_without_scheduler(runtime, step)
    if step >= runtime.table.last_thaw:
        return records
    return [record for record in records if record.frozen_until <= step]


def _thaw_without_scheduler(runtime: Runtime, step: int) -> None:
    """The scheduler that has taken our place may only ever multiply the rate, and would keep it at 0."""
    progress, scheduler = runtime.progress, runtime.live_scheduler()
    for record in runtime.table.records:
        if max(progress.step, progress.counted_to) < record.frozen_until <= step and record.group.get("lr") == 0:
            lr = scheduler and scheduler._rate_at(record, step)
            runtime.table.set_values(record, {"lr": lr or record.configured["values"]["lr"]})
    progress.counted_to = step


def _update_around_closure(
    optimizer: Optimizer,
    runtime: Runtime,
    active: list[Record],
    closure: Closure,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """For a class that may call the closure at any time and any number of times, as LBFGS and SAM do."""
    (member,) = runtime.members.values()
    loss, calls = None, 0
    with _class_at_work(optimizer, runtime, member, runtime.table.records, active) as (instance, hidden):

        def checked_closure() -> Any:
            nonlocal loss, calls
            hidden.show()  # so that the closure can clear them
            loss, calls = closure(), calls + 1
            hidden.hide()
            if not check_and_clip(runtime, gather(active)):
                raise _Skipped
            return loss

        try:
            return own_step(member.cls)(instance, checked_closure, *args, **kwargs)
        except _Skipped:
            if calls > 1:
                text = f"{member.cls.__name__} met inf or NaN in the middle of its step, when it was too late to skip."
                raise FloatingPointError(f"{text} The weights may have moved: go back to a checkpoint.") from None
            return loss


@contextmanager
def _class_at_work(
    optimizer: Optimizer, runtime: Runtime, member: Member, records: list[Record], active: list[Record]
) -> Iterator[tuple[Any, HiddenGradients]]:
    """The member's instance with all its groups, of which those that are still frozen show no gradients."""
    table, thawed = runtime.table, set(active)
    frozen = [record for record in records if record not in thawed]
    hidden = HiddenGradients(frozen, active)
    # Such a class may read its one rate from a group that is frozen.
    lent = {record: record.group["lr"] for record in frozen if active and _has_one_rate(member, optimizer)}
    for record in lent:
        table.set_unwatched(record, "lr", active[0].group["lr"])
    before = [(record, what, get_value(record.group, what)) for record in records for what in record.seen]
    runtime.class_is_stepping = True
    try:
        hidden.hide()
        with working(member, optimizer, records) as instance:
            yield instance, hidden
    finally:
        runtime.class_is_stepping = False
        hidden.show()
        for record, what, value in before:  # what a class writes into its groups is no edit by the user
            if get_value(record.group, what) is not value:
                table.mark_seen(record, [what])
        for record, lr in lent.items():
            table.set_values(record, {"lr": lr})


def _has_one_rate(member: Member, optimizer: Optimizer) -> bool:
    return any(Member(type(holder)).traits.one_rate for holder in with_wrapped(member.within(optimizer)))


@never_compiled
def _suits_compiler(optimizer: Optimizer) -> bool:
    runtime = _runtime(optimizer)
    if runtime.is_flat:
        return False
    runtime.table.follow_tensors(optimizer.param_groups)
    return not runtime.undo_dummy_step and suit_compiler(optimizer, runtime)


@never_compiled
def _before_compiled_update(optimizer: Optimizer) -> tuple[HiddenGradients, list[tuple[Any, Any]]]:
    runtime = _runtime(optimizer)
    records, active = runtime.table.records, _begin(optimizer, runtime)
    thawed = set(active)
    hidden = HiddenGradients([record for record in records if record not in thawed], active)
    hidden.hide()
    if not check_and_clip(runtime, gather(active)):
        return hidden, []
    calls = []
    for member, own in runtime.by_member(records).items():
        for record in own if member.traits.is_torch else ():
            complete_state(member.traits, record.group, optimizer.state)
        if not thawed.isdisjoint(own):
            calls.append((own_step(member.cls), member.lend(optimizer, [record.group for record in own])))
    return hidden, calls


@never_compiled
def _after_compiled_update(optimizer: Optimizer, hidden: HiddenGradients) -> None:
    hidden.show()
    for member in _runtime(optimizer).members.values():
        member.take_back(optimizer)
