"""Finds the words in a class's code. They serve for hints and reports, and never decide how a class is run."""

from __future__ import annotations

import inspect
from types import CodeType


def words_in(cls: type) -> set[str]:
    """Return the names, and in quotes the strings, that the class's own methods use. torch's methods do not count."""
    words: set[str] = set()
    pending = [
        getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", None)
        for base in cls.__mro__
        if not base.__module__.startswith("torch.")
        for method in vars(base).values()
        if inspect.isroutine(method)
    ]
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType):
            words.update(item.co_names)
            pending += item.co_consts
        elif isinstance(item, (tuple, frozenset)):
            pending += item
        elif isinstance(item, str):
            words.add(repr(item))
    return words
