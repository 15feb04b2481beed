"""Finds out by trial how a class can be given tensors that exist only during a step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._classes import trials
from ..._config.settings import Group
from ..._torch import unhooked_step
from ..children import new_state, shallow_copy, with_wrapped
from ..construct import maker_for
from ..runtime import Runtime
from ..values import is_builtin, plain
from .precision import widen_moments
from .scratch import Scratch

APART = "apart"  # a few new tensors at a time. That needs the least memory.
TOGETHER = "together"  # new tensors, all in one call, as for a class that counts its calls or takes one norm
RESIDENT = "resident"  # the same tensors in every call, so they are kept
_Step = Callable[[Any, trials.Groups], list[Tensor]]


def stepping_of(runtime: Runtime, label: str) -> str:
    """Return the way for one of an optimizer's classes. It is tried at the build, or else when it is first needed."""
    if label not in runtime.stepping:
        runtime.stepping[label] = try_stepping([runtime.children[label].settings_for_trial(runtime.defaults)])
    return runtime.stepping[label]


class _KeptInHalves(dict[str, frozenset[Any]]):
    """By the label of each class."""


def kept_in_halves(runtime: Runtime, label: str) -> frozenset[Any]:
    """Return the keys of the state that a class keeps in bfloat16 even for float32 weights."""
    known, child = runtime.instance_of(_KeptInHalves), runtime.children[label]
    if label not in known:
        known[label] = frozenset()
        if not child.traits.is_torch:
            with trials.attempt():
                states = [
                    own.state for own in with_wrapped(_train(child.settings_for_trial(runtime.defaults), None)[2])
                ]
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
    used: list[weakref.ref[Tensor]] = []
    running: list[str] = []  # after each step

    def make(params: trials.Groups) -> Any:
        made = trials.as_parameters(params) if step else params
        optimizer = maker_for(settings)(made)
        _exchange(optimizer, made, params)
        used.extend(weakref.ref(tensor) for group in made for tensor in group if step)
        return optimizer

    def take_step(optimizer: Any) -> None:
        if step:
            used.extend(map(weakref.ref, step(optimizer, params)))
        else:
            unhooked_step(settings.optimizer.cls)(optimizer)
        running.append(_running_values(optimizer))

    optimizer = trials.trial(make, params, gradients, take_step)
    if any(reference() is not None for reference in used):
        raise LookupError("The class holds on to its tensors.")
    # A flag that the first step sets is no running value.
    return trials.flattened(params), running[0] != running[-1] or len(with_wrapped(optimizer)) > 1, optimizer


def _running_values(optimizer: Any) -> str:
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    holders = [vars(optimizer), *optimizer.param_groups]
    values = [{key: plain(value) for key, value in holder.items()} for holder in holders]
    return repr([shared, *({key: value for key, value in own.items() if is_builtin(value)} for own in values)])


def _copy_of(param: Tensor) -> Tensor:
    copy = Parameter(param.detach().clone())
    copy.grad = param.grad
    return copy


def _exchange(optimizer: Any, old: trials.Groups, new: trials.Groups) -> None:
    """Put `new` in the place of `old`, with their values and their state."""
    for group, before, after in zip(optimizer.param_groups, old, new):
        for one, other in zip(before, after):
            other.detach().copy_(one.detach())
            for holder in with_wrapped(optimizer):
                if one in holder.state:
                    holder.state[other] = holder.state.pop(one)
        group["params"] = list(after)


def _step_together(optimizer: Any, params: trials.Groups) -> list[Tensor]:
    copies = [list(map(_copy_of, own)) for own in params]
    _exchange(optimizer, params, copies)
    unhooked_step(type(optimizer))(optimizer)
    _exchange(optimizer, copies, params)
    return [copy for own in copies for copy in own]


def _step_apart(optimizer: Any, params: trials.Groups) -> list[Tensor]:
    copies = []
    for group, own in zip(optimizer.param_groups, params):
        for param in own:
            copies.append(copy := _copy_of(param))
            state = new_state({copy: optimizer.state[param]} if param in optimizer.state else {})
            twin = shallow_copy(optimizer, type(optimizer), param_groups=[{**group, "params": [copy]}], state=state)
            unhooked_step(type(optimizer))(twin)
            optimizer.state[param] = state[copy]
            param.detach().copy_(copy.detach())
    return copies
