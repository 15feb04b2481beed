"""Scaling laws: each tensor's fans, how they have grown from `base_shapes`, and the factors that follow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from .._config.laws import BASE_SHAPES, BaseShape, Law
from .._config.settings import Settings
from .._errors import Problems, config_error, nearest_spelling, some
from .._traverser import Mask, Tree
from .maps import is_transposed


@dataclass(frozen=True, eq=False)
class Fans:
    """By index, as in `Tree`."""

    shapes: list[tuple[int, ...]]
    base_shapes: dict[int, tuple[int, ...]]
    transposed: frozenset[int]

    def numbers(self, law: Law, index: int) -> tuple[float, float]:
        """Return the law's `of` and `base` for one tensor."""
        of = self._fan(law.of, self.shapes[index], index) if isinstance(law.of, str) else law.of
        return of, self._fan(str(law.of), self.base_shapes[index], index) if isinstance(law.base, str) else law.base

    def _fan(self, which: str, shape: tuple[int, ...], index: int) -> int:
        if len(shape) < 2:
            fan_in, fan_out = 1, math.prod(shape)
        else:
            fan_in, fan_out = (size * math.prod(shape[2:]) for size in shape[1::-1])
        if index in self.transposed:
            fan_in, fan_out = fan_out, fan_in
        # A tensor without elements has no rate that matters.
        return max({"fan_in": fan_in, "fan_out": fan_out}.get(which, max(fan_in, fan_out)), 1)

    def growth(self) -> np.ndarray:
        """Count, for each index, the dimensions that differ from the base shape. Give -1 where there is none."""
        counts = np.full(len(self.shapes), -1)
        for index, base in self.base_shapes.items():
            counts[index] = sum(size != other for size, other in zip(self.shapes[index], base))
        return counts


def factor(law: Law, of: float, base: float) -> float:
    try:
        return float((of / base) ** law.power)
    except OverflowError:
        return math.inf


def find_fans(settings: Settings, tree: Tree, problems: Problems) -> Fans:
    given = dict(settings.base_shapes)
    base_shapes: dict[int, tuple[int, ...]] = {}
    if given:
        for index, name in enumerate(tree.stored_names):
            shape, base = tree.shapes[index], given.pop(name, None)
            if base is not None and len(base) != len(shape):
                text = (
                    f"is {list(base)}, but the tensor's shape is {list(shape)}. Take it from a model of the same kind."
                )
                problems.add(f"{BASE_SHAPES}.{name}", text)
            elif base is not None:
                base_shapes[index] = _filled(base, shape)
    if base_shapes:
        for tied in tree.ties.values():
            base_shapes |= {index: base_shapes[known] for known in tied if known in base_shapes for index in tied}
    buffers = {name for name, _ in tree.modules[0].named_buffers()} if given else set()  # a state dict lists them
    if spare := [name for name in given if name not in buffers]:
        near = nearest_spelling(spare[0], tree.stored_names)
        remedy = f'Did you mean "{near}"?' if near and near not in dict(settings.base_shapes) else "Remove them."
        problems.warn(BASE_SHAPES, f"the model has no parameter called {some(spare, 4)}. {remedy}")
    nodes = tree.nodes_of(is_transposed)
    transposed = frozenset(index for node in nodes for index in tree.own_indices(node) if len(tree.shapes[index]) == 2)
    return Fans(tree.shapes, base_shapes, transposed)


def _filled(base: BaseShape, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if given is None else given for given, size in zip(base, shape))


def has_base_shapes(fans: Fans, tree: Tree, mask: Mask, path: str, problems: Problems) -> bool:
    if lacking := [
        tree.stored_names[index] for index in np.flatnonzero(mask).tolist() if index not in fans.base_shapes
    ]:
        remedy = "Give a model of the same depth, or their shapes."
        problems.add(BASE_SHAPES, f"has no shape for {some(lacking, 4)}, which {path} needs. {remedy}")
    return not lacking


# Turns a model that stands as `base_shapes` into its shapes, so that a config stays plain data.


def with_plain_shapes(config: dict[str, Any]) -> dict[str, Any]:
    given = config.get(BASE_SHAPES)
    if isinstance(given, dict) and "_target_" in given:
        given = _instantiated(given)
    if isinstance(given, nn.Module) or (isinstance(given, Mapping) and any(map(_is_part, given.values()))):
        tree = Tree(given)
        given = dict(zip(tree.stored_names, tree.shapes))
    if not isinstance(given, Mapping):
        return config
    shapes = {name: value.shape if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    return {**config, BASE_SHAPES: {name: list(s) if isinstance(s, tuple) else s for name, s in shapes.items()}}


def _is_part(value: object) -> bool:
    return isinstance(value, nn.Module) or (isinstance(value, list) and any(map(torch.is_tensor, value)))


def _instantiated(block: dict[str, Any]) -> object:
    from hydra.utils import instantiate  # slow to import

    try:
        # Without weights, and without drawing the random numbers that the real model is about to get.
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return instantiate(block)
    except Exception as error:  # the user's own code
        cause = error.__cause__ or error
        text = f"cannot be built on the meta device: {type(cause).__name__}: {cause}. Correct it, or give the shapes."
        raise config_error([(BASE_SHAPES, text)]) from error
