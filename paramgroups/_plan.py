"""`Plan`: a layout, with the reports on it and the way to build it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ._config import values as parse
from ._errors import Problems
from ._model.tree import Model, Tree
from ._optimizer import assemble
from ._parts import GroupOptimizers
from ._pickles import pack, unpack
from ._planning.layout import Layout
from ._report.data import to_dict
from ._report.page import notebook_table
from ._report.table import table
from ._report.why import why
from ._runtime.binding import bind, freeze, rows_to_toggle, train_with_frozen_stats, tree_to_train
from ._runtime.build import Builder
from ._runtime.pieces import check_in_pieces
from ._runtime.scheduler import GroupScheduler
from ._torch import is_dtensor


class Plan:
    """What each tensor of a model will get. It never changes, and holds no tensors. `factory.plan` makes one.

    `print(plan)` shows it as text, and a notebook shows a table.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> plan = OptimizerFactory(optimizer="SGD", lr=1.0, schedule="linear").plan(torch.nn.Linear(2, 2), total_steps=4)
    >>> plan.values_at(1)
    {'default': {'lr': 0.75, 'weight_decay': 0.0, 'momentum': 0.0}}
    """

    __module__ = "paramgroups"
    __slots__ = ("_layout",)
    train_with_frozen_stats = staticmethod(train_with_frozen_stats)

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __repr__(self) -> str:
        return table(self._layout)

    def _repr_html_(self) -> str:
        return notebook_table(self._layout)

    def why(self, name: str) -> str:
        """Which annotation or key decided each value of one parameter.

        Args:
            name: the parameter's, as in `named_parameters()` of the model without its wrappers.
        """
        return why(self._layout, name)

    def values_at(self, step: int) -> dict[str, dict[str, float]]:
        """For each torch group: the `lr`, the `weight_decay` and any `momentum` in force.

        Args:
            step: the scheduler's. The values at step 0 serve the first update.
        """
        problems = Problems()
        step = parse.Block({"step": step}, "", problems).get("step", parse.whole) or 0
        problems.raise_any()
        return next(self._layout.values_over([step]))

    def to_dict(self) -> dict[str, Any]:
        """The whole plan, with every tensor by its full name, in types that JSON can hold."""
        return to_dict(self._layout)

    def freeze(self, model: Model) -> None:
        """Apply the `frozen` and `frozen_stats` keys. Call it before DDP or FSDP wraps the model.

        Args:
            model: the model that was planned.
        """
        tree = Tree(model)
        freeze(self._layout, tree, rows_to_toggle(self._layout, tree, bind(self._layout, tree)))

    def build(
        self,
        model: Model,
        *,
        only: str | Sequence[str] | None = None,
        start_step: int = 0,
        zero_redundancy: bool = False,
    ) -> tuple[Optimizer, GroupScheduler]:
        """Freeze, and build the optimizer and its scheduler.

        Args:
            model: the model that was planned. Tensors are found by name, so it may be wrapped by now.
            only: the name of a group, or several. The pair then covers just those.
            start_step: the step at which the schedule starts.
            zero_redundancy: give a ZeroRedundancyOptimizer, in which each process keeps a part of the state.
        """
        tree = tree_to_train(model)
        return build_pair(self._layout, tree, bind(self._layout, tree), only, start_step, zero_redundancy)

    def _parts(self, model: Model) -> GroupOptimizers:
        tree = tree_to_train(model)
        return build_parts(self._layout, tree, bind(self._layout, tree))

    def __getstate__(self) -> dict[str, Any]:
        return {"layout": pack(self._layout)}

    def __setstate__(self, state: Any) -> None:
        self._layout = unpack(state["layout"]) if isinstance(state, dict) else state[1]["_layout"]  # or from 0.1.0


def build_pair(
    layout: Layout,
    tree: Tree,
    rows: Sequence[int],
    only: str | Sequence[str] | None,
    start_step: int,
    zero_redundancy: bool,
) -> tuple[Optimizer, GroupScheduler]:
    """`rows` has the tree's row for each of the layout's."""
    problems = Problems()
    start = parse.Block({"start_step": start_step}, "", problems).get("start_step", parse.whole) or 0
    problems.raise_any()
    toggled = rows_to_toggle(layout, tree, rows)
    pair = assemble(Builder(layout, tree, rows).build(only), start)
    if zero_redundancy:
        pair = _dealt_out(layout, tree, *pair)
    freeze(layout, tree, toggled)  # last, so that an error leaves the model as it was
    return pair


def _dealt_out(
    layout: Layout, tree: Tree, inner: Optimizer, scheduler: GroupScheduler
) -> tuple[Optimizer, GroupScheduler]:
    problems, runtime = Problems(), scheduler._runtime
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        problems.add("zero_redundancy", "needs a process group. Call torch.distributed.init_process_group first.")
    if tree.fsdp1 or any(map(is_dtensor, tree.tensors)):
        problems.add("zero_redundancy", "is for DDP, and this model is sharded already, with its state. Leave it out.")
    for name in dict.fromkeys(record.owner for record in runtime.table.records):
        check_in_pieces(layout.settings.groups[name], "ZeroRedundancyOptimizer", problems, flat=False)
    problems.raise_any()
    from ._zero import ZeroRedundancyOptimizer  # slow to import

    scheduler.optimizer = ZeroRedundancyOptimizer(inner, runtime)
    return scheduler.optimizer, scheduler


def build_parts(layout: Layout, tree: Tree, rows: Sequence[int]) -> GroupOptimizers:
    toggled, builder = rows_to_toggle(layout, tree, rows), Builder(layout, tree, rows)
    pairs = {name: assemble(builder.build(name)) for name in builder.subgroups}
    freeze(layout, tree, toggled)
    return GroupOptimizers(pairs)
