"""What was inferred about some tensors, and from what."""

from __future__ import annotations

from typing import NamedTuple

from .tree import Ints

OR_EXAMPLE = "Or pass example=, so that one forward pass decides."


class Guess(NamedTuple):
    subject: str  # `head`, `before the blocks`
    rows: Ints
    evidence: str
    override: str  # the key that replaces the guess
