"""The outcome of planning, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch

from .._annotations import Annotations
from .._config.settings import Entry, Group, Rule, Settings
from .._errors import Problems
from .._grouping import Claim, CutOut
from .._roles.depth import Inference
from .._roles.scaling import Fans
from .._schedules.sizes import Sizes
from .._schedules.timeline import Timeline, make_timeline, values_at
from .._traverser import Ints, Mask, Observation
from .pieces import Pieces


@dataclass(frozen=True)
class Factor:
    what: str  # lr, weight_decay or eps
    value: float
    source: str  # the key that gave it, with its power for a layer decay

    @classmethod
    def of_depth(cls, rule: Rule, power: int) -> Factor:
        return cls("lr", (rule.layer_decay or 1) ** power, f"{rule.path}.layer_decay ^ {power}")

    @property
    def path(self) -> str:
        """The key alone."""
        return self.source.partition(" ^ ")[0]


@dataclass(frozen=True, kw_only=True, eq=False)
class PlannedGroup:
    """The tensors of a group that are treated alike. They become one torch group."""

    name: str
    group: Group
    rules: tuple[str, ...]
    depths: dict[str, int]  # by layer-decay rule
    factors: tuple[Factor, ...]
    indices: Ints

    @cached_property
    def multipliers(self) -> dict[str, float]:
        products = {"lr": 1.0, "weight_decay": 1.0}
        for factor in self.factors:
            products[factor.what] = products.get(factor.what, 1.0) * factor.value
        return products

    def base(self, what: str) -> float | None:
        """Return the value before any schedule."""
        base = self.group.base(what)
        return None if base is None else base * self.multipliers.get(what, 1.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class PlanData:
    """The columns go by index, as in `Tree`."""

    settings: Settings
    sizes: Sizes
    model_name: str
    names: list[str]  # stored names
    shapes: list[tuple[int, ...]]
    ties: dict[int, list[int]]
    is_first: Mask
    arrived_trainable: Mask
    trainable: Mask
    sparse: Mask
    annotations: Annotations
    claims: list[Claim]
    claim_of: Ints
    ruled: dict[str, Mask]  # what each rule applies to
    excluded: dict[str, Mask]  # for each group or rule, what its exclude took back
    blocks: dict[str, list[str]]  # for each layer-decay rule, its blocks' names
    planned_groups: tuple[PlannedGroup, ...]
    warnings: tuple[str, ...]
    inferences: tuple[Inference, ...] = ()
    frozen_stats: tuple[tuple[str, Entry], ...] = ()  # a norm layer's name, and the entry that decides
    notes: tuple[str, ...] = ()
    fans: Fans | None = None  # where a scaling law reads them
    cuts: dict[int, Pieces] = field(default_factory=dict)
    dtypes: list[torch.dtype] | None = None  # a plan that release 0.2 pickled has none
    rows_in_columns: frozenset[int] = frozenset()  # the tensors whose outputs lie along dimension 1
    block_powers: dict[str, list[int]] = field(default_factory=dict)  # of the rate, for each of `blocks`
    parts: dict[str, Mask] = field(default_factory=dict)
    observation: Observation | None = None  # the example's, if a role or a depth goes by it
    keys_in_place_of_example: dict[str, Any] = field(default_factory=dict)  # A pickle has them only as a note.
    cut_out: tuple[CutOut, ...] = ()
    to_config: Callable[[], dict[str, Any]] | None = None  # the factory's. A pickle loses it.
    frozen_by_config: tuple[str, ...] = ()  # the names

    @cached_property
    def planned_group_of(self) -> dict[int, PlannedGroup]:
        return {
            index: planned_group for planned_group in self.planned_groups for index in planned_group.indices.tolist()
        }

    @cached_property
    def frozen_indices(self) -> list[int]:
        return list(np.flatnonzero(self.is_first & ~self.trainable).tolist())

    @property
    def in_several_parts(self) -> list[str]:
        if len(self.parts) < 2:
            return []
        counts = np.sum(list(self.parts.values()), axis=0)
        return [self.names[index] for index in self.planned_group_of if counts[index] > 1]

    def group_of(self, index: int) -> Group:
        return list(self.settings.groups.values())[self.claims[self.claim_of[index]].group_number]

    def rules_of(self, index: int) -> list[str]:
        return [name for name, indices in self.ruled.items() if indices[index]]

    def other_names(self, index: int) -> list[str]:
        return [self.names[other] for other in self.ties.get(index, ())[1:]]

    @property
    def groups(self) -> list[Group]:
        """The groups that have something to train."""
        return list(dict.fromkeys(planned_group.group for planned_group in self.planned_groups))

    def timelines(self) -> dict[str, Timeline]:
        """Return a new timeline for each group.

        They cannot be shared, since a torch scheduler in one has a position.
        """
        return {group.name: make_timeline(group, self.sizes, Problems()) for group in self.groups}

    def values_over(self, steps: list[int]) -> Iterator[dict[str, dict[str, float]]]:
        """Yield, for each step, the values in force in each torch group."""
        of_group = self.timelines()
        named = [
            (planned.name, track)
            for planned in self.planned_groups
            for track in of_group[planned.group.name].times(planned.multipliers).listed()
        ]
        for step in steps:
            values = {planned_group.name: _base_values(planned_group) for planned_group in self.planned_groups}
            for (name, track), value in zip(named, values_at([track for _, track in named], step)):
                values[name][track.what] = value
            yield values


def _base_values(planned_group: PlannedGroup) -> dict[str, float]:
    values = {"lr": planned_group.base("lr") or 0.0, "weight_decay": planned_group.base("weight_decay") or 0.0}
    if (momentum := planned_group.base("momentum")) is not None:
        values["momentum"] = momentum
    options = [what for what in planned_group.group.schedules if what not in values]
    return values | {what: base for what in options if (base := planned_group.base(what)) is not None}


def unique_name(name: str, taken: Container[str]) -> str:
    return name if name not in taken else next(f"{name}/{n}" for n in count(2) if f"{name}/{n}" not in taken)
