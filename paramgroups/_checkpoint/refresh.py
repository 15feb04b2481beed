"""Brings a running optimizer and scheduler up to date with a model that has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import config_error, some, warn
from .._runtime.build import Built
from .._runtime.members import Member, State, complete_state, place_groups, with_wrapped
from .._runtime.nested import plain_tensors
from .._runtime.runtime import Runtime
from .._runtime.table import Record
from .._torch import has_torch_scheduler, point_lbfgs_at_its_group
from .carry_state import StateCarrier
from .carry_values import carried_values, is_driven_by_position
from .match import Match, match_state
from .saved import SavedState


@dataclass(frozen=True)
class Refresh:
    match: Match
    members: dict[str, Member]  # each with an instance of its own, which may be the optimizer itself
    commit: Callable[[], None]  # to be called once the optimizer has been given `members`


def kept_by_hand(runtime: Runtime, model_ids: set[int], model_names: set[str]) -> list[Record]:
    """The groups that the user added, less any tensors of the model: the plan knows nothing of the rest."""
    records = []
    for record in (record for record in runtime.table.records if record.added):
        kept = [index for index, key in enumerate(record.ids) if key not in model_ids]
        names = [record.names[index] for index in kept]
        if not model_names.isdisjoint(names):
            names = [f"{record.name}.{name}" for name in names]
        group = {**record.group, "params": [record.group["params"][index] for index in kept]}
        if kept:
            records.append(dataclasses.replace(record, group=group, names=names, shapes=[], seen={}))
    return records


def prepare_refresh(
    optimizer: Optimizer, scheduler: Any, built: Built, added: list[Record], saved: SavedState, live_ids: set[int]
) -> Refresh:
    """`built` is what a fresh build gives for the model. `saved` is the state of this optimizer and its siblings."""
    runtime: Runtime = scheduler._runtime
    new, planned = built.runtime, built.runtime.table.records
    if clash := {record.name for record in added} & {record.name for record in planned}:
        raise config_error([(f"groups.{min(clash)}", "a group from add_param_group has this name. Rename one.")])
    # The instances stay, with whatever a class keeps in its attributes.
    old = {member.cls: Member(member.cls, member.within(optimizer)) for member in runtime.members.values()}
    members = {record.optimizer: old[runtime.members[record.optimizer].cls] for record in added}
    members = {**{label: old.get(member.cls, member) for label, member in new.members.items()}, **members}
    if len(members) > 1 and (alone := [m.cls.__name__ for m in members.values() if m.traits.needs_closure]):
        raise config_error([("optimizer", f"{alone[0]} cannot be combined with the groups from add_param_group.")])

    records = [*planned, *added]
    classes = {label: member.cls for label, member in members.items()}
    match = match_state(records, classes, saved, new.model.other_names, live_ids)
    values = {record: carried_values(match, record, classes[record.optimizer]) for record in planned}
    state = _carried(match, members, lambda saved: saved.entry)
    # A wrapped optimizer may have a state of its own beside its wrapper's.
    inner_states = [
        (holder, fresh, _carried(match, {label: members[label]}, lambda saved: holder.state.get(saved.tensor)))  # noqa: B023
        for label, member in new.members.items()
        for holder, fresh in zip(with_wrapped(members[label].instance)[1:], with_wrapped(member.instance)[1:])
        if holder is not fresh and holder.state is not members[label].instance.state
    ]
    made = {key: entry for member in new.members.values() for key, entry in _of_tensors(member.instance.state).items()}
    before = [record.name for record in runtime.table.records]
    is_driven = has_torch_scheduler(optimizer) or is_driven_by_position(
        [g for g in saved.groups if g.name in before[:1]]
    )

    def commit() -> None:
        for record, taken in values.items():
            new.table.set_values(record, taken)
            record.scaled_by = match.sources[record][0].scaled_by if "lr" in taken else 1.0
        runtime.table.replace(records, new.table)
        runtime.model, runtime.defaults, runtime.on_nonfinite = new.model, new.defaults, new.on_nonfinite
        place_groups(optimizer, runtime.table.groups)
        _replace_entries(optimizer.state, {**made, **state})
        for holder, fresh, carried in inner_states:
            _replace_entries(holder.state, {**_of_tensors(fresh.state), **carried})
        for member, own in runtime.by_member(runtime.table.records).items():
            if member.traits.joint_state:
                point_lbfgs_at_its_group(optimizer)
            for record in own if member.traits.is_torch else ():
                complete_state(member.traits, record.group, optimizer.state)
        earlier = scheduler._schedules
        kept = {record.name: earlier.timelines[record.name] for record in added if record.name in earlier.timelines}
        scheduler._attach(
            dataclasses.replace(built.schedules, timelines={**kept, **built.schedules.timelines}), earlier
        )
        scheduler._write()
        after = [record.name for record in runtime.table.records]
        if is_driven and after[: len(before)] != before:
            warn(
                f"The refresh has changed the torch groups from [{some(before)}] to [{some(after)}], but a scheduler "
                "such as LambdaLR keeps its rates by position. Build that anew."
            )

    return Refresh(match, members, commit)


def _carried(match: Match, members: dict[str, Member], entry_of: Callable[[Any], Any]) -> State:
    copying, moving, state = StateCarrier(copies=True), StateCarrier(copies=False), {}
    for record, found in match.saved.items():
        for param, saved in zip(record.group["params"], found) if record.optimizer in members else ():
            if not saved or not (entry := entry_of(saved)):
                continue
            traits = members[record.optimizer].traits
            is_own = saved.tensor is param
            if is_own and not traits.is_torch and saved.dtype == str(param.dtype) and _is_on(entry, param):
                state[param] = entry  # it may hold objects that others refer to
            else:
                state[param] = (moving if is_own else copying).entry(entry, param, record.group, traits, saved.dtype)
    return state


def _is_on(entry: dict[Any, Any], param: Tensor) -> bool:
    return all(tensor.device == param.device for tensor in plain_tensors(entry) if tensor.ndim)


def _of_tensors(state: State) -> State:
    return {key: entry for key, entry in state.items() if isinstance(key, Tensor)}


def _replace_entries(state: State, entries: State) -> None:
    for param in _of_tensors(state):
        del state[param]
    state.update(entries)
