"""Turns a half-precision tensor into a float32 value for the class, and the updated value back."""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._config.traits import Traits
from .._helpers import is_wrapper
from .._runtime.groups import entry_key
from .._torch import TensorState, foreach_add_, is_dtensor, is_fake, local_shard, on_real_tensors
from .view import View

# A bfloat16 is the upper half of a float32, so its master needs only the difference, in units of the last place.
LOW = entry_key("precision", "low")
MASTER = entry_key("precision", "master")  # of a float16 tensor, whole
DRAWS = entry_key("precision", "draws")  # how often the tensor has been rounded, where `stochastic` is written out
NARROW = entry_key("precision", "narrow")  # the keys of the moments that we keep in bfloat16, and the class does not
KEYS = (LOW, MASTER, DRAWS)

# The state of other people's classes that is a moving average, and so bears rounding. All else stays in float32.
_AVERAGES = re.compile(r"(max_)?exp_avg(_sq|_var|_slow|_diff)?|momentum(_buffer)?|square_avg")
# A tie that was rounded down leaves a difference of 32768, which is one too many for 16 bits. Ties are common under
# sign updates, so this number stands for that. A true 32767 becomes 32766, an error of one last place of float32.
TIE = 32767
_BLOCK = 2**17  # elements for each thread


def key_for(view: View, dtype: torch.dtype) -> str | None:
    """Return the one of `KEYS` that a tensor with this view has."""
    if view.precision == "master":
        return LOW if dtype == torch.bfloat16 else MASTER
    return DRAWS if view.stores_draws else None


def local(tensor: Tensor) -> Tensor:
    return local_shard(tensor) if is_dtensor(tensor) else tensor


def widened(weight: Tensor, stage_state: TensorState, scratch: Scratch) -> Tensor:
    """Return the float32 value of a weight, as a new tensor."""
    value = scratch.as_float(weight)
    if LOW in stage_state:
        for values, lows in _blocks(local(value), local(stage_state[LOW])):
            add_remainder(values, lows)
    elif MASTER in stage_state:
        take_master(local(value), local(stage_state[MASTER]), weight.dtype)
    return value


def take_master(value: Tensor, master: Tensor, dtype: torch.dtype) -> None:
    """Replace each widened weight by its master, unless somebody has set that weight since."""
    torch.where(master.to(dtype) == value, master, value, out=value)


def add_remainder(value: Tensor, low: Tensor) -> None:
    """Turn widened bfloat16 weights into their masters."""
    # A weight that was set from outside keeps its old remainder, which is at most half its last place. From zero
    # that leads into the bit patterns of NaN.
    bits = value.view(torch.int32)
    if not _suits_numpy(value):
        low = low.masked_fill(value == 0, 0)
        bits.add_(low).add_(low == TIE)
        return
    numbers, lows = bits.numpy(), low.numpy()
    np.add(numbers, lows, out=numbers)
    np.add(numbers, 1, out=numbers, where=lows == TIE)
    if value.sum().isnan():
        value.masked_fill_(value.isnan() & ((bits - low).view(torch.float32) == 0), 0)


def store_remainder(value: Tensor, low: Tensor, scratch: Tensor) -> None:
    """Set `low` to what rounding `value` to the nearest bfloat16 loses. `scratch` is like `value`."""
    bits = value.view(torch.int32)
    if not _suits_numpy(value):
        steps = scratch.copy_(value.bfloat16()).view(torch.int32)
        low.copy_(torch.sub(bits, steps, out=steps).add_(steps >= TIE, alpha=-1))
        return
    lows = low.copy_(bits).numpy()  # the lower half, read with a sign, is the difference except at a tie
    near = np.flatnonzero((lows == TIE) | (lows == -TIE - 1))
    is_tie_rounded_up = bits.numpy().flat[near] & 0x1FFFF == 0x18000
    lows.flat[near[~is_tie_rounded_up]] -= 1


def _suits_numpy(value: Tensor) -> bool:
    """Few weights are near a tie, and numpy finds them in a fraction of the time that torch's masks take."""
    return value.is_cpu and type(value) is Tensor


def rest_of(weight: Tensor, stage_state: TensorState) -> Tensor:
    """Return what `master` keeps beside the weight, which is made here at first."""
    key = LOW if weight.dtype == torch.bfloat16 else MASTER
    if key not in stage_state:
        stage_state[key] = torch.zeros_like(weight, dtype=torch.int16) if key == LOW else weight.detach().float()
    rest: Tensor = stage_state[key]
    return rest


def store_master(value: Tensor, weight: Tensor, stage_state: TensorState) -> None:
    """Set the weight to `value`, rounded to nearest, and keep the rest."""
    rest = rest_of(weight, stage_state)
    if weight.dtype != torch.bfloat16:
        local(weight).copy_(local(value))
        rest.copy_(value)
        return
    for values, weights, lows in _blocks(local(value), local(weight), local(rest)):
        weights.copy_(values)
        store_remainder(values, lows, torch.empty_like(values))


def _blocks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Return the tensors in pieces that are small enough for the CPU's cache, and for their temporary values."""
    if tensors[0].is_cpu and tensors[0].numel() > _BLOCK and all(tensor.is_contiguous() for tensor in tensors):
        return zip(*(tensor.view(-1).split(_BLOCK * torch.get_num_threads()) for tensor in tensors))
    return [tensors]


class RandomRounding:
    """Rounds the weight and then the moments of one parameter, in one step."""

    def __init__(self, name: str, count: Count) -> None:
        self._seed, self._count = seed_of(name), count
        self._table: Tensor | None = None

    def into(self, value: Tensor, result: Tensor) -> Tensor:
        """Round `value` up or down into the bfloat16 `result`, with chances that keep its mean. It spoils `value`."""
        source = local(value).contiguous()
        if not (is_fake(source) or source.is_meta):
            if self._table is None:
                self._table, origin = table_for(self._count, source.device)
                self._seed += origin
            drawn = [draws_for(self._table, self._seed, *span) for span in spans(source.numel())]
            round_by(clean_nans(source.view(-1)), drawn)
        self._seed += PER_COLUMN
        local(result).copy_(source)
        return result


def widen_moments(
    entry: TensorState, stage_state: TensorState, scratch: Scratch, kept_by_class: Collection[Any] = ()
) -> dict[tuple[int, Any], Any]:
    """Turn bfloat16 state into float32. Return the old values, by their dict's id and their key.

    Without a note of what we have narrowed, that is all but `kept_by_class`: it may be from plain bfloat16 training.
    """
    narrow, keys = {}, stage_state[NARROW].split() if NARROW in stage_state else None
    for key, value in entry.items():
        is_chosen = key not in kept_by_class if keys is None else key in keys
        if isinstance(value, dict):
            narrow.update(widen_moments(value, stage_state, scratch, kept_by_class))
        elif is_chosen and _is_narrow(value):
            narrow[id(entry), key], entry[key] = value, scratch.as_float(value)
        elif is_chosen and type(value) is list and any(map(_is_narrow, value)):  # such as Shampoo's factors
            narrow[id(entry), key], entry[key] = value, [item.float() if _is_narrow(item) else item for item in value]
        elif (
            is_chosen and not isinstance(value, Tensor) and type(getattr(value, "__dict__", None)) is dict
        ):  # a projector, say
            inside = {name: item for name, item in vars(value).items() if _is_narrow(item)}
            narrow.update({(id(entry), key): value} if inside else {})
            value.__dict__.update({name: item.float() for name, item in inside.items()})
    return narrow


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16 and not is_wrapper(local(value))


def note_narrow(stage_state: TensorState, key: str) -> None:
    stage_state[NARROW] = " ".join(sorted({*stage_state.get(NARROW, "").split(), key}))


def averages_in(entry: TensorState, shape: torch.Size, traits: Traits) -> Iterator[tuple[TensorState, Any]]:
    """Yield the dict and the key of each float32 moment of a target that `stochastic` should narrow."""
    known = (*traits.moments, *traits.optional_moments.values()) if traits.is_torch else ()
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from averages_in(value, shape, traits)
        elif isinstance(value, Tensor) and (key in known or _AVERAGES.fullmatch(str(key))):
            is_plain = value.layout == torch.strided and not is_wrapper(local(value))
            if is_plain and value.shape == shape and value.dtype == torch.float32:
                yield entry, key


# The random numbers of stochastic rounding. They are a function of a tensor's name, a count and an element's place.
#
# So all processes draw alike, a resume goes on exactly, and it does not matter which tensors are rounded together.


PERIOD = 2**20  # elements. No piece of a tensor reaches across a multiple of it.
# How far each of these moves an element in the table. They are odd, so that it comes to every place in turn.
PER_COUNT, PER_PERIOD, PER_COLUMN = 648_055, 405_079, 250_007
Count = int | Tensor  # a tensor where it lies on an accelerator, and reading it would wait


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode()) % PERIOD


def count_in(entry: TensorState) -> Count | None:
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


# Memory for float32 values that one step uses again, chunk after chunk.


class Scratch:
    """On the CPU, a new large tensor costs a page fault for every 4 kB, which is more than the update of its values."""

    def __init__(self, *, reuses: bool = False) -> None:
        self._reuses = reuses
        self._buffer = Tensor()
        self._wanted = 0  # elements, since the last `release`

    def as_float(self, tensor: Tensor) -> Tensor:
        """Return a float32 copy of a half-precision tensor. It may be overwritten after the next `release`."""
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper(tensor)
        if self._reuses and is_plain and tensor.is_contiguous():
            start, self._wanted = self._wanted, self._wanted + tensor.numel()
            if 0 < self._wanted <= len(self._buffer):
                return self._buffer[start : self._wanted].view(tensor.shape).copy_(tensor)
        copy: Tensor = tensor.to(torch.float32, copy=True)
        return copy

    def release(self) -> None:
        """End a chunk. The next one finds room for as much as this one took."""
        if not self._wanted <= len(self._buffer) <= 4 * self._wanted:
            self._buffer = torch.empty(self._wanted, dtype=torch.float32, device="cpu")
        self._wanted = 0
