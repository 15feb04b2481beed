"""What an optimizer class cannot take."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._errors import Problems, some
from .._model.tree import Mask, Tree
from .layout import Unit


def check_fitness(units: tuple[Unit, ...], tree: Tree, sparse: Mask, problems: Problems) -> None:
    for unit in units:
        group, cls = unit.group, unit.group.optimizer.cls
        if not (tree.sparse_tables or issubclass(cls, (torch.optim.Muon, torch.optim.SparseAdam))):
            continue
        path = f"{group.path}.optimizer"

        def refuse(test: Callable[[int], object], text: str, remedy: str, unit: Unit = unit, path: str = path) -> None:
            if unfit := [f"{tree.stored_names[row]} {tuple(tree.shapes[row])}" for row in unit.rows if test(row)]:
                problems.add(path, f"{text}: {some(unfit, 4)}. {remedy}")

        if issubclass(cls, torch.optim.Muon):
            refuse(
                lambda row: len(tree.shapes[row]) != 2 or tree.tensors[row].is_complex(),
                "Muon takes real 2-D tensors only, and cannot take",
                "Select with match: {role: hidden}, or add them to exclude.",
            )
        if issubclass(cls, torch.optim.SparseAdam):
            # A layer that is not torch's may well produce sparse gradients through the functional API.
            refuse(
                lambda row: not sparse[row] and _is_torch_layer(tree.modules[tree.owners[row]]),
                "SparseAdam takes sparse gradients only, and these get dense ones",
                "Give them another optimizer, or build the table with sparse=True.",
            )
        elif group.optimizer.is_torch and sparse[unit.rows].any():
            if cls not in (torch.optim.SGD, torch.optim.Adagrad):
                remedy = "Put them in a group with optimizer: SparseAdam and weight_decay: 0, or set sparse=False."
                refuse(sparse.item, f"{cls.__name__} cannot take the sparse gradients of", remedy)
            elif unit.base("weight_decay"):
                remedy = "Put them in a group with weight_decay: 0."
                refuse(sparse.item, f"{cls.__name__} cannot add weight decay to the sparse gradients of", remedy)


def _is_torch_layer(module: torch.nn.Module) -> bool:
    package = type(module).__module__
    return package.startswith("torch.nn.modules.") and not package.endswith((".module", ".container"))
