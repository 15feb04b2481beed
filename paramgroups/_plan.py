"""`Plan`: a layout, with the reports on it and the way to build it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from ._collector import collector_paused
from ._config import values as parse
from ._errors import Problems
from ._layout.layout import Layout
from ._model.tree import Model, Tree
from ._optim.binding import bind, flip, rows_to_flip
from ._optim.build import build
from ._optim.parts import GroupOptimizers
from ._optim.scheduler import GroupScheduler
from ._report.data import to_dict
from ._report.page import notebook_table
from ._report.table import table
from ._report.why import why


class Plan:
    """What each tensor of a model will get. It never changes, and holds no tensors. `factory.plan` makes one."""

    __slots__ = ("_layout",)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __repr__(self) -> str:
        return table(self._layout)

    def _repr_html_(self) -> str:
        return notebook_table(self._layout)

    def why(self, name: str) -> str:
        """Which annotation or key decided each value of the parameter called `name`."""
        return why(self._layout, name)

    def values_at(self, step: int) -> dict[str, dict[str, float]]:
        """For each torch group: the `lr`, the `weight_decay` and any `momentum` in force at `step`."""
        problems = Problems()
        step = parse.Block({"step": step}, "", problems).get("step", parse.whole) or 0
        problems.raise_any()
        return next(self._layout.values_over([step]))

    def to_dict(self) -> dict[str, Any]:
        """The whole plan, with every tensor by its full name, in types that JSON can hold."""
        return to_dict(self._layout)

    def freeze(self, model: Model) -> None:
        """Set `requires_grad` as the `frozen` keys say. Call it before DDP or FSDP wraps the model."""
        tree = Tree(model)
        flip(tree, rows_to_flip(self._layout, tree, bind(self._layout, tree)))

    def build(
        self, model: Model, *, only: str | Sequence[str] | None = None, start_step: int = 0
    ) -> tuple[Optimizer, GroupScheduler]:
        """Freeze, and build the optimizer and scheduler. It goes by name, so `model` may be wrapped by now."""
        (pair,) = self._build(model, [only], start_step)
        return pair

    def _parts(self, model: Model) -> GroupOptimizers:
        names = list(dict.fromkeys(unit.group.name for unit in self._layout.units))
        return GroupOptimizers(dict(zip(names, self._build(model, names, 0))))

    @collector_paused()
    def _build(self, model: Model, choices: Sequence[str | Sequence[str] | None], start_step: int) -> list[Any]:
        tree = Tree(model)
        rows = bind(self._layout, tree)
        flips = rows_to_flip(self._layout, tree, rows)
        pairs = [build(self._layout, tree, rows, only, start_step) for only in choices]
        flip(tree, flips)  # last, so that an error leaves the model as it was
        return pairs
