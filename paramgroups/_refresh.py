"""`factory.refresh`, for one optimizer or for those of `per_group`."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

from ._binding import freeze_statistics
from ._checkpoint.refresh import Refresh, kept_by_hand, prepare_refresh
from ._checkpoint.report import LoadReport, merged
from ._checkpoint.saved import SavedState, pooled, read_live
from ._engines.choice import engine_for
from ._model.tree import Tree
from ._optimizer import assemble, give_children
from ._planning.layout import Layout
from ._runtime.build import Builder
from ._runtime.position import position_of_new_part
from ._runtime.scheduler import GroupScheduler

Pair = tuple[Optimizer, GroupScheduler]


def refresh_pair(layout: Layout, tree: Tree, pair: Pair) -> LoadReport:
    builder = Builder(layout, tree, range(len(tree)), engine_for(tree))
    return _refresh(builder, layout, tree, {pair: pair[1]._schedules.only}, _read([pair]))


def refresh_parts(layout: Layout, tree: Tree, parts: dict[str, Pair]) -> LoadReport:
    """Refresh all parts. A group with nothing left to train leaves them, and one that has something now joins them."""
    builder, saved = Builder(layout, tree, range(len(tree)), engine_for(tree)), _read(list(parts.values()))
    model_ids = set(map(id, tree.tensors))
    for name, (_, scheduler) in parts.items():
        if name not in builder.subgroups and kept_by_hand(scheduler._runtime, model_ids, set()):
            raise ValueError(f'Part "{name}" has only groups from add_param_group left. Unfreeze one of its tensors.')
    positions = [scheduler._position for _, scheduler in parts.values()]
    pairs = {name: parts.get(name) or assemble(builder.build(name)) for name in builder.subgroups}
    report = _refresh(builder, layout, tree, {pair: (name,) for name, pair in pairs.items()}, saved)
    for name in pairs.keys() - parts.keys():
        pairs[name][1]._go_to(position_of_new_part(positions))
    parts.clear()
    parts.update(pairs)
    return report


def _read(pairs: list[Pair]) -> dict[Pair, SavedState]:
    for _, scheduler in pairs:
        scheduler._runtime.do_deferred()
    return {(optimizer, scheduler): read_live(optimizer, scheduler._runtime) for optimizer, scheduler in pairs}


@torch.inference_mode(False)  # or the state that it makes could not be updated outside that mode
def _refresh(
    builder: Builder, layout: Layout, tree: Tree, pairs: dict[Pair, Any], saved: dict[Pair, SavedState]
) -> LoadReport:
    """`pairs` has the groups that each pair covers. Nothing changes until all are known to work."""
    model_ids, model_names = set(map(id, tree.tensors)), set(layout.names)
    pool = pooled(saved.values())
    assert pool
    prepared: dict[Pair, Refresh] = {}
    for (optimizer, scheduler), only in pairs.items():
        added = kept_by_hand(scheduler._runtime, model_ids, model_names)
        own = saved.get((optimizer, scheduler)) or SavedState(groups=[], by_name=None)
        prepared[optimizer, scheduler] = prepare_refresh(
            optimizer, scheduler, builder.build(only), added, own, pool, model_ids
        )
    for (optimizer, scheduler), refresh in prepared.items():
        give_children(optimizer, scheduler._runtime, refresh.children)
        refresh.commit()
    freeze_statistics(layout, tree)
    matches = [refresh.match for refresh in prepared.values()]
    found = set().union(*(match.found for match in matches))
    gone = [str(tensor.name) for tensor in pool.tensors if id(tensor) not in found]
    lost = [name for match in matches for name in match.report.dropped]
    return merged([match.report for match in matches], gone + lost)
