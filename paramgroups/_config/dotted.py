"""Classes in a config, as text and back. A pickled factory holds plain data alone, and so does hydra-zen's YAML."""

from __future__ import annotations

import functools
import pkgutil
import re
from typing import Any

from .._classes.traits import INNER_KEYS
from .._errors import Problems
from .plain import join, to_plain
from .schedules import SCHEDULE_KEYS
from .typed import dotted_name, locate
from .values import Block

# The keys that take a class or a function by its dotted path too.
_TYPED = ("type", "_target_", *INNER_KEYS, *SCHEDULE_KEYS.values(), "schedulers")


def with_dotted_names(config: Any, key: Any = None) -> Any:
    """Return the config with dotted paths in place of classes. `key` is the one under which `config` stands."""
    if isinstance(config, dict):
        if isinstance(partial := config.get("type"), functools.partial):
            config = {**to_plain(partial.keywords, Problems()), **config, "type": partial.func}
        # Each entry of `option_schedules` is a schedule, whatever its name.
        return {
            name: with_dotted_names(value, "schedule" if key == "option_schedules" else name)
            for name, value in config.items()
        }
    if isinstance(config, list):
        return [with_dotted_names(item, key) for item in config]
    if isinstance(config, re.Pattern) and config == re.compile(config.pattern) and key in ("match", "exclude", "regex"):
        return config.pattern if key == "regex" else {"regex": config.pattern}
    if key in _TYPED and isinstance(config, functools.partial) and key != "type":
        return with_dotted_names({"type": config})
    if isinstance(config, type) and key in ("match", "exclude"):
        return with_dotted_names({"type": config})
    return dotted_name(config) if key in _TYPED and is_importable(config) else config


def is_importable(value: Any) -> bool:
    try:
        return callable(value) and pkgutil.resolve_name(dotted_name(value)) is value
    except (ImportError, AttributeError, ValueError):
        return False


def with_objects(config: Any, path: str, problems: Problems) -> Any:
    """Return the config with each class or function in place of the mapping that hydra-zen writes for it."""
    if isinstance(config, list):
        return [with_objects(item, join(path, index), problems) for index, item in enumerate(config)]
    if not isinstance(config, dict):
        return config
    if config.get("_target_") == "hydra_zen.funcs.get_obj":
        return Block(config, path, problems).get("path", lambda name: locate(name, {}))
    return {key: with_objects(value, join(path, key), problems) for key, value in config.items()}
