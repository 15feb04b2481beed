"""`factory.refresh`, for one optimizer or for those of `per_group`."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from ._checkpoint.refresh import Refresh, kept_by_hand, prepare_refresh
from ._checkpoint.report import LoadReport, merged
from ._checkpoint.saved import SavedState, pooled, read_live
from ._model.tree import Tree
from ._optimizer import assemble, give_members
from ._planning.layout import Layout
from ._runtime.binding import freeze_statistics
from ._runtime.blanks import end_dummy_step
from ._runtime.build import Builder
from ._runtime.scheduler import GroupScheduler, Position

Pair = tuple[Optimizer, GroupScheduler]


def refresh_pair(layout: Layout, tree: Tree, pair: Pair) -> LoadReport:
    builder = Builder(layout, tree, range(len(tree)))
    return _refresh(builder, layout, tree, {pair: pair[1]._schedules.only}, _read([pair]))


def refresh_parts(layout: Layout, tree: Tree, parts: dict[str, Pair]) -> LoadReport:
    """A group that has nothing to train any more leaves `parts`, and one that has something now joins them."""
    builder, saved = Builder(layout, tree, range(len(tree))), _read(list(parts.values()))
    model_ids = set(map(id, tree.tensors))
    for name, (_, scheduler) in parts.items():
        if name not in builder.subgroups and kept_by_hand(scheduler._runtime, model_ids, set()):
            raise ValueError(f'Part "{name}" has only groups from add_param_group left. Unfreeze one of its tensors.')
    step = max(scheduler.last_epoch for _, scheduler in parts.values())
    pairs = {name: parts.get(name) or assemble(builder.build(name)) for name in builder.subgroups}
    report = _refresh(builder, layout, tree, {pair: (name,) for name, pair in pairs.items()}, saved)
    for name in pairs.keys() - parts.keys():
        pairs[name][1]._go_to(Position(step, [], {}))
    parts.clear()
    parts.update(pairs)
    return report


def _read(pairs: list[Pair]) -> SavedState:
    for _, scheduler in pairs:
        end_dummy_step(scheduler._runtime)
    saved = pooled(read_live(optimizer, scheduler._runtime) for optimizer, scheduler in pairs)
    assert saved
    return saved


def _refresh(builder: Builder, layout: Layout, tree: Tree, pairs: dict[Pair, Any], saved: SavedState) -> LoadReport:
    """`pairs` has the groups that each pair covers. Nothing changes until all are known to work."""
    model_ids, model_names = set(map(id, tree.tensors)), set(layout.names)
    prepared: dict[Pair, Refresh] = {}
    for (optimizer, scheduler), only in pairs.items():
        added = kept_by_hand(scheduler._runtime, model_ids, model_names)
        prepared[optimizer, scheduler] = prepare_refresh(
            optimizer, scheduler, builder.build(only), added, saved, model_ids
        )
    for (optimizer, scheduler), refresh in prepared.items():
        give_members(optimizer, scheduler._runtime, refresh.members)
        refresh.commit()
    freeze_statistics(layout, tree)
    matches = [refresh.match for refresh in prepared.values()]
    found = set().union(*(match.found for match in matches))
    gone = [str(tensor.name) for tensor in saved.tensors if id(tensor) not in found]
    lost = [name for match in matches for name in match.report.dropped]
    return merged([match.report for match in matches], gone + lost)
