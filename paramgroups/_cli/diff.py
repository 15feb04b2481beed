"""The text of `paramgroups diff`: what `compare` finds, and what only a plan knows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._config.keys import OPTIMIZER_KEYS
from .._freezing import bind
from .._planning.data import PlanData
from .._report.text import fold, plural, shown, wrap
from .._tools.compare import Difference, common_tensors, differences
from .._tools.observed import read_plan
from .._traverser import Tree


class Side(NamedTuple):
    tree: Tree
    data: PlanData


def diff_text(a: Side, b: Side) -> str:
    """Describe what changes from one side to the other. Tensors that change alike are listed together."""
    setups = [read_plan(tree, data, bind(data, tree)) for tree, data in (a, b)]
    sizes = [(key, value, b.data.sizes.named[key]) for key, value in a.data.sizes.named.items()]
    general = dict.fromkeys(_line(*item) for item in sizes if item[1] != item[2])
    changes: dict[str, list[str]] = {}
    for name, key, *values in (*_of_plans(a, b), *differences(*setups)):
        if key in OPTIMIZER_KEYS:
            general[_line(key, *values)] = None
        else:
            changes.setdefault(name, []).append(_line(key, *values))
    first, second = ({name for name, is_first in zip(s.data.names, s.data.is_first) if is_first} for s in (a, b))
    changes |= {name: ["only in the first model"] for name in sorted(first - second)}
    changes |= {name: ["only in the second model"] for name in sorted(second - first)}

    alike: dict[tuple[str, ...], list[str]] = {}
    for name, lines in changes.items():
        alike.setdefault(tuple(lines), []).append(name)
    tensors = first | second
    sections = [f"{len(changes.keys() & tensors):,} of {plural(len(tensors), 'tensor')} changed", *general]
    for changed, names in alike.items():
        sections.append("\n".join([*map(wrap, changed), *(wrap(name, 2) for name in fold(names))]))
    return "\n\n".join(sections)


def _line(key: str, a: object, b: object) -> str:
    return f"{key}: {shown(a)} -> {shown(b)}"


def _of_plans(a: Side, b: Side) -> Iterator[Difference]:
    for name, *indices in common_tensors(a.tree, b.tree):
        first, second = map(_place, (a.data, b.data), indices)
        yield from (Difference(name, key, first[key], second[key]) for key in first if first[key] != second[key])


def _place(data: PlanData, index: int) -> dict[str, Any]:
    group, parts = data.group_of(index), [name for name, indices in data.parts.items() if indices[index]]
    return {"shape": list(data.shapes[index]), "group": group.name, "group_by": group.group_by, "parts": parts}
