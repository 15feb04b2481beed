"""What an optimizer class cannot take, or would ignore."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from operator import attrgetter

import torch

from .._errors import Problems, some
from .._model.tree import Mask, Tree
from .cut import Cut
from .layout import Subgroup
from .rounding import HALVES


def check_limits(
    subgroups: tuple[Subgroup, ...], tree: Tree, sparse: Mask, cuts: dict[int, Cut], problems: Problems
) -> None:
    for group, parts in groupby(subgroups, attrgetter("group")):
        traits = group.optimizer.chain[-1].traits
        is_choosy = traits.matrices_only or traits.needs_graph or traits.sparse == "only" or tree.sparse_tables
        if is_choosy or group.base("eps") is None:
            for subgroup in parts:
                _check_tensors(subgroup, tree, sparse, cuts, problems)
                _check_eps(subgroup, problems)
    for subgroup in [subgroup for subgroup in subgroups if subgroup.group.update_every]:
        _check_gathering(subgroup, tree, sparse, problems)
    if any(group.lr is None or not group.optimizer.takes("lr") for group in {own.group for own in subgroups}):
        _check_rates_are_read(subgroups, problems)


def _check_gathering(subgroup: Subgroup, tree: Tree, sparse: Mask, problems: Problems) -> None:
    optimizer, path = subgroup.group.optimizer, subgroup.group.path_of("update_every")
    if any(link.traits.needs_closure or link.traits.needs_graph for link in optimizer.chain):
        problems.add(
            path, f"{optimizer.title} works out further gradients in its step, so it takes no mean. Remove it."
        )
    if names := [tree.stored_names[row] for row in subgroup.rows.tolist() if sparse[row]]:
        problems.add(path, f"cannot gather the sparse gradients of {some(names, 4)}. Set sparse=False, or remove it.")


def _check_eps(subgroup: Subgroup, problems: Problems) -> None:
    group = subgroup.group
    if group.base("eps") is None:
        for factor in subgroup.factors:
            if factor.what == "eps":
                remedy = f"Set eps in its block if it takes one number, or exclude the group {group.name}."
                problems.add(factor.source, f"{group.optimizer.title} has no single eps to multiply. {remedy}")


def _check_tensors(subgroup: Subgroup, tree: Tree, sparse: Mask, cuts: dict[int, Cut], problems: Problems) -> None:
    optimizer = subgroup.group.optimizer.chain[-1]
    traits, name = optimizer.traits, optimizer.cls.__name__

    def refuse(test: Callable[[int], object], text: str, remedy: str) -> None:
        if unfit := [f"{tree.stored_names[row]} {tuple(tree.shapes[row])}" for row in subgroup.rows if test(row)]:
            problems.add(subgroup.group.path_of("optimizer"), f"{name} {text}: {some(unfit, 4)}. {remedy}")

    if traits.needs_graph:
        has_master = subgroup.group.precision
        refuse(
            lambda row: row in cuts or (has_master and tree.tensors[row].dtype in HALVES),
            "differentiates the gradient by its own tensors, so it cannot be given copies or pieces of",
            "Remove precision, rows, split and as_matrices.",
        )
    if traits.matrices_only:
        refuse(
            lambda row: (
                len(cuts[row].piece_shapes[0] if row in cuts else tree.shapes[row]) != 2
                or tree.tensors[row].is_complex()
            ),
            "takes real 2-D tensors only, and cannot take",
            "Select with match: {role: hidden}, or add them to exclude. For kernels and experts, set as_matrices.",
        )
    if traits.sparse == "only":
        # A layer that is not torch's may well produce sparse gradients through the functional API.
        refuse(
            lambda row: not sparse[row] and _is_torch_layer(tree.modules[tree.owners[row]]),
            "takes sparse gradients only, and these get dense ones",
            "Give them another optimizer, or build the table with sparse=True.",
        )
    elif traits.is_torch and tree.sparse_tables:
        if not traits.sparse:
            remedy = "Put them in a group with optimizer: SparseAdam and weight_decay: 0, or set sparse=False."
            refuse(sparse.item, "cannot take the sparse gradients of", remedy)
        elif subgroup.base("weight_decay"):
            remedy = "Put them in a group with weight_decay: 0."
            refuse(sparse.item, "cannot add weight decay to the sparse gradients of", remedy)


def _is_torch_layer(module: torch.nn.Module) -> bool:
    package = type(module).__module__
    return package.startswith("torch.nn.modules.") and not package.endswith((".module", ".container"))


def _check_rates_are_read(subgroups: tuple[Subgroup, ...], problems: Problems) -> None:
    """Report each key that is about the rate, and that acts in none of the torch groups that it reaches."""
    idle: dict[str, str] = {}
    acting: set[str] = set()
    for subgroup in subgroups:
        group, title = subgroup.group, subgroup.group.optimizer.title
        schedule = group.schedules.get("lr")
        paths = [factor.source.partition(" ")[0] for factor in subgroup.factors if factor.what == "lr"]
        paths += [schedule.path] if schedule and not schedule.is_flat else []
        if group.lr is None and not group.optimizer.needs_lr:
            text = f"does nothing for {group.path}, where {title} has no lr. Give it one, or remove this."
            idle |= dict.fromkeys(paths, text)
        elif group.lr is not None and not group.optimizer.takes("lr"):
            option = group.optimizer.chain[-1].traits.ignores_lr_under
            remedy = f" under {option}. Set that to false." if option else ". Remove this, or set it to null."
            text = f"does nothing for {group.path}, as {title} takes no lr{remedy}"
            idle |= dict.fromkeys([*paths, group.sources["lr"]], text)
        else:
            acting.update(paths, [group.sources.get("lr", "")])
    for path in [path for path in idle if path not in acting]:
        # A sweep over classes keeps the top-level lr, which only some of them take.
        (problems.warn if path == "lr" else problems.add)(path, idle[path])
