"""Turns whatever the caller passed into plain dicts and lists, so that no Hydra container gets past the door."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from .._errors import Problems, config_error

MAX_DEPTH = 32
MAX_VALUES = 100_000
# Blocks whose values go to other people's code, and the keys in them that hold more of our config.
_FOREIGN = ("optimizer", "schedule", "weight_decay_schedule", "momentum_schedule", "group_options")
_OURS_AGAIN = ("phases", "scheduler", "schedulers", "optimizer", "base_optimizer")

Keys = tuple[Any, ...]


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def is_config(value: Any) -> bool:
    """Return whether the value is a mapping, or a dataclass that is nothing but data."""
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not callable(value))


def _within_block(keys: Keys) -> Keys:
    """Return the keys from the name of an optimizer's or a schedule's block on, or none outside such a block."""
    keys = keys[2:] if keys[:1] == ("groups",) else keys
    return keys if keys and keys[0] in _FOREIGN else ()


def to_plain(config: Any, problems: Problems, root: str = "") -> Any:
    """Return a deep copy with interpolations resolved. With a `root`, it holds options for other people's code."""
    count = 0

    def convert(value: Any, path: str, keys: Keys) -> Any:
        nonlocal count
        count += 1
        if len(keys) > MAX_DEPTH:
            raise config_error([(path, f"nested more than {MAX_DEPTH} deep. Does the config contain itself?")])
        if count > MAX_VALUES:
            raise config_error([(path, f"the config holds more than {MAX_VALUES:,} values. Use globs, not lists.")])
        if is_config(value) and not isinstance(value, Mapping) and not root:
            inside = _within_block(keys)[1:]
            if not inside or inside[0] in _OURS_AGAIN or hasattr(value, "_target_"):
                value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {key: item(value, key, path, keys) for key in value}
        if isinstance(value, (list, tuple, range)) or OmegaConf.is_config(value):
            return [item(value, index, path, keys) for index in range(len(value))]
        return value

    def item(container: Any, key: Any, path: str, keys: Keys) -> Any:
        # A structured config of a torch class leaves these open, for the caller to pass.
        is_for_us = key in ("params", "optimizer") and bool(_within_block(keys))
        try:
            value = container[key]
        except OmegaConfBaseException as error:
            if not (is_for_us and isinstance(error, MissingMandatoryValue)):
                problems.add(join(path, key), f"{str(error).splitlines()[0]}. Give it a value.")
            return None
        if is_for_us and isinstance(value, str) and value == MISSING:
            return None
        return convert(value, join(path, key), (*keys, key))

    return convert(config, root, ())
