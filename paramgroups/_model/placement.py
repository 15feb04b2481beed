"""Whether a part of a model that is no block comes before the blocks or after them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .roles import Roles
from .tree import Component, Mask
from .words import HEAD, INPUT, LATE, NORM_AFTER, NORM_BEFORE, TOKEN, Vocabulary, words

# A matrix of this name that is no layer of its own is declared first, whatever it does, as CLIP's is.
_PROJECTION = Vocabulary("^proj(ection)?$")
# These say "input" of many things, so they do not outweigh the order of declaration.
_VAGUE = Vocabulary("in inputs?", but=Vocabulary("[a-z]*embed[a-z]* proj[a-z]* ^conv_in$"))
# After the blocks, this may be the input of the next network.
_OF_ANOTHER = Vocabulary("^(en|de)coder_in(put)?")
_MORE_BLOCKS = Vocabulary("blocks layers", but=Vocabulary("heads? embed[a-z]*"))


class Placement(NamedTuple):
    part: Component
    is_before: bool | None = None  # None where only the order of declaration tells
    evidence: str = "by the order of declaration"
    is_doubtful: bool = False


def placements(roles: Roles, blocks: list[int], inside: Mask) -> Iterator[Placement]:
    """Say for each of the largest parts without a block on which side of the blocks it lies.

    `inside` has their rows.
    """
    tree, taken = roles.tree, set(blocks)
    seen = np.concatenate([[0], np.cumsum(inside)])  # how many of those rows stand before each row
    pending = [0]
    while pending:
        node = pending.pop()
        rows, parts = tree.rows(node), []
        for part in tree.components(node):
            if part.node not in taken and part.node is not None and inside[part.rows].any():
                pending.append(part.node)
            elif part.node not in taken:
                parts.append(part)
        # A stage has its own `patch_embed` and `norm`, which lie between the blocks.
        is_stage = tree.component_name(node)[-1:].isdecimal() and inside[rows].sum() < seen[-1]
        norms = [part for part in parts if roles.norm[part.rows].all()]
        for part in parts:
            is_late = bool(seen[part.rows.start] == seen[-1])
            if is_stage or part.name in _MORE_BLOCKS:
                yield Placement(part)
            else:
                yield (
                    _placement_of_norm(roles, part, norms, is_late)
                    if part in norms
                    else _placement(roles, part, is_late)
                )


def _placement(roles: Roles, part: Component, is_late: bool) -> Placement:
    name, is_tensor = part.name, part.node is None
    if roles.embedding[part.rows].all():
        return Placement(part, True, "an embedding table")
    if roles.head[part.rows].any():
        return Placement(part, False, "the head")
    if (name in HEAD and not (is_tensor and name in TOKEN)) or name in LATE or (is_tensor and name in _PROJECTION):
        return Placement(part, False, "by name")
    if name in INPUT or name in TOKEN:
        return Placement(part, True, "by name", is_doubtful=is_late and (name in _VAGUE or name in _OF_ANOTHER))
    return Placement(part)


def _placement_of_norm(roles: Roles, part: Component, norms: list[Component], is_late: bool) -> Placement:
    name, is_alone = part.name, len(norms) == 1
    if roles.embedding[part.rows].all():  # by `roles`
        return Placement(part, True, "an embedding table")
    # Networks with RMSNorm normalise at the start of each block, and so need one more norm at their end.
    is_rms = part.node is not None and "rms" in words(type(roles.tree.modules[part.node]).__name__)
    if is_alone and is_rms and (is_late or name not in NORM_BEFORE):
        return Placement(part, False, "the final norm")
    if name in NORM_BEFORE or name in NORM_AFTER:
        return Placement(
            part, name in NORM_BEFORE, "by name", is_doubtful=is_late and is_alone and "pre" in words(name)
        )
    return Placement(part)
