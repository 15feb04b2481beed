"""The conventional words in the names of modules and tensors, and what they tell."""

from __future__ import annotations

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words: `lm_head2` and `LMHead` both give `lm`, `head`."""
    return tuple(word.lower() for word in _WORD.findall(name))


class Vocabulary:
    """`name in vocabulary` holds if one of its patterns matches whole words of the name, in a row."""

    def __init__(self, patterns: str) -> None:
        self._search = re.compile(rf"(?<![a-z])(?:{'|'.join(patterns.split())})(?![a-z])").search

    def __contains__(self, name: object) -> bool:
        return bool(self._search("_".join(words(name))))
