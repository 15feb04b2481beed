"""Updates half-precision tensors in blocks of bounded size: pieces of large tensors, and many small ones together.

A block is widened into one float32 buffer, updated there, and rounded back. So the step needs little memory, stays in
the CPU's cache, and makes few calls on an accelerator.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch import TensorState, foreach_copy_, foreach_mul_
from . import precision


@dataclass(slots=True, eq=False)
class Flat:
    """One parameter and what belongs to it, each as a flat view of this process's elements."""

    weight: Tensor
    grad: Tensor
    moments: list[Tensor]
    rest: Tensor | None  # under `master`: the low bits of a bfloat16, or the whole master of a float16
    factor: Tensor | None  # by which the gradient is yet to be multiplied
    entry: TensorState  # the class's state beside the moments, such as `step`
    seed: int = 0
    count: precision.Count = 0


class Piece(NamedTuple):
    flat: Flat
    start: int
    size: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == tensor.numel() else tensor[self.start : self.start + self.size]

    @property
    def is_last(self) -> bool:
        return self.start + self.size == self.flat.weight.numel()


Columns = list[list[Tensor]]  # in float32, for each piece: the weights, the gradients, and each moment
UpdateBlock = Callable[[list[Piece], Columns], None]


def block_size(device: torch.device, elements: int, has_masters: bool) -> int:
    """Return the most elements in a block, for a step on `elements` in all."""
    if device.type == "cpu":
        return 2**17 * 2 ** min(torch.get_num_threads(), 8).bit_length()  # 2**18 for each thread stay in the cache
    # Each call should be worth its launch, and the buffer should be a small share of the optimizer's memory.
    return min(max(elements // (12 if has_masters else 22), precision.PERIOD), 2**24)


@torch.no_grad()
def step_in_blocks(flats: list[Flat], update: UpdateBlock, size: int) -> None:
    """Update tensors that are alike in their device, their dtypes and their kinds of state."""
    first = flats[0]
    rows = 2 + (len(first.moments) if first.rest is None else 1)
    size = min(size, sum(flat.weight.numel() for flat in flats))
    buffer = torch.empty(rows * size, dtype=torch.float32, device=first.weight.device)
    tables = _tables(flats) if first.rest is None else {}
    for block in _blocks(flats, size):
        sizes = [piece.size for piece in block]
        whole = buffer[: rows * sum(sizes)]
        if first.rest is None:
            _at_random(block, whole, sizes, update, tables)
        else:
            _with_masters(block, whole, sizes, update)


def _blocks(flats: list[Flat], size: int) -> Iterator[list[Piece]]:
    longest = min(precision.PERIOD, 2 ** (max(size, 1) - 1).bit_length())
    block, filled = list[Piece](), 0
    for flat in flats:
        for start, length in precision.spans(flat.weight.numel(), longest):
            if filled + length > size:
                yield block
                block, filled = [], 0
            block.append(Piece(flat, start, length))
            filled += length
    yield block


def _tables(flats: list[Flat]) -> dict[Flat, tuple[Tensor, int]]:
    """Return each tensor's table of draws. Those whose counts lie on an accelerator share that of the highest."""
    device = flats[0].weight.device
    counts = [flat.count for flat in flats if isinstance(flat.count, Tensor)]
    shared = precision.table_for(torch.stack(counts).max() + 1, device) if counts else None
    return {
        flat: shared if shared and isinstance(flat.count, Tensor) else precision.table_for(flat.count + 1, device)
        for flat in flats
    }


def _at_random(
    block: list[Piece], whole: Tensor, sizes: list[int], update: UpdateBlock, tables: dict[Flat, tuple[Tensor, int]]
) -> None:
    count, kept = len(block), 1 + len(block[0].flat.moments)
    narrow = [piece.of(piece.flat.weight) for piece in block]
    narrow += [piece.of(piece.flat.moments[index]) for index in range(kept - 1) for piece in block]
    wide = list(whole.split_with_sizes(sizes * (kept + 1)))
    rounded, grads = wide[:-count], wide[-count:]
    foreach_copy_(rounded, narrow)
    _take_gradients(block, grads, whole[kept * sum(sizes) :])
    weights, *moments = (rounded[start : start + count] for start in range(0, len(rounded), count))
    update(block, [weights, grads, *moments])

    precision.clean_nans(whole[: sum(sizes)])  # where a moment is NaN, so is the weight, and that is enough to show it
    drawn = []
    for column in range(kept):
        for flat, start, size in block:
            table, origin = tables[flat]
            drawn.append(precision.draws_for(table, flat.seed + origin + column * precision.PER_COLUMN, start, size))
    precision.round_by(whole[: kept * sum(sizes)], drawn)
    foreach_copy_(narrow, rounded)


def _with_masters(block: list[Piece], whole: Tensor, sizes: list[int], update: UpdateBlock) -> None:
    value, grad, spare = whole.view(3, sum(sizes))
    weights = [piece.of(piece.flat.weight) for piece in block]
    rests = [piece.of(piece.flat.rest) for piece in block if piece.flat.rest is not None]
    has_low_bits = weights[0].dtype == torch.bfloat16
    spare = spare.view(torch.int16)[: len(value)] if has_low_bits else spare
    values, grads, spares = (list(row.split_with_sizes(sizes)) for row in (value, grad, spare))
    foreach_copy_(values, weights)
    foreach_copy_(spares, rests)
    if has_low_bits:
        precision.add_remainder(value, spare)
    else:
        precision.take_master(value, spare, weights[0].dtype)
    _take_gradients(block, grads, grad)
    moments = [[piece.of(piece.flat.moments[index]) for piece in block] for index in range(len(block[0].flat.moments))]
    update(block, [values, grads, *moments])

    foreach_copy_(weights, values)
    if has_low_bits:
        precision.store_remainder(value, spare, scratch=grad)
    foreach_copy_(rests, spares if has_low_bits else values)


def _take_gradients(block: list[Piece], grads: list[Tensor], together: Tensor) -> None:
    foreach_copy_(grads, [piece.of(piece.flat.grad) for piece in block])
    factors = [piece.flat.factor for piece in block]
    if factors[0] is not None and len(set(map(id, factors))) == 1:
        together.mul_(factors[0].to(together.device))
    elif pairs := [(grad, factor.to(grad.device)) for grad, factor in zip(grads, factors) if factor is not None]:
        foreach_mul_(*map(list, zip(*pairs)))
