"""Writes globs so that YAML and OmegaConf read them back as they are meant."""

from __future__ import annotations

import re
from typing import Any

_SELECTORS = ("match", "exclude", "layers")
# PyYAML writes 1e3 without quotes, and OmegaConf reads it as a number.
_LIKE_A_NUMBER = re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+")


def with_safe_globs(config: dict[str, Any]) -> dict[str, Any]:
    safe = dict(config)
    for section in config.keys() & {"groups", "rules"}:
        safe[section] = {name: entry and _in_entry(entry) for name, entry in config[section].items()}
    if "parts" in config:
        safe["parts"] = {name: _safe(selector) for name, selector in config["parts"].items()}
    return safe


def _in_entry(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: _safe(value) if key in _SELECTORS else value for key, value in entry.items()}


def _safe(selector: Any) -> Any:
    if isinstance(selector, list):
        return list(map(_safe, selector))
    if isinstance(selector, dict):
        return {key: _safe(value) if key == "name" else value for key, value in selector.items()}
    if _LIKE_A_NUMBER.fullmatch(selector):
        return re.sub("[eE]", r"[\g<0>]", selector)
    return selector.replace("${", "[$]{")
