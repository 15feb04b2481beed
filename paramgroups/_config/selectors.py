"""The syntax of `match` and `exclude`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from .._errors import Problems, suggest
from . import values as parse
from .typed import locate
from .values import Block, Invalid, Key

ROLES = {
    "bias": "Tensors of at most one dimension with `bias` as a word of their last name.",
    "norm": "The own tensors of a norm layer.",
    "embedding": "The table of an Embedding or EmbeddingBag.",
    "head": "The layers that give the model's outputs.",
    "hidden": "The 2-D weights of linear maps that are no head: what Muon is for.",
    "expert": "The stacked, 3-D matrices of a mixture of experts.",
    "no_decay": "Tensors of at most one dimension, norms, and what the model declares by `no_weight_decay()`.",
}
BLOCK_COUNTS = ("first_blocks", "last_blocks")


@dataclass(frozen=True)
class Test:
    """One condition on a tensor."""

    kind: str  # a key of a selector mapping, or "function"
    value: Any
    path: str

    def __str__(self) -> str:
        value = self.value.pattern if self.kind == "regex" else getattr(self.value, "__name__", self.value)
        return f'"{value}"' if self.kind == "name" else f"{self.kind} {value}"


# Any of several alternatives. An alternative is all of its entries, and an entry any of its tests.
Selector = tuple[tuple[tuple[Test, ...], ...], ...]


def tests_of(selector: Selector | None) -> list[Test]:
    return [test for entries in selector or () for tests in entries for test in tests]


def selector_text(selector: Selector) -> str:
    return " or ".join(" and ".join(" or ".join(map(str, entry)) for entry in entries) for entries in selector)


def regex(value: object) -> re.Pattern[str]:
    try:
        return value if isinstance(value, re.Pattern) else re.compile(parse.text(value))
    except re.error as error:
        raise Invalid(f"{value!r} is not a regular expression: {error}. For a glob, write name.") from None


def module_type(value: object) -> type | str:
    found = value if isinstance(value, str) and "." not in value else locate(value, {})
    if not isinstance(found, (type, str)):
        raise Invalid(f"found {parse.show(value)}. Write a module class's name or dotted path.")
    return found


SELECTOR_KEYS = {
    "name": Key(parse.Each(parse.text), "Selects by a glob on the name of the parameter, or of a module above it."),
    "regex": Key(parse.Each(regex), "Selects by `re.search` on the parameter's whole name."),
    "type": Key(
        parse.Each(module_type),
        "Selects what lies in or below a module of this class: any name in its MRO, or a dotted path.",
    ),
    "ndim": Key(parse.Each(parse.whole), "Selects by the number of dimensions of the whole, unsharded tensor."),
    "grows": Key(parse.Each(parse.whole), "Selects by the number of dimensions that differ from `base_shapes`."),
    "attr": Key(parse.Each(parse.text), "Selects the tensors on which this attribute is true."),
    "group": Key(parse.Each(parse.text), "Selects the tensors of a group. Only rules and parts may use it."),
    "role": Key(parse.Each(parse.OneOf(*ROLES)), f"Selects by what a tensor is for: {', '.join(ROLES)}."),
    "first_blocks": Key(parse.whole, "Selects the first n repeated blocks among what the other entries select."),
    "last_blocks": Key(parse.whole, "Selects the last n repeated blocks among what the other entries select."),
}


def read_selector(block: Block, key: str, groups: Collection[str] | None) -> Selector | None:
    """Read a selector. `groups` has the names that a `group` entry may use, or is None where it is not allowed."""
    if not block.has(key):
        return None
    return tuple(_alternatives(block.entries[key], block.path_of(key), block.problems, groups))


def _alternatives(value: object, path: str, problems: Problems, groups: Collection[str] | None) -> list[Any]:
    if isinstance(value, list):
        return [found for item in value for found in _alternatives(item, path, problems, groups)]
    if isinstance(value, (type, re.Pattern)):
        value = {"type" if isinstance(value, type) else "regex": value}
    if isinstance(value, dict):
        return [_entries(Block(value, path, problems), groups)]
    try:
        return [((Test("function", value, path) if callable(value) else Test("name", parse.text(value), path),),)]
    except Invalid as error:
        problems.add(path, str(error))
        return []


def _entries(block: Block, groups: Collection[str] | None) -> tuple[tuple[Test, ...], ...]:
    def group(value: object) -> str:
        if groups is None:
            raise Invalid("only a rule can select by group. Move this entry to rules.")
        if str(value) not in groups:
            raise Invalid(f'there is no group "{value}". {suggest(value, groups)}')
        return str(value)

    parsers: dict[str, Callable[[Any], Any]] = {**SELECTOR_KEYS, "group": parse.Each(group)}
    block.allow(parsers, "selector")
    if not any(map(block.has, block.entries)):
        block.problems.add(block.path, f'is empty. Write "*" for everything, or use: {", ".join(parsers)}.')
    entries = []
    for kind in filter(block.has, parsers):
        found = block.get(kind, parsers[kind])
        if found is None:  # wrong, and reported
            found = ()
        values = found if isinstance(found, tuple) else (found,)
        entries.append(tuple(Test(kind, value, block.path_of(kind)) for value in values))
    return tuple(entries)
