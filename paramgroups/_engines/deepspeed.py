"""DeepSpeed with ZeRO or half precision, which puts flat shards in the place of each group's tensors.

It calls `step` once for each group, with the others hidden or emptied, and has clipped by then. So its calls are not
counted as updates, and the table goes on describing the model's tensors.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.torch_version import TorchVersion

from .._errors import some, warn
from .._planning.data import PlanData, PlannedGroup
from .._planning.parts import by_kind, split_further
from .._runtime.clock import Clock
from .._runtime.engine import Engine, Need
from .._runtime.groups import LiveGroup, plain
from .._runtime.scheduler import GroupScheduler
from .._runtime.table import GroupTable
from .._wrappers import innermost

_PART = "and DeepSpeed gives each process a part. Use another class, or DDP."
_BY_HAND = (
    "would act on each of DeepSpeed's flat shards by itself. "
    "Build through paramgroups.integrations.deepspeed.initialize, or one of the other integrations."
)


class DeepSpeedClips(Engine):
    """DeepSpeed on the model's own tensors, where they differ between processes. Only it knows the whole norm.

    Our integrations hand it `max_grad_norm`, and call `prepare`.
    """

    lacks: Mapping[Need, str] = {
        Need.ALL_GRADIENTS: (
            "with experts or tensor parallelism, each of DeepSpeed's processes would decide by itself. Remove this key."
        ),
        Need.LATER_UPDATE: "{what} needs each step's gradients before DeepSpeed has clipped them. Remove it.",
        Need.FINAL_GRADIENTS: "{what} does not work under DeepSpeed, which needs the gradients afterwards. Remove it.",
        Need.MODEL_SHAPES: "{what} needs whole tensors, and DeepSpeed gives each process a part. Use fully_shard.",
    }
    does_itself: tuple[str, ...] = ("max_grad_norm",)

    def prepare(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> None:
        """Get the optimizer ready for the engine to take its tensors."""
        for live in table.live_groups:
            for param in live.group["params"]:
                optimizer.state.pop(param, None)  # a constructor may have made state for a tensor that is then cut
                if live.is_frozen_at_times:
                    param.register_hook(_ZeroWhileFrozen(live, clock))


class DeepSpeed(DeepSpeedClips):
    """With flat shards."""

    does_itself: tuple[str, ...] = ("max_grad_norm", "precision")
    lacks: Mapping[Need, str] = {
        **DeepSpeedClips.lacks,
        Need.ALL_GRADIENTS: "DeepSpeed checks the gradients itself, before we see them. Remove this key.",
        Need.ALL_TENSORS: f"{{what}} needs all tensors in one step, {_PART}",
        Need.WHOLE_TENSORS: f"{{what}} needs whole tensors, {_PART}",
        Need.MODEL_TENSORS: (
            "{what} needs the model's own tensors, and DeepSpeed has replaced them. Use its engine for this."
        ),
    }
    divides = "elements"
    shows_shapes = False
    loads_scheduler = True

    def begin_step(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> tuple[list[LiveGroup], int]:
        restore_groups(optimizer, table, clock)
        shown = set(map(id, optimizer.param_groups))
        live_groups = [live for live in table.live_groups if id(live.group) in shown and live.group["params"]]
        clock.note_use()
        return live_groups, clock.step

    def groups_to_store(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> list[LiveGroup]:
        restore_groups(optimizer, table, clock)
        return table.sync_groups(optimizer.param_groups)

    def before_load(self, state_dict: Any, live_groups: list[LiveGroup]) -> Any:
        """Refuse a checkpoint of other groups, and name each shard after the tensor of its position in the group."""
        stored = state_dict["param_groups"]
        theirs = [(group.get("optimizer"), list(group.get("param_names", ()))) for group in stored]
        ours = [(live.optimizer, live.names) for live in live_groups]
        if theirs != ours:
            differing = [
                live.name for index, live in enumerate(live_groups) if theirs[index : index + 1] != [ours[index]]
            ]
            raise ValueError(
                "DeepSpeed loads by position, and the checkpoint's groups hold other tensors than these, have another "
                f"optimizer or have no names: {some(differing or ['it has more groups'])}. Resume with the config that "
                "saved it, or start the optimizer afresh with load_module_only=True."
            )
        groups = [{**group, "param_names": group["param_names"][: len(group["params"])]} for group in stored]
        return {**state_dict, "param_groups": groups}


class DeepSpeedByHand(DeepSpeed):
    """Where the user has passed our optimizer to `deepspeed.initialize`. It then clips by its own config alone."""

    lacks = {**DeepSpeed.lacks, Need.ALL_GRADIENTS: _BY_HAND, Need.FROZEN_GRADIENTS: _BY_HAND}
    does_itself = ("precision",)


class _ZeroWhileFrozen:
    """A gradient hook that keeps a tensor which does not train yet out of the norm by which the engine clips."""

    def __init__(self, live: LiveGroup, clock: Clock) -> None:
        self._info, self._clock = weakref.ref(live), clock  # weak, so that the hook ends with its optimizer

    def __call__(self, grad: Tensor) -> Tensor | None:
        live = self._info()
        return torch.zeros_like(grad) if live and live.is_frozen_at(self._clock.step_in_force) else None


# Tensors that differ between DeepSpeed's processes: experts, and the shards of tensor parallelism.


def expert_group_of(tensor: Tensor) -> str | None:
    """Return DeepSpeed's name for the processes that share out this expert. None for a tensor that is no expert's."""
    return None if getattr(tensor, "allreduce", True) else getattr(tensor, "group_name", None)


def differ_between_processes(tensors: Iterable[Tensor]) -> bool:
    for tensor in tensors:
        marks = vars(tensor)
        if marks and (marks.get("tensor_model_parallel") or marks.get("model_parallel")):
            return True
        if marks and expert_group_of(tensor) not in (None, "ep_size_1"):
            return True
    return False


def with_experts_apart(data: PlanData, tensors: Sequence[Tensor]) -> PlanData:
    """Return the plan with experts in torch groups of their own, as ZeRO demands. `tensors` go by its indices."""

    def pieces_of(planned: PlannedGroup) -> list[tuple[str | None, list[int]]]:
        kinds = by_kind(planned, lambda index: expert_group_of(tensors[index]))
        return [("/experts" if kind and len(kinds) > 1 else None, indices) for kind, indices in kinds.items()]

    return dataclasses.replace(data, planned_groups=tuple(split_further(data.planned_groups, pieces_of)))


def mark_experts(table: GroupTable) -> None:
    """Label the experts' groups as DeepSpeed's own helper does. It finds their processes by the group's name."""
    for live in table.live_groups:
        if kind := expert_group_of(live.group["params"][0]):
            table.add_keys(live, {"moe": True, "name": kind})


# DeepSpeed's universal checkpoints, which it writes into the optimizer without calling `load_state_dict`.
#
# It pairs the saved groups with ours by their tensors, and copies each one's state and all its keys.


def restore_groups(optimizer: Optimizer, table: GroupTable, clock: Clock) -> None:
    """Give each group the config's values back after the load of a universal checkpoint."""
    live_groups = table.live_groups
    is_relabelled = (
        live_groups[0].group.get("configured") is not live_groups[0].configured
    )  # every such load writes the first
    # A checkpoint of hand-written groups has no labels, and shows only in state that nothing else has made.
    if not (is_relabelled or (clock.is_fresh and any(isinstance(key, Tensor) for key in optimizer.state))):
        return
    if not _pairs_by_tensors():
        raise ImportError("Before 0.20.4, DeepSpeed mixes up the groups of a universal checkpoint. Upgrade it.")
    changes = []
    for live in live_groups:
        loaded = dict(live.group)
        table.undo_writes(live)
        if loaded.get("moe"):  # DeepSpeed finds the experts' processes by that name
            table.add_keys(live, {"name": loaded["name"]})
        if is_relabelled and loaded.get("name") == live.name:
            changed = [key for key in live.configured["values"] if plain(loaded[key]) != plain(live.group[key])]
            changes += [f"{live.name}: {key} {plain(loaded[key])} -> {plain(live.group[key])}" for key in changed]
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

    def is_known_or_ours(scheduler: LRScheduler) -> bool:
        return isinstance(innermost(scheduler), GroupScheduler) or bool(is_known(scheduler))

    universal_checkpoint._known_scheduler = is_known_or_ours  # noqa: SLF001
