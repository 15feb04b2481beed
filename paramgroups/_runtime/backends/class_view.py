"""Shows an optimizer class an update: its targets, its gradients, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from ..children import State
from ..group_info import GroupInfo
from ..slices import Slice, joined
from ..store import take_stage_state
from ..update import Stage, Update


@contextmanager
def only_these_gradients(infos: list[GroupInfo], slices: list[Slice]) -> Iterator[None]:
    """Hide the gradients that the groups have and the slices do not.

    The groups themselves stay, since a class such as Prodigy keeps running values in every group.
    """
    pairs = zip(joined(slices, "targets"), joined(slices, "grads"))
    shown = {id(target): target for target, grad in pairs if grad is not None}
    hidden = []
    for info in infos:
        for param in info.group["params"]:
            if id(param) not in shown and param.grad is not None:
                hidden.append((param, param.grad))
                param.grad = None
    try:
        yield
    finally:
        # Where the class has cleared the gradients that it saw, it would have cleared these too.
        if hidden and (not shown or any(target.grad is not None for target in shown.values())):
            for param, grad in hidden:
                param.grad = grad


@contextmanager
def targets_in_groups(update: Update, slices: list[Slice]) -> Iterator[None]:
    """Put each target in the place of its parameter, in the groups and in the state, and hide the stages' state."""
    state = update.optimizer.state
    replaced = [(part, part.info.group["params"]) for part in slices if part.targets is not part.params]
    stage_state: dict[Tensor, State] = {}
    if any(type(stage).first_state is not Stage.first_state for stage in update.stages):
        params = [param for info in update.infos for param in info.group["params"] if param in state]
        stage_state = {param: take_stage_state(state[param]) for param in params}
    for part, params in replaced:
        target_of = dict(zip(part.params, part.targets))
        part.info.group["params"] = [target_of.get(param, param) for param in params]
        _move_state(state, part.params, part.targets)
    try:
        yield
    finally:
        for part, params in replaced:
            part.info.group["params"] = params
            _move_state(state, part.targets, part.params)
        for param, entries in stage_state.items():
            state[param].update(entries)


def _move_state(state: State, old: list[Tensor], new: list[Tensor]) -> None:
    state.update({after: state.pop(before) for before, after in zip(old, new) if before in state})
