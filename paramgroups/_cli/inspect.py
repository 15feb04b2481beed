"""`inspect`: reads the JSON files and the tensor files' headers, and no tensor."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .._checkpoint.index import damaged, index_path, local_folder, read_index, steps_in
from .._report.text import columns, figure, plural, wrap
from . import Mistake


def inspect(directory: Path) -> None:
    try:
        directory = local_folder(directory)
    except ValueError as error:
        raise Mistake(str(error)) from None
    steps = steps_in(directory)
    if not steps:
        raise Mistake(f"{directory} holds no saved state. Pass the directory that save_state was given.")
    overview, groups, faults = [], [], []
    for step in steps:
        try:
            groups = _groups(directory, step)
            latest = step
            overview.append(
                (str(step), str(len(groups)), f"{sum(g[2] for g in groups):,}", _size(sum(g[4] for g in groups)))
            )
        except ValueError as error:
            overview.append((str(step), "-", "-", "damaged"))
            faults.append(str(error))
    print(wrap(f"{directory}: {plural(len(steps), 'step')}"), end="\n\n")
    print(columns(("step", "torch groups", "tensors", "state"), overview))
    if groups:
        rows = [(name, kind, f"{count:,}", figure(lr), _size(size)) for name, kind, count, lr, size in groups]
        print(
            f"\nAt step {latest}",
            columns(("torch group", "optimizer", "tensors", "lr", "state"), rows, left=(0, 1)),
            sep="\n",
        )
    if faults:
        raise Mistake("\n".join(faults))


def _size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} B"


def _groups(directory: Path, step: int) -> list[tuple[str, str, int, float | None, int]]:
    """Return each torch group's name, class, number of tensors, lr and bytes of state."""
    content = read_index(index_path(directory, step))
    path = directory / content["tensors"]
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {int(key): file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
            sizes = {
                key: math.prod(stored.get_shape()) * _bits(stored.get_dtype()) // 8 for key, stored in slices.items()
            }
    except (SafetensorError, OSError, ValueError) as error:
        raise damaged(path, f"is missing, truncated or corrupt ({error})") from None

    def size_of(value: object) -> int:
        if isinstance(value, dict):
            if "$row" in value:
                return int(sizes[value["$row"][0]] // slices[value["$row"][0]].get_shape()[0])
            return sizes[value["$tensor"]] if "$tensor" in value else size_of(list(value.values()))
        return sum(map(size_of, value)) if isinstance(value, list) else 0

    found = []
    try:
        state = _mapping(content["state"])
        for part in _mapping(state["parts"]).values() if "parts" in state else [state]:
            optimizer = _mapping(part["optimizer"])
            entries = _mapping(optimizer["state"])
            for number, group in enumerate(map(_mapping, optimizer["param_groups"])):
                lr = group["lr"] if isinstance(group.get("lr"), (int, float)) else None
                size = size_of([entries.get(key) for key in group["params"]])
                found.append(
                    (
                        str(group.get("name", f"group{number}")),
                        str(group.get("optimizer", "-")),
                        len(group["params"]),
                        lr,
                        size,
                    )
                )
    except (LookupError, TypeError, AttributeError):
        raise damaged(index_path(directory, step), "does not hold an optimizer's state") from None
    return found


def _mapping(encoded: dict[str, Any]) -> dict[Any, Any]:
    return dict(encoded["$dict"]) if "$dict" in encoded else encoded


def _bits(dtype: str) -> int:
    match = re.search(r"\d+", dtype)  # F32, BF16, F8_E4M3, BOOL
    return int(match[0]) if match else 8
