"""DeepSpeed with ZeRO or half precision, which puts flat shards in the place of each group's tensors.

It calls `step` once for each group, with the others hidden or emptied, and has clipped by then. So its calls are not
counted as updates, and the table goes on describing the model's tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import some
from .._runtime.clock import Clock
from .._runtime.engine import Engine, Need
from .._runtime.group_info import GroupInfo
from .._runtime.table import GroupTable
from .deepspeed_universal import restore_groups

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
        for info in table.infos:
            for param in info.group["params"]:
                optimizer.state.pop(param, None)  # a constructor may have made state for a tensor that is then cut
                if info.frozen_until or info.configured.get("frozen_after"):
                    param.register_hook(_ZeroWhileFrozen(info, clock))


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

    def begin_step(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> tuple[list[GroupInfo], int]:
        restore_groups(optimizer, table, clock)
        shown = set(map(id, optimizer.param_groups))
        infos = [info for info in table.infos if id(info.group) in shown and info.group["params"]]
        clock.note_use()
        return infos, clock.step

    def groups_to_store(self, optimizer: Optimizer, table: GroupTable, clock: Clock) -> list[GroupInfo]:
        restore_groups(optimizer, table, clock)
        return table.sync_groups(optimizer.param_groups)

    def before_load(self, state_dict: Any, infos: list[GroupInfo]) -> Any:
        """Refuse a checkpoint of other groups, and name each shard after the tensor of its position in the group."""
        stored = state_dict["param_groups"]
        theirs = [(group.get("optimizer"), list(group.get("param_names", ()))) for group in stored]
        ours = [(info.optimizer, info.names) for info in infos]
        if theirs != ours:
            differing = [info.name for index, info in enumerate(infos) if theirs[index : index + 1] != [ours[index]]]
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

    def __init__(self, info: GroupInfo, clock: Clock) -> None:
        self._info, self._clock = weakref.ref(info), clock  # weak, so that the hook ends with its optimizer

    def __call__(self, grad: Tensor) -> Tensor | None:
        info = self._info()
        return torch.zeros_like(grad) if info and info.is_frozen_at(self._clock.reading) else None
