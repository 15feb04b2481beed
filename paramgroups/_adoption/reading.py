"""Reads any optimizers, a plan or a factory into one form: the torch groups, by the model's rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._config.schedules import SCHEDULE_KEYS
from .._engines.choice import engine_for
from .._errors import quiet
from .._model.tree import Tree
from .._planning.layout import Layout, unique_name
from .._runtime.build import Builder
from .._runtime.lr_scale import base_rates
from .._runtime.runtime import Runtime, runtime_of
from .._runtime.stages.gathering import CALLS
from .._runtime.values import key_of
from .._wrappers import optimizers_in
from .held import Held, read_group


@dataclass
class Reading:
    tree: Tree
    groups: list[Held]

    def __post_init__(self) -> None:
        self.holders: dict[int, list[Held]] = {}  # by the first row of each tensor that trains
        for held in self.groups:
            for row in held.rows:
                self.holders.setdefault(row, []).append(held)

    def refuse_if_empty(self) -> None:
        if not self.holders:
            raise ValueError("The optimizer trains none of this model's tensors. Pass the model that it was built for.")


def read_optimizers(tree: Tree, given: Any) -> Reading:
    optimizers, groups = optimizers_in(given), list[Held]()
    row_of = tree.rows_by_id()
    taken: set[str] = set()
    for number, optimizer in enumerate(optimizers):
        runtime = runtime_of(optimizer)
        owner = f"optimizer {number}'s " if len(optimizers) > 1 else ""
        for held in _ours(optimizer, runtime, owner) if runtime else _theirs(optimizer, owner):
            held.unit = number
            held.name = unique_name(str(held.group.get("name", f"group{len(groups)}")), taken)
            taken.add(held.name)
            for index, param in enumerate(held.group["params"]):
                if not param.requires_grad:
                    continue
                if id(param) in row_of:
                    held.rows.append(row_of[id(param)])
                else:
                    held.unknown.append(f"{held.name}[{index}]")
            groups.append(held)
    return Reading(tree, groups)


def read_layout(tree: Tree, layout: Layout, rows: Any) -> Reading:
    """Read what a layout gives by building it on aliases of the tensors, since a constructor may change values."""
    trained = {rows[row] for row in layout.subgroup_of}
    twins: list[Tensor] = [nn.Parameter(t.detach()) if row in trained else t for row, t in enumerate(tree.tensors)]
    with quiet():  # warnings would be about a run, which there will not be
        builder = Builder(layout, tree, rows, engine_for(tree), twins)
        runtimes = {part: builder.build(None, part).runtime for part in builder.parts or [None]}
    row_of = {id(tensor): int(tree.first_rows[row]) for row, tensor in enumerate(twins)}
    groups = []
    for part, runtime in runtimes.items():
        for held in _ours(None, runtime):
            held.rows, held.unit = [row_of[id(param)] for param in held.group["params"]], part or held.group["group"]
            groups.append(held)
    return Reading(tree, groups)


def _theirs(optimizer: Optimizer, owner: str) -> list[Held]:
    def read(*, scaled: bool) -> list[Held]:
        rates = base_rates(optimizer.param_groups, getattr(optimizer, "defaults", {}), scaled=scaled)
        return [
            read_group(f"{owner}param_groups[{index}]", type(optimizer), optimizer, group, lr, None)
            for index, (group, lr) in enumerate(zip(optimizer.param_groups, rates))
        ]

    found = read(scaled=True)
    is_applied_by_the_class = any("lr_scale" in held.options for held in found)
    return read(scaled=False) if is_applied_by_the_class else found


def _ours(optimizer: Any, runtime: Runtime, owner: str = "") -> Iterator[Held]:
    infos = runtime.table.sync_groups(optimizer.param_groups) if optimizer else runtime.table.infos
    for index, info in enumerate(infos):
        group, child, configured = dict(info.group), runtime.children[info.optimizer], info.configured
        rate_moves = configured["schedule"] or info.frozen_until or configured.get("frozen_after")
        for what in (*SCHEDULE_KEYS, *dict(configured.get("option_schedules", ()))):
            is_moved = configured.get(SCHEDULE_KEYS.get(what, "option_schedules")) or (
                what != "weight_decay" and rate_moves
            )
            if is_moved and key_of(group, what) in configured["values"]:
                group[key_of(group, what)] = configured["values"][key_of(group, what)]
        group.pop(CALLS, None)
        (lr,) = base_rates([group], {}, scaled=False)
        held = read_group(f"{owner}param_groups[{index}]", child.cls, child.within(optimizer), group, lr, info)
        held.name, held.runtime = info.name, runtime
        yield held
