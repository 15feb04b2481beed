"""A cache for functions of a class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    # Bounded, because parametrizations make a new class for every module.
    return functools.lru_cache(maxsize=1024)(function)
