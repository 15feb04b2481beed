"""Reasons to doubt the guessed depths. They use widths and order, and no names."""

from __future__ import annotations

from itertools import groupby, pairwise

import numpy as np
from torch import nn

from .._model.maps import CONVOLUTION
from .._model.roles import Roles
from .._model.tree import Component, Mask

_MOST_IN_A_HALF = 5  # matrices of an attention layer, or of a feed-forward layer


def _widths_in(roles: Roles, rows: slice) -> list[tuple[int, int]]:
    return [roles.maps.widths(rows.start + row) for row in np.flatnonzero(roles.maps.weights[rows]).tolist()]


def may_be_the_final_norm(roles: Roles, part: Component, inside: Mask) -> bool:
    """Return whether a part that is declared before the blocks is the only norm outside them, and follows no stem."""
    tree = roles.tree
    if not roles.norm[part.rows].all() or (roles.norm & ~inside)[part.rows.stop :].any():
        return False
    previous = tree.modules[tree.owners[part.rows.start - 1]] if part.rows.start else None
    last_width = _widths_in(roles, slice(0, int(np.flatnonzero(inside)[-1]) + 1))[-1:]
    fits = bool(last_width) and tuple(tree.shapes[part.rows.start]) == (last_width[0][1],)
    return fits and not isinstance(previous, CONVOLUTION) and not hasattr(previous, "kernel_size")


def may_be_an_input(roles: Roles, part: Component, blocks: list[int]) -> bool:
    """Return whether a part that is declared after the blocks fits in front of them, and not behind them."""
    own = _widths_in(roles, part.rows)
    first, last = (_widths_in(roles, roles.tree.rows(block)) for block in (blocks[0], blocks[-1]))
    if not own or not first or not last:
        return False
    given = {gives for _, gives in _widths_in(roles, slice(0, part.rows.start))}
    return own[-1][1] == first[0][0] and all(own[0][0] % gives for gives in given if gives > 1)


def may_lie_between_stages(roles: Roles, part: Component, blocks: list[int]) -> bool:
    """Return whether a part has a layer that leads from one block's width to the next one's, which no block does."""
    # Of equal blocks in a row one is enough, which matters in a model of thousands.
    runs = groupby(map(roles.tree.rows, blocks), key=roles.tree.shapes.__getitem__)
    of_blocks = [widths for _, equal in runs if (widths := _widths_in(roles, next(equal)))]
    gaps = {
        (earlier[0][0], later[0][0])
        for earlier, later in pairwise(of_blocks)
        if later[0][0] not in {gives for _, gives in earlier[-2:]} and earlier[0][0] != later[0][0]
    }
    merged = {(4 * takes, gives) for takes, gives in gaps}  # of patches, two by two
    return not (gaps | merged).isdisjoint(_widths_in(roles, part.rows)[part.rows.start == 0 :])


def may_have_one_for_each_stage(roles: Roles, part: Component) -> bool:
    """Return whether a part is a list of layers that each lead on to the next one's width, as a U-Net's resizers do."""
    tree = roles.tree
    if part.node is None or not isinstance(tree.modules[part.node], nn.ModuleList) or roles.head[part.rows].any():
        return False
    own = [widths for child in tree.children(part.node) if (widths := _widths_in(roles, tree.rows(child)))]
    is_resizer = [len(widths) == 1 and widths[0][0] != widths[0][1] for widths in own]
    return len(own) > 1 and all(is_resizer) and all(a[0][1] == b[0][0] for a, b in pairwise(own))


def may_be_the_middle(roles: Roles, part: Component, blocks: list[int]) -> bool:
    """Return whether a part of several layers fits where the widths of the blocks turn, as in a U-Net."""
    own = _widths_in(roles, part.rows)
    given = [widths[-1][1] for block in blocks if (widths := _widths_in(roles, roles.tree.rows(block)))]
    if len(own) < 2 or len(given) < 3:
        return False
    return own[0][0] == max(given) > max(given[0], given[-1]) and own[-1][1] >= max(given)


def are_halves(roles: Roles, blocks: list[int]) -> bool:
    """Return whether small blocks of two or three kinds take turns, as attention and feed-forward layers do."""
    tree = roles.tree
    shapes = [tree.shapes[tree.rows(block)] for block in blocks]
    names = [[name[len(tree.prefixes[block]) :] for name in tree.names[tree.rows(block)]] for block in blocks[:3]]
    for period in (2, 3):
        repeats = len(blocks) % period == 0 and len(blocks) > period and shapes[period:] == shapes[:-period]
        if repeats and names[0] != names[period - 1]:
            return all(len(_widths_in(roles, tree.rows(block))) <= _MOST_IN_A_HALF for block in blocks[:period])
    return False
