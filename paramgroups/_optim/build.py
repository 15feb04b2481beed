"""Builds the optimizer and the scheduler that a layout describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._config import values as parse
from .._config.settings import Group
from .._config.typed import dotted_name
from .._errors import Problems, some, suggest, warn
from .._layout.layout import Layout, Unit
from .._layout.units import unique_name
from .._model.tree import Tree
from .book import Book
from .combined import CombinedOptimizer
from .compiling import CompileGuard
from .construct import Request, construct
from .groups import TorchGroup, label
from .kernels import FusionGuard, split_by_kernel, unfusable
from .managed import Managed, manage, needs_closure
from .scheduler import GroupScheduler, describe_schedules


@dataclasses.dataclass(frozen=True)
class _Piece:
    """A unit, or the part of it that shares one kernel."""

    name: str
    unit: Unit
    request: Request


def build(
    layout: Layout, tree: Tree, rows: list[int], only: str | Sequence[str] | None, start_step: int
) -> tuple[Managed, GroupScheduler]:
    """`rows` is what `bind` gave. The model is not changed."""
    problems = Problems()
    start = parse.Block({"start_step": start_step}, "", problems).get("start_step", parse.whole) or 0
    names = None if only is None else (only,) if isinstance(only, str) else tuple(only)
    units = _chosen(layout, names, problems)
    pieces = _pieces(units, layout, tree, rows, problems)
    by_class: dict[type, list[_Piece]] = {}
    for piece in pieces:
        by_class.setdefault(piece.unit.group.optimizer.cls, []).append(piece)
    _check_classes(by_class, tree, problems)
    problems.raise_any()

    # Groups that are added by hand take these settings.
    home = units[0].group if names and len(names) == 1 else layout.settings.top
    if len(by_class) == 1 and home.optimizer.cls not in by_class:
        home = dataclasses.replace(home, optimizer=units[0].group.optimizer)
    labels = _labels(list(by_class))
    members: dict[str, Optimizer] = {}
    group_of: dict[str, TorchGroup] = {}
    for cls, own in sorted(by_class.items(), key=lambda item: item[0] is not home.optimizer.cls):
        lead = home if home.optimizer.cls is cls else own[0].unit.group
        members[labels[cls]] = construct(lead, [piece.request for piece in own])
        group_of.update(zip((piece.name for piece in own), members[labels[cls]].param_groups))

    name_of = {id(tree.tensors[rows[row]]): layout.names[row] for unit in units for row in unit.rows.tolist()}
    timelines = layout.timelines()
    groups: list[TorchGroup] = []
    for piece in pieces:
        settings, group = piece.unit.group, group_of[piece.name]
        label(
            group,
            name=piece.name,
            owner=settings.name,
            optimizer=labels[settings.optimizer.cls],
            names=[name_of[id(param)] for param in group["params"]],  # some classes sort their tensors
            max_grad_norm=settings.max_grad_norm,
            clips_alone=settings.clips_alone,
            **describe_schedules(settings, timelines[settings.name], layout.total_steps),
        )
        groups.append(group)

    fused = frozenset(piece.name for piece in pieces if piece.request.extra.get("fused"))
    book = _book(layout, tree, rows, home, {name: cls for cls, name in labels.items()}, groups, fused)
    optimizer = CombinedOptimizer(members, groups, book) if len(members) > 1 else manage(members.popitem()[1], book)
    scheduler = GroupScheduler(optimizer, home, layout.total_steps, names)
    for piece in pieces:
        scheduler._follow(group_of[piece.name], timelines[piece.unit.group.name], piece.request.multipliers)
    scheduler._placed = start > 0
    scheduler._move_to(start, [])
    return optimizer, scheduler


def _chosen(layout: Layout, names: tuple[str, ...] | None, problems: Problems) -> list[Unit]:
    units = [unit for unit in layout.units if names is None or unit.group.name in names]
    for name in names or ():
        if name not in layout.settings.groups:
            problems.add("only", f'there is no group "{name}". {suggest(name, layout.settings.groups)}')
    if not units and not problems.errors:
        problems.add("only", f"nothing is left to train in {list(names or ())}. Name a group with trainable tensors.")
    return units


def _pieces(units: list[Unit], layout: Layout, tree: Tree, rows: list[int], problems: Problems) -> list[_Piece]:
    pieces = []
    taken = {unit.name for unit in units}
    for unit in units:
        settings = unit.group.optimizer
        tensors = [tree.tensors[rows[row]] for row in unit.rows.tolist()]
        sparse = layout.sparse[unit.rows].tolist()
        if settings.is_torch and settings.options.get("fused"):
            reasons = [unfusable(settings.cls, tensor, flag) for tensor, flag in zip(tensors, sparse)]
            if unfit := [f"{layout.names[row]} {reason}" for row, reason in zip(unit.rows, reasons) if reason]:
                text = f"the fused kernel would fail or be wrong: {some(unfit, 4)}. Leave fused out."
                problems.add(settings.paths["fused"], text)
        multipliers = {what: unit.multiplier(what) for what in ("lr", "weight_decay")}
        for index, (positions, kernel) in enumerate(split_by_kernel(settings, tensors, sparse)):
            name = unique_name(unit.name, taken) if index else unit.name
            taken.add(name)
            pieces.append(_Piece(name, unit, Request(unit.group, [tensors[i] for i in positions], multipliers, kernel)))
    return pieces


def _check_classes(by_class: dict[type, list[_Piece]], tree: Tree, problems: Problems) -> None:
    for cls, pieces in by_class.items():
        path = f"{pieces[0].unit.group.path}.optimizer"
        if needs_closure(cls) and len(by_class) > 1:
            remedy = "Step it apart, with only= or factory.per_group."
            problems.add(path, f"{cls.__name__} runs the closure itself, and cannot be combined with others. {remedy}")
        elif issubclass(cls, torch.optim.LBFGS) and len(pieces) > 1:
            found = some([piece.name for piece in pieces])
            problems.add(
                path, f"LBFGS takes one torch group, but would get {found}. Remove groups or rules, or use only=."
            )
        if tree.fsdp1 and issubclass(cls, (torch.optim.Muon, torch.optim.Adafactor)):
            text = f"{cls.__name__} needs matrices, and FullyShardedDataParallel flattens them. Use fully_shard."
            problems.add(path, text)


def _labels(classes: list[type]) -> dict[type, str]:
    """Each class's name, or its dotted path where two share a name."""
    names = [cls.__name__ for cls in classes]
    return {
        cls: name if names.count(name) == 1 or getattr(torch.optim, name, None) is cls else dotted_name(cls)
        for cls, name in zip(classes, names)
    }


def _book(
    layout: Layout,
    tree: Tree,
    rows: list[int],
    home: Group,
    classes: dict[str, type],
    groups: list[Any],
    fused: frozenset[str],
) -> Book:
    params = [param for group in groups for param in group["params"]]
    on_meta = any(param.is_meta for param in params)
    if on_meta:
        warn(
            "The model has tensors on the meta device, so this optimizer cannot step. "
            "Give the model real tensors, and then call plan.build(model)."
        )
    return Book(
        home=dataclasses.replace(home, schedules={}, match=None, exclude=None, multipliers={}),
        classes=classes,
        fusion=FusionGuard.over(params),
        compiling=CompileGuard(fused),
        order={name: row for row, name in enumerate(layout.names)},
        other_names={layout.names[row]: layout.other_names(row) for row in layout.ties},
        shard_groups={tree.tensors[row]: group for row in rows if tree.fsdp1 and (group := tree.shard_group(row))},
        flattened=bool(tree.fsdp1),
        on_meta=on_meta,
        last_thaw=max(group["configured"]["frozen_until"] for group in groups),
    )
