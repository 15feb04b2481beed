"""Writes and reads the two files of a step."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .._stored.old_state import version_1_checksum
from .codec import Decoder, Encoder, Unsupported
from .index import INDEX_NAME, TENSORS_NAME, damaged, index_path, index_text, read_index, read_json

SCRATCH = ".saving-"
_ABANDONED_AFTER = 3600  # seconds without a change
# Clearing up lists the whole directory. A large one is listed less often, or a run's saves would take quadratic time.
_FILES_PER_SAVE = 200
_saves_until_clearing: dict[Path, int] = {}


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
    is_replaced = index.exists()
    # No other save has this token. So once an index that named the tensor file is replaced, none will name it again.
    token = secrets.token_hex(8)
    with tempfile.TemporaryDirectory(prefix=f"{SCRATCH}{token}-", dir=directory, ignore_cleanup_errors=True) as scratch:
        tensors = index.with_suffix(f".{token}.safetensors")
        new_index, new_tensors = Path(scratch, "index"), Path(scratch, "tensors")
        on_host = _on_host(encoder.entries)
        try:
            save_file({str(number): tensor for number, tensor in enumerate(on_host)}, new_tensors)
        except SafetensorError as error:
            raise OSError(f"Could not write {tensors}: {error}. Earlier checkpoints are untouched.") from None
        content = {"tensors": tensors.name, "sha256": _digest(on_host), "state": encoded}
        new_index.write_text(index_text(content), encoding="ascii")
        with contextlib.suppress(OSError):  # safetensors lets only the owner read its file
            shutil.copymode(new_index, new_tensors)
        _flush(new_tensors)
        _flush(new_index)
        os.replace(new_tensors, tensors)
        try:
            _flush_directory(directory)
            os.replace(new_index, index)
        except OSError:
            tensors.unlink(missing_ok=True)
            raise
        _flush_directory(directory)
    if (waiting := _saves_until_clearing.pop(directory, 0)) and not is_replaced:
        _saves_until_clearing[directory] = waiting - 1
    else:
        names = os.listdir(directory)
        _clear_leftovers(directory, names)
        _saves_until_clearing[directory] = len(names) // _FILES_PER_SAVE


def _on_host(entries: Sequence[Tensor | list[Tensor]]) -> list[Tensor]:
    """Return dense tensors on the CPU. safetensors refuses two that share their memory."""
    tensors, storages = [], set()
    for entry in entries:
        tensor = torch.stack([row.cpu() for row in entry]) if isinstance(entry, list) else entry.cpu().contiguous()
        tensors.append(tensor.clone() if (storage := tensor.untyped_storage().data_ptr()) in storages else tensor)
        storages.add(storage)
    return tensors


def _bytes_of(tensor: Tensor) -> npt.NDArray[np.uint8]:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _label_of(tensor: Tensor) -> bytes:
    return f"{tensor.dtype}{list(tensor.shape)}".encode()


def _digest(tensors: Iterable[Tensor]) -> str:
    """Return the index's `sha256`. It takes each entry's label, such as `torch.float32[2, 3]`, and then its bytes."""
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(_label_of(tensor))
        hasher.update(_bytes_of(tensor).data)
    return hasher.hexdigest()


def _clear_leftovers(directory: Path, names: list[str]) -> None:
    """Remove the scratch folders of killed saves, and the tensor files that no index names or will name."""
    for scratch in [directory / name for name in names if name.startswith(SCRATCH)]:
        with contextlib.suppress(OSError):  # its save has just finished
            if all(map(_is_old, (scratch, *scratch.iterdir()))):
                shutil.rmtree(scratch)
    indexed = {name.removesuffix(".json") for name in filter(INDEX_NAME.fullmatch, names)}
    files: dict[str, list[str]] = {step: [] for step in indexed}
    for name in filter(TENSORS_NAME.fullmatch, names):
        files.setdefault(name.partition(".")[0], []).append(name)
    odd = {step: file_names for step, file_names in files.items() if len(file_names) != 1 or step not in indexed}
    with contextlib.suppress(OSError, ValueError):  # a damaged index may name any of the files
        # A file without an index may be the first of two that somebody is copying.
        candidates = [
            name
            for step, file_names in odd.items()
            for name in file_names
            if step in indexed or _is_old(directory / name)
        ]
        finished = [name for name in candidates if not any(directory.glob(f"{SCRATCH}{name.split('.')[1]}*"))]
        # Read only now, when the saves that wrote those files are known to be over.
        named = {read_index(directory / f"{step}.json")["tensors"] for step in odd.keys() & indexed if finished}
        for name in set(finished) - named:
            (directory / name).unlink(missing_ok=True)


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _ABANDONED_AFTER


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
        intact = _digest(tensors) == content["sha256"]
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


# State that other tools have written: lerobot's `training_state` folder is read, and the rest is refused.


TENSORS = "optimizer_state.safetensors"
GROUPS = "optimizer_param_groups.json"
# The files of distributed checkpointing, of lerobot's sharded runs, and of the trainers.
_UNREADABLE = re.compile(
    r"\.metadata|.*\.distcp|training_step\.json|scheduler_state\.json|optimizer\.(pt|bin)|.*_optim_states\.pt"
)


def refuse_unreadable(directory: Path) -> None:
    """Raise if the directory has another tool's state. Taking it for a first run would start the training afresh."""
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    found = [path for path in paths if _UNREADABLE.fullmatch(path.name)]
    if not any(path.name.startswith(SCRATCH) for path in paths):  # else a first save was killed
        found += [path for path in paths if path.parent == directory and TENSORS_NAME.fullmatch(path.name)]
    if found:
        raise ValueError(
            f"{directory} holds state that load_state cannot read, such as {min(found).relative_to(directory)}. "
            "Load it with the tool that wrote it (torch.distributed.checkpoint, for shards), or use another folder."
        )


def _holds_state(directory: Path) -> bool:
    return (directory / TENSORS).exists() or (directory / GROUPS).exists()


def read_lerobot(directory: Path) -> tuple[int, dict[str, Any]] | None:
    """Read lerobot's files into the step and a state like ours. Return None if the directory is not lerobot's."""
    folders = sorted(path.parent for path in directory.glob(f"*/{TENSORS}"))  # one for each of several optimizers
    if not _holds_state(directory) and not folders:
        return None
    scheduler = _optional(directory / "scheduler_state.json", "last_epoch")
    counter = _optional(directory / "training_step.json", "step")
    step = counter["step"] if counter else scheduler["last_epoch"] if scheduler else 0
    if _holds_state(directory):
        position = scheduler or (counter and {"last_epoch": step})
        return step, {"optimizer": _optimizer(directory), "scheduler": position, "optional_scheduler": True}
    parts = {path.name: {"optimizer": _optimizer(path), "scheduler": {"last_epoch": step}} for path in folders}
    return step, {"parts": parts}


def _optional(path: Path, key: str) -> dict[str, Any] | None:
    if not path.exists():
        return None
    found = read_json(path)
    if not isinstance(found, dict) or type(found.get(key)) is not int:
        raise damaged(path, f"lacks a whole number as {key}")
    return found


def _optimizer(directory: Path) -> dict[str, Any]:
    if not (directory / GROUPS).exists():
        raise damaged(directory / GROUPS, "is missing")
    groups = read_json(directory / GROUPS)
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        raise damaged(directory / GROUPS, "is not a list of parameter groups")
    state: dict[int, dict[str, Any]] = {}
    for key, tensor in read_tensors(directory / TENSORS).items():
        segments = key.split("/")
        if len(segments) != 3 or segments[0] != "state" or not segments[1].isdecimal():
            raise damaged(directory / TENSORS, f"has the key {key!r}, which is not of the form state/0/exp_avg")
        state.setdefault(int(segments[1]), {})[segments[2]] = tensor
    return {"state": state, "param_groups": groups}
