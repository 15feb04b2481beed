"""The interface behind which the ways of distributing a run differ. `_engines` has all but the one for one process."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch import StateDict, has_torch_scheduler
from .clock import Clock
from .groups import LiveGroup
from .inner import InnerOptimizer
from .norms import NormMeter
from .table import GroupTable


class Need(enum.Enum):
    """What a stage, an optimizer class or a function may need of the engine."""

    ALL_GRADIENTS = enum.auto()  # a stage sees all gradients at once, before anybody has clipped them
    FROZEN_GRADIENTS = enum.auto()  # the gradients of a group that is left out count in nobody's clipping
    ALL_TENSORS = enum.auto()  # the class gets all tensors in one step
    WHOLE_TENSORS = enum.auto()  # the class gets each tensor in its own shape
    MODEL_TENSORS = enum.auto()  # the groups hold the model's own tensors
    MODEL_SHAPES = enum.auto()  # each tensor, and its gradient, shows the shape that it has in the plan
    FINAL_GRADIENTS = enum.auto()  # nobody changes a gradient after the hooks on its tensor have run
    LATER_UPDATE = enum.auto()  # a gradient may be used in a later step than its own
    WHOLE_STATE = enum.auto()  # one process can have all the state
    CHANGING_GROUPS = enum.auto()  # tensors and groups may come and go


class Engine:
    """One process, or replicas that each do the whole update. A subclass overrides what its engine does otherwise."""

    # For each need that it cannot meet, the message. `{what}` stands for who asks.
    lacks: Mapping[Need, str] = {}
    does_itself: Collection[str] = ()  # the keys of stages whose work it has taken over
    # "tensors" or "elements", if each process updates only some of those. A class is then tried on such parts.
    divides: str | None = None
    loads_scheduler = False  # along with the optimizer, so that a scheduler without its state is meant to start again
    shows_shapes = True  # the tensors in the groups have the model's shapes

    def refusal(self, what: str, needs: Iterable[Need]) -> str | None:
        """Return why `what` cannot work here, or None if it can."""
        return next((self.lacks[need].format(what=what) for need in needs if need in self.lacks), None)

    def require(self, what: str, *needs: Need) -> None:
        if text := self.refusal(what, needs):
            raise ValueError(text)

    def warn_of(self, live_groups: list[LiveGroup], inner_optimizers: Mapping[str, InnerOptimizer]) -> None:
        """Warn of what will go wrong later with the groups that have just been built."""

    def outermost(self, optimizer: Optimizer) -> Optimizer:
        """Return the object that the user holds, and builds schedulers on."""
        return optimizer

    # The step

    def begin_step(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> tuple[list[LiveGroup], int]:
        """Return the groups that this call of `step` is for, and the step that holds for it."""
        live_groups = table.sync_tensors(optimizer.param_groups)
        if clock.is_fresh and not optimizer.state:  # the model may have been cast since the build
            for live in live_groups:
                table.record_shapes_and_dtypes(live)
        return live_groups, clock.count_update(live_groups, has_torch_scheduler(self.outermost(optimizer)))

    def own_share(self, slices: list[Slice]) -> list[Slice]:
        """Return what this process updates."""
        return slices

    def share_update(self) -> None:
        """Give the other processes what this one has updated."""

    def norm(self, params: Iterable[Tensor], tensors: Sequence[Tensor | None], meter: NormMeter) -> Tensor:
        """Return the norm of `tensors`, one for each of `params`, as if in one process. Every process must call it."""
        return meter.norm([tensor for tensor in tensors if tensor is not None])

    # State

    def groups_to_store(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> list[LiveGroup]:
        """Return all groups, for a save or a load."""
        return table.sync_names(optimizer.param_groups)

    def complete(self, state_dict: StateDict, clock: Clock) -> StateDict:
        """Return the state dict with the state that other processes keep."""
        return state_dict

    def before_load(self, state_dict: object, live_groups: list[LiveGroup]) -> Any:
        """Return the state dict with the right name at each index. What is given is not yet known to be one."""
        return state_dict

    def keeps_state_of(self, param: Tensor) -> bool:
        return True

    def after_load(self) -> None:
        """Forget what was known of the earlier state."""


# The other processes whose gradients count in this one's norm, because they train the rest of the model.


ScopeKey = tuple[str, float | None]  # the name of some tensors that share one norm, and the norm that they may have


class Peers:
    """None at all. `_engines.choice` has the real ones."""

    stage_keys: Collection[str] = ()  # of stages that must run here too if any process has them
    accumulates = False  # some process may keep gradients for a later update

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        """Return the norms over all processes, on the device of `like`. They may be more than this one has."""
        return norms

    def join_names(self, names: list[str]) -> list[str]:
        return names


class LostPeers(Peers):
    """Those of a copy, since a process group cannot be copied. `stage_keys` are empty if there never were any."""

    def __init__(self, stage_keys: Collection[str]) -> None:
        self.stage_keys = stage_keys

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        if self.stage_keys:
            raise RuntimeError(
                "This optimizer is a copy, and has lost its norm_group, so it would clip and check by itself. "
                "Build another with norm_group, and load this one's state dict into it."
            )
        return norms


# The tensors that take part in an update.


_GRAD = attrgetter("grad")


@dataclass(slots=True, eq=False)
class Slice:
    """Some tensors of one torch group. The lists are parallel. A stage replaces them, and never edits them."""

    live: LiveGroup
    names: list[str]
    params: list[Tensor]
    grads: list[Any]  # of the rows that train, or None for a tensor that is left out of the update


def whole_groups(live_groups: list[LiveGroup]) -> list[Slice]:
    """Return a slice with all tensors for each group, with the gradients that they have now."""
    slices = []
    for live in live_groups:
        params = live.group["params"]
        slices.append(Slice(live, live.names, params, [*map(_GRAD, params)]))
    return slices


def joined(slices: Iterable[Slice], name: str) -> list[Any]:
    """Return the list called `name` of all slices, one after another."""
    return list(chain.from_iterable(map(attrgetter(name), slices)))
