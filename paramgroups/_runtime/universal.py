"""Mends the groups after DeepSpeed has loaded a universal checkpoint, its format for another number of processes.

That load calls no `load_state_dict`. It finds each tensor's state by name, but writes the saved groups' keys over ours
by position. ZeRO 3 even writes the first group's into every group, and gives all of them that group's step count.
"""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer

from .._errors import some, warn
from .members import State
from .runtime import Runtime
from .table import Record
from .values import plain


def mend_groups(optimizer: Optimizer, runtime: Runtime) -> None:
    """If there has been such a load, give each group the config's values back."""
    records = runtime.table.records
    is_relabelled = records[0].group.get("configured") is not records[0].configured  # every such load writes the first
    # A checkpoint of hand-written groups has no labels, and shows only in state that nothing else has made.
    if not (is_relabelled or (runtime.progress.pristine and any(isinstance(key, Tensor) for key in optimizer.state))):
        return
    _refuse_unloaded(records, optimizer.state)
    are_copies = len({record.group.get("name") for record in records}) == 1
    changes, late_by = [], {}
    for record in records:
        loaded = dict(record.group)
        runtime.table.undo_writes(record)
        is_own = loaded.get("name") == record.name
        if is_relabelled and is_own:
            changed = [key for key in record.configured["values"] if plain(loaded[key]) != plain(record.group[key])]
            changes += [f"{record.name}: {key} {plain(loaded[key])} -> {plain(record.group[key])}" for key in changed]
        has_anothers_count = are_copies and not is_own
        late_by[record] = record.frozen_until - loaded["configured"]["frozen_until"] if has_anothers_count else 0
    runtime.cache[__name__] = late_by, set()
    runtime.progress.pristine = False
    if changes:
        warn(f"The config's values hold, and not those of the universal checkpoint: {some(changes)}.")


def _refuse_unloaded(records: list[Record], state: State) -> None:
    """ZeRO 1 and 2 load as many groups as the checkpoint has, and pass over the rest, weights included."""
    shown = [record for record in records if record.group["params"]]
    unloaded = [record.name for record in shown if not any(map(state.get, record.group["params"]))]
    if 0 < len(unloaded) < len(shown):
        raise ValueError(
            f"The universal checkpoint has fewer groups than the config, and DeepSpeed has loaded neither weights nor "
            f"state for {some(unloaded)}. Resume with the groups that saved it, or under ZeRO 3."
        )


def mend_counts(runtime: Runtime, records: list[Record], state: State) -> None:
    """Give each shard a step count of its own. A group shows its shards only while they are stepped."""
    if __name__ not in runtime.cache:
        return
    late_by, mended = runtime.cache[__name__]
    for record in records:
        for shard in record.group["params"]:
            if id(shard) not in mended and isinstance(count := state.get(shard, {}).get("step"), Tensor):
                state[shard]["step"] = (count - late_by[record]).clamp(min=0)
            mended.add(id(shard))
