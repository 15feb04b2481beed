"""Tensors that differ between DeepSpeed's processes: experts, and the shards of tensor parallelism."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from torch import Tensor

from .._planning.layout import Layout, unique_name
from .._runtime.table import GroupTable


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


def with_experts_apart(layout: Layout, tensors: Sequence[Tensor]) -> Layout:
    """Return the layout with experts in torch groups of their own, as ZeRO demands. `tensors` go by its rows."""
    taken, subgroups = {subgroup.name for subgroup in layout.subgroups}, []
    for subgroup in layout.subgroups:
        by_kind: dict[str | None, list[int]] = {}
        for index, row in enumerate(subgroup.rows.tolist()):
            by_kind.setdefault(expert_group_of(tensors[row]), []).append(index)
        for kind, indices in by_kind.items():
            name = unique_name(f"{subgroup.name}/experts", taken) if kind and len(by_kind) > 1 else subgroup.name
            taken.add(name)
            subgroups.append(dataclasses.replace(subgroup, name=name, rows=subgroup.rows[indices]))
    return dataclasses.replace(layout, subgroups=tuple(subgroups))


def mark_experts(table: GroupTable) -> None:
    """Label the experts' groups as DeepSpeed's own helper does. It finds their processes by the group's name."""
    for info in table.infos:
        if kind := expert_group_of(info.group["params"][0]):
            table.add_keys(info, {"moe": True, "name": kind})
