"""`Cut`: which part of a tensor trains, and in what pieces the optimizer class sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, kw_only=True)
class Cut:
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
        parts = []
        if isinstance(self.rows, range):
            step = f":{self.rows.step}" if self.rows.step > 1 else ""
            parts.append(f"rows {self.rows.start}:{self.rows[-1] + 1}{step}")
        elif self.rows:
            parts.append(f"rows {list(self.rows)}")
        if self.matrices or self.sizes:
            shapes = [_times(shape) for shape in self.piece_shapes]
            listed = shapes[0] if len(set(shapes)) == 1 else ", ".join(shapes[: len(self.sizes or ())])
            kind = "interleaved pieces" if self.is_interleaved else "piece" if len(shapes) == 1 else "pieces"
            parts.append(f"{len(shapes)} {kind} of {listed}")
        return f"{' in '.join(parts)} from {_times(self.shape)}"


def _times(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
