"""Puts targets in the place of the parameters, in the groups and the state of a class's instance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..._torch import point_lbfgs_at_its_group
from ..children import Child, with_wrapped
from ..group_info import GroupInfo
from ..runtime import Runtime
from ..store import is_stage_key, take_stage_state
from ..values import TorchGroup
from .form import Form, forms_in
from .stepping import RESIDENT, kept_in_halves, stepping_of
from .targets import Places, Targets, TargetsWithValues


def places_in(instance: Any) -> Places:
    """Return the state of an instance, and those of the optimizers inside it."""
    states = {id(holder.state): holder.state for holder in with_wrapped(instance)}
    return [(state, state) for state in states.values()]


@contextmanager
def targets_in_groups(instance: Any, groups: Sequence[TorchGroup], targets: dict[Tensor, Any]) -> Iterator[None]:
    if not targets:
        yield
        return
    places, opened = places_in(instance), []
    lists = [group["params"] for group in groups]
    try:
        for own in targets.values():
            own.open(places)
            opened.append(own)
        for group, params in zip(groups, lists):
            group["params"] = [tensor for p in params for tensor in (targets[p].tensors if p in targets else [p])]
        yield
    finally:
        for group, params in zip(groups, lists):
            group["params"] = params
        places = places_in(instance)  # a class's load replaces its state
        for own in opened:
            own.close(places)


@contextmanager
def in_forms(
    runtime: Runtime, child: Child, instance: Any, infos: list[GroupInfo], *, with_values: bool = True
) -> Iterator[dict[Tensor, Any]]:
    """Show the instance its tensors in their forms, without the stages' state. Yield the `Targets` by parameter."""
    forms, targets = forms_in(runtime.model.cuts, infos), dict[Tensor, Any]()
    is_resident = bool(forms) and stepping_of(runtime, infos[0].optimizer) == RESIDENT
    for param, form in forms.items():
        resident = runtime.resident.setdefault(form.name, []) if is_resident else None
        targets[param] = (
            TargetsWithValues(form, param, child.traits, resident) if with_values else Targets(form, param, resident)
        )
        if form.precision == "stochastic":
            targets[param].count = runtime.clock.count()
            targets[param].kept_by_class = kept_in_halves(runtime, infos[0].optimizer)
    for param in _with_stage_state(instance.state, infos):
        targets.setdefault(param, TargetsWithValues(Form(), param, child.traits))
    with targets_in_groups(instance, [info.group for info in infos], targets):
        if forms and child.traits.joint_state:
            point_lbfgs_at_its_group(instance)
        yield targets


@contextmanager
def without_stage_state(state: Any, infos: list[GroupInfo]) -> Iterator[None]:
    """Hide the stages' keys. torch's classes create their state only in an empty entry."""
    hidden = {param: take_stage_state(state[param]) for param in _with_stage_state(state, infos)}
    try:
        yield
    finally:
        for param, own in hidden.items():
            state[param].update(own)


def _with_stage_state(state: Any, infos: list[GroupInfo]) -> list[Tensor]:
    """Return the tensors for which a stage keeps something although they have no form."""
    params = [param for info in infos if info.configured.get("update_every") for param in info.group["params"]]
    return [param for param in params if any(map(is_stage_key, state.get(param, ())))]
