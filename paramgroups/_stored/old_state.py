"""The blank state and the checksum of release 0.1."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .._helpers import plain_tensors
from .._torch import TensorState, is_dtensor

# Recognises the blank state that release 0.1 put into distributed checkpoints.


_MARK = "_blank"  # a key in each tensor's state: 1 if the state was made up


def without_mark(entry: TensorState) -> TensorState | None:
    """Return a tensor's state without the mark, or None if it was made up."""
    if _MARK not in entry:
        return entry
    return None if entry[_MARK] else {key: value for key, value in entry.items() if key != _MARK}


def find_unmarked_blanks(groups: Sequence[tuple[dict[str, Any], list[TensorState]]]) -> set[int]:
    """Return the ids of the entries that were made up. `groups` has each group's values and its tensors' state.

    A distributed load no longer asks for the mark, and without it a blank is the state after one step on zeros. After
    its first update, a tensor whose gradient was all zeros has that very state. So at that point of a run it counts as
    a blank only in a group with a `frozen_until`.
    """
    entries = [entry for _, group_entries in groups for entry in group_entries]
    suspects = set(map(id, filter(_is_one_step_on_zeros, entries)))
    steps = [entry.get("step", 0) for entry in entries] + [values.get("scheduler_step", 0) for values, _ in groups]
    is_sure = len(suspects) == len(entries) or any(step > 1 for step in steps)
    blanks = set()
    for values, group_entries in groups:
        had_to_wait = values.get("configured", {}).get("frozen_until")
        blanks |= {id(entry) for entry in group_entries if is_sure or had_to_wait or "step" not in entry}
    return blanks & suspects


def _is_one_step_on_zeros(entry: TensorState) -> bool:
    moments: list[Any] = [value for value in entry.values() if isinstance(value, Tensor) and value.ndim]
    has_counted_on = any(type(value) is int and value > 1 for value in entry.values())
    if not moments or has_counted_on or float(entry.get("step", 1)) != 1:
        return False
    if any(map(is_dtensor, moments)):  # by the whole tensors, so that all ranks decide alike
        norms = [moment.float().norm() for moment in moments]
        norms = [norm.full_tensor() if is_dtensor(norm) else norm for norm in norms]
        return "step" in entry and not any(norms)
    return not any(map(Tensor.any, plain_tensors(moments)))


# The checksum of the state files that release 0.1 wrote. It stands in the middle of the tensor file's name.


def version_1_checksum(entries: Iterable[tuple[bytes, Any]]) -> str:
    """Return the CRC-32 over the sums of 4 KiB blocks. Each entry is a tensor's label, and its bytes as an array."""
    crc = 0
    for label, data in entries:
        whole = len(data) // 4096 * 4096
        crc = zlib.crc32(label, crc)
        crc = zlib.crc32(data[:whole].view("<u8").reshape(-1, 512).sum(axis=1, dtype=np.uint64).tobytes(), crc)
        crc = zlib.crc32(data[whole:].tobytes(), crc)
    return f"{crc:08x}"
