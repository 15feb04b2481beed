"""The outcome of planning, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._config.settings import Group, Settings
from .._errors import Problems
from .._model.annotations import Annotations
from .._model.tree import Ints, Mask
from .claims import Claim
from .timeline import Timeline, make_timeline


@dataclass(frozen=True)
class Factor:
    what: str  # lr or weight_decay
    value: float
    source: str  # the key that gave it


@dataclass(frozen=True, kw_only=True, eq=False)
class Unit:
    """Tensors that are treated alike: one torch group."""

    name: str
    group: Group
    rules: tuple[str, ...]
    depths: dict[str, int]  # by layer-decay rule
    factors: tuple[Factor, ...]
    rows: Ints

    def multiplier(self, what: str) -> float:
        product = 1.0
        for factor in self.factors:
            if factor.what == what:
                product *= factor.value
        return product

    def base(self, what: str) -> float | None:
        """The value before any schedule."""
        base = self.group.base(what)
        return None if base is None else base * self.multiplier(what)


@dataclass(frozen=True, kw_only=True, eq=False)
class Layout:
    """The columns go by row, as in `Tree`."""

    settings: Settings
    total_steps: int | None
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
    winner: Ints
    ruled: dict[str, Mask]  # what each rule applies to
    excluded: dict[str, Mask]  # for each group or rule, what its exclude took back
    blocks: dict[str, list[str]]  # for each layer-decay rule, its blocks' names
    units: tuple[Unit, ...]
    warnings: tuple[str, ...]

    @cached_property
    def unit_of(self) -> dict[int, Unit]:
        return {row: unit for unit in self.units for row in unit.rows.tolist()}

    @cached_property
    def frozen_rows(self) -> list[int]:
        return list(np.flatnonzero(self.is_first & ~self.trainable).tolist())

    def group_of(self, row: int) -> Group:
        return list(self.settings.groups.values())[self.claims[self.winner[row]].group]

    def rules_of(self, row: int) -> list[str]:
        return [name for name, rows in self.ruled.items() if rows[row]]

    def other_names(self, row: int) -> list[str]:
        return [self.names[other] for other in self.ties.get(row, ())[1:]]

    def timelines(self) -> dict[str, Timeline]:
        """Fresh ones, by group, since a torch scheduler in one has a position."""
        groups = dict.fromkeys(unit.group for unit in self.units)
        return {group.name: make_timeline(group, self.total_steps, Problems()) for group in groups}

    def values_over(self, steps: list[int]) -> Iterator[dict[str, dict[str, float]]]:
        """For each step, each unit's values in force."""
        timelines = self.timelines()
        for step in steps:
            yield {unit.name: _values(unit, timelines[unit.group.name], step) for unit in self.units}


def _values(unit: Unit, timeline: Timeline, step: int) -> dict[str, float]:
    values = {"lr": unit.base("lr") or 0.0, "weight_decay": unit.base("weight_decay") or 0.0}
    if (momentum := unit.base("momentum")) is not None:
        values["momentum"] = momentum
    for what, (source, scale) in timeline.tracks.items():
        values[what] = source.at(step) * (scale * unit.multiplier(what))
    if step < timeline.frozen_until:
        values["lr"] = 0.0
    return values
