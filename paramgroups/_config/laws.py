"""Multipliers, which may be scaling laws, and the `base_shapes` that laws compare with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._errors import Problems, suggest
from . import values as parse
from .values import Block, Invalid, Key

FANS = ("fan_in", "fan_out", "fan_max")
BASE_SHAPES = "base_shapes"
MULTIPLIED = ("lr", "weight_decay", "eps")


@dataclass(frozen=True)
class Law:
    """(`of` / `base`) ^ `power`."""

    of: float | str  # or one of FANS
    base: float | str  # or BASE_SHAPES
    power: float


Term = float | Law | Callable[[str, torch.Tensor], float]
Multiplier = Term | tuple[Term, ...]  # a tuple stands for the product
BaseShape = tuple[int | None, ...]  # None for a dimension that does not grow


def terms(multiplier: Multiplier) -> tuple[Term, ...]:
    return multiplier if isinstance(multiplier, tuple) else (multiplier,)


def read_multiplier(block: Block, key: str) -> Multiplier | None:
    if not block.has(key):
        return None
    found = _terms(block.entries[key], block.path_of(key), block.problems)
    return found[0] if len(found) == 1 else tuple(found)


def _terms(value: object, path: str, problems: Problems) -> list[Term]:
    if isinstance(value, list) and value:
        return [term for index, item in enumerate(value) for term in _terms(item, f"{path}.{index}", problems)]
    if isinstance(value, dict):
        return [_law(Block(value, path, problems))]
    try:
        return [value if callable(value) else parse.number(value)]
    except Invalid as error:
        problems.add(path, str(error))
        return []


def _word_or_number(value: object, words: tuple[str, ...]) -> float | str:
    if not isinstance(value, str) or not value.strip()[:1].isalpha():
        return parse.positive(value)
    if value.strip().lower() not in words:
        raise Invalid(f"found {parse.show(value)}. {suggest(value, words)} Or write a number.")
    return value.strip().lower()


def fan_or_number(value: object) -> float | str:
    return _word_or_number(value, FANS)


def base_or_number(value: object) -> float | str:
    return _word_or_number(value, (BASE_SHAPES,))


LAW_KEYS = {
    "of": Key(fan_or_number, "What the law follows: a number, or the tensor's `fan_in`, `fan_out` or `fan_max`."),
    "base": Key(base_or_number, "What `of` is divided by: a number, or `base_shapes` for the base model's fan.", 1),
    "power": Key(parse.signed, "The exponent in (`of` / `base`) ^ `power`.", 1),
}


def _law(block: Block) -> Law:
    block.allow(LAW_KEYS, "key of a scaling law")
    if not block.has("of"):
        block.problems.add(block.path_of("of"), f"is missing. Write a number, or one of: {', '.join(FANS)}.")
    of, base, power = block.read(LAW_KEYS).values()
    if base == BASE_SHAPES and isinstance(of, float):
        block.problems.add(
            block.path_of("base"), f"gives a fan, but `of` is {of:g}. Write a number here, or a fan there."
        )
    return Law(of or 1.0, base or 1.0, 1.0 if power is None else power)


def read_base_shapes(root: Block) -> tuple[tuple[str, BaseShape], ...] | None:
    if not root.has(BASE_SHAPES):
        return None
    block = Block(root.entries[BASE_SHAPES], BASE_SHAPES, root.problems)
    return tuple((str(name), shape) for name in block.entries if (shape := block.get(name, _shape)) is not None)


def _shape(value: object) -> BaseShape:
    if not isinstance(value, list):
        raise Invalid(f"found {parse.show(value)}. Write the tensor's shape as a list, under its whole name.")
    return tuple(None if size is None else parse.whole(size) for size in value)
