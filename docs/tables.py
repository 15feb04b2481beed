"""Writes the parser's tables of keys into the pages, between `<!-- table: NAME -->` and `<!-- end -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from paramgroups._config.keys import GROUP_KEYS, RULE_KEYS, TOP_KEYS
from paramgroups._config.laws import LAW_KEYS
from paramgroups._config.read_schedule import PHASE_KEYS
from paramgroups._config.schedules import BUILT_IN, COMMON_KEYS
from paramgroups._config.selectors import SELECTOR_KEYS
from paramgroups._config.values import Key

_PLACES = {"top": TOP_KEYS, "group": GROUP_KEYS, "rule": RULE_KEYS}
_PLAIN = {
    "selectors": SELECTOR_KEYS,
    "law": LAW_KEYS,
    "schedule": COMMON_KEYS,
    "closing": BUILT_IN["poly"],
    "phase": PHASE_KEYS,
}


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _with_places() -> str:
    rows = []
    for name, key in {**TOP_KEYS, **GROUP_KEYS, **RULE_KEYS}.items():
        rows.append([f"`{name}`", ", ".join(place for place, keys in _PLACES.items() if name in keys), key.about])
    return _markdown(["key", "where", "meaning"], rows)


def _plain(keys: Mapping[str, Key]) -> str:
    rows = []
    for name, key in keys.items():
        rows.append([f"`{name}`", key.about if key.default is None else f"{key.about} Default: `{key.default}`."])
    return _markdown(["key", "meaning"], rows)


def with_tables(page: str) -> str:
    """Return a page's text with its tables up to date."""

    def table(found: re.Match[str]) -> str:
        text = _with_places() if found[1] == "keys" else _plain(_PLAIN[found[1]])
        return f"<!-- table: {found[1]} -->\n\n{text}\n<!-- end -->"

    return re.sub(r"<!-- table: (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
