"""Writes and reads the two files of a step."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .codec import Decoder, Encoder, Unsupported
from .index import damaged, index_path, index_text, read_index

_BLOCK = 4096
_SCRATCH = ".saving-"
_ABANDONED_AFTER = 3600  # seconds


def checksum(tensors: Sequence[Tensor]) -> str:
    """CRC-32 over the sums of 4 KiB blocks. Over the bytes themselves it would take longer than the load."""
    crc = 0
    for tensor in tensors:
        crc = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        if not tensor.numel():
            continue
        data = tensor.reshape(-1).view(torch.uint8).numpy()
        if whole := len(data) // _BLOCK * _BLOCK:
            crc = zlib.crc32(data[:whole].view("<u8").reshape(-1, _BLOCK // 8).sum(axis=1, dtype=np.uint64).data, crc)
        crc = zlib.crc32(data[whole:].data, crc)
    return f"{crc:08x}"


def write_step(directory: Path, step: int, state: dict[str, Any]) -> None:
    """Killed at any point, it leaves the step as it was or as it is now. Several processes may write at once."""
    encoder = Encoder()
    try:
        encoded = encoder.encode(state)
    except Unsupported as error:
        raise TypeError(
            f"{'/'.join(map(str, error.path))} is a {error.kind}, which cannot be stored without pickle. "
            "Keep tensors, numbers, text, None, lists, tuples and dicts in the state."
        ) from None
    index, entries = index_path(directory, step), encoder.tensors()
    # Named by its content, so that it never overwrites the file which the old index points to with anything else.
    tensors = index.with_suffix(f".{checksum(entries)}.safetensors")
    directory.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(directory)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=directory) as scratch:
        new_index, new_tensors = Path(scratch, "index"), Path(scratch, "tensors")
        new_index.write_text(index_text({"tensors": tensors.name, "state": encoded}), encoding="ascii")
        try:
            save_file({str(number): tensor for number, tensor in enumerate(entries)}, new_tensors)
        except SafetensorError as error:
            raise OSError(f"Could not write {tensors}: {error}. Earlier checkpoints are untouched.") from None
        shutil.copymode(new_index, new_tensors)  # safetensors makes its file private
        _flush(new_tensors)
        _flush(new_index)
        try:
            replaced = read_index(index)["tensors"]
        except (OSError, ValueError):
            replaced = tensors.name
        os.replace(new_tensors, tensors)
        _flush(directory)
        os.replace(new_index, index)
        _flush(directory)
    if replaced != tensors.name and replaced.startswith(f"{index.stem}."):  # a copied index points to another step's
        (directory / replaced).unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(directory: Path) -> None:
    """What killed saves have left. A recent one may be another process's, still at work."""
    for scratch in directory.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError):
            if all(time.time() - path.stat().st_mtime > _ABANDONED_AFTER for path in (scratch, *scratch.iterdir())):
                shutil.rmtree(scratch)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        # Read and not mapped, so that the state owns its memory and the file can be replaced.
        return load_file(path, backend="pread")
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except (SafetensorError, ValueError, RuntimeError, KeyError, TypeError, OverflowError) as error:
        raise damaged(path, f"is truncated or corrupt ({error})") from None


def read_step(directory: Path, step: int) -> dict[str, Any]:
    index = index_path(directory, step)
    content = read_index(index)
    path = directory / content["tensors"]
    by_key = read_tensors(path)
    tensors = [by_key[key] for key in map(str, range(len(by_key))) if key in by_key]
    if checksum(tensors) != path.name.split(".")[1]:
        raise damaged(path, "is corrupt: its tensors do not match their checksum")
    try:
        state: dict[str, Any] = dict(Decoder(tensors).decode(content["state"]))
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, AttributeError) as error:
        raise damaged(index, f"is corrupt ({type(error).__name__}: {error})") from None
    return state
