"""DeepSpeed's universal checkpoints, which it writes into the optimizer without calling `load_state_dict`.

It pairs the saved groups with ours by their tensors, and copies each one's state and all its keys.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.torch_version import TorchVersion

from .._errors import some, warn
from .._runtime.clock import Clock
from .._runtime.scheduler import GroupScheduler
from .._runtime.table import GroupTable
from .._runtime.values import plain
from .._wrappers import innermost


def restore_groups(optimizer: Optimizer, table: GroupTable, clock: Clock) -> None:
    """Give each group the config's values back after the load of a universal checkpoint."""
    infos = table.infos
    is_relabelled = infos[0].group.get("configured") is not infos[0].configured  # every such load writes the first
    # A checkpoint of hand-written groups has no labels, and shows only in state that nothing else has made.
    if not (is_relabelled or (clock.is_fresh and any(isinstance(key, Tensor) for key in optimizer.state))):
        return
    if not _pairs_by_tensors():
        raise ImportError("Before 0.20.4, DeepSpeed mixes up the groups of a universal checkpoint. Upgrade it.")
    changes = []
    for info in infos:
        loaded = dict(info.group)
        table.undo_writes(info)
        if loaded.get("moe"):  # DeepSpeed finds the experts' processes by that name
            table.add_keys(info, {"name": loaded["name"]})
        if is_relabelled and loaded.get("name") == info.name:
            changed = [key for key in info.configured["values"] if plain(loaded[key]) != plain(info.group[key])]
            changes += [f"{info.name}: {key} {plain(loaded[key])} -> {plain(info.group[key])}" for key in changed]
    clock.note_use()
    if changes:
        warn(f"Using the config's values, and ignoring those of the universal checkpoint: {some(changes)}.")


def _pairs_by_tensors() -> bool:
    return bool(TorchVersion(importlib.import_module("deepspeed").__version__) >= "0.20.4")


@functools.cache
def allow_groups_in_another_order() -> None:
    """Tell DeepSpeed that our scheduler keeps nothing by a group's position. It refuses those that it does not know."""
    from deepspeed.checkpoint import universal_checkpoint

    if not _pairs_by_tensors():
        return
    is_known = universal_checkpoint._known_scheduler  # noqa: SLF001

    def is_known_or_ours(scheduler: Any) -> bool:
        return isinstance(innermost(scheduler), GroupScheduler) or bool(is_known(scheduler))

    universal_checkpoint._known_scheduler = is_known_or_ours  # noqa: SLF001
