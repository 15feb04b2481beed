"""The random numbers of stochastic rounding. They are a function of a tensor's name, a count and an element's place.

So all processes draw alike, a resume goes on exactly, and it does not matter which tensors are rounded together.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import foreach_add_, on_real_tensors

PERIOD = 2**20  # elements. No piece of a tensor reaches across a multiple of it.
# How far each of these moves an element in the table. They are odd, so that it comes to every place in turn.
PER_COUNT, PER_PERIOD, PER_COLUMN = 648_055, 405_079, 250_007
Count = int | Tensor  # a tensor where it lies on an accelerator, and reading it would wait


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode()) % PERIOD


def count_in(entry: dict[Any, Any]) -> Count | None:
    """Return the class's own count of one tensor's updates, if it has one."""
    step = entry.get("step")
    if isinstance(step, Tensor) and step.numel() == 1:
        return int(step) if step.is_cpu and type(step) is Tensor else step.reshape(())
    return step if type(step) is int else None


def draws_at(places: Tensor) -> Tensor:
    """Return 16 random bits for each place. Over a period each value comes equally often, so no mean is off."""
    mixed = (places & (PERIOD - 1)).int()
    for factor, shift in ((1_889, 11), (1_531, 9), (1_951, 10), (1_277, 8)):  # small, so that int32 holds the product
        mixed = (mixed * factor) & (PERIOD - 1)
        mixed = mixed ^ (mixed >> shift)
    return mixed >> 4


@functools.cache
def _table(device: torch.device) -> Tensor:
    """Two periods, so that every piece finds its draws in one slice. Drawing anew would cost more than the update."""
    with on_real_tensors():
        return draws_at(torch.arange(PERIOD, dtype=torch.int32)).repeat(2).to(device, non_blocking=True)


def table_for(count: Count, device: torch.device) -> tuple[Tensor, int]:
    """Return the table for this count, and the place in it from which the seeds are counted."""
    if isinstance(count, int):
        return _table(device), count * PER_COUNT
    places = torch.arange(2 * PERIOD, device=device).add_(count.to(device).long() * PER_COUNT)
    return _table(device).index_select(0, places.bitwise_and_(PERIOD - 1)), 0


def draws_for(table: Tensor, seed: int, start: int, size: int) -> Tensor:
    """Return the draws for `size` elements of a tensor, from `start` on."""
    place = (seed + start + start // PERIOD * PER_PERIOD) % PERIOD
    return table[place : place + size]


def spans(size: int, longest: int = PERIOD) -> Iterator[tuple[int, int]]:
    """Yield the start and the size of each piece. `longest` is a power of two. An empty tensor has one piece."""
    return ((start, min(longest, size - start)) for start in range(0, size or 1, longest))


def clean_nans(value: Tensor) -> Tensor:
    """Give each NaN the usual bits, in place. In some others, an added draw would carry into the sign."""
    return value.nan_to_num_(math.nan, math.inf, -math.inf)


def round_by(value: Tensor, drawn: list[Tensor]) -> None:
    """Round flat float32 values to bfloat16's bits, up or down so that the mean stays. `drawn` covers them in turn."""
    bits = value.view(torch.int32)
    foreach_add_(bits.split_with_sizes(list(map(Tensor.numel, drawn))), drawn)
    bits.bitwise_and_(-0x10000)
