"""`Runtime`: all that an optimizer of ours has beyond what torch's has."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config.settings import Group
from .members import Member
from .progress import Progress
from .table import GroupTable, Record

ATTRIBUTE = "_paramgroups"  # where an optimizer keeps its Runtime


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What the runtime needs to know of the model. The optimizers of one build share it."""

    order: dict[str, int]  # each name's place in the model
    other_names: dict[str, list[str]]  # of tied tensors
    flattened: bool = False  # FSDP1 hides the shapes
    shard_groups: dict[Tensor, Any] = field(default_factory=dict)  # FSDP1's process groups


@dataclass
class Share:
    """One process's part of the tensors. It updates those alone, and has state for them alone."""

    ids: set[int]
    is_clipped: bool = False  # in this step, while all gradients were still in sight
    gathered: dict[str, Any] | None = None  # the other processes' state by name, until the next step or load


@dataclass(kw_only=True, eq=False)
class Runtime:
    table: GroupTable
    members: dict[str, Member]  # by the records' `optimizer`
    model: ModelFacts
    defaults: Group  # for groups that the user adds; without schedules or selectors, so that it pickles
    on_nonfinite: str | None = None
    progress: Progress = field(default_factory=Progress)

    # The rest is not pickled.
    is_flat: bool = False  # DeepSpeed has put flat shards in place of the tensors; see flat.py
    share: Share | None = None  # under ZeroRedundancyOptimizer
    scheduler: weakref.ref[Any] | None = None  # weak, because it refers to the optimizer
    norms: dict[str, Tensor] = field(default_factory=dict)  # of the last step's gradients
    undo_dummy_step: list[Callable[[], None]] = field(default_factory=list)  # see blanks.py
    has_taken_dummy_step: bool = False
    has_skipped: bool = False  # a step, for inf or NaN
    class_is_stepping: bool = False
    cache: dict[Any, Any] = field(default_factory=dict)  # what the step keeps between calls, by the module that does

    def live_scheduler(self) -> Any:
        return self.scheduler and self.scheduler()

    def by_member(self, records: list[Record]) -> dict[Member, list[Record]]:
        """Only members that have some of `records`."""
        if len(self.members) == 1 and (only := next(iter(self.members.values()))).instance is None:
            return {only: records} if records else {}
        found: dict[Member, list[Record]] = {}
        for record in records:
            if record.optimizer not in self.members:
                raise ValueError(
                    f"Group {record.name!r} has the optimizer {record.optimizer!r}, which is none of "
                    f"{', '.join(self.members)}. Add groups with add_param_group."
                )
            found.setdefault(self.members[record.optimizer], []).append(record)
        return found


def runtime_of(optimizer: Any) -> Runtime | None:
    """None for an optimizer that the factory did not build."""
    found: Runtime | None = vars(optimizer).get(ATTRIBUTE)
    return found


def refuse_flat(runtime: Runtime | None, what: str, *, or_shared: bool = False) -> None:
    if runtime and runtime.is_flat:
        raise ValueError(
            f"{what} needs the model's own tensors, and DeepSpeed has replaced them. Use its engine for this."
        )
    if runtime and runtime.share and or_shared:
        raise ValueError(
            f"{what} would upset how ZeroRedundancyOptimizer has dealt out the tensors. Build a new one, and load."
        )


@contextmanager
def working(member: Member, optimizer: Optimizer, records: list[Record]) -> Iterator[Any]:
    """The member's instance, ready for a call of one of its class's methods."""
    try:
        yield member.lend(optimizer, [record.group for record in records])
    finally:
        member.take_back(optimizer)
