"""Makes `torch.distributed.checkpoint` work for tensors that have no state yet.

That package loads into the state dict of a fresh optimizer, which it first makes take a priming step, and each key of
that dict must be in the checkpoint. But a tensor that is frozen until later, or has had no gradient, has no state to
save. So for that package, and for no other caller, such a tensor has blank state, which a load drops again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._checkpoint.saved import blanked, is_blank, is_blank_value, without_blank
from .._checkpoint.state_dicts import state_dict_of
from .._config import trials
from .._config.traits import Traits
from .._runtime.accumulation import COUNT, SUM, first_state, is_accumulating
from .._runtime.groups import LiveGroup, is_stage_key
from .._runtime.inner import InnerOptimizer, maker_for, moment_keys
from .._runtime.runtime import Runtime
from .._runtime.table import GroupTable
from .._torch import State, TensorState, WithoutCollectives, is_dtensor, unhooked_step
from .._views.precision import DRAWS, key_for, local
from .._views.tensors import ViewTensorsWithValues
from .._views.view import CUT, View, precision_in, views_in

_PACKAGES = (
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",  # FullyShardedDataParallel's functions also fail on a trainable tensor without state
    # torchtitan's copy of the package's functions, in the two places that it has had. Its training steps pass neither.
    *("torchtitan.components.checkpoint_utils", "torchtitan.components.optimizer.utils"),
    "torchtune.training.checkpointing",  # it hands that package the optimizer's own state dict
)


def is_the_caller() -> bool:
    """Return whether distributed checkpointing has called us. It does not announce itself, so this reads the stack."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            return True
        frame = frame.f_back
    return False


def take_priming_step(optimizer: Optimizer, runtime: Runtime) -> None:
    """Give every tensor blank state until the next step or load, and change nothing else."""
    runtime.do_deferred()
    blanks = make_blanks(optimizer, runtime, all_processes=True)
    runtime.defer(_put_in(blanks, optimizer.state, runtime.table))


def state_dict_with_blanks(optimizer: Optimizer, runtime: Runtime) -> dict[str, Any]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    is_unused = not (runtime.clock.updates or optimizer.state or any(param.grad is not None for param in params))
    # An optimizer that is saved as it is, and not through `get_state_dict`, has always had no state at step 0.
    # FullyShardedDataParallel's function takes no priming step, and would load no moments at all without blanks.
    needs_none = is_unused and runtime.engine.shows_shapes
    blanks = Blanks() if needs_none else make_blanks(optimizer, runtime, all_processes=False)
    take_out = _put_in(blanks, optimizer.state, runtime.table)
    try:
        return state_dict_of(optimizer, runtime, is_distributed=True)
    finally:
        if runtime.clock.is_fresh:  # a load may follow, and a flattened one reads only the keys that the state has
            runtime.defer(take_out)
        else:
            take_out()


def _put_in(blanks: Blanks, state: State, table: GroupTable) -> Callable[[], None]:
    """Put the blanks into the optimizer, and return the function that takes out those that nobody has filled."""
    state.update({param: {**entry, **state.get(param, {})} for param, entry in blanks.entries.items()})
    for live, values in blanks.values.items():
        table.add_keys(live, values)
    params, added = list(blanks.entries), {live: list(values) for live, values in blanks.values.items()}

    def take_out() -> None:
        for param in params:
            if real := without_blank(state.pop(param, {})):
                state[param] = real
        for live, keys in added.items():
            table.remove_keys(live, [key for key in keys if is_blank_value(live.group.get(key))])

    return take_out


# Works out what the state of tensors that have none will look like, by one step of a new optimizer.


Tensors = dict[LiveGroup, list[Tensor]]


@dataclass
class Blanks:
    entries: State = field(default_factory=dict)
    values: dict[LiveGroup, dict[str, Any]] = field(default_factory=dict)  # keys that a first step adds to a group


def make_blanks(optimizer: Optimizer, runtime: Runtime, *, all_processes: bool) -> Blanks:
    """Return blanks for the tensors without state. With `all_processes`, every process is known to be calling."""
    blanks, state, engine = Blanks(), optimizer.state, runtime.engine
    live_groups = engine.groups_to_store(optimizer, runtime.table, runtime.clock)
    for inner, its_groups in runtime.by_inner(live_groups).items():
        stateless: Tensors = {}
        for live in its_groups:
            params = [p for p in live.group["params"] if p.requires_grad and _lacks_state(state.get(p), live, p)]
            if params := list(filter(engine.keeps_state_of, params)):
                stateless[live] = params
        if not stateless or inner.traits.joint_state:
            continue
        if inner.traits.is_torch:
            _add_blanks(blanks, stateless, inner, runtime, one_each=False)
            continue
        # One process may ask for a state dict by itself, unless the state is sharded.
        may_wait = all_processes or any(is_dtensor(params[0]) for params in stateless.values())
        # Where the trial fails, the tensors have no state, as by hand.
        with suppress(Exception), nullcontext() if may_wait else WithoutCollectives():
            _add_blanks(blanks, stateless, inner, runtime, one_each=all_processes)
    return blanks


def _add_blanks(blanks: Blanks, stateless: Tensors, inner: InnerOptimizer, runtime: Runtime, *, one_each: bool) -> None:
    """Find the keys of blank state by a trial step. Without `one_each`, tensors of one kind share a stand-in."""
    traits, settings = inner.traits, inner.settings
    stand_in_of: dict[Tensor, ViewTensorsWithValues] = {}
    tensors, views = [], views_in(runtime.model.cuts, stateless)
    for params in stateless.values():
        made: dict[Any, ViewTensorsWithValues] = {}
        for param in params:
            view = views.get(param, View())._replace(name="")
            kind: Hashable = (
                id(param)
                if one_each
                else (param.shape, param.dtype, param.device, getattr(param, "placements", 0), view)
            )
            kind = kind if traits.is_torch else (kind, bool(local(param.detach()).any()))  # see `_stand_in`
            if kind not in made:
                made[kind] = _stand_in(param, view, traits)
            stand_in_of[param] = made[kind]
        tensors.append([tensor for targets in made.values() for tensor in targets.tensors])

    keys_before: list[set[str]] = []

    def make(params: trials.Groups) -> Optimizer:
        optimizer = maker_for(settings)(params)
        for live, group in zip(stateless, optimizer.param_groups):
            group.update(_values_for_trial(live, inner))
            keys_before.append(set(group))
        return optimizer

    def step(optimizer: Optimizer) -> None:
        if traits.counts_steps or any(moment_keys(traits, group) for group in optimizer.param_groups):
            unhooked_step(inner.cls)(optimizer)

    devices = list({param.device for param in stand_in_of if param.is_cuda and not traits.is_torch})
    trial = trials.trial(make, tensors, [[]], step, devices)  # the stand-ins have their gradients
    for stand_in in dict.fromkeys(stand_in_of.values()):
        stand_in.close([(trial.state, trial.state)])
    for live, params in stateless.items():
        for param in params:
            entry = trial.state.get(stand_in_of[param].param, {})
            if is_accumulating(live):
                entry = {**entry, **first_state(_zero_gradient(param, stand_in_of[param].view))}
            entry = _blank_entry(entry)
            # Other state of the class could not be told from real state later. That of the stages does no harm.
            if all(map(is_stage_key, entry)) or is_blank(entry):
                blanks.entries[param] = entry
    for live, group, before in zip(stateless, trial.param_groups, keys_before):
        blanks.values[live] = {key: blanked(group[key]) for key in group.keys() - before - live.group.keys()}


def _stand_in(param: Tensor, view: View, traits: Traits) -> ViewTensorsWithValues:
    """Return the targets of a copy of `param`, with gradients of zeros. Prodigy keeps other state for zero weights."""
    twin = torch.nn.Parameter(param.detach().clone())
    targets = ViewTensorsWithValues(view, twin, traits)
    targets.open([])
    grad = _zero_gradient(param, view)
    grad = grad.to_sparse(1) if traits.sparse == "only" else grad
    if targets.tensors[0] is twin:
        twin.grad = grad
    targets.set_gradient(grad)
    return targets


def _zero_gradient(param: Tensor, view: View) -> Tensor:
    if view.cut and view.cut.rows is not None:
        return torch.zeros(view.cut.chosen_shape, dtype=param.dtype, device=param.device)
    return torch.zeros_like(param)


def _lacks_state(entry: TensorState | None, live: LiveGroup, param: Tensor) -> bool:
    """Return whether the class or a stage has none yet. Either may be the first to have some."""
    if not entry or entry.keys() <= {SUM, COUNT, CUT}:
        return True
    rounding = key_for(View(precision_in(live, param), is_default=live.rounds_by_default), param.dtype)
    return any(key and key not in entry for key in (rounding, is_accumulating(live) and SUM))


def _blank_entry(entry: TensorState) -> TensorState:
    blank: dict[Any, Any] = blanked(entry)
    return {**blank, DRAWS: 0} if DRAWS in blank else blank


def _values_for_trial(live: LiveGroup, inner: InnerOptimizer) -> dict[str, Any]:
    """Return the group's options as they were at the start, since a class may have counted in them since."""
    values = {key: value for key, value in live.configured["values"].items() if key != "lr"}
    if inner.traits.is_torch:
        # An option that a schedule holds at 0 for now has its state later.
        values.update({option: live.group[option] or values.get(option) for option in inner.traits.optional_moments})
        values.update({key: None for key in ("fused", "foreach") if key in live.group})
    return values
