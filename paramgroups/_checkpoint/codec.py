"""Turns a state dict into JSON and a list of tensors, and back, without losing a type.

These objects stand for what JSON lacks. Any other type is refused before a file is written.

    {"$tensor": 3}                          entry 3 of the tensor file; equal references are one shared tensor
    {"$row": [3, 7]}                        row 7 of entry 3, which is a stack of small tensors
    {"$sparse": [indices, values, shape, coalesced]}
    {"$complex": tensor}                    from its real view
    {"$permuted": [tensor, dimensions]}     a dense tensor that is not contiguous, as `tensor.permute(dimensions)`
    {"$subclass": [module, class, tensors, context, shape, strides]}      from `__tensor_flatten__`
    {"$array": tensor}                      of numpy
    {"$tuple": [...]}, {"$size": [...]}
    {"$deque_of": [[...], maxlen]}          its arguments; likewise set, frozenset, complex, range, slice and device
    {"$bytes_of": ["BASE64"]}               likewise bytearray
    {"$enum": [module, class, value]}
    {"$dict": [[key, value], ...]}          with a key that is not text, or starts with `$`; likewise "$counter"
    {"$float": "inf"}, {"$dtype": "float16"}

Version 1 has no `$permuted`, `$subclass`, `$array`, `$size` or `$enum`, and none of the forms with `_of`.
"""

from __future__ import annotations

import base64
import enum
import math
import sys
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._helpers import is_wrapper
from .._torch import is_dtensor, sparse_parts

SHARDED = (
    "The optimizer's state is sharded over processes, and save_state writes whole tensors. "
    "Use torch.distributed.checkpoint, with get_state_dict and set_state_dict."
)
# Small tensors of one dtype and shape are stacked, because an entry of a safetensors file costs 20 µs to load.
_SMALL = 4096  # bytes
_AS_IS = (str, int, bool, type(None))


Json = str | int | float | list[Any] | dict[str, Any] | None


class Unsupported(TypeError):
    def __init__(self, value: object) -> None:
        self.kind, self.path = type(value).__name__, list[Any]()


class Encoder:
    def __init__(self) -> None:
        self.entries: list[Tensor | list[Tensor]] = []  # still on their devices. A list is stored as its stack.
        self._stacks: dict[tuple[Any, ...], int] = {}
        self._encoded: dict[int, tuple[Tensor, Json]] = {}  # by id, which stays unique while we hold the tensor

    def encode(self, value: object) -> Json:
        if type(value) in _AS_IS:
            return cast(Json, value)
        if isinstance(value, Tensor):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = value, self._tensor(value)
            return self._encoded[id(value)][1]
        if isinstance(value, enum.Enum):
            return {"$enum": [*_address(value), self._item("value", value.value)]}
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, Mapping):
            if not isinstance(value, Counter) and all(type(key) is str and key[:1] != "$" for key in value):
                return {key: self._item(key, item) for key, item in value.items()}
            pairs = [[self._item(key, key), self._item(key, item)] for key, item in value.items()]
            return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
        if isinstance(value, (list, tuple)):
            items = self._items(value)
            return items if isinstance(value, list) else {"$size" if type(value) is torch.Size else "$tuple": items}
        if type(value) in (set, frozenset, bytes, bytearray, deque, complex, range, slice, torch.device):
            return {f"${type(value).__name__}_of": self._arguments(value)}
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return {"$array": self._tensor(torch.from_numpy(value.copy()))}
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return self.encode(value.item())
        raise Unsupported(value)

    def _arguments(self, value: object) -> list[Any]:
        """Return the arguments from which the value's type makes it again."""
        if isinstance(value, (bytes, bytearray)):
            return [base64.b64encode(value).decode()]
        if isinstance(value, (set, frozenset, deque)):
            return [self._items(value), *([value.maxlen] if isinstance(value, deque) else [])]
        if isinstance(value, (range, slice)):
            return self._items([value.start, value.stop, value.step])
        return self._items([value.real, value.imag]) if isinstance(value, complex) else [str(value)]

    def _items(self, items: Iterable[object]) -> list[Any]:
        return [item if type(item) in _AS_IS else self._item(index, item) for index, item in enumerate(items)]

    def _item(self, key: object, value: object) -> Json:
        try:
            return self.encode(value)
        except Unsupported as error:
            error.path.insert(0, key)
            raise

    def _tensor(self, tensor: Tensor) -> Json:
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return self._subclass(tensor)
        if tensor.is_sparse:  # SGD's momentum for a sparse table
            fields = list(map(self._tensor, sparse_parts(tensor)))
            return {"$sparse": [*fields, list(tensor.shape), tensor.is_coalesced()]}
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
            raise Unsupported(tensor)
        if tensor.is_complex():
            return {"$complex": self._tensor(torch.view_as_real(tensor.resolve_conj()))}
        if not tensor.is_contiguous():
            # A product of matrices rounds differently in another layout, so the order in memory is kept.
            strides = tensor.stride()
            order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
            if tensor.permute(order).is_contiguous():
                return {"$permuted": [self._tensor(tensor.permute(order)), np.argsort(order).tolist()]}
        tensor = tensor.detach()
        if tensor.nbytes <= _SMALL:
            number = self._stacks.setdefault((tensor.dtype, tensor.shape), len(self.entries))
            if number == len(self.entries):
                self.entries.append([])
            stack = cast(list[Tensor], self.entries[number])
            stack.append(tensor)
            return {"$row": [number, len(stack) - 1]}
        self.entries.append(tensor)
        return {"$tensor": len(self.entries) - 1}

    def _subclass(self, tensor: Any) -> Json:
        if is_dtensor(tensor):
            raise ValueError(SHARDED)
        if not is_wrapper(tensor):
            raise Unsupported(tensor)
        names, context = tensor.__tensor_flatten__()
        fields = [{name: getattr(tensor, name) for name in names}, context, tensor.shape, tensor.stride()]
        return {"$subclass": [*_address(tensor), *self._items(fields)]}


def _address(value: object) -> list[str]:
    """Return the module and the name under which a load finds the value's class."""
    module, name = type(value).__module__, type(value).__qualname__
    try:
        if _imported_class(module, name, object) is type(value):
            return [module, name]
    except ImportError:
        pass
    raise Unsupported(value)


def _imported_class(module: str, name: str, base: type) -> Any:
    """Find a class among the modules that are imported already. The name comes from a file, so import nothing."""
    found: Any = sys.modules.get(module)
    for segment in name.split("."):
        found = vars(found).get(segment) if hasattr(found, "__dict__") else None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ImportError(
            f"holds a {module}.{name}, but no such {base.__name__} is imported. Import it and load again."
        )
    return found


class Decoder:
    """Raises whatever comes of bad input. The caller names the file."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._rows: dict[int, Sequence[Tensor]] = {}

    def decode(self, value: object) -> Any:
        if type(value) is list:
            return [item if type(item) in _AS_IS else self.decode(item) for item in value]
        if type(value) is not dict:
            return value
        if "$row" in value:
            number, row = value["$row"]
            if number not in self._rows:
                self._rows[number] = torch.unbind_copy(self._tensors[number])  # type: ignore[func-returns-value,assignment]
            return self._rows[number][row]
        tag = next(iter(value), "")
        if tag[:1] != "$":
            return {key: self.decode(item) for key, item in value.items()}
        return self._tensors[value[tag]] if tag == "$tensor" else _BUILDERS[tag](self.decode(value[tag]))


def _sparse(fields: list[Any]) -> Tensor:
    indices, values, shape, coalesced = fields
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)


_BUILDERS: dict[str, Any] = {
    "$tuple": tuple,
    "$size": torch.Size,
    "$dict": dict,
    **{
        f"${kind.__name__}_of": lambda arguments, kind=kind: kind(*arguments)
        for kind in (set, frozenset, deque, complex, range, slice, torch.device)
    },
    "$bytes_of": lambda arguments: base64.b64decode(*arguments),
    "$bytearray_of": lambda arguments: bytearray(base64.b64decode(*arguments)),
    "$array": Tensor.numpy,
    "$permuted": lambda fields: Tensor.permute(*fields),
    "$enum": lambda fields: _imported_class(fields[0], fields[1], enum.Enum)(fields[2]),
    "$subclass": lambda fields: _imported_class(fields[0], fields[1], Tensor).__tensor_unflatten__(*fields[2:]),
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$float": float,
    "$sparse": _sparse,
    "$complex": torch.view_as_complex,
    "$dtype": {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}.__getitem__,
}
