"""Puts values and state into an optimizer of ours, for every kind of load and for `refresh`.

It works in place, because trainers hold on to `state`, `param_groups` and the dicts in it.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._runtime.groups import LiveGroup, is_stage_key
from .._runtime.inner import InnerOptimizer, complete_state, place_groups, tensors_of, with_wrapped
from .._runtime.runtime import Runtime, at_work
from .._runtime.table import GroupTable
from .._torch import State, hooks, without_hooks
from .._views.showing import in_views
from .._views.view import has_views, views_in
from .convert import without_torchs_cast
from .match import Match
from .saved import SavedState


def install_values(table: GroupTable, match: Match, values: dict[LiveGroup, dict[str, Any]]) -> None:
    for live, taken in values.items():
        sources = match.sources[live]
        former_names = [name for source in sources for name in (source.name, source.values.get("group")) if name]
        table.set_loaded_values(live, taken, former_names, sources[0].scaled_by if sources else None)


def install_state(optimizer: Optimizer, runtime: Runtime, entries: State, loaded: SavedState | None = None) -> None:
    """Replace the state of all tensors by `entries`. Where they come from a checkpoint, each class loads its part."""
    table = runtime.table
    by_inner = runtime.by_inner(table.live_groups)
    if loaded is None:
        replace_entries(optimizer.state, entries)
    else:
        for inner, live_groups in by_inner.items():
            _let_class_load(optimizer, runtime, inner, live_groups, entries, loaded)
    for inner, live_groups in by_inner.items():
        if inner.traits.is_torch:
            for live in [live for live in live_groups if not has_views(runtime.model.cuts, live)]:
                complete_state(inner.traits, live.with_kernel(), optimizer.state)


def replace_entries(state: State, entries: State) -> None:
    for param in [key for key in state if isinstance(key, Tensor)]:
        del state[param]
    state.update(entries)


def _let_class_load(
    optimizer: Optimizer,
    runtime: Runtime,
    inner: InnerOptimizer,
    live_groups: list[LiveGroup],
    entries: State,
    loaded: SavedState,
) -> None:
    """Put one class's state into `optimizer.state`. With a single class, `instance` is the optimizer itself."""
    label = live_groups[0].optimizer
    params = tensors_of(live.group for live in live_groups)
    class_entries = {param: entries[param] for param in params if param in entries}
    is_new_class = not class_entries and not any(group.optimizer in (None, label) for group in loaded.groups)
    extras, shared = loaded.beside_tensors(label)
    if not inner.is_the_optimizer and inner.traits.is_torch:
        shared = {}
    with at_work(inner, optimizer, live_groups) as instance:
        # What the constructor has made serves where the checkpoint has nothing.
        initial_state = {
            key: entry
            for key, entry in instance.state.items()
            if runtime.clock.is_fresh or (is_new_class and not isinstance(key, Tensor))
        }
        if not inner.is_the_optimizer:
            for param in params:
                optimizer.state.pop(param, None)
        state = {**initial_state, **copy.deepcopy(shared), **class_entries}
        views = views_in(runtime.model.cuts, live_groups)
        with_our_keys = [param for param, entry in class_entries.items() if any(map(is_stage_key, entry))] + list(views)
        if with_our_keys and not is_new_class and inner.cls.load_state_dict is not Optimizer.load_state_dict:
            # The class has its own `load_state_dict`, which must see the float32 values or pieces that it steps.
            # Closing the targets rewrites their entries in place, and the old ones must stay whole if the load fails.
            for holder in with_wrapped(instance)[1:]:
                holder.state.update({param: dict(holder.state[param]) for param in params if param in holder.state})
            copies = {key: dict(entry) if isinstance(key, Tensor) else entry for key, entry in state.items()}
            _set_state(inner, instance, copies, calls_setstate=False)
            with in_views(runtime, inner, instance, live_groups, with_values=False):
                by_target = dict(instance.state)
                replace_entries(instance.state, {})
                _load_as_class_does(runtime.table, inner, instance, live_groups, by_target, extras, loaded)
            return
        aside = {
            param: state.pop(param) for param in with_our_keys if param in state
        }  # the class does not know their keys
        if is_new_class:
            _set_state(inner, instance, state, calls_setstate=inner.traits.is_torch)
        else:
            _load_as_class_does(runtime.table, inner, instance, live_groups, state, extras, loaded)
        instance.state.update(aside)


def _set_state(inner: InnerOptimizer, instance: Optimizer, state: State, *, calls_setstate: bool) -> None:
    instance.state.clear()
    instance.state.update(state)
    if calls_setstate:  # there torch's classes upgrade state from older versions of torch
        inner.cls.__setstate__(instance, {"state": instance.state, "param_groups": instance.param_groups})


def _load_as_class_does(
    table: GroupTable,
    inner: InnerOptimizer,
    instance: Optimizer,
    live_groups: list[LiveGroup],
    state: State,
    extras: dict[str, Any],
    loaded: SavedState,
) -> None:
    """Load `state` into the instance: directly, or through the class's own `load_state_dict` if it has one."""
    groups = [live.group for live in live_groups]
    params = tensors_of(groups)
    index = dict(zip(params, range(len(params))))
    state_dict = {
        **copy.deepcopy(extras),
        "state": {
            index[key] if isinstance(key, Tensor) else key: entry
            for key, entry in state.items()
            if not isinstance(key, Tensor) or key in index
        },
        "param_groups": [{**group, "params": [index[param] for param in group["params"]]} for group in groups],
    }
    runs_hooks = not inner.is_the_optimizer  # those of a single optimizer run around the whole load
    if runs_hooks:
        for hook in hooks(instance, "load_state_dict_pre"):
            state_dict = hook(instance, state_dict) or state_dict
    if inner.cls.load_state_dict is Optimizer.load_state_dict:
        _set_state(inner, instance, state, calls_setstate=True)
    else:
        with without_hooks(instance):
            inner.cls.load_state_dict(instance, state_dict)
        for live, group in zip(live_groups, instance.param_groups):
            table.set_values(live, {key: value for key, value in group.items() if key not in live.group})
        place_groups(instance, groups)
        if any("param_dtypes" in group.values for group in loaded.groups):  # else the cast may be needed
            undo_casts(instance, {param: state[param] for param in params if param in state})
    if runs_hooks:
        for hook in hooks(instance, "load_state_dict_post"):
            hook(instance)


def undo_casts(instance: Optimizer, given: State) -> None:
    for holder in with_wrapped(instance):
        for param in given.keys() & holder.state.keys():
            without_torchs_cast(given[param], holder.state[param], param)
