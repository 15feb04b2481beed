"""Writes and reads the two files of a step."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .._compat.old_files import version_1_checksum
from .codec import Decoder, Encoder, Unsupported
from .index import damaged, index_path, index_text, read_index
from .leftovers import NEW_INDEX, clear_leftovers, scratch_folder
from .tensor_file import bytes_of, digest, label_of, write_tensors


def write_step(directory: Path, step: int, state: dict[str, Any]) -> None:
    """Write one step atomically: a kill leaves the old one or the new one. Several processes may write at once."""
    encoder = Encoder()
    try:
        encoded = encoder.encode(state)
    except Unsupported as error:
        raise TypeError(
            f"{'/'.join(map(str, error.path))} is a {error.kind}, which cannot be stored without pickle. "
            "Store optimizer.state_dict() with torch.save instead."
        ) from None
    index = index_path(directory, step)
    directory.mkdir(parents=True, exist_ok=True)
    with scratch_folder(directory) as (scratch, token):
        # No other save uses this name. So once an index that named the file is replaced, none will name it again.
        tensors = index.with_suffix(f".{token}.safetensors")
        new_index, new_tensors = scratch / NEW_INDEX, scratch / "tensors"
        try:
            content = {"tensors": tensors.name, "sha256": write_tensors(new_tensors, encoder.entries), "state": encoded}
        except OSError as error:
            text = f"Could not write {tensors}: {error.strerror}. Earlier checkpoints are untouched."
            raise OSError(error.errno, text) from None
        new_index.write_text(index_text(content), encoding="ascii")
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
        intact = version_1_checksum(zip(map(label_of, tensors), map(bytes_of, tensors))) == path.name.split(".")[1]
    if not intact:
        raise damaged(path, "is corrupt: its tensors do not match their checksum")
    try:
        state: dict[str, Any] = dict(Decoder(tensors).decode(content["state"]))
    except ImportError as error:
        raise ValueError(f"{index} {error}") from None
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError, AttributeError, AssertionError) as error:
        raise damaged(index, f"is corrupt ({type(error).__name__}: {error})") from None
    return state
