"""Composes a user's config with Hydra, as their own program would."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from . import Mistake


def compose_file(path: Path, overrides: list[str]) -> DictConfig:
    if not path.is_file():
        raise Mistake(f"{path} is not a file. Pass the path of a YAML config.")
    check_bytes(path)
    name = path.name
    try:
        check_nodes(path, path.read_text(encoding="utf-8"))
        if path.suffix != ".yaml":  # which Hydra would add to the name
            ConfigStore.instance().store(name := "paramgroups_primary", node=OmegaConf.load(path))
        GlobalHydra.instance().clear()
        with initialize_config_dir(str(path.parent.resolve()), version_base="1.3"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            config = compose(name, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise Mistake(f"cannot compose {' '.join([str(path), *overrides])}: {error}{cause}") from None
    check_interpolations(path, OmegaConf.to_container(config))
    return config


# Stops the small configs that stand for billions of values, before anything tries to build those.


MAX_BYTES = 1_000_000
MAX_NODES = 20_000  # keys and values, with aliases expanded
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with interpolations expanded
_CHARACTERS = 100  # of a text, that count as one value
_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.select\s*:\s*['"]?)?(\.*)([^:${}\s,'"]+)['"]?\s*[,}]""")

Keys = tuple[str, ...]


def check_bytes(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise Mistake(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Is it a config?")


def check_nodes(path: Path, text: str) -> None:
    """Raise if a YAML text is too large or too deep. Only its events are read, so nothing is built."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_NODES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if len(opened) > MAX_DEPTH or count > MAX_NODES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            nodes = f"{MAX_NODES:,} keys and values, with aliases expanded"
            limit = nodes if count > MAX_NODES else f"{MAX_DEPTH} levels of nesting"
            raise Mistake(f"{path}, line {line}: the config is past the limit of {limit}.")


def check_interpolations(path: Path, root: object) -> None:
    """Raise if the interpolations of fixed keys would expand beyond the limit. Resolvers are not followed."""
    values: dict[Keys, Any] = {}
    pending: list[tuple[Keys, Any]] = [((), root)]
    for keys, value in pending:
        values[keys] = value
        pending += [((*keys, str(key)), item) for key, item in _items(value)]
    sizes: dict[Keys, int] = {}

    def size(keys: Keys, depth: int) -> int:
        while keys not in values:  # it may lead through another interpolation
            keys = keys[:-1]
            if not isinstance(values.get(keys, ""), str):
                return 1
        if keys not in sizes:
            sizes[keys], value = 1, values[keys]  # OmegaConf reports a cycle itself
            inner = [(*keys, str(key)) for key, _ in _items(value)]
            if isinstance(value, str):
                for dots, name in _REFERENCE.findall(value):
                    inner.append((*(keys[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name)))
            alone = 1 + len(value) // _CHARACTERS if isinstance(value, str) else 1
            sizes[keys] = alone + sum(size(other, depth + 1) for other in inner) if depth < 200 else MAX_VALUES
        return sizes[keys]

    if size((), 0) > MAX_VALUES:
        raise Mistake(
            f"{path}: with its interpolations expanded, the config is past the limit of {MAX_VALUES:,} values."
        )


def _items(value: object) -> Iterable[tuple[object, object]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
