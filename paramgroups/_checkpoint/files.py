"""Writes and reads the two files of a step."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .._compat.old_files import version_1_checksum
from .codec import Decoder, Encoder, Unsupported
from .index import damaged, index_path, index_text, read_index
from .leftovers import NEW_INDEX, clear_leftovers, scratch_folder


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _label_of(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def digest(tensors: Sequence[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(_label_of(tensor))
        hasher.update(_bytes_of(tensor).data)
    return hasher.hexdigest()


def write_step(directory: Path, step: int, state: dict[str, Any]) -> None:
    """Killed at any point, it leaves the step as it was or as it is now. Several processes may write at once."""
    encoder = Encoder()
    try:
        encoded = encoder.encode(state)
    except Unsupported as error:
        raise TypeError(
            f"{'/'.join(map(str, error.path))} is a {error.kind}, which cannot be stored without pickle. "
            "Store optimizer.state_dict() with torch.save instead."
        ) from None
    index, entries = index_path(directory, step), encoder.tensors()
    directory.mkdir(parents=True, exist_ok=True)
    with scratch_folder(directory) as (scratch, token):
        # No other save uses this name. So once an index that named the file is replaced, none will name it again.
        tensors = index.with_suffix(f".{token}.safetensors")
        new_index, new_tensors = scratch / NEW_INDEX, scratch / "tensors"
        content = {"tensors": tensors.name, "sha256": digest(entries), "state": encoded}
        new_index.write_text(index_text(content), encoding="ascii")
        try:
            save_file({str(number): tensor for number, tensor in enumerate(entries)}, new_tensors)
        except SafetensorError as error:
            raise OSError(f"Could not write {tensors}: {error}. Earlier checkpoints are untouched.") from None
        with contextlib.suppress(OSError):  # SMB and object stores have no modes
            shutil.copymode(new_index, new_tensors)  # safetensors makes its file private
        _flush(new_tensors)
        _flush(new_index)
        replaced = _tensors_named_by(index)
        os.replace(new_tensors, tensors)
        try:
            _flush_directory(directory)
            os.replace(new_index, index)
        except OSError:
            tensors.unlink(missing_ok=True)
            raise
        _flush_directory(directory)
    if replaced and replaced.startswith(f"{index.stem}."):  # a copied index points to another step's
        (directory / replaced).unlink(missing_ok=True)
    clear_leftovers(directory)


def _tensors_named_by(index: Path) -> str | None:
    try:
        return str(read_index(index)["tensors"])
    except (OSError, ValueError):
        return None


def _flush(path: Path, flags: int = os.O_RDWR) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_directory(directory: Path) -> None:
    try:
        _flush(directory, os.O_RDONLY)
    except OSError as error:  # Windows, SMB and object stores cannot, each with an error of its own
        if error.errno in (errno.EIO, errno.ENOSPC):
            raise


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
    while True:
        content = read_index(index)
        path = directory / content["tensors"]
        try:
            by_key = read_tensors(path)
            break
        except ValueError:
            if _tensors_named_by(index) in (path.name, None):  # else another process has just replaced the step
                raise
    tensors = [by_key[key] for key in map(str, range(len(by_key))) if key in by_key]
    if "sha256" in content:
        intact = digest(tensors) == content["sha256"]
    else:
        intact = version_1_checksum(zip(map(_label_of, tensors), map(_bytes_of, tensors))) == path.name.split(".")[1]
    if not intact:
        raise damaged(path, "is corrupt: its tensors do not match their checksum")
    try:
        state: dict[str, Any] = dict(Decoder(tensors).decode(content["state"]))
    except ImportError as error:
        raise ValueError(f"{index} {error}") from None
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, AttributeError, AssertionError) as error:
        raise damaged(index, f"is corrupt ({type(error).__name__}: {error})") from None
    return state
