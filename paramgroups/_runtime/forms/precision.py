"""Turns a half-precision tensor into a float32 value for the class, and the updated value back."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._classes.traits import Traits
from ..._nested import is_wrapper
from ..._torch import is_dtensor, is_fake, local_shard
from ..store import entry_key
from .entries import Entry
from .form import Form
from .scratch import Scratch

# A bfloat16 is the upper half of a float32, so its master needs only the difference, in units of the last place.
LOW = entry_key("precision", "low")
MASTER = entry_key("precision", "master")  # of a float16 tensor, whole
DRAWS = entry_key("precision", "draws")  # how often the tensor has been rounded at random
NARROW = entry_key("precision", "narrow")  # the keys of the moments that we keep in bfloat16, and the class does not
KEYS = (LOW, MASTER, DRAWS)

# The state of other people's classes that is a moving average, and so bears rounding. All else stays in float32.
_AVERAGES = re.compile(r"(max_)?exp_avg(_sq|_var|_slow|_diff)?|momentum(_buffer)?|square_avg")
# A tie that was rounded down leaves a difference of 32768, which is one too many for 16 bits. Ties are common under
# sign updates, so this number stands for that. A true 32767 becomes 32766, an error of one last place of float32.
_TIE = 32767
_BLOCK = 2**17  # elements for each thread
_NOISE = 2**20  # numbers in the table


def key_for(form: Form, dtype: torch.dtype) -> str | None:
    """Return the one of `KEYS` that a tensor of this form has."""
    if form.precision == "master":
        return LOW if dtype == torch.bfloat16 else MASTER
    return DRAWS if form.precision else None


def local(tensor: Any) -> Tensor:
    return local_shard(tensor) if is_dtensor(tensor) else tensor


def widened(weight: Tensor, own: Entry, scratch: Scratch) -> Tensor:
    """Return the float32 value of a weight, as a new tensor."""
    value = scratch.as_float(weight)
    if LOW in own:
        _add_remainder(local(value), local(weight), local(own[LOW]))
    elif MASTER in own:
        master = local(own[MASTER])
        torch.where(master.to(weight.dtype) == local(weight), master, local(value), out=local(value))
    return value


def _add_remainder(value: Tensor, weight: Tensor, low: Tensor) -> None:
    for values, weights, lows in _blocks(value, weight, low):
        bits, steps = values.view(torch.int32), lows.int()
        bits.add_(steps).add_(steps.eq_(_TIE))
        # A weight that was set from outside keeps its old remainder, which is at most half its last place. From zero
        # that can lead into the bit patterns of NaN. On an accelerator, asking whether it has would stall the queue.
        if not values.is_cpu or is_fake(values) or values.sum().isnan():
            values.masked_fill_(values.isnan() & (weights == 0), 0)


def store_master(value: Tensor, weight: Tensor, own: Entry) -> None:
    """Set the weight to `value`, rounded to nearest, and keep the rest."""
    if weight.dtype != torch.bfloat16:
        local(weight).copy_(local(value))
        own[MASTER] = own[MASTER].copy_(value) if MASTER in own else value.clone()
        return
    if LOW not in own:
        own[LOW] = torch.zeros_like(weight, dtype=torch.int16)
    for values, weights, lows in _blocks(local(value), local(weight), local(own[LOW])):
        rounded = weights.copy_(values).float().view(torch.int32)
        steps = torch.sub(values.view(torch.int32), rounded, out=rounded)
        lows.copy_(steps.sub_(torch.ge(steps, _TIE, out=torch.empty_like(steps))))  # into bool it is far slower


def _blocks(*tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """Return the tensors in pieces that are small enough for the CPU's cache, and for their temporary values."""
    if tensors[0].is_cpu and tensors[0].numel() > _BLOCK and all(tensor.is_contiguous() for tensor in tensors):
        return zip(*(tensor.view(-1).split(_BLOCK * torch.get_num_threads()) for tensor in tensors))
    return [tensors]


class RandomRounding:
    """Rounds the tensors of one parameter in one step. The draws depend only on its name and on how many there were."""

    def __init__(self, name: str, own: Entry, is_update: bool) -> None:
        """Seed the draws. Only updates are counted, so that a resume does not depend on other uses of the tensors."""
        own[DRAWS] = own.get(DRAWS, 0) + is_update
        self._seed = f"{name} {own[DRAWS]}{'' if is_update else ' and after'}"
        self._calls = 0

    def into(self, value: Tensor, result: Tensor) -> Tensor:
        """Round `value` up or down into the bfloat16 `result`, with chances that keep its mean. It spoils `value`."""
        self._calls += 1
        draw = int.from_bytes(hashlib.blake2b(f"{self._seed} {self._calls}".encode(), digest_size=8).digest(), "little")
        offset, flips = draw >> 48, draw & 0xFFFF
        source = local(value).contiguous()
        # Random numbers cost more than the whole update. With new flips, each of the table's is uniform again.
        for block in source.view(-1).view(torch.int32).split(_NOISE):
            noise = _noise_table(block.device)[offset : offset + len(block)]
            block.clamp_(max=0x7FFF0000).add_(noise ^ flips).bitwise_and_(-0x10000)  # the limit keeps a NaN one
        local(result).copy_(source)
        return result


@functools.cache
def _noise_table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, (_NOISE + 2**16,), generator=generator, dtype=torch.int32, device="cpu").to(device)


def widen_moments(entry: Entry, own: Entry, scratch: Scratch) -> dict[tuple[int, Any], Tensor]:
    """Turn the moments that we narrowed into float32. Return the old ones, by their dict's id and their key."""
    narrow, keys = {}, own.get(NARROW, "").split()
    for key, value in entry.items():
        if isinstance(value, dict):
            narrow.update(widen_moments(value, own, scratch))
        elif key in keys and isinstance(value, Tensor) and value.dtype == torch.bfloat16:
            narrow[id(entry), key], entry[key] = value, scratch.as_float(value)
    return narrow


def note_narrow(own: Entry, key: str) -> None:
    own[NARROW] = " ".join(sorted({*own.get(NARROW, "").split(), key}))


def averages_in(entry: Entry, shape: torch.Size, traits: Traits) -> Iterator[tuple[Entry, Any]]:
    """Yield the dict and the key of each float32 moment of a target that `stochastic` should narrow."""
    known = (*traits.moments, *traits.optional_moments.values()) if traits.is_torch else ()
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from averages_in(value, shape, traits)
        elif isinstance(value, Tensor) and (key in known or _AVERAGES.fullmatch(str(key))):
            is_plain = value.layout == torch.strided and not is_wrapper(local(value))
            if is_plain and value.shape == shape and value.dtype == torch.float32:
                yield entry, key
