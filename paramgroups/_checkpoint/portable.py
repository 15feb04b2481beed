"""Makes the tensors' state fit every layout of `torch.distributed.checkpoint`.

That package fills tensors in place, and replaces all other values. Its flattened layout takes no text, its gathering
takes no int16, and it turns integer keys into text. Each key keeps its name and its kind, tensor or not, so that the
checkpoints of earlier releases still load.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .._runtime.forms.entries import CUT, Entry
from .._runtime.forms.precision import LOW, NARROW
from .._runtime.stages.gathering import COUNT, SUM
from .._torch import is_dtensor, walk_as_dict

_TEXTS = (CUT, NARROW)


def for_distributed(entry: Entry) -> Entry:
    """Return one tensor's state with our texts as numbers, and with sharded low bits in a type that can be sent."""
    if entry.keys() == {SUM, COUNT, CUT}:  # the blank for it has no text, and a full load needs the same keys
        return {SUM: entry[SUM], COUNT: entry[COUNT]}
    changed: Entry = {key: int.from_bytes(entry[key].encode(), "big") for key in _TEXTS if key in entry}
    if is_dtensor(entry.get(LOW)):
        changed[LOW] = entry[LOW].to(torch.int32)
    return {**entry, **changed} if changed else entry


def from_distributed(entry: Entry) -> Entry:
    """Undo `for_distributed`. Any other state is returned as it is."""
    numbers = {key: entry[key] for key in _TEXTS if type(entry.get(key)) is int}
    changed: Entry = {key: own.to_bytes((own.bit_length() + 7) // 8, "big").decode() for key, own in numbers.items()}
    if LOW in entry and entry[LOW].dtype == torch.int32:
        changed[LOW] = entry[LOW].to(torch.int16)
    return {**entry, **changed} if changed else entry


def with_reachable_values(state: dict[Any, Any]) -> dict[Any, Any]:
    """Return a state dict's `state` in a form into which the package can load values that are no tensors."""
    entries = (entry for entry in state.values() if isinstance(entry, dict))
    has_others = any(not isinstance(value, Tensor) for entry in entries for value in entry.values())
    return _ByIndex(state) if has_others else state


class _ByIndex(OrderedDict[Any, Any]):
    """The package asks for the entry of tensor 0 by `setdefault("0")`, and would fill a new one beside it."""

    def setdefault(self, key: Any, default: Any = None) -> Any:
        is_index = isinstance(key, str) and key.isdecimal() and int(key) in self
        return super().setdefault(int(key) if is_index else key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which `torch.load` takes under `weights_only`


walk_as_dict(_ByIndex)
