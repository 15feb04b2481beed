"""Loads a state dict into an optimizer: read, match, convert, and only then install."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from .._config.traits import Traits, traits_of
from .._errors import some, warn
from .._planning.pieces import Pieces
from .._runtime.groups import LiveGroup, includes_scale, plain
from .._runtime.inner import InnerOptimizer, moment_keys, with_wrapped
from .._runtime.resuming import Resume, position_of_new_part, read_position
from .._runtime.runtime import Runtime, runtime_of
from .._runtime.scheduler import scheduling_of
from .._runtime.stages import set_histories
from .._schedules.timeline import is_frozen
from .._torch import State, StateDict, has_torch_scheduler, hooks
from .._views.view import views_in
from .convert import Borrower, StateConverter, converted_entry, converted_values, is_driven_by_position, stored_base
from .install import install_state, install_values
from .match import LoadReport, Match, has_saved_layout, joined_reports, match_state
from .positions import WAY_OUT
from .resize import Resizer
from .saved import SavedState, movable, read_state_dict


@dataclass(frozen=True)
class Load:
    """A checked load, which `commit` installs.

    Call `read_for`, `prepare_load` and `commit` inside `all_or_nothing`, because a pre-load hook may change things.
    """

    report: LoadReport
    commit: Callable[[], None]


def read_for(
    optimizer: Optimizer, state_dict: object, *, from_file: bool = False, called_by_dcp: bool = False
) -> SavedState:
    """Read a state dict, after the optimizer's hooks and its engine have seen it.

    `called_by_dcp` says that distributed checkpointing is the caller.
    """
    if isinstance(state_dict, dict):
        state_dict = without_pickles(dict(state_dict), optimizer) if from_file else dict(state_dict)
    for hook in hooks(optimizer, "load_state_dict_pre"):
        state_dict = hook(optimizer, state_dict) or state_dict
    if runtime := runtime_of(optimizer):
        live_groups = runtime.engine.groups_to_store(optimizer, runtime.table, runtime.clock)
        state_dict = runtime.engine.before_load(state_dict, live_groups)
    saved = read_state_dict(state_dict, called_by_dcp=called_by_dcp)
    _count_lr_scale(saved, optimizer)
    return saved


def _count_lr_scale(saved: SavedState, optimizer: Optimizer) -> None:
    """Fold timm's `lr_scale` into the rates. Left in our groups, it would look like a factor still to be applied."""
    theirs = [group.values for group in saved.groups if group.optimizer is None]
    if not any("lr_scale" in values for values in theirs) or any("lr_scale" in g for g in optimizer.param_groups):
        return
    for key in ("initial_lr", "lr"):
        if not includes_scale([values.get(key) for values in theirs], theirs, None):
            for values in theirs:
                if values.get(key) is not None:
                    values[key] = values[key] * values.get("lr_scale", 1)
    for values in theirs:
        values.pop("lr_scale", None)


def without_pickles(state_dict: StateDict, optimizer: Optimizer) -> dict[str, Any]:
    """Remove what a class would unpickle, so that a state file runs no code. It stays as the constructor set it."""
    runtime = runtime_of(optimizer)
    for instance in (
        [inner.within(optimizer) for inner in runtime.inner_optimizers.values()] if runtime else [optimizer]
    ):
        for path in filter(None, (traits_of(type(holder)).pickled for holder in with_wrapped(instance))):
            _remove(state_dict, *path)
    return state_dict


def _remove(value: dict[Any, Any], outer: str, inner: str) -> None:
    for key, item in value.items():
        if key == outer and isinstance(item, dict):
            item.pop(inner, None)
        elif key not in ("state", "param_groups") and isinstance(item, dict):
            _remove(item, outer, inner)


def prepare_load(
    optimizer: Optimizer,
    runtime: Runtime,
    saved: SavedState,
    *,
    all_parts: SavedState | None = None,
    caller_keeps_state: bool = True,
) -> tuple[Load, Match]:
    """Check and convert the saved state, and change nothing yet.

    If the caller keeps the state dict, later steps must not write into it. Where a model has several optimizers,
    `all_parts` has the state of the tensors that have moved from one to another.
    """
    live_groups, engine = runtime.table.sync_groups(optimizer.param_groups), runtime.engine
    match = _checked_match(optimizer, runtime, live_groups, saved, all_parts)
    # These were saved with the placeholder state of a distributed checkpoint.
    saved_as_blank = [
        param
        for live, found in match.saved.items()
        for param, source in zip(live.group["params"], found)
        if source and source.entry is None and not source.is_missing
    ]
    borrower = Borrower()
    converter = StateConverter(borrower if caller_keeps_state else None, optimizer.state)
    entries, values = _converted(runtime, live_groups, match, converter)
    _note_jumps(runtime, match, saved)
    if caller_keeps_state:
        values = dict(zip(values, copy.deepcopy(list(values.values()))))

    def commit() -> None:
        if match.doubtful:
            warn(
                "The checkpoint has no parameter names, so its state goes by position. That is right only if the old "
                f"optimizer had these tensors in the same order: {some(match.doubtful, 4)}. To be sure: {WAY_OUT}"
            )
        runtime.do_deferred()
        # A distributed load writes in place, so an earlier release's placeholder may be in the state already.
        for param in saved_as_blank:
            optimizer.state.pop(param, None)
        install_values(runtime.table, match, values)
        if engine.shows_shapes:
            for live in live_groups:
                runtime.table.record_shapes_and_dtypes(live)
        install_state(optimizer, runtime, entries, saved)
        borrower.separate_before_next_step(runtime)
        engine.after_load()
        set_histories(runtime, saved.histories)
        _tell_scheduler(runtime, match, saved, values)
        for hook in hooks(optimizer, "load_state_dict_post"):
            hook(optimizer)

    return Load(match.report, commit), match


def _checked_match(
    optimizer: Optimizer,
    runtime: Runtime,
    live_groups: list[LiveGroup],
    saved: SavedState,
    all_parts: SavedState | None,
) -> Match:
    """Pair each tensor with its saved state, and raise where that state does not fit."""
    model = runtime.model
    classes = {label: inner.cls for label, inner in runtime.inner_optimizers.items()}
    aliases = {name for names in model.other_names.values() for name in names}
    names = [name for name in model.order if name not in aliases] if saved.by_name is None else list(model.order)
    resizer = Resizer(model, runtime.inner_optimizers)
    match = match_state(
        live_groups, classes, saved, model.other_names, all_parts=all_parts, model_names=names, resizer=resizer
    )
    if not all_parts:
        _refuse_other_names(match, saved)
    _refuse_misfits(optimizer, match, runtime.by_inner(live_groups), saved)
    if not all_parts and saved.by_name is not None:
        match.report.dropped.extend(match.unclaimed(saved, model.order))
    _note_lost_state(runtime, match)
    _check_order(runtime.engine.outermost(optimizer), match, live_groups, saved)
    _refuse_missing_state(_thawed_without_state(optimizer, runtime, match, saved), saved)
    return match


def _converted(
    runtime: Runtime, live_groups: list[LiveGroup], match: Match, converter: StateConverter
) -> tuple[State, dict[LiveGroup, dict[str, Any]]]:
    """Return the state of the tensors that this process keeps, and each group's values."""
    entries, values = State(), {}
    for inner, its_groups in runtime.by_inner(live_groups).items():
        for live in its_groups:
            pairs = zip(live.group["params"], match.saved[live])
            match.saved[live] = [found if runtime.engine.keeps_state_of(param) else None for param, found in pairs]
            values[live] = converted_values(match, live, inner.cls)
            entries.update(converted_entries(converter, live, match, inner.traits, runtime.model.cuts))
    return entries, values


def _tell_scheduler(runtime: Runtime, match: Match, saved: SavedState, values: dict[LiveGroup, dict[str, Any]]) -> None:
    clock, resume, scheduling = runtime.clock, runtime.instance_of(Resume), runtime.live_scheduling()
    clock.note_load(saved.step, saved.counted_updates)
    if runtime.engine.loads_scheduler:
        clock.place()
    resume.rates = {live.name: loaded["lr"] for live, loaded in values.items() if loaded.get("lr") is not None}
    resume.changed = list(dict.fromkeys(match.rescheduled))
    resume.tokens = next((group.values.get("scheduler_tokens") for group in saved.groups), None)
    if not scheduling:
        return
    for live, sources in match.sources.items():
        if sources and (base := stored_base(live, sources[0])):
            scheduling.set_base_of_added(live, base)
    if clock.is_started:
        scheduling.write_after_load()
        scheduling.convert_epochs()


def converted_entries(
    converter: StateConverter, live: LiveGroup, match: Match, traits: Traits, cuts: Mapping[str, Pieces]
) -> State:
    views = views_in(cuts, [live])
    return {
        param: converted_entry(
            converter, live, views.get(param) if views else None, param, saved.entry, traits, saved.dtype
        )
        for param, saved in zip(live.group["params"], match.saved[live])
        if saved and saved.entry
    }


def _refuse_other_names(match: Match, saved: SavedState) -> None:
    is_plain = not any(group.optimizer for group in saved.groups)
    if saved.by_name and not match.found and (is_plain or any(tensor.entry for tensor in saved.tensors)):
        ours = next(iter(match.saved)).names
        raise ValueError(
            f"The checkpoint's parameter names ({some(list(saved.by_name), 3)}) are none of this optimizer's "
            f"({some(ours, 3)}), and do not pair with them by order and shape. Rename them in its param_names. "
            "To start afresh, do not load it."
        )


def _refuse_misfits(
    optimizer: Optimizer, match: Match, inner_optimizers: dict[InnerOptimizer, list[LiveGroup]], saved: SavedState
) -> None:
    for inner, live_groups in inner_optimizers.items():
        groups = [group for group in saved.groups if group.optimizer in (None, live_groups[0].optimizer)]
        has_more = groups and any(saved.beside_tensors(live_groups[0].optimizer))
        if (
            has_more
            and len(with_wrapped(inner.within(optimizer))) > 1
            and not has_saved_layout(match, live_groups, groups)
        ):
            match.faults.append(f"{inner.cls.__name__} stores its state by position, and its groups have changed")
    if match.faults:
        remedy = "Restore the model as it was saved, load, change the model and call factory.refresh."
        if match.has_other_shapes:
            remedy += " If only the number of rows has changed, set on_resize."
        if saved.by_name is None and not saved.is_distributed:
            remedy = f"It has no names, and its tensors may be in another order. {WAY_OUT}"
        raise ValueError(f"The checkpoint does not fit, and nothing was loaded: {some(match.faults)}. {remedy}")


def _note_jumps(runtime: Runtime, match: Match, saved: SavedState) -> None:
    """Say by how much each group's rate jumps where its schedule has changed, as it does with the run's length."""
    scheduling, noted = runtime.live_scheduling(), set()
    step = saved.step or saved.counted_updates  # a flattened checkpoint has only the class's count
    changed = set(match.rescheduled)
    for live, sources in match.sources.items():
        if not (scheduling and live.name in changed and sources and live.owner not in noted) or scheduling.takes_metric:
            continue
        stored = sources[0].values
        by_tokens = scheduling.steps_for(stored.get("scheduler_tokens"))
        before, after = plain(stored.get("lr")), scheduling.rate_at(live, step, by_tokens)
        if before and after is not None and not math.isclose(before, after, rel_tol=1e-3):
            noted.add(live.owner)
            line = f"{live.name}: at step {step} the lr jumps from {before:.3g} to {after:.3g}"
            match.report.changed.insert(0, f"{line}, by a factor of {after / before:.3g}")


def _note_lost_state(runtime: Runtime, match: Match) -> None:
    """Report tensors with an empty entry as new. A flattened distributed load gives that for state it skipped."""
    for live, found in match.saved.items():
        empty = [(name, saved) for name, saved in zip(live.names, found) if saved and saved.entry == {}]
        match.report.new.extend(name for name, saved in empty if _keeps_state(runtime, live, saved.group.values))


def _keeps_state(runtime: Runtime, live: LiveGroup, values: dict[str, Any]) -> bool:
    """Return whether each tensor of the group has state once it has been updated under these values."""
    traits = runtime.inner_optimizers[live.optimizer].traits
    if not traits.is_torch:
        # A fresh optimizer asked for all keys of its class, so an empty entry means that the class keeps none.
        return not runtime.clock.is_fresh
    return not traits.joint_state and (traits.counts_steps or bool(moment_keys(traits, {**live.group, **values})))


def _refuse_missing_state(groups: list[str], saved: SavedState) -> None:
    if not groups:
        return
    text = (
        f"{some(groups)} had begun to train by step {saved.step or saved.counted_updates}, but no state came with the "
        "load. A distributed checkpoint loads only the state that the optimizer has already. Load it into a new "
        "optimizer, through get_state_dict and set_state_dict."
    )
    if saved.called_by_dcp or any(tensor.entry for tensor in saved.tensors):
        raise ValueError(text)
    warn(text)  # before 0.4, an optimizer that had never stepped was saved just so


def _thawed_without_state(optimizer: Optimizer, runtime: Runtime, match: Match, saved: SavedState) -> list[str]:
    """Return the groups that were training when saved, and for which the load has not even a blank."""
    if runtime.clock.is_fresh and saved.step == runtime.clock.step and not saved.called_by_dcp:
        return []  # its own state dict, which some trainers load at the start
    lost, step = [], saved.step or saved.counted_updates
    is_later = saved.called_by_dcp and not runtime.clock.is_fresh and step > runtime.clock.step
    for live, found in match.saved.items():
        # A flattened load gives an empty entry where this optimizer has none, whatever the later run had there.
        empty = next((source for source in found if source and source.entry == {}), None) if is_later else None
        if empty and not live.is_frozen_at(step - 1) and _keeps_state(runtime, live, empty.group.values):
            lost.append(live.name)
        has_elements = any(param.numel() for param in live.group["params"])  # a process may have no piece of them
        if not has_elements or not all(source and source.is_missing for source in found):
            continue
        values = match.sources[live][0].values
        frozen_until = values.get("configured", {}).get("frozen_until", 0)
        # It is text where it was counted in tokens.
        if isinstance(frozen_until, str) or is_frozen(frozen_until, saved.step - 1) or values.get("has_no_state"):
            continue
        # Without these two causes, a group lacks state only if it has had no gradient or the user has reset it.
        may_be_lost = (frozen_until or saved.called_by_dcp) and not any(map(optimizer.state.get, live.group["params"]))
        is_stateless = runtime.inner_optimizers[live.optimizer].traits.is_torch and not _keeps_state(
            runtime, live, values
        )
        if may_be_lost and not is_stateless:
            lost.append(live.name)
    return lost


def _check_order(optimizer: Optimizer, match: Match, live_groups: list[LiveGroup], saved: SavedState) -> None:
    if has_torch_scheduler(optimizer) or is_driven_by_position(saved.groups):
        now = [next(iter(match.sources[live]), None) for live in live_groups]
        if now != saved.groups and saved.groups and saved.by_name is not None:
            before, after = (some([str(item.name) for item in items]) for items in (saved.groups, live_groups))
            text = f"the groups [{before}] -> [{after}], but a scheduler such as LambdaLR keeps its rates by position"
            if has_torch_scheduler(optimizer):
                raise ValueError(
                    f"The checkpoint does not fit, and nothing was loaded: {text}. Load the optimizer first. Then "
                    "build that scheduler anew from its step, and do not load its state."
                )
            match.note_change(f"{text}. Build that anew from its step, and do not load its state")


# Loads the state of optimizers that are stepped apart.


def prepare_parts(pairs: Mapping[str, Any], state_dict: Mapping[str, Any], *, from_file: bool) -> Load:
    """Prepare a load for all parts. A tensor finds its state in whichever part it was saved."""
    saved = {}
    for name, part in state_dict.items():
        if not isinstance(part, Mapping) or not {"optimizer", "scheduler"} <= part.keys():
            raise ValueError(f'The state of part "{name}" lacks its optimizer or its scheduler.')
        part_state = part["optimizer"]
        saved[name] = (
            read_for(pairs[name][0], part_state, from_file=from_file) if name in pairs else read_state_dict(part_state)
        )
    present = {name: _names_in(optimizer) for name, (optimizer, _) in pairs.items()}
    all_parts = movable(saved, present)
    positions = [read_position(part["scheduler"]) for part in state_dict.values()]
    loads, found = [], set()
    for name, (optimizer, _) in pairs.items():
        runtime = runtime_of(optimizer)
        assert runtime
        part_state = saved.get(name) or SavedState(groups=[], by_name=None)
        load, match = prepare_load(
            optimizer, runtime, part_state, all_parts=all_parts, caller_keeps_state=not from_file
        )
        loads.append(load)
        found.update(match.found)

    def commit() -> None:
        for load in loads:
            load.commit()
        for name, (_, scheduler) in pairs.items():
            if name in state_dict:
                scheduler.load_state_dict(state_dict[name]["scheduler"])
            else:
                scheduling_of(scheduler).load(position_of_new_part(positions))

    dropped = [str(tensor.name) for tensor in all_parts.tensors if id(tensor) not in found] if all_parts else []
    return Load(joined_reports([load.report for load in loads], dropped), commit)


def _names_in(optimizer: Optimizer) -> set[str]:
    runtime = runtime_of(optimizer)
    assert runtime
    return {name for live in runtime.table.sync_names(optimizer.param_groups) for name in live.names}
