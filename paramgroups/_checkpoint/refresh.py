"""Brings a running optimizer and scheduler up to date with a model that has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import config_error, some
from .._nested import map_inside, map_tensors, plain_tensors
from .._planning.cut import Cut
from .._runtime.build import Built
from .._runtime.children import Child, State, place_groups, with_wrapped
from .._runtime.forms.form import Form, dtypes_seen, forms_in
from .._runtime.group_info import GroupInfo
from .._runtime.runtime import Runtime
from .._runtime.scheduling import Scheduling
from .._runtime.stages.gathering import CALLS
from .._runtime.store import is_stage_key
from .._runtime.table import GroupTable
from .._torch import has_torch_scheduler, point_lbfgs_at_its_group
from .convert_forms import converted_entry, is_wanted
from .convert_state import StateConverter
from .convert_values import converted_values, is_driven_by_position
from .install import install_state, install_values, replace_entries
from .match import Match, match_state
from .resize import Resizer
from .saved import SavedState


@dataclass(frozen=True)
class Refresh:
    match: Match
    children: dict[str, Child]  # each with an instance of its own, which may be the optimizer itself
    commit: Callable[[], None]  # to be called once the optimizer has been given `children`


def kept_by_hand(runtime: Runtime, model_ids: set[int], model_names: set[str]) -> list[GroupInfo]:
    """Return the groups that the user added, less any tensors of the model: the plan knows nothing of the rest."""
    infos = []
    for info in (info for info in runtime.table.infos if info.added):
        kept = [index for index, param in enumerate(info.group["params"]) if id(param) not in model_ids]
        names = [info.names[index] for index in kept]
        if not model_names.isdisjoint(names):
            names = [f"{info.name}.{name}" for name in names]
        group = {**info.group, "params": [info.group["params"][index] for index in kept]}
        if kept:
            infos.append(dataclasses.replace(info, group=group, names=names, shapes=[], seen={}))
    return infos


def prepare_refresh(
    optimizer: Optimizer,
    scheduling: Scheduling,
    built: Built,
    added: list[GroupInfo],
    saved: SavedState,
    all_parts: SavedState,
    live_ids: set[int],
    rows: Mapping[str, Tensor],
) -> Refresh:
    """Prepare to turn an optimizer into `built`, a fresh build. `saved` is its state, and `all_parts` everyone's."""
    runtime: Runtime = scheduling.runtime
    new, planned = built.runtime, built.runtime.table.infos
    if clash := {info.name for info in added} & {info.name for info in planned}:
        raise config_error([(f"groups.{min(clash)}", "a group from add_param_group has this name. Rename one.")])
    # The instances stay, with whatever a class keeps in its attributes.
    old = {child.cls: Child(child.cls, child.within(optimizer), child.settings) for child in runtime.children.values()}
    children = {info.optimizer: old[runtime.children[info.optimizer].cls] for info in added}
    children = {**{label: old.get(child.cls, child) for label, child in new.children.items()}, **children}
    if len(children) > 1 and (alone := [m.cls.__name__ for m in children.values() if m.traits.needs_closure]):
        raise config_error([("optimizer", f"{alone[0]} cannot be combined with the groups from add_param_group.")])

    infos = [*planned, *added]
    classes = {label: child.cls for label, child in children.items()}
    resizer = Resizer(new.model, {**children, **new.children}, new.defaults, rows)
    match = match_state(
        infos, classes, saved, new.model.other_names, all_parts=all_parts, live_ids=live_ids, resizer=resizer
    )
    values = {info: converted_values(match, info, classes[info.optimizer]) for info in planned}
    state = _carried(match, children, new.model.cuts, lambda saved: saved.entry)
    # A wrapped optimizer may have a state of its own beside its wrapper's.
    inner_states = [
        (holder, fresh, _carried(match, {label: children[label]}, new.model.cuts, _reader_of(holder.state)))
        for label, child in new.children.items()
        for holder, fresh in zip(with_wrapped(children[label].instance)[1:], with_wrapped(child.instance)[1:])
        if holder is not fresh and holder.state is not children[label].instance.state
    ]
    made = {key: entry for child in new.children.values() for key, entry in _of_tensors(child.instance.state).items()}
    before = [info.name for info in runtime.table.infos]
    is_driven = has_torch_scheduler(optimizer) or is_driven_by_position(
        [g for g in saved.groups if g.name in before[:1]]
    )
    if is_driven and (gone := sorted(set(before).difference(info.name for info in infos))):
        raise ValueError(
            f"The refresh would remove the torch groups {some(gone)}, but a scheduler such as LambdaLR keeps its "
            "rates by position. Call the factory for a new optimizer, load this one's state dict into it, and then "
            "build that scheduler anew."
        )

    def commit() -> None:
        install_values(new.table, match, values)
        _gather_in_step(new.table, match, runtime.table.infos)
        runtime.planned_order = [info.name for info in planned]
        runtime.table.replace(infos, new.table)
        runtime.model, runtime.defaults, runtime.options = new.model, new.defaults, new.options
        runtime.engine, runtime.stepping, runtime.watched = new.engine, new.stepping, new.watched
        runtime.resident = {name: runtime.resident.get(name, own) for name, own in new.resident.items()}
        place_groups(optimizer, runtime.table.groups)
        install_state(optimizer, runtime, {**made, **state})
        for holder, fresh, carried in inner_states:
            replace_entries(holder.state, {**_of_tensors(fresh.state), **carried})
        if any(child.traits.joint_state for child in runtime.children.values()):
            point_lbfgs_at_its_group(optimizer)
        earlier = scheduling.schedules
        kept = {info.split_from or info.name: earlier.of(info) for info in added}
        scheduling.attach(
            dataclasses.replace(built.schedules, timelines={**kept, **built.schedules.timelines}), earlier
        )
        scheduling.follow_renamed_groups()
        scheduling.write()

    return Refresh(match, children, commit)


def _gather_in_step(table: GroupTable, match: Match, before: list[GroupInfo]) -> None:
    """Under `update_every`, have a new torch group update in the same steps as the others of its group."""
    calls = {(info.owner, info.configured.get("update_every")): info.group.get(CALLS) for info in before}
    for info in table.infos:
        if not match.sources[info] and (count := calls.get((info.owner, info.configured.get("update_every")))):
            table.add_keys(info, {CALLS: count})


def _carried(
    match: Match, children: dict[str, Child], cuts: Mapping[str, Cut], entry_of: Callable[[Any], Any]
) -> State:
    converter, state = StateConverter(), {}
    for info, found in match.saved.items():
        if info.optimizer not in children:
            continue
        traits, forms = children[info.optimizer].traits, forms_in(cuts, [info])
        for param, dtype, saved in zip(info.group["params"], dtypes_seen(info), found):
            if not saved or not (entry := entry_of(saved)):
                continue
            form, is_own = forms.get(param) if forms else None, saved.tensor is param
            has_same_keys = all(is_wanted(key, info, form or Form(), param) for key in filter(is_stage_key, entry))
            if is_own and not traits.is_torch and saved.dtype == dtype and has_same_keys and _is_on(entry, param):
                state[param] = entry  # it may hold objects that others refer to
                continue
            if not is_own:  # where a tie was undone, each tensor needs state of its own
                entry = map_tensors(entry, lambda tensor, _: map_inside(tensor, Tensor.clone))
            state[param] = converted_entry(converter, info, form, param, entry, traits, saved.dtype)
    return state


def _reader_of(state: State) -> Callable[[Any], Any]:
    return lambda saved: state.get(saved.tensor)


def _is_on(entry: dict[Any, Any], param: Tensor) -> bool:
    return all(tensor.device == param.device for tensor in plain_tensors(entry) if tensor.ndim)


def _of_tensors(state: State) -> State:
    return {key: entry for key, entry in state.items() if isinstance(key, Tensor)}
