"""Makes an optimizer's state dict. It is torch's own, and a key that the config does not set adds nothing to it.

Beside its live keys, a group stores `scheduler_step`, and under `update_every` its `gathered_steps`. Once the optimizer
has stepped or loaded, it also stores `param_shapes` and `param_dtypes`. A `CombinedOptimizer` adds `extras` for any
class that stores more than `state` and `param_groups`. Under `paramgroups:` keys, a tensor's entry has the low bits or
the master of `precision`, the count of roundings of `stochastic`, the sum of `update_every`, and its rows and pieces.

A distributed load asks for every key, so a new key would keep older checkpoints from loading. Two facts therefore
travel in the value of `configured["clips_alone"]`: a number marks a distributed checkpoint of release 0.4 or later, and
under `skip_spikes` the first group has a pair there, of that value and the last norms.

For the same reason, all that a scheduler stores beside `last_epoch` is in its list `metrics`: what was taken over from
torch's ReduceLROnPlateau, the values that ours got, each scale, and the tokens. See `resuming.read_position`.
"""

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
    live_groups = engine.groups_to_store(optimizer, runtime.table, clock)
    inner = next(iter(runtime.inner_optimizers.values()))
    is_one = inner.is_the_optimizer
    state_dict = _by_parameter(runtime, inner, optimizer, live_groups) if is_one else _of_several(optimizer, runtime)
    # A distributed load asks the checkpoint for every key that is here, and not every checkpoint has shapes.
    has_shapes = engine.shows_shapes and not is_distributed and not clock.is_fresh
    for live, stored in zip(live_groups, state_dict["param_groups"]):
        stored["configured"] = copy.deepcopy(live.configured)  # distributed checkpointing loads into it
        if clock.tokens is not None:
            stored["configured"].update(live.in_tokens)
            if not is_distributed:
                stored["scheduler_tokens"] = clock.tokens
        if is_distributed:
            _leave_out_later_keys(live, stored, clock.step_in_force)
            # A number in place of a bool tells it from a checkpoint of release 0.1. No key can be added for that.
            stored["configured"]["clips_alone"] = int(live.configured["clips_alone"])
        stored.update(optimizer=live.optimizer, param_names=list(live.names), scheduler_step=clock.step_in_force)
        if stored.get("capturable"):
            stored["lr"] = runtime.instance_of(DeviceRates).as_configured(stored["lr"])
        if has_shapes:
            stored["param_shapes"] = [list(param.shape) for param in live.group["params"]]
            stored["param_dtypes"] = list(live.dtypes)
        has_thawed = live.frozen_until and not is_frozen(live.frozen_until, clock.step_in_force - 1)
        if (
            engine.shows_shapes
            and not is_distributed
            and has_thawed
            and not any(map(optimizer.state.get, live.group["params"]))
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
        state_dict["state"] = {key: for_distributed(entry) if type(entry) is dict else entry for key, entry in entries}
        if runtime.planned_order and clock.updates:
            _put_in_planned_order(state_dict, live_groups, runtime.planned_order)
    if "state" in state_dict:
        state_dict["state"] = with_reachable_values(state_dict["state"])
    return state_dict


def _put_in_planned_order(state_dict: StateDict, live_groups: list[LiveGroup], names: list[str]) -> None:
    """List the groups as a new build has them, since a distributed load asks for each one's keys by its position."""
    place = {name: index for index, name in enumerate(names)}
    groups = sorted(zip(live_groups, state_dict["param_groups"]), key=lambda pair: place.get(pair[0].name, len(place)))
    state_dict["param_groups"] = [group for _, group in groups]


def _leave_out_later_keys(live: LiveGroup, stored: dict[str, Any], step: int) -> None:
    """Store the base values where those keys have moved them. A run that resumes without the key would keep them."""
    moved = [key_of(live.group, what) for what, _ in live.configured.get("option_schedules", ())]
    if live.frozen_after and live.is_frozen_at(step):
        moved.append("lr")
    for key in moved:
        if not isinstance(stored[key], Tensor):
            stored[key] = live.configured["values"].get(key, stored[key])
    for name, described in CONTROLS.items():
        if described.stored is Stored.UNLESS_DISTRIBUTED:
            stored["configured"].pop(name, None)


def _by_parameter(
    runtime: Runtime, inner: InnerOptimizer, instance: Optimizer, live_groups: list[LiveGroup]
) -> dict[str, Any]:
    """Return the class's state dict. One that makes its own sees its targets, whose entries are then joined."""
    if inner.cls.state_dict is Optimizer.state_dict:
        return _of_instance(inner.cls, instance)
    with in_views(runtime, inner, instance, live_groups, with_values=False) as targets:
        state_dict = _of_instance(inner.cls, instance)
    if not targets:
        return state_dict
    state, joined, groups, indices = dict(state_dict["state"]), {}, [], count()
    for live, stored in zip(live_groups, state_dict["param_groups"]):
        keys, own_indices = iter(stored["params"]), [next(indices) for _ in live.group["params"]]
        for index, param in zip(own_indices, live.group["params"]):
            view_tensors = targets.get(param) or ViewTensors(View(), param)
            pieces = [state.pop(next(keys), {}) for _ in range(view_tensors.view.target_count)]
            if entry := join_entries(view_tensors.view, view_tensors.stage_state, pieces):
                joined[index] = entry
        groups.append({**stored, "params": own_indices})
    return {**state_dict, "state": {**state, **joined}, "param_groups": groups}


def _of_instance(cls: type[Optimizer], instance: Optimizer) -> dict[str, Any]:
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
    stored = dict(zip(runtime.table.live_groups, state_dict["param_groups"]))
    for inner, live_groups in runtime.by_inner(runtime.table.live_groups).items():
        if inner.traits.is_torch:
            continue
        with at_work(inner, optimizer, live_groups) as instance:
            class_dict = dict(_by_parameter(runtime, inner, instance, live_groups))
        entries = dict(class_dict.pop("state"))
        for live, group in zip(live_groups, class_dict.pop("param_groups")):
            indices = stored[live]["params"]
            state_dict["state"].update(
                {ours: entries.pop(key) for ours, key in zip(indices, group["params"]) if key in entries}
            )
            stored[live].clear()
            stored[live].update(group, params=indices)
        if extras := {**class_dict, **({"state": entries} if entries else {})}:
            state_dict.setdefault("extras", {})[live_groups[0].optimizer] = extras
    for hook in hooks(optimizer, "state_dict_post"):
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict
