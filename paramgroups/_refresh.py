"""`factory.refresh`, for one optimizer or for those of `per_group`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch.optim import Optimizer

from ._binding import freeze
from ._checkpoint.refresh import Refresh, kept_by_hand, prepare_refresh
from ._checkpoint.report import LoadReport, merged
from ._checkpoint.saved import SavedState, movable, read_live
from ._engines.choice import engine_for
from ._errors import config_error, some, suggest
from ._model.tree import Observation, Tree
from ._optimizer import assemble, give_children
from ._planning.layout import Layout
from ._runtime.backward import sync_gradient_hooks
from ._runtime.build import Builder, Built
from ._runtime.position import position_of_new_part
from ._runtime.scheduler import GroupScheduler, scheduling_of

Pair = tuple[Optimizer, GroupScheduler]


def refresh_pair(layout: Layout, tree: Tree, pair: Pair, rows: Mapping[str, Any]) -> LoadReport:
    builder, schedules = Builder(layout, tree, range(len(tree)), engine_for(tree)), scheduling_of(pair[1]).schedules
    built = {"": builder.build(schedules.only, schedules.part)}
    return _refresh(layout, tree, {"": pair}, built, _read({"": pair}), rows)


def refresh_parts(layout: Layout, tree: Tree, parts: dict[str, Pair], rows: Mapping[str, Any]) -> LoadReport:
    """Refresh all parts. One with nothing left to train leaves them, and one that has something now joins them."""
    builder, saved = Builder(layout, tree, range(len(tree)), engine_for(tree)), _read(parts)
    by_part = scheduling_of(next(iter(parts.values()))[1]).schedules.part is not None
    names, model_ids = builder.parts if by_part else builder.subgroups, set(map(id, tree.tensors))
    for name, (_, scheduler) in parts.items():
        if name not in names and kept_by_hand(scheduling_of(scheduler).runtime, model_ids, set()):
            raise ValueError(f'Part "{name}" has only groups from add_param_group left. Unfreeze one of its tensors.')

    def build(name: str) -> Built:
        return builder.build(None, name) if by_part else builder.build(name)

    positions = [scheduling_of(scheduler).position for _, scheduler in parts.values()]
    pairs = {name: parts.get(name) or assemble(build(name)) for name in names}
    report = _refresh(layout, tree, pairs, {name: build(name) for name in names}, saved, rows)
    for name in pairs.keys() - parts.keys():
        scheduling_of(pairs[name][1]).go_to(position_of_new_part(positions), places=True)
    parts.clear()
    parts.update(pairs)
    return report


def with_earlier_example(tree: Tree, observation: Observation) -> Tree:
    """Give the tree what the build's example showed. Raise if a tensor would train that is newer than that."""
    seen = set(observation.names)
    if unseen := [name for name in compress(tree.stored_names, tree.requires_grad & tree.is_first) if name not in seen]:
        text = f"the build's example has not seen {some(sorted(unseen), 4)}, so their roles and depths are not known."
        raise config_error([("example", f"{text} Pass example= to refresh.")])
    tree.observation = observation.for_names(tree.stored_names)
    return tree


def _checked_rows(rows: Mapping[str, Any], layout: Layout) -> dict[str, torch.Tensor]:
    """Return the indices as tensors, each under the first name of its parameter."""
    first_of = {layout.names[row]: first for first, tied in layout.ties.items() for row in tied}
    row_of, indices = dict(zip(layout.names, range(len(layout.names)))) | first_of if rows else {}, {}
    for name, given in rows.items():
        if name not in row_of:
            raise ValueError(f'rows: the model has no parameter "{name}". {suggest(name, layout.names)}')
        index, shape = torch.as_tensor(given, device="cpu"), layout.shapes[row_of[name]]
        count = shape[row_of[name] in layout.rows_in_columns] if shape else 0
        if index.shape != (count,) or index.dtype not in (torch.int32, torch.int64) or (index < -1).any():
            raise ValueError(
                f"rows: {name} {tuple(shape)} needs {count} whole numbers, each an old row or -1, and not "
                f"{index.dtype} of the shape {tuple(index.shape)}. For a mask, pass mask.nonzero().flatten()."
            )
        indices[layout.names[row_of[name]]] = index.long()
    return indices


def _read(pairs: Mapping[str, Pair]) -> dict[str, SavedState]:
    for _, scheduler in pairs.values():
        scheduling_of(scheduler).runtime.do_deferred()
    return {
        name: read_live(optimizer, scheduling_of(scheduler).runtime) for name, (optimizer, scheduler) in pairs.items()
    }


@torch.inference_mode(False)  # or the state that it makes could not be updated outside that mode
def _refresh(
    layout: Layout,
    tree: Tree,
    pairs: Mapping[str, Pair],
    built: Mapping[str, Built],
    saved: Mapping[str, SavedState],
    rows: Mapping[str, Any],
) -> LoadReport:
    """Refresh the pairs, which are given by the name of their part. Nothing changes until all are known to work."""
    model_ids, model_names, indices = set(map(id, tree.tensors)), set(layout.names), _checked_rows(rows, layout)
    present = {part: {name for info in own.runtime.table.infos for name in info.names} for part, own in built.items()}
    all_parts = movable(saved, present)
    assert all_parts
    prepared: dict[Pair, Refresh] = {}
    for name, (optimizer, scheduler) in pairs.items():
        added = kept_by_hand(scheduling_of(scheduler).runtime, model_ids, model_names)
        own = saved.get(name) or SavedState(groups=[], by_name=None)
        prepared[optimizer, scheduler] = prepare_refresh(
            optimizer, scheduling_of(scheduler), built[name], added, own, all_parts, model_ids, indices
        )
    for (optimizer, scheduler), refresh in prepared.items():
        give_children(optimizer, scheduling_of(scheduler).runtime, refresh.children)
        refresh.commit()
        sync_gradient_hooks(optimizer)
    freeze(layout, tree, [])
    matches = [refresh.match for refresh in prepared.values()]
    found = set().union(*(match.found for match in matches))
    gone = [str(tensor.name) for tensor in all_parts.tensors if id(tensor) not in found]
    lost = [name for match in matches for name in match.report.dropped]
    return merged([match.report for match in matches], gone + lost)
