"""Turns a model that stands as `base_shapes` into its shapes, so that a config stays plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ._config.laws import BASE_SHAPES
from ._errors import config_error
from ._model.tree import Tree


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


def _is_part(value: Any) -> bool:
    return isinstance(value, nn.Module) or (isinstance(value, list) and any(map(torch.is_tensor, value)))


def _instantiated(block: dict[str, Any]) -> Any:
    from hydra.utils import instantiate  # slow to import

    try:
        # Without weights, and without drawing the random numbers that the real model is about to get.
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return instantiate(block)
    except Exception as error:  # the user's own code
        cause = error.__cause__ or error
        text = f"cannot be built on the meta device: {type(cause).__name__}: {cause}. Correct it, or give the shapes."
        raise config_error([(BASE_SHAPES, text)]) from error
