"""Turns a half-precision tensor into a float32 value for the class, and the updated value back."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._classes.traits import Traits
from ..._nested import is_wrapper
from ..._torch import is_dtensor, local_shard
from ..store import entry_key
from .entries import Entry
from .form import Form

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
_LARGEST = 32767
_NOISE = 2**20  # numbers in the table


def key_for(form: Form, dtype: torch.dtype) -> str | None:
    """Return the one of `KEYS` that a tensor of this form has."""
    if form.precision == "master":
        return LOW if dtype == torch.bfloat16 else MASTER
    return DRAWS if form.precision else None


def local(tensor: Any) -> Tensor:
    return local_shard(tensor) if is_dtensor(tensor) else tensor


def widened(weight: Tensor, own: Entry) -> Tensor:
    """Return the float32 value of a weight, as a new tensor."""
    value = weight.float()
    if LOW in own:
        # A weight that was set from outside keeps its old remainder, which is less than half its last place.
        # From zero that could lead into the bit patterns of NaN.
        low = local(own[LOW]).mul_(local(weight).bool())
        local(value).view(torch.int32).add_(low).add_(low == _LARGEST)
    elif MASTER in own:
        master = local(own[MASTER])
        torch.where(master.to(weight.dtype) == local(weight), master, local(value), out=local(value))
    return value


def store_master(value: Tensor, weight: Tensor, own: Entry) -> None:
    """Set the weight to `value`, rounded to nearest, and keep the rest."""
    local(weight).copy_(local(value))
    if weight.dtype != torch.bfloat16:
        own[MASTER] = own[MASTER].copy_(value) if MASTER in own else value.clone()
        return
    if LOW not in own:
        own[LOW] = torch.zeros_like(weight, dtype=torch.int16)
    rounded = local(weight).float().view(torch.int32)
    low = torch.sub(local(value).view(torch.int32), rounded, out=rounded)
    local(own[LOW]).copy_(low.add_(low >= _LARGEST, alpha=-1))


class RandomRounding:
    """Rounds the tensors of one parameter in one step. The draws depend only on its name and on how many there were."""

    def __init__(self, name: str, own: Entry) -> None:
        own[DRAWS] = own.get(DRAWS, 0) + 1
        self._seed = f"{name} {own[DRAWS]}"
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


def widen_moments(entry: Entry, own: Entry) -> dict[tuple[int, Any], Tensor]:
    """Turn the moments that we narrowed into float32. Return the old ones, by their dict's id and their key."""
    narrow, keys = {}, own.get(NARROW, "").split()
    for key, value in entry.items():
        if isinstance(value, dict):
            narrow.update(widen_moments(value, own))
        elif key in keys and isinstance(value, Tensor) and value.dtype == torch.bfloat16:
            narrow[id(entry), key], entry[key] = value, value.float()
    return narrow


def note_narrow(own: Entry, key: str) -> None:
    own[NARROW] = " ".join(sorted({*own.get(NARROW, "").split(), key}))


def averages_in(entry: Entry, shape: torch.Size, traits: Traits) -> Iterator[tuple[Entry, Any]]:
    """Yield the dict and the key of each float32 moment of a target that `stochastic` should narrow."""
    known = (*traits.moments, *traits.switched.values()) if traits.is_torch else ()
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from averages_in(value, shape, traits)
        elif isinstance(value, Tensor) and (key in known or _AVERAGES.fullmatch(str(key))):
            is_plain = value.layout == torch.strided and not is_wrapper(local(value))
            if is_plain and value.shape == shape and value.dtype == torch.float32:
                yield entry, key
