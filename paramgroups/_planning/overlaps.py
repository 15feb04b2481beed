"""Reports a `match` that takes tensors from a tag or an earlier match, and so would drop that group's settings."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import pairwise, takewhile

import numpy as np

from .._config.selectors import BLOCK_COUNTS, Test
from .._config.settings import Group
from .._errors import Problems, some
from .._model.globs import Names
from .._model.tree import Mask
from .claims import Claims, Contest
from .selection import Selection


def check_overlaps(claims: Claims, selection: Selection, trainable: Mask, problems: Problems) -> None:
    tree, losses = selection.tree, dict[tuple[Group, Group, bool], list[int]]()
    for index in np.flatnonzero(np.bincount(claims.contest_of)).tolist():
        for taker, loser, is_tag in _takings(claims.contests[index]):
            if loser.written and not taker.frozen:
                losses.setdefault((taker, loser, is_tag), []).append(index)

    @functools.cache
    def on_purpose(taker: Group, sets_the_same: bool) -> Mask:
        """Return the rows that the match selects in a way that leaves no doubt."""
        rows = tree.nothing()
        for alternative in taker.match or ():
            kinds = {test.kind for tests in alternative for test in tests}
            if kinds & set(BLOCK_COUNTS) or (sets_the_same and kinds & {"name", "regex"}):
                rows |= selection.rows((alternative,), taker)
            elif kinds == {"name"}:
                rows |= np.logical_or.reduce([_in_one_place(selection, test) for test in alternative[0]])
        return rows

    for (taker, loser, is_tag), contests in losses.items():
        rows = np.isin(claims.contest_of, contests) & (trainable | (loser.frozen is False))
        if rows.any() and (rows := rows & ~on_purpose(taker, loser.written <= taker.written)).any():
            names = [tree.stored_names[row] for row in np.flatnonzero(rows)]
            problems.add(f"{taker.path}.match", _message(taker, loser, is_tag, names))


def _takings(contest: Contest) -> Iterator[tuple[Group, Group, bool]]:
    """Yield each group that takes the tensor, the one that it takes it from, and whether that had it by a tag."""
    matches, tags = [bid.group for bid in contest.matches], [bid.group for bid in contest.kept_tags]
    for later, earlier in pairwise(matches):
        if earlier not in tags or later.keep_tags is None:
            yield later, earlier, earlier in tags
    dropping = list(takewhile(lambda group: not group.keep_tags, matches))
    if dropping and all(group.keep_tags is None for group in dropping):
        yield from ((dropping[-1], tag, True) for tag in tags if tag not in dropping)


def _in_one_place(selection: Selection, test: Test) -> Mask:
    """Return the rows below the modules that a glob matches, if those are one module or the children of one."""
    tree = selection.tree
    hits = np.flatnonzero(Names([prefix[:-1] for prefix in tree.prefixes]).matching(test.value)).tolist()
    matched = {tree.prefixes[node][:-1] for node in hits}
    parents = {name.rpartition(".")[0] for name in matched} - matched
    return selection.roles.below(hits) if len(parents) <= 1 else tree.nothing()


def _message(taker: Group, loser: Group, is_tag: bool, names: list[str]) -> str:
    text = f"takes {some(names, 3)} from {loser.path}, and they would lose its {', '.join(sorted(loser.written))}."
    if is_tag:
        return f'{text} Set {taker.path}.keep_tags to true to apply the tag "{loser.name}" too, or to false to drop it.'
    return (
        f"{text} To apply both, write {taker.name} as a rule. Or say which group has them: with {loser.path}.exclude, "
        f"with {taker.path}.exclude, or by the other order."
    )
