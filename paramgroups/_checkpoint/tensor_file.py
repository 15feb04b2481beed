"""Writes a safetensors file one tensor at a time. The library's own writer needs all of them on the host at once."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

Entry = Tensor | list[Tensor]  # a list is stored as its stack


def bytes_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def label_of(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def digest(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(label_of(tensor))
        hasher.update(bytes_of(tensor).data)
        del tensor  # before the next one is made
    return hasher.hexdigest()


def write_tensors(path: Path, entries: Sequence[Entry]) -> str:
    """Write the entries under the keys 0, 1 and so on, and return their digest."""
    header = _header(entries)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)

        def write(number: int, entry: Entry) -> Tensor:
            tensor = torch.stack([row.cpu() for row in entry]) if isinstance(entry, list) else entry.cpu().contiguous()
            file.seek(8 + len(text) + header[str(number)]["data_offsets"][0])
            file.write(bytes_of(tensor).data)
            return tensor

        return digest(map(write, range(len(entries)), entries))


def _header(entries: Sequence[Entry]) -> dict[str, Any]:
    kinds = [(e[0].dtype, [len(e), *e[0].shape]) if isinstance(e, list) else (e.dtype, list(e.shape)) for e in entries]
    header, start = {}, 0
    # The widest types come first, so that every tensor is aligned.
    for number, (dtype, shape) in sorted(enumerate(kinds), key=lambda item: -item[1][0].itemsize):
        end = start + math.prod(shape) * dtype.itemsize
        header[str(number)] = {"dtype": _name_of(dtype), "shape": shape, "data_offsets": [start, end]}
        start = end
    return header


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    """Return what safetensors calls the dtype, from the header that it writes for an empty tensor."""
    name: str = json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]
    return name
