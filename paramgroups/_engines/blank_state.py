"""Works out what the state of tensors that have none will look like, by stepping a new optimizer on zeros."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._checkpoint.blanks import blanked, is_blank
from .._classes.trials import isolated
from .._runtime.children import Child, State, moment_keys
from .._runtime.construct import Request, construct
from .._runtime.group_info import GroupInfo
from .._runtime.runtime import Runtime
from .._runtime.stages import ActiveStages
from .._runtime.store import entry_key
from .._torch import WithoutCollectives, is_dtensor, own_step

Tensors = dict[GroupInfo, list[Tensor]]


@dataclass
class Blanks:
    entries: State = field(default_factory=dict)
    values: dict[GroupInfo, dict[str, Any]] = field(default_factory=dict)  # keys that a first step adds to a group


def make_blanks(optimizer: Optimizer, runtime: Runtime, *, all_processes: bool) -> Blanks:
    """Return blanks for the tensors without state. With `all_processes`, every process is known to be calling."""
    blanks, state, engine = Blanks(), optimizer.state, runtime.engine
    infos = engine.groups_to_store(optimizer, runtime.table, runtime.clock)
    for child, own in runtime.by_child(infos).items():
        stateless: Tensors = {}
        for info in own:
            params = [param for param in info.group["params"] if param.requires_grad and not state.get(param)]
            if params := list(filter(engine.keeps_state_of, params)):
                stateless[info] = params
        if not stateless or child.traits.joint_state:
            continue
        if child.traits.is_torch:
            _add_blanks(blanks, stateless, child, runtime, one_each=False)
            continue
        # One process may ask for a state dict by itself, unless the state is sharded.
        may_wait = all_processes or any(is_dtensor(params[0]) for params in stateless.values())
        # Where the trial fails, the tensors have no state, as by hand.
        with suppress(Exception), nullcontext() if may_wait else WithoutCollectives():
            _add_blanks(blanks, stateless, child, runtime, one_each=all_processes)
    for stage in runtime.kept(ActiveStages).of(runtime):
        for param, entry in blanks.entries.items():
            entry.update({entry_key(stage.key, key): blanked(value) for key, value in stage.first_state(param).items()})
    return blanks


def _add_blanks(blanks: Blanks, stateless: Tensors, child: Child, runtime: Runtime, *, one_each: bool) -> None:
    """With `one_each`, each tensor has a stand-in of its own in the trial. Otherwise tensors of one kind share one."""
    traits, settings = child.traits, child.settings_for_trial(runtime.defaults)
    stand_in_of: dict[Tensor, Tensor] = {}
    requests = []
    for params in stateless.values():
        made: dict[Any, Tensor] = {}
        for param in params:
            kind = id(param) if one_each else (param.shape, param.dtype, param.device, getattr(param, "placements", 0))
            if kind not in made:
                made[kind] = torch.nn.Parameter(torch.zeros_like(param))
                zeros = torch.zeros_like(param)
                made[kind].grad = zeros.to_sparse(1) if traits.sparse == "only" else zeros
            stand_in_of[param] = made[kind]
        requests.append(Request(settings, list(made.values())))

    with isolated(list({param.device for param in stand_in_of if param.is_cuda and not traits.is_torch})):
        trial: Any = construct(settings, requests)
        for info, group in zip(stateless, trial.param_groups):
            group.update(_values_for_trial(info, child))
        keys_before = [set(group) for group in trial.param_groups]
        if hasattr(trial, "train"):  # the schedule-free classes step only in this mode
            trial.train()
        has_state = traits.counts_steps or any(moment_keys(traits, group) for group in trial.param_groups)
        if has_state:
            own_step(child.cls)(trial)
    for param, stand_in in stand_in_of.items():
        entry = blanked(trial.state.get(stand_in, {}))
        if not entry or is_blank(entry):  # else it could not be told from real state later
            blanks.entries[param] = entry
    for info, group, before in zip(stateless, trial.param_groups, keys_before):
        blanks.values[info] = {key: blanked(group[key]) for key in group.keys() - before - info.group.keys()}


def _values_for_trial(info: GroupInfo, child: Child) -> dict[str, Any]:
    """Return the group's options as they were at the start, since a class may have counted in them since."""
    values = {key: value for key, value in info.configured["values"].items() if key != "lr"}
    if child.traits.is_torch:
        # An option that a schedule holds at 0 for now has its state later.
        values.update({option: info.group[option] or values.get(option) for option in child.traits.switched})
        values.update({key: None for key in ("fused", "foreach") if key in info.group})
    return values
