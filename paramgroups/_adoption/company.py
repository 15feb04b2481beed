"""Finds out by trial whether it matters to a class which tensors share a torch group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._classes import trials
from .._classes.traits import traits_of
from .._runtime.construct import maker_for
from .held import Held
from .reading import Reading

ONE_SHAPE = "one shape"  # it stacks a group's tensors
MEMBERS = "members"  # each tensor's update depends on the others in its group


def needs_of(reading: Reading) -> dict[Held, str]:
    """Return what each group needs of its tensors, for the groups that need anything."""
    found: dict[str, str | None] = {}
    needs = {}
    for held in reading.groups:
        if not held.rows or traits_of(held.classes[0]).is_torch:
            continue
        # Numbers, which may differ from group to group, do not choose between algorithms.
        kind = repr((held.classes, [item for item in held.options.items() if not isinstance(item[1], float)]))
        if kind not in found:
            found[kind] = _tried(held)
        if need := found[kind]:
            needs[held] = need
    return needs


def _tried(held: Held) -> str | None:
    together, apart = _change(held, [[(8, 4), (8, 4)]]), _change(held, [[(8, 4)], [(8, 4)]])
    if together is None or apart is None:
        return None
    if (together - apart).norm() > 0.05 * apart.norm():  # a batched product may round otherwise
        return MEMBERS
    return ONE_SHAPE if _change(held, [[(8, 4), (4, 6)]]) is None else None


def _change(held: Held, shapes: Sequence[Sequence[trials.Shape]]) -> torch.Tensor | None:
    """Return the change of the weights, or None if the class cannot train groups of these shapes."""
    with trials.attempt(), trials.isolated():
        torch.manual_seed(0)
        params, gradients = trials.trial_data(shapes, steps=3)
        for grads in gradients:
            grads[-1][-1] *= 8  # so that a norm over both differs from each one's own
        start = trials.flattened(params)
        trials.trial(maker_for(held.settings), params, gradients)
        return trials.flattened(params) - start
    return None


def differences_in_company(a: Reading, b: Reading) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield a tensor's name, a key and the two sides, where the update differs because the groups do."""
    tree = a.tree
    for side, other in ((a, b), (b, a)):
        for held, need in needs_of(side).items():
            for theirs in dict.fromkeys(own[0] for row in held.rows if (own := other.holders.get(row))):
                if theirs.classes != held.classes or set(theirs.rows) == set(held.rows):
                    continue
                pair = (held, theirs) if side is a else (theirs, held)
                name = tree.stored_names[min(set(held.rows) & set(theirs.rows))]
                shapes = [len({tuple(tree.shapes[row]) for row in own.rows}) for own in pair]
                if need == MEMBERS:
                    yield name, "tensors in its group", *([tree.stored_names[row] for row in own.rows] for own in pair)  # type: ignore[misc]
                elif shapes[0] != shapes[1]:
                    yield name, "shapes in its group", shapes[0], shapes[1]
