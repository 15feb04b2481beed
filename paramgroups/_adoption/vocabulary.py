"""The selectors that a person might write for a model, each with the tensors that it selects."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._errors import ConfigError
from .._model.tree import Mask, Tree
from .._model.wrappers import class_of
from .._roles.roles import Roles
from .._roles.stacks import counted, stacks_among

Bits = int  # a set of tensors: one bit for the first row of each

# What a reader has to take in, and how likely it is to fail on a deeper model.
ROLE, NAME, PATTERN, CLASS, BLOCKS, INDEXED = 1.0, 1.05, 1.2, 1.5, 1.6, 3.0


class Term(NamedTuple):
    selector: Any
    bits: Bits
    cost: float


def bits_of(tree: Tree, rows: Mask) -> Bits:
    return int.from_bytes(np.packbits(tree.under_any_name(rows) & tree.is_first, bitorder="little").tobytes(), "little")


def bits_at(rows: Iterable[int]) -> Bits:
    return sum(1 << row for row in set(rows))


def exact_name(tree: Tree, row: int) -> str:
    """Return the name, with what tells it from other tensors under that name, as `:g` does in a weight norm."""
    return glob.escape(tree.stored_names[row])


def vocabulary(roles: Roles, *, with_heads: bool) -> list[Term]:
    """Return all selectors worth trying, and of equal ones the cheapest. `with_heads` adds `head` and `hidden`."""
    kinds, names = list(_kinds(roles, with_heads)), _names(roles)
    terms = [*kinds, *names, *_classes(roles), *_blocks(roles)]
    places = _cheapest(term for term in names if term.cost < INDEXED and term.bits.bit_count() > 1)
    terms += [
        Term({**kind.selector, "name": place.selector}, kind.bits & place.bits, kind.cost + place.cost - 0.4)
        for kind in _cheapest(kinds)
        for place in places
    ]
    return _cheapest(terms)


def _cheapest(terms: Iterable[Term]) -> list[Term]:
    found: dict[Bits, Term] = {}
    for term in sorted(terms, key=lambda term: term.cost):
        found.setdefault(term.bits, term)
    return [term for term in found.values() if term.bits]


def _kinds(roles: Roles, with_heads: bool) -> Iterator[Term]:
    tree = roles.tree
    for role in ("no_decay", "norm", "bias", "embedding", *(("hidden", "head", "expert") if with_heads else ())):
        with contextlib.suppress(ConfigError):  # nothing shows this model's head
            yield Term({"role": role}, bits_of(tree, getattr(roles, role)), ROLE)
    yield Term({"ndim": [0, 1]}, bits_of(tree, tree.ndims <= 1), ROLE + 0.1)
    for ndim in (1, 2, 4):  # vectors, matrices and convolutions. Three dimensions say nothing of a tensor.
        yield Term({"ndim": ndim}, bits_of(tree, tree.ndims == ndim), CLASS)
    yield Term({"attr": "_no_weight_decay"}, bits_of(tree, roles.with_attribute("_no_weight_decay")), ROLE + 0.1)


def _names(roles: Roles) -> list[Term]:
    """Return globs for the beginnings of names, with or without indices, and for runs of words within names."""
    tree, names = roles.tree, roles.names
    beginnings: dict[str, Bits] = {"*": bits_at(tree.first_rows.tolist())}
    patterns: set[str] = set()
    for name, first in zip(tree.names, tree.first_rows.tolist()):
        parts = [glob.escape(part) for part in name.split(".")]
        starred = ["*" if part.isdecimal() else part for part in parts]
        for end in range(1, len(parts) + 1):
            prefix = ".".join(parts[:end])
            beginnings[prefix] = beginnings.get(prefix, 0) | 1 << first
            if "*" in starred[: end - 1] and starred[end - 1] != "*":
                patterns.add(".".join(starred[:end]))
            # An index may be a block's, or a place within one, as in a Sequential.
            for start in range(max(end - 3, 1), end):
                if not parts[start].isdecimal() and parts[start] != "default":  # which is PEFT's name for any adapter
                    patterns.add("*." + ".".join(parts[start:end]))
            if (index := starred.index("*") if "*" in starred[: end - 1] else -1) >= 0:
                patterns.add(".".join([*starred[: index + 1], *parts[index + 1 : end]]))
        for part in parts:
            if found := re.match(r"(lora|adapter|prompt)_|.*?(norm|gamma|bias|embed|token|scale)", part):
                patterns.add(f"*.{found[0]}*" if found[1] else f"*{found[2]}*")
    terms = [Term(text, bits, _cost(text, NAME)) for text, bits in beginnings.items()]
    if magnitudes := [row for row, name in enumerate(tree.stored_names) if name.endswith(":g")]:
        terms.append(Term("*:g", bits_at(tree.first_rows[magnitudes].tolist()), PATTERN))
    return terms + [Term(text, bits_of(tree, names.matching(text)), _cost(text, PATTERN)) for text in sorted(patterns)]


def _cost(text: str, least: float) -> float:
    parts = text.split(".")
    first_index = next((part for part in parts[1:] if part.isdecimal() or part == "*"), parts[0])
    is_pinned = first_index.isdecimal() or parts[0].isdecimal()
    return (INDEXED if is_pinned else least) + 0.02 * len(parts) + 0.1 * bool(re.search(r"\w\*|\*\w", text))


def _classes(roles: Roles) -> Iterator[Term]:
    for name in sorted({class_of(module).__name__ for module in roles.tree.modules[1:]}):
        rows = roles.of_type(lambda cls, name=name: any(base.__name__ == name for base in cls.__mro__))  # type: ignore[misc]
        yield Term({"type": name}, bits_of(roles.tree, rows), CLASS)


def _blocks(roles: Roles) -> Iterator[Term]:
    tree = roles.tree
    places = {"": ~tree.nothing()}
    places |= {path: roles.names.matching(path) for stack in roles.stacks if (path := _path(tree, stack.holder))}
    for path, among in places.items():
        stacks = stacks_among(tree, roles.stacks, among)
        blocks = counted(tree, stacks[0].blocks, among) if len(stacks) == 1 else []
        for key, order in (("first_blocks", blocks), ("last_blocks", blocks[::-1])):
            rows = tree.nothing()
            for count, block in enumerate(order[:-1], 1):
                rows[tree.rows(block)] = True
                selector = {**({"name": path} if path else {}), key: count}
                yield Term(selector, bits_of(tree, rows & among), BLOCKS + 0.1 * bool(path))


def _path(tree: Tree, node: int) -> str:
    return glob.escape(tree.prefixes[node][:-1])
