"""`rows`, `split` and `as_matrices`: which part of a tensor trains, and in what pieces its class sees it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._config.keys import slice_of
from .._config.laws import BASE_SHAPES, Law, terms
from .._config.settings import Entry
from .._config.values import Invalid
from .._errors import Problems
from .._roles.maps import Outputs, outputs_of
from .._roles.scaling import Fans
from .._traverser import Mask, Tree


@dataclass(frozen=True, kw_only=True)
class Pieces:
    """First the rows are taken, then they are seen as matrices, and then each of those is split."""

    shape: tuple[int, ...]  # of the whole tensor
    dim: int = 0  # along which its rows lie
    rows: range | tuple[int, ...] | None = None
    matrices: str | None = None  # "kernel" for one matrix of outputs by the rest, "stack" for one in each row
    sizes: tuple[int, ...] | None = None  # of the pieces
    split_dim: int = 0  # counted from the end where it is negative
    is_interleaved: bool = False  # the pieces take turns along that dimension

    @cached_property
    def chosen_shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return self.shape
        return (*self.shape[: self.dim], len(self.rows), *self.shape[self.dim + 1 :])

    @cached_property
    def unsplit_shapes(self) -> list[tuple[int, ...]]:
        shape = self.chosen_shape
        if self.matrices == "kernel":
            return [(shape[self.dim], math.prod(shape) // shape[self.dim])]
        return [shape[1:]] * shape[0] if self.matrices == "stack" else [shape]

    @cached_property
    def piece_shapes(self) -> list[tuple[int, ...]]:
        if not self.sizes:
            return self.unsplit_shapes
        dim = self.split_dim % len(self.unsplit_shapes[0])
        return [(*shape[:dim], size, *shape[dim + 1 :]) for shape in self.unsplit_shapes for size in self.sizes]

    @cached_property
    def text(self) -> str:
        """Describe it. Checkpoints hold this text, so that a load can tell another cut. Never change its wording."""
        phrases = []
        if isinstance(self.rows, range):
            step = f":{self.rows.step}" if self.rows.step > 1 else ""
            phrases.append(f"rows {self.rows.start}:{self.rows[-1] + 1}{step}")
        elif self.rows:
            phrases.append(f"rows {list(self.rows)}")
        if self.matrices or self.sizes:
            shapes = [_times(shape) for shape in self.piece_shapes]
            listed = shapes[0] if len(set(shapes)) == 1 else ", ".join(shapes[: len(self.sizes or ())])
            kind = "interleaved pieces" if self.is_interleaved else "piece" if len(shapes) == 1 else "pieces"
            phrases.append(f"{len(shapes)} {kind} of {listed}")
        return f"{' in '.join(phrases)} from {_times(self.shape)}"


def _times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


# Fits the keys `rows`, `split` and `as_matrices` to each tensor that they apply to.


def find_pieces(indices_of: Mapping[Entry, Mask], tree: Tree, trained: Mask, problems: Problems) -> dict[int, Pieces]:
    given: dict[int, dict[str, tuple[Any, str]]] = {}  # for each tensor and key, the value and where it stands
    for entry, indices in indices_of.items():
        for key, value in entry.cut_keys:
            for index in np.flatnonzero(indices & trained).tolist():
                earlier, path = given.setdefault(index, {}).setdefault(key, (value, entry.path_of(key)))
                if earlier != value:
                    text = f"{_title(tree, index)} has another value from {path}. Exclude it from one of the two."
                    problems.add(entry.path_of(key), text)
    cuts = {}
    for index, keys in given.items():
        if cut := _cut(tree, index, keys, problems):
            cuts[index] = cut
            entries = [origin for entry, indices in indices_of.items() if indices[index] for origin in entry.origins]
            _check_laws(cut, entries, _title(tree, index), problems)
    return cuts


def _title(tree: Tree, index: int) -> str:
    return f"{tree.stored_names[index]} {tuple(tree.shapes[index])}"


def _cut(tree: Tree, index: int, keys: dict[str, tuple[Any, str]], problems: Problems) -> Pieces | None:
    """Return None where the keys leave the tensor as it is, or do not fit it."""
    values, outputs = {key: value for key, (value, _) in keys.items()}, outputs_of(tree, index)
    cut = Pieces(shape=tuple(tree.shapes[index]), dim=outputs.rows_dim)
    if values.get("as_matrices") and math.prod(cut.shape):
        cut = dataclasses.replace(cut, matrices=outputs.kind)
    if "split_dim" in values and "split" not in values:
        problems.add(keys["split_dim"][1], f"does nothing for {_title(tree, index)} without split. Add that.")
    for key in [key for key in ("rows", "split") if key in values]:
        try:
            if not cut.shape:
                raise Invalid("is a single number. Exclude it.")
            cut = _with_rows(cut, values[key]) if key == "rows" else _with_split(cut, values, outputs)
        except Invalid as error:
            problems.add(keys[key][1], f"{_title(tree, index)} {error}")
            return None
    if len(cut.sizes or ()) == 3 and ".query_key_value." in f".{tree.names[index]}":
        text = "may hold Q, K and V head by head, as in GPT-NeoX, Falcon and BLOOM, and not in three blocks."
        problems.warn(keys["split"][1], f"{tree.names[index]} {text} If so, write {{size: N}} with the size of a head.")
    return cut if cut.rows is not None or cut.matrices or cut.sizes else None


def _with_rows(cut: Pieces, value: str | tuple[int, ...]) -> Pieces:
    count = cut.shape[cut.dim]
    rows: range | tuple[int, ...]
    if isinstance(value, str):
        given = slice_of(value)
        rows, outside = range(count)[given], [end for end in (given.start, given.stop) if end and abs(end) > count]
    else:
        rows, outside = tuple(sorted(i % count for i in value)), [i for i in value if not -count <= i < count]
    if outside:
        raise Invalid(f"has {count} rows, so {outside[0]} is out of range. Resize the model before you build.")
    if not rows:
        raise Invalid(f"has {count} rows, and this selects none. Resize the model before you build, or freeze it.")
    if isinstance(rows, tuple) and len(set(rows)) < len(rows):
        raise Invalid("would have a row twice. List each once.")
    if rows[-1] - rows[0] == len(rows) - 1:  # a slice needs no copy
        rows = range(rows[0], rows[-1] + 1)
    return dataclasses.replace(cut, rows=rows)


def _with_split(cut: Pieces, values: dict[str, Any], outputs: Outputs) -> Pieces:
    dim, shape = outputs.split_dim, cut.unsplit_shapes[0]
    if cut.matrices == "kernel":
        dim = 0
    if "split_dim" in values and len(shape) > 1:
        dim = values["split_dim"] - 2 * (outputs.kind == "stack")
    if dim is None:
        raise Invalid("is a stack of matrices whose outputs may lie either way. Set split_dim to 0 or to 1.")
    (how, amount), length = values["split"], shape[dim]
    unit = sum(amount) if how == "shares" else amount
    if length % unit or not length:
        raise Invalid(f"has {length} to share out, which is no multiple of {unit}. Choose a split that divides it.")
    if how == "shares":
        sizes = tuple(share * length // unit for share in amount)
    else:
        sizes = (length // unit,) * unit if how == "count" else (unit,) * (length // unit)
    if len(sizes) == 1:
        return cut
    is_interleaved = outputs.is_interleaved and dim == outputs.split_dim
    if is_interleaved and sizes != (length // 2,) * 2:
        raise Invalid("has its gate's and its values' outputs in turn. Only split: 2 can take those apart.")
    return dataclasses.replace(cut, sizes=sizes, split_dim=dim, is_interleaved=is_interleaved)


def _check_laws(cut: Pieces, entries: list[Entry], title: str, problems: Problems) -> None:
    if len(set(cut.sizes or ())) < 2:
        return
    for entry in entries:
        for what, multiplier in entry.multipliers.items():
            laws = [term for term in terms(multiplier) if isinstance(term, Law) and term.base != BASE_SHAPES]
            if any(isinstance(law.of, str) and law.of != "fan_in" for law in laws):
                text = f"would differ between the unequal pieces of {title}, which have one {what}. Split it evenly."
                problems.add(f"{entry.path}.{what}_mult", text)


def fans_of_pieces(fans: Fans, cuts: dict[int, Pieces], tree: Tree) -> Fans:
    """Return the fans with each cut tensor's first piece in its place, also in the base model."""
    shapes, base_shapes, transposed = list(fans.shapes), dict(fans.base_shapes), set(fans.transposed)
    for index, cut in cuts.items():
        shapes[index] = cut.piece_shapes[0]
        if cut.matrices == "stack" and outputs_of(tree, index).split_dim == -1:
            transposed.add(index)
        if index in base_shapes:
            base = list(dataclasses.replace(cut, shape=base_shapes[index], sizes=None).unsplit_shapes[0])
            if cut.sizes:  # the base has as many pieces
                base[cut.split_dim] = max(base[cut.split_dim] * cut.sizes[0] // sum(cut.sizes), 1)
            base_shapes[index] = tuple(base)
    return Fans(shapes, base_shapes, frozenset(transposed))
