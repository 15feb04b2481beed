"""Small helpers that know nothing of groups."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class. The cache is bounded, as parametrizations make a new class for every module."""
    return functools.lru_cache(maxsize=1024)(function)


# Reaches the plain tensors inside a tensor's state: in containers, and in subclasses such as torchao's.


def is_wrapper(value: object) -> bool:
    """Return whether a value is a tensor that is made of other tensors, as a DTensor or an 8-bit moment is."""
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def map_inside(tensor: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a tensor of the same class, with `function` applied to each plain tensor that it is made of."""
    if not is_wrapper(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inside = {name: getattr(tensor, name) for name in names}
    inside = {
        name: map_inside(inner, function) if isinstance(inner, Tensor) else inner for name, inner in inside.items()
    }
    return type(tensor).__tensor_unflatten__(inside, context, tensor.shape, tensor.stride())


def map_tensors(value: Any, function: Callable[[Any, Any], Any], key: Any = None) -> Any:
    """Return a deep copy with `function(tensor, key)` in place of each tensor. `key` is its key in a dict."""
    if isinstance(value, Tensor):
        return function(value, key)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for name, item in value.items():
            mapped[name] = map_tensors(item, function, name)
        return mapped
    if type(value) in (list, tuple, deque):
        items = [map_tensors(item, function) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return copy.deepcopy(value)


def plain_tensors(value: Any) -> Iterator[Tensor]:
    if is_wrapper(value):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (dict, list, tuple, deque)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from plain_tensors(item)
