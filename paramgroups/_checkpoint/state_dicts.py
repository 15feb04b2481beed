"""Makes an optimizer's state dict."""

from __future__ import annotations

import copy
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config.keys import CONTROLS
from .._config.values import Stored
from .._runtime.clipping import LateCheck
from .._runtime.graphs import DeviceRates
from .._runtime.groups import LiveGroup, key_of
from .._runtime.inner import InnerOptimizer
from .._runtime.runtime import Runtime, at_work
from .._runtime.stages import histories_of
from .._schedules.timeline import is_frozen
from .._torch import StateDict, hooks, without_hooks
from .._views.showing import in_views
from .._views.tensors import ViewTensors
from .._views.view import View, join_entries
from .saved import for_distributed, store_histories, with_reachable_values


def state_dict_of(optimizer: Optimizer, runtime: Runtime, *, is_distributed: bool = False) -> dict[str, Any]:
    """Return the class's own state dict, with the names, and with what a load needs in order to notice changes."""
    clock, engine = runtime.clock, runtime.engine
    runtime.instance_of(LateCheck).wait()
    infos = engine.groups_to_store(optimizer, runtime.table, clock)
    inner = next(iter(runtime.inner_optimizers.values()))
    is_one = inner.is_the_optimizer
    state_dict = _by_parameter(runtime, inner, optimizer, infos) if is_one else _of_several(optimizer, runtime)
    # A distributed load asks the checkpoint for every key that is here, and not every checkpoint has shapes.
    has_shapes = engine.shows_shapes and not is_distributed and not clock.is_fresh
    for info, stored in zip(infos, state_dict["param_groups"]):
        stored["configured"] = copy.deepcopy(info.configured)  # distributed checkpointing loads into it
        if clock.tokens is not None:
            stored["configured"].update(info.in_tokens)
            if not is_distributed:
                stored["scheduler_tokens"] = clock.tokens
        if is_distributed:
            _leave_out_later_keys(info, stored, clock.step_in_force)
            # A number in place of a bool tells it from a checkpoint of release 0.1. No key can be added for that.
            stored["configured"]["clips_alone"] = int(info.configured["clips_alone"])
        stored.update(optimizer=info.optimizer, param_names=list(info.names), scheduler_step=clock.step_in_force)
        if stored.get("capturable"):
            stored["lr"] = runtime.instance_of(DeviceRates).as_configured(stored["lr"])
        if has_shapes:
            stored["param_shapes"] = [list(param.shape) for param in info.group["params"]]
            stored["param_dtypes"] = list(info.dtypes)
        has_thawed = info.frozen_until and not is_frozen(info.frozen_until, clock.step_in_force - 1)
        if (
            engine.shows_shapes
            and not is_distributed
            and has_thawed
            and not any(map(optimizer.state.get, info.group["params"]))
        ):
            stored["has_no_state"] = True  # it has had no gradient, and a load must not take that for a loss
        if not is_distributed:
            # Merely reading `optimizer.state[p]` leaves an empty entry, and a load would take that for lost state.
            for key in [key for key in stored["params"] if not state_dict["state"].get(key, True)]:
                del state_dict["state"][key]
    store_histories(state_dict["param_groups"], histories_of(runtime))
    state_dict = engine.complete(state_dict, clock)
    if is_distributed:
        entries = state_dict["state"].items()
        state_dict["state"] = {key: for_distributed(own) if type(own) is dict else own for key, own in entries}
        if runtime.planned_order and clock.updates:
            _put_in_planned_order(state_dict, infos, runtime.planned_order)
    if "state" in state_dict:
        state_dict["state"] = with_reachable_values(state_dict["state"])
    return state_dict


def _put_in_planned_order(state_dict: StateDict, infos: list[LiveGroup], names: list[str]) -> None:
    """List the groups as a new build has them, since a distributed load asks for each one's keys by its position."""
    place = {name: index for index, name in enumerate(names)}
    groups = sorted(zip(infos, state_dict["param_groups"]), key=lambda pair: place.get(pair[0].name, len(place)))
    state_dict["param_groups"] = [group for _, group in groups]


def _leave_out_later_keys(info: LiveGroup, stored: dict[str, Any], step: int) -> None:
    """Store the base values where those keys have moved them. A run that resumes without the key would keep them."""
    moved = [key_of(info.group, what) for what, _ in info.configured.get("option_schedules", ())]
    if info.frozen_after and info.is_frozen_at(step):
        moved.append("lr")
    for key in moved:
        if not isinstance(stored[key], Tensor):
            stored[key] = info.configured["values"].get(key, stored[key])
    for name, described in CONTROLS.items():
        if described.stored is Stored.UNLESS_DISTRIBUTED:
            stored["configured"].pop(name, None)


def _by_parameter(
    runtime: Runtime, inner: InnerOptimizer, instance: Optimizer, infos: list[LiveGroup]
) -> dict[str, Any]:
    """Return the class's state dict. One that makes its own sees its targets, whose entries are then joined."""
    if inner.cls.state_dict is Optimizer.state_dict:
        return _of_instance(inner.cls, instance)
    with in_views(runtime, inner, instance, infos, with_values=False) as targets:
        state_dict = _of_instance(inner.cls, instance)
    if not targets:
        return state_dict
    state, joined, groups, indices = dict(state_dict["state"]), {}, [], count()
    for info, stored in zip(infos, state_dict["param_groups"]):
        keys, own_indices = iter(stored["params"]), [next(indices) for _ in info.group["params"]]
        for index, param in zip(own_indices, info.group["params"]):
            own = targets.get(param) or ViewTensors(View(), param)
            pieces = [state.pop(next(keys), {}) for _ in range(own.view.target_count)]
            if entry := join_entries(own.view, own.own, pieces):
                joined[index] = entry
        groups.append({**stored, "params": own_indices})
    return {**state_dict, "state": {**state, **joined}, "param_groups": groups}


def _of_instance(cls: Any, instance: Optimizer) -> dict[str, Any]:
    state_dict: StateDict = cls.state_dict(instance)
    if "param_groups" in state_dict:
        return state_dict
    # A wrapper may nest all that it has under keys of its own.
    nested = [
        value["param_groups"] for value in state_dict.values() if isinstance(value, dict) and "param_groups" in value
    ]
    indices = count()
    groups = [
        {**group, "params": [next(indices) for _ in group["params"]]} for group in (*nested, instance.param_groups)[0]
    ]
    return {"state": {}, **state_dict, "param_groups": groups}


def _of_several(optimizer: Optimizer, runtime: Runtime) -> dict[str, Any]:
    """Return one flat state dict, as from a single optimizer, with each class's say in its own part."""
    for hook in hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    with without_hooks(optimizer):
        state_dict = Optimizer.state_dict(optimizer)
    stored = dict(zip(runtime.table.infos, state_dict["param_groups"]))
    for inner, infos in runtime.by_inner(runtime.table.infos).items():
        if inner.traits.is_torch:
            continue
        with at_work(inner, optimizer, infos) as instance:
            own = dict(_by_parameter(runtime, inner, instance, infos))
        entries = dict(own.pop("state"))
        for info, group in zip(infos, own.pop("param_groups")):
            indices = stored[info]["params"]
            state_dict["state"].update(
                {ours: entries.pop(key) for ours, key in zip(indices, group["params"]) if key in entries}
            )
            stored[info].clear()
            stored[info].update(group, params=indices)
        if extras := {**own, **({"state": entries} if entries else {})}:
            state_dict.setdefault("extras", {})[infos[0].optimizer] = extras
    for hook in hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict
