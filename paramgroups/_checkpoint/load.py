"""Loads a state dict into an optimizer, in two phases, so that a load that fails changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config.classes import Traits, traits_of
from .._errors import some, warn
from .._runtime.blanks import end_dummy_step
from .._runtime.lr_scale import includes_scale
from .._runtime.members import Member, State, complete_state, place_groups, tensors_of, with_wrapped
from .._runtime.runtime import Runtime, refuse_flat, runtime_of, working
from .._runtime.table import Record
from .._torch import has_torch_scheduler, hooks, without_hooks
from .carry_state import StateCarrier, without_torchs_cast
from .carry_values import carried_values, is_driven_by_position
from .match import Match, has_saved_layout, match_state
from .positions import WAY_OUT
from .report import LoadReport
from .saved import SavedState, read_state_dict
from .state_dicts import keeps_state


@dataclass(frozen=True)
class Load:
    """Both preparing and committing one belong under `all_or_nothing`, since hooks run in the first phase too."""

    report: LoadReport
    commit: Callable[[], None]


def read_for(optimizer: Optimizer, state_dict: Any, *, from_file: bool = False) -> SavedState:
    """The state dict, after the optimizer's hooks have seen it."""
    if isinstance(state_dict, dict):
        state_dict = without_pickles(dict(state_dict), optimizer) if from_file else dict(state_dict)
    for hook in hooks(optimizer, "load_state_dict_pre"):
        state_dict = hook(optimizer, state_dict) or state_dict
    saved = read_state_dict(state_dict)
    _count_lr_scale(saved, optimizer)
    return saved


def _count_lr_scale(saved: SavedState, optimizer: Optimizer) -> None:
    """timm's `lr_scale` is a part of the rate. Left in our groups, it would look like a factor still to be applied."""
    theirs = [group.values for group in saved.groups if group.optimizer is None]
    if any("lr_scale" in values for values in theirs) and not any("lr_scale" in g for g in optimizer.param_groups):
        for key in ("initial_lr", "lr"):
            rates = [values.get(key) for values in theirs]
            for values in theirs if not includes_scale(rates, theirs, None) else ():
                if values.get(key) is not None:
                    values[key] = values[key] * values.get("lr_scale", 1)
        for values in theirs:
            values.pop("lr_scale", None)


def without_pickles(state_dict: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Loading a state file runs no code from it. What a class would unpickle stays as its constructor set it."""

    def strip(value: Any, outer: str, inner: str) -> None:
        for key, item in value.items() if isinstance(value, dict) else ():
            if key == outer and isinstance(item, dict):
                item.pop(inner, None)
            elif key not in ("state", "param_groups"):
                strip(item, outer, inner)

    runtime = runtime_of(optimizer)
    for instance in [member.within(optimizer) for member in runtime.members.values()] if runtime else [optimizer]:
        for path in filter(None, (traits_of(type(holder)).pickled for holder in with_wrapped(instance))):
            strip(state_dict, *path)
    return state_dict


def prepare_load(
    optimizer: Optimizer, runtime: Runtime, saved: SavedState, *, pool: SavedState | None = None, copies: bool = True
) -> tuple[Load, Match]:
    """`pool` has the tensors of all optimizers that were saved together, in case some have moved to this one."""
    refuse_flat(runtime, "load_state")
    records = runtime.table.follow_names(optimizer.param_groups)
    members = runtime.by_member(records)
    classes = {label: member.cls for label, member in runtime.members.items()}
    model = runtime.model
    aliases = {name for names in model.other_names.values() for name in names}
    names = [name for name in model.order if name not in aliases] if saved.by_name is None else []
    match = match_state(records, classes, pool or saved, model.other_names, model_names=names)
    _refuse_misfits(optimizer, match, members, saved)
    if not pool and saved.by_name is not None:
        match.report.dropped.extend(match.unclaimed(saved, model.order))
    _note_lost_state(runtime, match)
    _note_new_order(optimizer, match, records, saved)

    if share := runtime.share:  # each process takes its own part
        for record in records:
            pairs = zip(record.group["params"], match.saved[record])
            match.saved[record] = [own if id(param) in share.ids else None for param, own in pairs]
    carrier = StateCarrier(copies=copies)
    entries: dict[Member, State] = {member: {} for member in members}
    values = {}
    for member, own in members.items():
        for record in own:
            values[record] = carried_values(match, record, member.cls)
            entries[member].update(carried_entries(carrier, record, match, member.traits))
    if copies:
        values = dict(zip(values, copy.deepcopy(list(values.values()))))

    def commit() -> None:
        if match.doubtful:
            warn(
                "The checkpoint has no parameter names, so its state goes by position. That is right only if the old "
                f"optimizer had these tensors in the same order: {some(match.doubtful, 4)}. To be sure: {WAY_OUT}"
            )
        end_dummy_step(runtime)
        _install(optimizer, runtime, entries, values, saved)
        if runtime.share:
            runtime.share.gathered = None
        for hook in hooks(optimizer, "load_state_dict_post"):
            hook(optimizer)

    return Load(match.report, commit), match


def carried_entries(carrier: StateCarrier, record: Record, match: Match, traits: Traits) -> State:
    return {
        param: carrier.entry(saved.entry, param, record.group, traits, saved.dtype)
        for param, saved in zip(record.group["params"], match.saved[record])
        if saved and saved.entry
    }


def _refuse_misfits(optimizer: Optimizer, match: Match, members: dict[Member, list[Record]], saved: SavedState) -> None:
    if saved.by_name and not match.found and not any(group.optimizer for group in saved.groups):
        ours = next(iter(match.saved)).names
        raise ValueError(
            f"The checkpoint's parameter names ({some(list(saved.by_name), 3)}) are none of this optimizer's "
            f"({some(ours, 3)}). Rename them, or delete param_names to load by position."
        )
    for member, records in members.items():
        groups = [group for group in saved.groups if group.optimizer in (None, records[0].optimizer)]
        has_more = groups and any(_own_part(saved, records[0].optimizer))
        if (
            has_more
            and len(with_wrapped(member.within(optimizer))) > 1
            and not has_saved_layout(match, records, groups)
        ):
            match.faults.append(f"{member.cls.__name__} stores its state by position, and its groups have changed")
    if match.faults:
        remedy = "Restore the model as it was saved, load, change the model and call factory.refresh."
        if saved.by_name is None and not saved.is_distributed:
            remedy = f"It has no names, and its tensors may be in another order. {WAY_OUT}"
        raise ValueError(f"The checkpoint does not fit, and nothing was loaded: {some(match.faults)}. {remedy}")


def _note_lost_state(runtime: Runtime, match: Match) -> None:
    """A flattened distributed load reads only the keys that the optimizer has at the time, and so may bring none."""
    for record, found in match.saved.items():
        empty = [(name, saved) for name, saved in zip(record.names, found) if saved and saved.entry == {}]
        match.report.new.extend(name for name, saved in empty if keeps_state(runtime, record, saved.group.values))


def _note_new_order(optimizer: Optimizer, match: Match, records: list[Record], saved: SavedState) -> None:
    if has_torch_scheduler(optimizer) or is_driven_by_position(saved.groups):
        now = [next(iter(match.sources[record]), None) for record in records]
        if now != saved.groups and saved.groups and saved.by_name is not None:
            before, after = (some([str(item.name) for item in items]) for items in (saved.groups, records))
            match.note_change(
                f"the groups [{before}] -> [{after}], but a scheduler such as LambdaLR keeps its rates by position. "
                "Build that anew from its step, and do not load its state"
            )


def _own_part(saved: SavedState, label: str) -> tuple[dict[str, Any], dict[Any, Any]]:
    """What one class has stored beside its tensors' state: keys of the state dict, and keys of `state`."""
    if "extras" in saved.extras:  # from a CombinedOptimizer
        extras = dict(saved.extras["extras"].get(label, {}))
        return extras, extras.pop("state", saved.loose)
    return saved.extras, saved.loose


def _install(
    optimizer: Optimizer, runtime: Runtime, entries: dict[Member, State], values: dict[Record, Any], saved: SavedState
) -> None:
    """In place, because trainers hold on to `state`, `param_groups` and the dicts in it."""
    table, progress = runtime.table, runtime.progress
    for record, taken in values.items():
        table.set_loaded_values(record, taken)
        table.mark_state_fitted(record)
    for member, records in runtime.by_member(table.records).items():
        label, state = records[0].optimizer, entries[member]
        is_new = not state and not any(group.optimizer in (None, label) for group in saved.groups)
        with working(member, optimizer, records) as instance:
            extras, loose = _own_part(saved, label)
            if member.instance is not None and member.traits.is_torch:
                loose = {}
            # What the constructor has made serves where the checkpoint has nothing.
            made = {
                key: entry
                for key, entry in instance.state.items()
                if progress.pristine or (is_new and not isinstance(key, Tensor))
            }
            state = {**made, **copy.deepcopy(loose), **state}
            if member.instance is not None:
                for param in tensors_of(instance.param_groups):
                    optimizer.state.pop(param, None)
            _let_class_load(runtime, member, instance, records, state, None if is_new else extras, saved)
        for record in records if member.traits.is_torch else ():
            complete_state(member.traits, record.group, optimizer.state)
    progress.pristine, progress.is_distributed_load = False, saved.is_distributed
    steps = [group.values.get("scheduler_step") for group in saved.groups]
    progress.loaded_step = max((step for step in steps if isinstance(step, int)), default=0)
    if (scheduler := runtime.live_scheduler()) and progress.placed:
        scheduler._write_after_load()


def _let_class_load(
    runtime: Runtime,
    member: Member,
    instance: Any,
    records: list[Record],
    state: State,
    extras: dict[str, Any] | None,
    saved: SavedState,
) -> None:
    """Give the class its say: `__setstate__` updates old state, and many classes have a load of their own."""
    cls, groups = member.cls, [record.group for record in records]
    params = tensors_of(groups)
    index = dict(zip(params, range(len(params))))
    state_dict = {
        **copy.deepcopy(extras or {}),
        "state": {
            index[key] if isinstance(key, Tensor) else key: entry
            for key, entry in state.items()
            if not isinstance(key, Tensor) or key in index
        },
        "param_groups": [{**group, "params": [index[param] for param in group["params"]]} for group in groups],
    }
    has_own_hooks = member.instance is not None and extras is not None  # a single optimizer's have run already
    for hook in hooks(instance, "load_state_dict_pre") if has_own_hooks else ():
        state_dict = hook(instance, state_dict) or state_dict
    if cls.load_state_dict is Optimizer.load_state_dict or extras is None:
        instance.state.clear()
        instance.state.update(state)
        if extras is not None or member.traits.is_torch:
            cls.__setstate__(instance, {"state": instance.state, "param_groups": instance.param_groups})
    else:
        with without_hooks(instance):
            cls.load_state_dict(instance, state_dict)
        for record, loaded in zip(records, instance.param_groups):
            runtime.table.set_values(record, {key: value for key, value in loaded.items() if key not in record.group})
        place_groups(instance, groups)
        if any("param_dtypes" in group.values for group in saved.groups):  # else the cast may be needed
            undo_casts(instance, {param: state[param] for param in params if param in state})
    for hook in hooks(instance, "load_state_dict_post") if has_own_hooks else ():
        hook(instance)


def undo_casts(instance: Any, given: State) -> None:
    for holder in with_wrapped(instance):
        for param in given.keys() & holder.state.keys():
            without_torchs_cast(given[param], holder.state[param], param)
