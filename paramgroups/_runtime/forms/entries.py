"""One parameter's entry in the state, which holds the entries of all its targets and the stages' own keys."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..store import entry_key, is_stage_key
from .form import Form

Entry = dict[Any, Any]
_OF_PIECE = re.compile(r"piece (\d+):")
CUT = entry_key("cut", "text")  # says which rows and pieces the state is for


def split_entry(entry: Entry, count: int) -> tuple[Entry, list[Entry]]:
    """Return the stages' keys, and the class's entry for each of `count` targets."""
    own, pieces = {}, [Entry() for _ in range(count)]
    for key, value in entry.items():
        if is_stage_key(key):
            own[key] = value
        elif count > 1 and isinstance(key, str) and (found := _OF_PIECE.match(key)):
            pieces[int(found[1])][key[found.end() :]] = value
        elif count > 1 and isinstance(key, tuple):
            pieces[key[0]][key[1]] = value
        else:
            pieces[0][key] = value
    return own, pieces


def join_entries(form: Form, own: Entry, pieces: Sequence[Entry]) -> Entry:
    """Return one flat dict, because distributed checkpoints take no other.

    The first target's keys stay as they are, since torch's classes look for `step` when they are unpickled.
    """
    entry = dict(pieces[0])
    for index, piece in enumerate(pieces[1:], 1):
        entry.update({f"piece {index}:{key}" if isinstance(key, str) else (index, key): piece[key] for key in piece})
    entry.update(own)
    if form.cut and entry:
        entry[CUT] = form.cut.text
    return entry
