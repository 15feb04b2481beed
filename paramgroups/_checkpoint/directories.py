"""`save_state` and `load_state`. docs/state-format.md describes the files."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._config.settings import IMPLEMENTATION
from .._config.traits import traits_of
from .._errors import some
from .._runtime.engine import Need
from .._runtime.groups import LiveGroup, configured_as
from .._runtime.inner import with_wrapped
from .._runtime.runtime import runtime_of
from .._runtime.scheduler import GroupScheduler
from .._runtime.snapshot import all_or_nothing
from .._torch import TensorState, is_dtensor
from .._wrappers import innermost, optimizers_in
from .codec import SHARDED
from .convert import ONLY_STORED, StateConverter
from .files import read_lerobot, read_step, refuse_unreadable, write_step
from .index import damaged, index_path, local_folder, steps_in
from .install import undo_casts
from .load import Load, converted_entries, prepare_load, prepare_parts, read_for, without_pickles
from .match import LoadReport, differing_tensors, match_state, warn_of
from .saved import SavedState, read_state_dict


class Scheduler(Protocol):
    """Any scheduler, also inside a trainer's wrapper."""

    def state_dict(self) -> Mapping[str, Any]: ...


def save_state(
    directory: str | os.PathLike[str],
    optimizer: Optimizer | Mapping[str, Any],
    scheduler: Scheduler | None = None,
    *,
    step: int | None = None,
) -> None:
    """Write the state as one step of `directory`, atomically and without pickle. It replaces that step.

    Args:
        directory: it is made if need be, and may hold many steps.
        optimizer: any torch optimizer, or what `factory.per_group` returned.
        scheduler: any torch scheduler. What `per_group` returned has its own.
        step: it defaults to the scheduler's, or else to 0.

    >>> import os, tempfile, torch
    >>> from paramgroups import OptimizerFactory, save_state
    >>> directory = tempfile.TemporaryDirectory()
    >>> save_state(directory.name, *OptimizerFactory(lr=0.1)(torch.nn.Linear(2, 2), start_step=7))
    >>> "step_00000007.json" in os.listdir(directory.name)
    True
    >>> directory.cleanup()
    """
    optimizer, scheduler = _unwrapped(optimizer, scheduler)
    for inner in optimizers_in(optimizer):
        if runtime := runtime_of(inner):
            runtime.engine.require("save_state", Need.MODEL_TENSORS, Need.WHOLE_STATE)
            runtime.do_deferred()
        if any(is_dtensor(param) for group in inner.param_groups for param in group["params"]):
            raise ValueError(SHARDED)
    state: dict[str, Any]
    if isinstance(optimizer, Mapping):
        parts = {name: {"optimizer": o.state_dict(), "scheduler": s.state_dict()} for name, (o, s) in optimizer.items()}
        state, position = {"parts": parts}, max(pair[1].last_epoch for pair in optimizer.values())
    else:
        state, position = {"optimizer": optimizer.state_dict()}, getattr(scheduler, "last_epoch", 0)
        if scheduler is not None:
            state.update(scheduler=scheduler.state_dict(), scheduler_class=type(scheduler).__name__)
    write_step(local_folder(directory), _checked(position if step is None else step), state)


@torch.inference_mode(False)  # or the tensors that it reads could not be updated outside that mode
def load_state(
    directory: str | os.PathLike[str],
    optimizer: Optimizer | Mapping[str, Any],
    scheduler: Scheduler | None = None,
    *,
    step: int | None = None,
    strict: bool = False,
    missing_ok: bool = False,
) -> LoadReport:
    """Load the latest step of `directory`, or the chosen one, by parameter name. If it raises, nothing has changed.

    Args:
        directory: one that `save_state` has written to, or a `training_state` folder of lerobot.
        optimizer: any torch optimizer, or what `factory.per_group` returned.
        scheduler: left out, only the optimizer is loaded.
        step: left out, the latest.
        strict: new or dropped tensors are an error.
        missing_ok: a directory without any state is no error, and nothing is loaded.

    >>> import tempfile, torch
    >>> from paramgroups import OptimizerFactory, load_state, save_state
    >>> factory, model = OptimizerFactory(lr=0.1), torch.nn.Linear(2, 2)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_state(directory, *factory(model, start_step=7))
    ...     load_state(directory, *factory(model))
    LoadReport(new=[], dropped=[], changed=[], step=7)
    """
    optimizer, scheduler = _unwrapped(optimizer, scheduler)
    for inner in optimizers_in(optimizer):
        if runtime := runtime_of(inner):
            runtime.engine.require("load_state", Need.MODEL_TENSORS)
    directory = local_folder(directory)
    steps = steps_in(directory)
    lerobot = None if steps else read_lerobot(directory)
    present = [lerobot[0]] if lerobot else steps
    if not present:
        refuse_unreadable(directory)
    if step is not None and _checked(step) not in present:
        listed = some([str(found) for found in present], 100) or "none"
        raise FileNotFoundError(f"{directory} has no step {step}. Its steps: {listed}.")
    if not present:
        if missing_ok:
            return LoadReport()
        raise FileNotFoundError(f"{directory} holds no saved state. On a first run, pass missing_ok=True.")
    step = present[-1] if step is None else int(step)
    state = lerobot[1] if lerobot else read_step(directory, step)

    source = directory if lerobot else index_path(directory, step)
    try:
        with all_or_nothing(optimizer.values() if isinstance(optimizer, Mapping) else [(optimizer, scheduler)]):
            load = _prepare(state, optimizer, scheduler)
            if strict and (lines := differing_tensors(load.report)):
                raise ValueError(f"strict is set, and these tensors differ: {'; '.join(lines)}.")
            load.commit()
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except torch.OutOfMemoryError:
        raise
    except (TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise damaged(source, f"holds state that this optimizer cannot read ({error!r})") from error
    warn_of(load.report)
    return dataclasses.replace(load.report, step=step)


def _unwrapped(optimizer: Any, scheduler: Scheduler | None) -> tuple[Any, Any]:
    optimizers_in(optimizer)  # checks its type
    if isinstance(optimizer, Mapping) and scheduler is not None:
        raise TypeError("GroupOptimizers holds its own schedulers. Pass no other.")
    if scheduler is not None and not hasattr(scheduler, "state_dict"):
        raise TypeError(f"Expected a scheduler, not a {type(scheduler).__name__}. Pass step by keyword.")
    return innermost(optimizer), innermost(scheduler)


def _checked(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise ValueError(f"step is {step!r}. Pass a whole number that is not negative.")
    return operator.index(step)


def _prepare(state: dict[str, Any], optimizer: Optimizer, scheduler: LRScheduler) -> Load:
    if isinstance(optimizer, Mapping) != isinstance(state.get("parts"), dict):
        kinds = ["one optimizer", "what factory.per_group returns"]
        theirs, given = kinds[::-1] if "parts" in state else kinds
        raise ValueError(
            f"it holds the state of {theirs}, and cannot be loaded into {given}. Build as the saved run did."
        )
    if isinstance(optimizer, Mapping):
        return prepare_parts(optimizer, state["parts"], from_file=True)
    if runtime := runtime_of(optimizer):
        saved = read_for(optimizer, state.get("optimizer"), from_file=True)
        load, _ = prepare_load(optimizer, runtime, saved, caller_keeps_state=False)
    else:
        load = prepare_plain_load(optimizer, state.get("optimizer"))
    if scheduler is None:
        return load
    position = state.get("scheduler")
    if position is None and state.get("optional_scheduler"):
        return load
    if not isinstance(position, dict):
        raise ValueError("it was saved without a scheduler. Load it without one, and pass start_step to the factory.")
    kind = state.get("scheduler_class", type(scheduler).__name__)
    if kind != type(scheduler).__name__ and not isinstance(scheduler, GroupScheduler):
        raise ValueError(f"it holds the state of a {kind}, not of a {type(scheduler).__name__}. Pass that, or none.")

    def commit() -> None:
        load.commit()
        scheduler.load_state_dict(position)

    return dataclasses.replace(load, commit=commit)


# Loads a state file into an optimizer that the factory did not build.


def prepare_plain_load(optimizer: Optimizer, state_dict: Any) -> Load:
    """Prepare a load by position for an optimizer that is not ours, once names and shapes agree."""
    if isinstance(state_dict, dict):
        state_dict = without_pickles(dict(state_dict), optimizer)
        if "param_groups" not in state_dict and len(with_wrapped(optimizer)) > 1:  # a wrapper's own layout
            return Load(LoadReport(), lambda: optimizer.load_state_dict(state_dict))
    saved = read_state_dict(state_dict)
    saved.by_name = None
    live_groups = [_as_live_group(number, group) for number, group in enumerate(optimizer.param_groups)]
    theirs, ours = (
        [len(group["params"]) for group in groups] for groups in (state_dict["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise ValueError(
            f"The checkpoint has {len(theirs)} group(s) of sizes {theirs}, and this optimizer has {ours}. "
            "Only the factory's optimizers load by name."
        )
    match = match_state(live_groups, {"": type(optimizer)}, _without_classes(saved), {})
    for live, source in zip(live_groups, saved.groups):
        if any(found and found is not given for found, given in zip(match.saved[live], source.tensors)):
            match.faults.append(f"{live.name} has its tensors in another order")
        if "param_names" in live.group and list(source.values.get("param_names", live.names)) != live.names:
            match.faults.append(f"{live.name} has other names or another order")
    if match.faults:
        raise ValueError(
            f"The checkpoint does not fit: {some(match.faults)}. Only the factory's optimizers load by name."
        )
    converter, state, keys, groups = StateConverter(), {}, dict[Tensor, Any](), []
    for live, source in zip(live_groups, saved.groups):
        state.update(converted_entries(converter, live, match, traits_of(type(optimizer)), {}))
        keys.update(zip(live.group["params"], source.values["params"]))
        groups.append({key: value for key, value in source.values.items() if key not in ONLY_STORED})
        groups[-1].update({key: live.group[key] for key in IMPLEMENTATION if key in live.group})

    def commit() -> None:
        has_own_load = type(optimizer).load_state_dict is not Optimizer.load_state_dict
        # torch's own load casts tensors and fails on some containers, so it gets the least, and the rest is put back.
        entries = {keys[param]: entry if has_own_load else _flat_part(entry) for param, entry in state.items()}
        optimizer.load_state_dict({**saved.extras, "state": {**saved.shared_state, **entries}, "param_groups": groups})
        if has_own_load:
            return undo_casts(optimizer, state)
        for param, entry in state.items():
            optimizer.state[param].update({k: v for k, v in entry.items() if k != "step" or isinstance(v, Tensor)})

    return Load(LoadReport(), commit)


def _flat_part(entry: TensorState) -> TensorState:
    return {key: value if isinstance(value, (Tensor, int, float)) else None for key, value in entry.items()}


def _as_live_group(number: int, group: Mapping[str, Any]) -> LiveGroup:
    names = group.get("param_names") or [f"tensor {index} of group {number}" for index in range(len(group["params"]))]
    fields: dict[str, Any] = {"group": group, "names": list(names), "configured": configured_as({})}
    return LiveGroup(name=f"group {number}", owner="", optimizer="", **fields)


def _without_classes(saved: SavedState) -> SavedState:
    for group in saved.groups:
        group.optimizer = None
    return saved
