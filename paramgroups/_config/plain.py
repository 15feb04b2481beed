"""Turns whatever the caller passed into plain dicts and lists, so that no Hydra container gets past the door."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omegaconf import ListConfig
from omegaconf.errors import OmegaConfBaseException

from .._errors import Problems, config_error

MAX_DEPTH = 32
MAX_VALUES = 100_000


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def to_plain(config: Any, problems: Problems, root: str = "") -> Any:
    """A deep copy of `config`, with interpolations resolved."""
    count = 0

    def convert(value: Any, path: str, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_DEPTH:
            raise config_error([(path, f"nested more than {MAX_DEPTH} deep. Does the config contain itself?")])
        if count > MAX_VALUES:
            raise config_error([(path, f"the config holds more than {MAX_VALUES:,} values. Use globs, not lists.")])
        if isinstance(value, Mapping):
            return {key: item(value, key, path, depth) for key in value}
        if isinstance(value, (list, tuple, range, ListConfig)):
            return [item(value, index, path, depth) for index in range(len(value))]
        return value

    def item(container: Any, key: Any, path: str, depth: int) -> Any:
        try:
            value = container[key]
        except OmegaConfBaseException as error:
            problems.add(join(path, key), f"{str(error).splitlines()[0]}. Give it a value.")
            return None
        return convert(value, join(path, key), depth + 1)

    return convert(config, root, 0)
