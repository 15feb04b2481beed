"""Reads the keys that show the optimizer class parts of a tensor: `rows`, `split`, `split_dim` and `as_matrices`."""

from __future__ import annotations

import re
from typing import Any

from . import values as parse
from .values import Invalid, Key, show

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?")


def slice_of(text: str) -> slice:
    found = _SLICE.fullmatch(text)
    assert found
    return slice(*(None if part is None else int(part) for part in found.groups()))


def rows(value: Any) -> str | tuple[int, ...]:
    """Return a slice as text, or indices."""
    if isinstance(value, list):
        return tuple(parse.whole(item, signed=True) for item in value)
    if isinstance(value, str) and _SLICE.fullmatch(text := value.replace(" ", "")):
        return text
    is_number = parse.as_float(value) is not None
    cause = " YAML reads an unquoted 10:20 as the number 620." if is_number else ""
    raise Invalid(f'found {show(value)}.{cause} Write a slice in quotes, such as "32000:", or a list such as [5, 9].')


def split(value: Any) -> tuple[str, Any]:
    """Return how the pieces are given, which is "count", "shares" or "size", and the value."""
    if isinstance(value, dict) and value.keys() == {"size"}:
        return "size", parse.count(value["size"])
    if isinstance(value, list) and value:
        return "shares", tuple(map(parse.count, value))
    if parse.as_float(value) is not None:
        return "count", parse.count(value)
    raise Invalid(f"found {show(value)}. Write a number of pieces, proportions such as [4, 1, 1], or {{size: 64}}.")


def split_dim(value: Any) -> int:
    if parse.as_float(value) not in (0, 1):
        raise Invalid(f"found {show(value)}. Write 0 to split each matrix between its rows, or 1 for its columns.")
    return parse.whole(value)


CUT_KEYS = {
    "rows": Key(rows, 'Only these rows train: a slice in quotes, such as `"32000:"` or `"-8:"`, or a list of indices.'),
    "split": Key(
        split,
        "The optimizer sees pieces of each tensor as tensors of their own: `3` equal ones, in the proportions "
        "`[4, 1, 1]`, or of `{size: 64}`.",
    ),
    "split_dim": Key(split_dim, "The dimension of each matrix that `split` cuts, where the model does not tell."),
    "as_matrices": Key(
        parse.boolean, "`true` shows the optimizer a convolution's kernel as one matrix, and each expert as a matrix."
    ),
}
