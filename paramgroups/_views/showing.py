"""Puts targets in the place of the parameters, in the groups and the state of a class's instance."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from .._config import trials
from .._config.settings import Group
from .._runtime.accumulation import is_accumulating
from .._runtime.groups import LiveGroup, is_builtin, is_stage_key, plain, take_stage_state
from .._runtime.inner import InnerOptimizer, Request, construct, maker_for, new_state, shallow_copy, with_wrapped
from .._runtime.runtime import Runtime
from .._torch import State, TorchGroup, point_lbfgs_at_its_group, unhooked_step
from .precision import Scratch, widen_moments
from .tensors import Places, ViewTensors, ViewTensorsWithValues
from .view import View, views_in


def places_in(instance: Optimizer) -> Places:
    """Return the state of an instance, and those of the optimizers inside it."""
    states = {id(holder.state): holder.state for holder in with_wrapped(instance)}
    return [(state, state) for state in states.values()]


@contextmanager
def targets_in_groups(instance: Optimizer, groups: Sequence[TorchGroup], targets: dict[Tensor, Any]) -> Iterator[None]:
    if not targets:
        yield
        return
    places, opened = places_in(instance), []
    lists = [group["params"] for group in groups]
    try:
        for view_tensors in targets.values():
            view_tensors.open(places)
            opened.append(view_tensors)
        for group, params in zip(groups, lists):
            group["params"] = [tensor for p in params for tensor in (targets[p].tensors if p in targets else [p])]
        yield
    finally:
        for group, params in zip(groups, lists):
            group["params"] = params
        places = places_in(instance)  # a class's load replaces its state
        for view_tensors in opened:
            view_tensors.close(places)


@contextmanager
def in_views(
    runtime: Runtime,
    inner: InnerOptimizer,
    instance: Optimizer,
    live_groups: list[LiveGroup],
    *,
    with_values: bool = True,
) -> Iterator[dict[Tensor, Any]]:
    """Show the instance its tensors in their views, without the stages' state. Yield the `ViewTensors` by parameter."""
    views, targets = views_in(runtime.model.cuts, live_groups), dict[Tensor, Any]()
    is_resident = bool(views) and stepping_of(runtime, live_groups[0].optimizer) == RESIDENT
    for param, view in views.items():
        resident = runtime.resident.setdefault(view.name, []) if is_resident else None
        targets[param] = (
            ViewTensorsWithValues(view, param, inner.traits, resident)
            if with_values
            else ViewTensors(view, param, resident)
        )
        if view.precision == "stochastic":
            targets[param].count = runtime.clock.count()
            targets[param].kept_by_class = kept_in_halves(runtime, live_groups[0].optimizer)
    for param in _with_stage_state(instance.state, live_groups):
        targets.setdefault(param, ViewTensorsWithValues(View(), param, inner.traits))
    with targets_in_groups(instance, [live.group for live in live_groups], targets):
        if views and inner.traits.joint_state:
            point_lbfgs_at_its_group(instance)
        yield targets


@contextmanager
def without_stage_state(state: State, live_groups: list[LiveGroup]) -> Iterator[None]:
    """Hide the stages' keys. torch's classes create their state only in an empty entry."""
    hidden = {param: take_stage_state(state[param]) for param in _with_stage_state(state, live_groups)}
    try:
        yield
    finally:
        for param, stage_state in hidden.items():
            state[param].update(stage_state)


def _with_stage_state(state: State, live_groups: list[LiveGroup]) -> list[Tensor]:
    """Return the tensors for which a stage keeps something although they have no view."""
    params = [param for live in live_groups if is_accumulating(live) for param in live.group["params"]]
    return [param for param in params if any(map(is_stage_key, state.get(param, ())))]


# Constructs a class on targets, so that it checks those and makes its first state for them.


def construct_in_views(
    cls: type,
    defaults: Group,
    requests: Sequence[Request],
    views: Mapping[Tensor, View],
    resident: dict[str, list[Tensor]] | None,
) -> Optimizer:
    """Do as `construct`, and return an instance whose groups and state go by the parameters."""
    traits, targets = defaults.optimizer.traits, {}
    for param in [param for request in requests for param in request.params if param in views]:
        # torch's classes make no state here, except Adagrad. Float32 values of the whole model would be wasted.
        if (
            traits.is_elementwise
            and not views[param].cut
            and (views[param].is_default or not traits.initial_value_option)
        ):
            continue
        kept = None if resident is None else resident.setdefault(views[param].name, [])
        targets[param] = ViewTensorsWithValues(views[param], param, traits, kept)
        targets[param].writes_back = False
        targets[param].open([])
    param_of = {id(tensor): param for param, view_tensors in targets.items() for tensor in view_tensors.tensors}
    shown = [
        [tensor for param in request.params for tensor in (targets[param].tensors if param in targets else [param])]
        for request in requests
    ]
    groups = [{**request.group, "params": tensors} for request, tensors in zip(requests, shown)]
    instance = construct(
        cls, defaults, [dataclasses.replace(request, group=tensors) for request, tensors in zip(requests, groups)]
    )
    for group in instance.param_groups:  # in the class's order, since some sort their tensors
        group["params"] = list(dict.fromkeys(param_of.get(id(tensor), tensor) for tensor in group["params"]))
    for view_tensors in targets.values():
        view_tensors.close(places_in(instance))
    return instance


# Finds out by trial how a class can be given tensors that exist only during a step.


APART = "apart"  # a few new tensors at a time. That needs the least memory.
TOGETHER = "together"  # new tensors, all in one call, as for a class that counts its calls or takes one norm
RESIDENT = "resident"  # the same tensors in every call, so they are kept
_Step = Callable[[Any, trials.Groups], list[Tensor]]


def stepping_of(runtime: Runtime, label: str) -> str:
    """Return the way for one of an optimizer's classes. It is tried at the build, or else when it is first needed."""
    if label not in runtime.stepping:
        runtime.stepping[label] = try_stepping([runtime.inner_optimizers[label].settings])
    return runtime.stepping[label]


class _KeptInHalves(dict[str, frozenset[Any]]):
    """By the label of each class."""


def kept_in_halves(runtime: Runtime, label: str) -> frozenset[Any]:
    """Return the keys of the state that a class keeps in bfloat16 even for float32 weights."""
    known, inner = runtime.instance_of(_KeptInHalves), runtime.inner_optimizers[label]
    if label not in known:
        known[label] = frozenset()
        if not inner.traits.is_torch:
            with trials.attempt():
                states = [holder.state for holder in with_wrapped(_train(inner.settings, None)[2])]
                found = [widen_moments(dict(state), {}, Scratch()) for state in states]
                known[label] = frozenset(key for narrow in found for _, key in narrow)
    return known[label]


def try_stepping(groups: Iterable[Group]) -> str:
    """Return the first way that gives exactly the class's plain result, under the settings of each of `groups`."""
    kinds = {repr((group.optimizer.given, group.group_options)): group for group in groups}
    return max(map(_try, kinds.values()), key=(APART, TOGETHER, RESIDENT).index)


def _try(settings: Group) -> str:
    chain = [link.traits for link in settings.optimizer.chain]
    if any(traits.needs_closure or traits.joint_state for traits in chain):
        return RESIDENT
    if chain[0].is_torch:
        return APART
    with trials.attempt():
        expected, counts_calls, _ = _train(settings, None)
        for way, step in ((APART, _step_apart), (TOGETHER, _step_together)):
            with suppress(Exception):
                if not (way == APART and counts_calls) and torch.equal(_train(settings, step)[0], expected):
                    return way
    return RESIDENT


def _train(settings: Group, step: _Step | None) -> tuple[Tensor, bool, Any]:
    """Return the last weights, whether the class keeps running values, and the instance. Raise if it keeps a tensor."""
    params, gradients = trials.trial_data()
    # They live until the end. Else a later one could get the same id, and a class that keeps state by id would pass.
    stand_ins: list[Tensor] = []
    running: list[str] = []  # after each step

    def make(params: trials.Groups) -> Optimizer:
        made = trials.as_parameters(params) if step else params
        optimizer = maker_for(settings)(made)
        _exchange(optimizer, made, params)
        stand_ins.extend(tensor for group in made for tensor in group if step)
        return optimizer

    def take_step(optimizer: Optimizer) -> None:
        if step:
            stand_ins.extend(step(optimizer, params))
        else:
            unhooked_step(settings.optimizer.cls)(optimizer)
        running.append(_running_values(optimizer))

    optimizer = trials.trial(make, params, gradients, take_step)
    references = list(map(weakref.ref, stand_ins))
    stand_ins.clear()
    if any(reference() is not None for reference in references):
        raise LookupError("The class holds on to its tensors.")
    # A flag that the first step sets is no running value.
    return trials.flattened(params), running[0] != running[-1] or len(with_wrapped(optimizer)) > 1, optimizer


def _running_values(optimizer: Optimizer) -> str:
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    holders = [vars(optimizer), *optimizer.param_groups]
    values = [{key: plain(value) for key, value in holder.items()} for holder in holders]
    return repr(
        [shared, *({key: value for key, value in of_holder.items() if is_builtin(value)} for of_holder in values)]
    )


def _copy_of(param: Tensor) -> Tensor:
    copy = Parameter(param.detach().clone())
    copy.grad = param.grad
    return copy


def _exchange(optimizer: Optimizer, old: trials.Groups, new: trials.Groups) -> None:
    """Put `new` in the place of `old`, with their values and their state."""
    for group, before, after in zip(optimizer.param_groups, old, new):
        for one, other in zip(before, after):
            other.detach().copy_(one.detach())
            for holder in with_wrapped(optimizer):
                if one in holder.state:
                    holder.state[other] = holder.state.pop(one)
        group["params"] = list(after)


def _step_together(optimizer: Optimizer, params: trials.Groups) -> list[Tensor]:
    copies = [list(map(_copy_of, tensors)) for tensors in params]
    _exchange(optimizer, params, copies)
    unhooked_step(type(optimizer))(optimizer)
    _exchange(optimizer, copies, params)
    return [copy for tensors in copies for copy in tensors]


def _step_apart(optimizer: Optimizer, params: trials.Groups) -> list[Tensor]:
    copies = []
    for group, tensors in zip(optimizer.param_groups, params):
        for param in tensors:
            copies.append(copy := _copy_of(param))
            state = new_state({copy: optimizer.state[param]} if param in optimizer.state else {})
            twin = shallow_copy(optimizer, type(optimizer), param_groups=[{**group, "params": [copy]}], state=state)
            unhooked_step(type(optimizer))(twin)
            optimizer.state[param] = state[copy]
            param.detach().copy_(copy.detach())
    return copies
