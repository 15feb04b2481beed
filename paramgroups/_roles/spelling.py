"""Writes selectors so that YAML and OmegaConf read them back as they are meant, whatever the names of the modules."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._model.globs import Names
from .._model.tree import Component, Mask, Tree

# PyYAML writes 1e3 without quotes, and OmegaConf reads it as a number.
_LIKE_A_NUMBER = re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+")


def as_yaml(value: Any) -> str:
    """Return one line of YAML."""
    if isinstance(value, dict):
        pairs = ", ".join(f"{key}: {as_yaml(item)}" for key, item in value.items())
        return pairs if [*value] == ["roles"] else f"{{{pairs}}}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(as_yaml, value))}]"
    return json.dumps(safe_glob(value), ensure_ascii=False)


def safe_glob(text: str) -> str:
    """Return a glob that matches the same, and that is no number and no interpolation."""
    if _LIKE_A_NUMBER.fullmatch(text):
        return re.sub("[eE]", r"[\g<0>]", text)
    return text.replace("${", "[$]{")


def exact_glob(tree: Tree, part: Component) -> str:
    return glob.escape(tree.stored_names[part.rows.start] if part.node is None else tree.path(part))


def parts_within(tree: Tree, rows: Mask) -> Iterator[Component]:
    """Yield the largest modules, and else the tensors, that lie wholly among these rows. They come in model order."""
    before = np.concatenate([[0], np.cumsum(rows)]).tolist()
    pending = tree.components(0)[::-1]
    while pending:
        part = pending.pop()
        count = before[part.rows.stop] - before[part.rows.start]
        if count == part.rows.stop - part.rows.start:
            yield part
        elif count and part.node is not None:
            pending += tree.components(part.node)[::-1]


def globs_for(tree: Tree, rows: Mask) -> list[str]:
    """Return few globs that select just these rows. Names that differ only in indices share one if they can."""
    alike: dict[str, list[str]] = {}
    for part in parts_within(tree, rows):
        exact = exact_glob(tree, part)
        alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", exact), []).append(exact)
    names, found = Names(tree.names), []
    for pattern, exact_ones in alike.items():
        is_safe = len(exact_ones) > 1 and ":" not in pattern and not (names.matching(pattern) & ~rows).any()
        found += [pattern] if is_safe else exact_ones
    return found


def with_safe_globs(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config with `safe_glob` applied to all its selectors."""
    safe = dict(config)
    for section in config.keys() & {"groups", "rules"}:
        safe[section] = {name: entry and _in_entry(entry) for name, entry in config[section].items()}
    for section in config.keys() & {"parts", "roles"}:
        safe[section] = {name: _safe(selector) for name, selector in config[section].items()}
    return safe


def _in_entry(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: _safe(value) if key in ("match", "exclude", "layers") else value for key, value in entry.items()}


def _safe(selector: Any) -> Any:
    if isinstance(selector, list):
        return list(map(_safe, selector))
    if isinstance(selector, dict):
        with_globs = ("name", "before", "blocks", "after")
        return {key: _safe(value) if key in with_globs else value for key, value in selector.items()}
    return safe_glob(selector)
