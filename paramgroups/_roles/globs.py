"""Matches globs against names, and writes the globs for a set of tensors."""

from __future__ import annotations

import fnmatch
import glob
import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from operator import contains
from typing import Any

import numpy as np
import numpy.typing as npt

from .._errors import nearest_spelling
from .._traverser import Component, Mask, Tree

_WILDCARD = re.compile(r"\[.+?\]|[*?]")


class Names:
    def __init__(self, names: list[str]) -> None:
        self.names = names

    @cached_property
    def _dotted(self) -> list[str]:
        # With a dot at each end, a whole part of a name looks the same wherever it stands.
        return [f".{name}." for name in self.names]

    def matching(self, glob: str) -> npt.NDArray[np.bool_]:
        """Return a mask of the names that `glob` matches, or that lie below something it matches."""
        pattern = f"{glob}.*" if glob.startswith("*.") else f".{glob}.*"
        # A search for plain text is several times faster than the pattern, and rules out most names.
        text = max(_WILDCARD.split(pattern), key=len)
        mask = np.fromiter(map(contains, self._dotted, repeat(text)), bool, len(self.names))
        if pattern != f"*{text}*":
            match = re.compile(fnmatch.translate(pattern)).match
            indices = np.flatnonzero(mask)
            mask[indices] = list(map(bool, map(match, map(self._dotted.__getitem__, indices.tolist()))))
        return mask


def nearest_glob(glob: str, names: list[str]) -> str | None:
    """Return the name most like `glob`, or the `*.` form of the most similar ending."""
    wanted = glob.removeprefix("*.")
    size = wanted.count(".") + 1
    paths = [name.split(".") for name in (*names[:5000], *names[-5000:])]
    starts = {".".join(segments[:size]) for segments in paths}
    inner = {".".join(segments[index : index + size]) for segments in paths for index in range(1, len(segments))}
    near = nearest_spelling(wanted, sorted(starts | inner))
    return near if near is None or (near in starts and wanted == glob) else f"*.{near}"


# Writes selectors so that YAML and OmegaConf read them back as they are meant, whatever the names of the modules.


# PyYAML writes 1e3 without quotes, and OmegaConf reads it as a number.
_LIKE_A_NUMBER = re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+")


def as_yaml(value: str | list[Any] | tuple[Any, ...] | dict[str, Any]) -> str:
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


def exact_glob(tree: Tree, component: Component) -> str:
    return glob.escape(tree.stored_names[component.indices.start] if component.node is None else tree.path(component))


def components_within(tree: Tree, mask: Mask) -> Iterator[Component]:
    """Yield the largest modules, and else the tensors, that lie wholly among these indices, in model order."""
    before = np.concatenate([[0], np.cumsum(mask)]).tolist()
    pending = tree.components(0)[::-1]
    while pending:
        component = pending.pop()
        count = before[component.indices.stop] - before[component.indices.start]
        if count == component.indices.stop - component.indices.start:
            yield component
        elif count and component.node is not None:
            pending += tree.components(component.node)[::-1]


def globs_for(tree: Tree, mask: Mask) -> list[str]:
    """Return few globs that select just these indices. Names that differ only in indices share one if they can."""
    alike: dict[str, list[str]] = {}
    for component in components_within(tree, mask):
        exact = exact_glob(tree, component)
        alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", exact), []).append(exact)
    names, found = Names(tree.names), []
    for pattern, exact_ones in alike.items():
        is_safe = len(exact_ones) > 1 and ":" not in pattern and not (names.matching(pattern) & ~mask).any()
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


def _safe(selector: Any) -> object:
    if isinstance(selector, list):
        return list(map(_safe, selector))
    if isinstance(selector, dict):
        with_globs = ("name", "before", "blocks", "after")
        return {key: _safe(value) if key in with_globs else value for key, value in selector.items()}
    return safe_glob(selector)
