"""`factory.refresh`, for one optimizer or for those of `per_group`."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._checkpoint.convert import StateConverter, converted_entry, converted_values, is_driven_by_position, is_wanted
from ._checkpoint.install import install_state, install_values, replace_entries
from ._checkpoint.match import LoadReport, Match, joined_reports, match_state
from ._checkpoint.resize import Resizer
from ._checkpoint.saved import SavedState, movable, read_live
from ._engines.choice import engine_for
from ._errors import config_error, some, suggest
from ._freezing import freeze
from ._helpers import by_class, map_inside, map_tensors, plain_tensors
from ._optimizer import CombinedOptimizer, assemble, combine, is_hook_of
from ._parts import GroupOptimizers
from ._plan import build_optimizer
from ._planning.data import PlanData
from ._planning.pieces import Pieces
from ._runtime.accumulation import join_the_count
from ._runtime.backward import sync_gradient_hooks
from ._runtime.build import Builder, Built
from ._runtime.engine import Need
from ._runtime.groups import LiveGroup, is_stage_key
from ._runtime.inner import InnerOptimizer, new_state, place_groups, shallow_copy, with_wrapped
from ._runtime.resuming import position_of_new_part
from ._runtime.runtime import ATTRIBUTE, Runtime
from ._runtime.scheduler import GroupScheduler, Scheduling, scheduling_of
from ._torch import HOOKS, State, TensorState, has_torch_scheduler, point_lbfgs_at_its_group
from ._traverser import Observation, Tree
from ._views.view import View, dtypes_seen, views_in

Pair = tuple[Optimizer, GroupScheduler]


def scheduling_to_refresh(optimizer: Optimizer, scheduler: LRScheduler) -> Scheduling:
    """Check the arguments of `factory.refresh`. Return what is behind the scheduler, or behind that of any part."""
    if isinstance(scheduler, GroupScheduler):
        scheduling_of(scheduler).runtime.engine.require("refresh", Need.MODEL_TENSORS, Need.CHANGING_GROUPS)
    if isinstance(optimizer, GroupOptimizers) and scheduler is None:
        return scheduling_of(next(iter(optimizer.values()))[1])
    if not isinstance(scheduler, GroupScheduler) or scheduler.optimizer is not optimizer:
        raise TypeError(
            "refresh takes an optimizer and the scheduler that the factory returned with it, "
            "or what per_group returned."
        )
    return scheduling_of(scheduler)


def refresh_pair(data: PlanData, tree: Tree, pair: Pair, rows: Mapping[str, Any]) -> LoadReport:
    builder, schedules = Builder(data, tree, range(len(tree)), engine_for(tree)), scheduling_of(pair[1]).schedules
    built = {"": build_optimizer(builder, schedules.only, schedules.part)}
    return _refresh(data, tree, {"": pair}, built, _read({"": pair}), rows)


def refresh_parts(data: PlanData, tree: Tree, parts: dict[str, Pair], rows: Mapping[str, Any]) -> LoadReport:
    """Refresh all parts. One with nothing left to train leaves them, and one that has something now joins them."""
    builder, saved = Builder(data, tree, range(len(tree)), engine_for(tree)), _read(parts)
    by_part = scheduling_of(next(iter(parts.values()))[1]).schedules.part is not None
    names, model_ids = builder.parts if by_part else builder.planned_groups, set(map(id, tree.tensors))
    for name, (_, scheduler) in parts.items():
        if name not in names and kept_by_hand(scheduling_of(scheduler).runtime, model_ids, set()):
            raise ValueError(f'Part "{name}" has only groups from add_param_group left. Unfreeze one of its tensors.')

    def build(name: str) -> Built:
        return build_optimizer(builder, None, name) if by_part else build_optimizer(builder, name)

    positions = [scheduling_of(scheduler).position for _, scheduler in parts.values()]
    pairs = {name: parts.get(name) or assemble(build(name)) for name in names}
    report = _refresh(data, tree, pairs, {name: build(name) for name in names}, saved, rows)
    for name in pairs.keys() - parts.keys():
        scheduling_of(pairs[name][1]).go_to(position_of_new_part(positions), places=True)
    parts.clear()
    parts.update(pairs)
    return report


def with_earlier_example(tree: Tree, observation: Observation) -> Tree:
    """Give the tree what the build's example showed. Raise if a tensor would train that is newer than that."""
    seen = set(observation.names)
    if unseen := [name for name in compress(tree.stored_names, tree.requires_grad & tree.is_first) if name not in seen]:
        text = f"the build's example has not seen {some(sorted(unseen), 4)}, so their roles and depths are not known."
        raise config_error([("example", f"{text} Pass example= to refresh.")])
    tree.observation = observation.for_names(tree.stored_names)
    return tree


def _checked_rows(rows: Mapping[str, Any], data: PlanData) -> dict[str, torch.Tensor]:
    """Return the old rows as tensors, each under the first name of its parameter."""
    first_of = {data.names[other]: first for first, tied in data.ties.items() for other in tied}
    index_of, checked = dict(zip(data.names, range(len(data.names)))) | first_of if rows else {}, {}
    for name, given in rows.items():
        if name not in index_of:
            raise ValueError(f'rows: the model has no parameter "{name}". {suggest(name, data.names)}')
        old_rows, shape = torch.as_tensor(given, device="cpu"), data.shapes[index_of[name]]
        count = shape[index_of[name] in data.rows_in_columns] if shape else 0
        if old_rows.shape != (count,) or old_rows.dtype not in (torch.int32, torch.int64) or (old_rows < -1).any():
            raise ValueError(
                f"rows: {name} {tuple(shape)} needs {count} whole numbers, each an old row or -1, and not "
                f"{old_rows.dtype} of the shape {tuple(old_rows.shape)}. For a mask, pass mask.nonzero().flatten()."
            )
        checked[data.names[index_of[name]]] = old_rows.long()
    return checked


def _read(pairs: Mapping[str, Pair]) -> dict[str, SavedState]:
    for _, scheduler in pairs.values():
        scheduling_of(scheduler).runtime.do_deferred()
    return {
        name: read_live(optimizer, scheduling_of(scheduler).runtime) for name, (optimizer, scheduler) in pairs.items()
    }


@torch.inference_mode(False)  # or the state that it makes could not be updated outside that mode
def _refresh(
    data: PlanData,
    tree: Tree,
    pairs: Mapping[str, Pair],
    built: Mapping[str, Built],
    saved: Mapping[str, SavedState],
    rows: Mapping[str, Any],
) -> LoadReport:
    """Refresh the pairs, which are given by the name of their part. Nothing changes until all are known to work."""
    model_ids, model_names, indices = set(map(id, tree.tensors)), set(data.names), _checked_rows(rows, data)
    present = {
        part: {name for live in new.runtime.table.live_groups for name in live.names} for part, new in built.items()
    }
    all_parts = movable(saved, present)
    assert all_parts
    prepared: dict[Pair, Refresh] = {}
    for name, (optimizer, scheduler) in pairs.items():
        added = kept_by_hand(scheduling_of(scheduler).runtime, model_ids, model_names)
        part_state = saved.get(name) or SavedState(groups=[], by_name=None)
        prepared[optimizer, scheduler] = prepare_refresh(
            optimizer, scheduling_of(scheduler), built[name], added, part_state, all_parts, model_ids, indices
        )
    for (optimizer, scheduler), refresh in prepared.items():
        _change_classes(optimizer, scheduling_of(scheduler).runtime, refresh.inner_optimizers)
        refresh.commit()
        sync_gradient_hooks(optimizer)
    freeze(data, tree, [])
    matches = [refresh.match for refresh in prepared.values()]
    found = set().union(*(match.found for match in matches))
    gone = [str(tensor.name) for tensor in all_parts.tensors if id(tensor) not in found]
    lost = [name for match in matches for name in match.report.dropped]
    return joined_reports([match.report for match in matches], gone + lost)


# Brings a running optimizer and scheduler up to date with a model that has changed.


@dataclass(frozen=True)
class Refresh:
    match: Match
    inner_optimizers: dict[str, InnerOptimizer]  # each with an instance of its own, which may be the optimizer itself
    commit: Callable[[], None]  # to be called once the optimizer has been given `inner_optimizers`


def kept_by_hand(runtime: Runtime, model_ids: set[int], model_names: set[str]) -> list[LiveGroup]:
    """Return the groups that the user added, less any tensors of the model: the plan knows nothing of the rest."""
    live_groups = []
    for live in (live for live in runtime.table.live_groups if live.added):
        kept = [index for index, param in enumerate(live.group["params"]) if id(param) not in model_ids]
        names = [live.names[index] for index in kept]
        if not model_names.isdisjoint(names):
            names = [f"{live.name}.{name}" for name in names]
        group = {**live.group, "params": [live.group["params"][index] for index in kept]}
        if kept:
            live_groups.append(dataclasses.replace(live, group=group, names=names, shapes=[], seen={}))
    return live_groups


def prepare_refresh(
    optimizer: Optimizer,
    scheduling: Scheduling,
    built: Built,
    added: list[LiveGroup],
    saved: SavedState,
    all_parts: SavedState,
    live_ids: set[int],
    rows: Mapping[str, Tensor],
) -> Refresh:
    """Prepare to turn an optimizer into `built`, a fresh build. `saved` is its state, and `all_parts` everyone's."""
    runtime: Runtime = scheduling.runtime
    new, planned = built.runtime, built.runtime.table.live_groups
    if clash := {live.name for live in added} & {live.name for live in planned}:
        raise config_error([(f"groups.{min(clash)}", "a group from add_param_group has this name. Rename one.")])
    # The instances stay, with whatever a class keeps in its attributes.
    old = {
        inner.cls: InnerOptimizer(inner.cls, inner.within(optimizer), inner.settings)
        for inner in runtime.inner_optimizers.values()
    }
    inner_optimizers = {live.optimizer: old[runtime.inner_optimizers[live.optimizer].cls] for live in added}
    inner_optimizers = {
        **{label: old.get(inner.cls, inner) for label, inner in new.inner_optimizers.items()},
        **inner_optimizers,
    }
    if len(inner_optimizers) > 1 and (
        alone := [m.cls.__name__ for m in inner_optimizers.values() if m.traits.needs_closure]
    ):
        raise config_error([("optimizer", f"{alone[0]} cannot be combined with the groups from add_param_group.")])

    live_groups = [*planned, *added]
    classes = {label: inner.cls for label, inner in inner_optimizers.items()}
    resizer = Resizer(new.model, {**inner_optimizers, **new.inner_optimizers}, rows)
    match = match_state(
        live_groups, classes, saved, new.model.other_names, all_parts=all_parts, live_ids=live_ids, resizer=resizer
    )
    values = {live: converted_values(match, live, classes[live.optimizer]) for live in planned}
    state = _carried(match, inner_optimizers, new.model.cuts, lambda saved: saved.entry)
    # A wrapped optimizer may have a state of its own beside its wrapper's.
    inner_states = [
        (holder, fresh, _carried(match, {label: inner_optimizers[label]}, new.model.cuts, _reader_of(holder.state)))
        for label, inner in new.inner_optimizers.items()
        for holder, fresh in zip(with_wrapped(inner_optimizers[label].instance)[1:], with_wrapped(inner.instance)[1:])
        if holder is not fresh and holder.state is not inner_optimizers[label].instance.state
    ]
    made = {
        key: entry
        for inner in new.inner_optimizers.values()
        for key, entry in _of_tensors(inner.instance.state).items()
    }
    before = [live.name for live in runtime.table.live_groups]
    is_driven = has_torch_scheduler(optimizer) or is_driven_by_position(
        [g for g in saved.groups if g.name in before[:1]]
    )
    if is_driven and (gone := sorted(set(before).difference(live.name for live in live_groups))):
        raise ValueError(
            f"The refresh would remove the torch groups {some(gone)}, but a scheduler such as LambdaLR keeps its "
            "rates by position. Call the factory for a new optimizer, load this one's state dict into it, and then "
            "build that scheduler anew."
        )

    def commit() -> None:
        install_values(new.table, match, values)
        join_the_count(new.table, [live for live in planned if not match.sources[live]], runtime.table.live_groups)
        runtime.planned_order = [live.name for live in planned]
        runtime.table.replace(live_groups, new.table)
        runtime.model, runtime.defaults, runtime.options = new.model, new.defaults, new.options
        runtime.engine, runtime.stepping, runtime.watched = new.engine, new.stepping, new.watched
        runtime.resident = {name: runtime.resident.get(name, targets) for name, targets in new.resident.items()}
        place_groups(optimizer, runtime.table.groups)
        install_state(optimizer, runtime, {**made, **state})
        for holder, fresh, carried in inner_states:
            replace_entries(holder.state, {**_of_tensors(fresh.state), **carried})
        if any(inner.traits.joint_state for inner in runtime.inner_optimizers.values()):
            point_lbfgs_at_its_group(optimizer)
        earlier = scheduling.schedules
        kept = {live.split_from or live.name: earlier.of(live) for live in added}
        scheduling.attach(
            dataclasses.replace(built.schedules, timelines={**kept, **built.schedules.timelines}), earlier
        )
        scheduling.follow_renamed_groups()
        scheduling.write()

    return Refresh(match, inner_optimizers, commit)


def _carried(
    match: Match,
    inner_optimizers: dict[str, InnerOptimizer],
    cuts: Mapping[str, Pieces],
    entry_of: Callable[[Any], Any],
) -> State:
    converter, state = StateConverter(), {}
    for live, found in match.saved.items():
        if live.optimizer not in inner_optimizers:
            continue
        traits, views = inner_optimizers[live.optimizer].traits, views_in(cuts, [live])
        for param, dtype, saved in zip(live.group["params"], dtypes_seen(live), found):
            if not saved or not (entry := entry_of(saved)):
                continue
            view, is_own = views.get(param) if views else None, saved.tensor is param
            has_same_keys = all(is_wanted(key, live, view or View(), param) for key in filter(is_stage_key, entry))
            if is_own and not traits.is_torch and saved.dtype == dtype and has_same_keys and _is_on(entry, param):
                state[param] = entry  # it may hold objects that others refer to
                continue
            if not is_own:  # where a tie was undone, each tensor needs state of its own
                entry = map_tensors(entry, lambda tensor, _: map_inside(tensor, Tensor.clone))
            state[param] = converted_entry(converter, live, view, param, entry, traits, saved.dtype)
    return state


def _reader_of(state: State) -> Callable[[Any], Any]:
    return lambda saved: state.get(saved.tensor)


def _is_on(entry: TensorState, param: Tensor) -> bool:
    return all(tensor.device == param.device for tensor in plain_tensors(entry) if tensor.ndim)


def _of_tensors(state: State) -> State:
    return {key: entry for key, entry in state.items() if isinstance(key, Tensor)}


def _change_classes(optimizer: Optimizer, runtime: Runtime, inner_optimizers: dict[str, InnerOptimizer]) -> None:
    """Change what does the work inside `optimizer`, as when a thaw brings in the first tensors of a second class.

    The user and the trainer hold this very object, so only a new `__class__` can do that.
    """
    (label, first), *others = inner_optimizers.items()
    if not others and not isinstance(optimizer, CombinedOptimizer) and _root(first.cls) is _root(type(optimizer)):
        if first.instance is not optimizer:
            kept = ("state", "param_groups", *HOOKS.values())
            vars(optimizer).update({key: value for key, value in vars(first.instance).items() if key not in kept})
            optimizer.__class__ = type(first.instance)
        runtime.inner_optimizers = {label: InnerOptimizer(first.cls, None, first.settings)}
        return
    runtime.inner_optimizers = dict(inner_optimizers)
    for label, inner in inner_optimizers.items():
        if inner.instance is optimizer:
            runtime.inner_optimizers[label] = InnerOptimizer(inner.cls, _detached(optimizer, inner.cls), inner.settings)
    optimizer.__class__ = _combined_class(_root(type(optimizer)))
    combine(optimizer, runtime.inner_optimizers.values())


def _detached(optimizer: Optimizer, cls: type) -> Optimizer:
    """Return the optimizer as it was, as an object of its own. It leaves the groups and the tensors' state behind."""
    state: State = optimizer.state
    groups = optimizer.param_groups
    instance = shallow_copy(optimizer, type(optimizer))
    del vars(instance)[ATTRIBUTE]
    for name in HOOKS.values():
        hooks = vars(optimizer)[name]
        class_hooks = [key for key, hook in hooks.items() if is_hook_of(cls, hook)]
        vars(instance)[name] = OrderedDict((key, hooks.pop(key)) for key in class_hooks)
    for name in vars(optimizer).keys() - {"step", ATTRIBUTE, *HOOKS.values()}:
        if isinstance(vars(optimizer)[name], Optimizer):
            del vars(optimizer)[name]
    if len(with_wrapped(instance)) == 1:
        shared_state = {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}
        vars(instance).update(state=new_state(shared_state), param_groups=list(groups))
    else:  # what it wraps holds these very objects
        state, groups = new_state(), list(groups)
    vars(optimizer).update(state=state, param_groups=groups)
    return instance


def _root(cls: type) -> type:
    """Return the base that decides an instance's memory layout. An object can change class only where that stays."""
    return cls if cls.__base__ in (object, None) else _root(cls.__base__)


@by_class
def _combined_class(root: type) -> type:
    if root is Optimizer:
        return CombinedOptimizer
    combined: type = type(root)("CombinedOptimizer", (root, CombinedOptimizer), {"__module__": "paramgroups"})
    return combined
