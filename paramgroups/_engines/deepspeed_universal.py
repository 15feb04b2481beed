"""Repairs the groups after DeepSpeed has loaded a universal checkpoint, its format for another number of processes.

That load calls no `load_state_dict`. It finds each tensor's state by name, but writes the saved groups' keys over ours
by position. ZeRO 3 even writes the first group's into every group, and gives all of them that group's step count.
"""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from .._errors import some, warn
from .._runtime.children import State
from .._runtime.clock import Clock
from .._runtime.group_info import GroupInfo
from .._runtime.table import GroupTable
from .._runtime.values import plain


class UniversalLoad:
    def __init__(self) -> None:
        self._late_by: dict[GroupInfo, int] = {}  # how many steps fewer a group has taken than its loaded count says
        self._restored: set[int] = set()  # the ids of the shards that have their own count

    def restore_groups(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> None:
        """Give each group the config's values back after the load of a universal checkpoint."""
        infos = table.infos
        is_relabelled = infos[0].group.get("configured") is not infos[0].configured  # every such load writes the first
        # A checkpoint of hand-written groups has no labels, and shows only in state that nothing else has made.
        if not (is_relabelled or (clock.is_fresh and any(isinstance(key, Tensor) for key in optimizer.state))):
            return
        _refuse_unloaded(infos, optimizer.state)
        are_copies = len({info.group.get("name") for info in infos}) == 1
        changes, self._restored = [], set()
        for info in infos:
            loaded = dict(info.group)
            table.undo_writes(info)
            if loaded.get("moe"):  # DeepSpeed finds the experts' processes by that name
                table.add_keys(info, {"name": loaded["name"]})
            is_own = loaded.get("name") == info.name
            if is_relabelled and is_own:
                changed = [key for key in info.configured["values"] if plain(loaded[key]) != plain(info.group[key])]
                changes += [f"{info.name}: {key} {plain(loaded[key])} -> {plain(info.group[key])}" for key in changed]
            has_anothers_count = are_copies and not is_own
            self._late_by[info] = info.frozen_until - loaded["configured"]["frozen_until"] if has_anothers_count else 0
        clock.note_use()
        if changes:
            warn(f"Using the config's values, and ignoring those of the universal checkpoint: {some(changes)}.")

    def restore_counts(self, infos: list[GroupInfo], state: State) -> None:
        """Give each shard a step count of its own. A group shows its shards only while they are stepped."""
        if not self._late_by:
            return
        for info in infos:
            for shard in info.group["params"]:
                if id(shard) not in self._restored and isinstance(count := state.get(shard, {}).get("step"), Tensor):
                    state[shard]["step"] = (count - self._late_by[info]).clamp(min=0)
                self._restored.add(id(shard))


def _refuse_unloaded(infos: list[GroupInfo], state: State) -> None:
    """Raise if some groups were passed over. ZeRO 1 and 2 load only as many as the checkpoint has, weights included."""
    shown = [info for info in infos if info.group["params"]]
    unloaded = [info.name for info in shown if not any(map(state.get, info.group["params"]))]
    if 0 < len(unloaded) < len(shown):
        raise ValueError(
            f"The universal checkpoint has fewer groups than the config, and DeepSpeed has loaded neither weights nor "
            f"state for {some(unloaded)}. Resume with the groups that saved it, or under ZeRO 3."
        )
