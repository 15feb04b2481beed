"""State that other tools have written: lerobot's `training_state` folder is read, and the rest is refused."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from .files import SCRATCH, read_tensors
from .index import TENSORS_NAME, damaged, read_json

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
        parts = key.split("/")
        if len(parts) != 3 or parts[0] != "state" or not parts[1].isdecimal():
            raise damaged(directory / TENSORS, f"has the key {key!r}, which is not of the form state/0/exp_avg")
        state.setdefault(int(parts[1]), {})[parts[2]] = tensor
    return {"state": state, "param_groups": groups}
