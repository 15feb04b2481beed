"""Finds a short `match` and `exclude` for a set of tensors."""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

from .._model.tree import Tree
from .._roles.tracing import rows_in
from .vocabulary import INDEXED, Bits, Term, exact_name

_TRIED = 12  # selectors that take too much, and are tried with an `exclude`


class Cover(NamedTuple):
    match: list[Term]
    exclude: list[Term]

    @property
    def cost(self) -> float:
        return sum(term.cost for term in (*self.match, *self.exclude)) + 0.3 * bool(self.exclude)

    def keys(self) -> dict[str, Any]:
        return {key: spelt(terms) for key, terms in self._asdict().items() if terms}


def spelt(terms: list[Term]) -> Any:
    """Write the terms as one selector, with all roles in one mapping."""
    roles = [
        term.selector["role"] for term in terms if isinstance(term.selector, dict) and [*term.selector] == ["role"]
    ]
    selectors = [term.selector for term in terms if term.selector not in [{"role": role} for role in roles]]
    if roles:
        selectors.insert(0, {"role": roles[0] if len(roles) == 1 else sorted(roles)})
    return selectors[0] if len(selectors) == 1 else selectors


class Coverer:
    def __init__(self, tree: Tree, terms: list[Term]) -> None:
        self._tree, self._terms = tree, terms
        self._known: dict[tuple[Bits, Bits], Cover] = {}

    def cover(self, wanted: Bits, unwanted: Bits) -> Cover:
        """Find a short selector for the `wanted` tensors that takes none of the `unwanted`."""
        if (wanted, unwanted) not in self._known:
            self._known[wanted, unwanted] = self._cover(wanted, unwanted)
        return self._known[wanted, unwanted]

    def _cover(self, wanted: Bits, unwanted: Bits) -> Cover:
        near = [term for term in self._terms if term.bits & wanted]
        best = Cover(self.union(wanted, unwanted, near), [])
        if best.cost < 2.4 or wanted.bit_count() == 1:
            return best
        wide = [term for term in near if term.bits & unwanted]
        wide = heapq.nsmallest(
            _TRIED, wide, key=lambda t: (-(t.bits & wanted).bit_count(), (t.bits & unwanted).bit_count(), t.cost)
        )
        for term in wide:
            rest = self.union(wanted & ~term.bits, unwanted, near)
            other = Cover([term, *rest], self.union(term.bits & unwanted, wanted))
            best = min(best, other, key=lambda cover: cover.cost)
        return best

    def union(self, wanted: Bits, unwanted: Bits, among: list[Term] | None = None) -> list[Term]:
        """Choose terms greedily until all `wanted` tensors are covered. Then drop the needless ones."""
        terms = [term for term in among or self._terms if term.bits & wanted and not term.bits & unwanted]
        # A term's gain only ever falls, so one that is still the best after a recount is the best.
        queue = [(-_gain(term, wanted), index) for index, term in enumerate(terms)]
        heapq.heapify(queue)
        chosen, left = [], wanted
        while left and queue:
            index = heapq.heappop(queue)[1]
            if (gain := _gain(terms[index], left)) and queue and (-gain, index) > queue[0]:
                heapq.heappush(queue, (-gain, index))
            elif gain:
                chosen.append(terms[index])
                left &= ~terms[index].bits
        chosen += [Term(exact_name(self._tree, row), 1 << row, 2 * INDEXED) for row in rows_in(left)]
        if len(chosen) < 32:
            for term in sorted(chosen, key=lambda term: -term.cost):
                others = 0
                for other in chosen:
                    others |= other.bits if other is not term else 0
                if not wanted & ~others:
                    chosen.remove(term)
        return chosen


def _gain(term: Term, wanted: Bits) -> float:
    # The root of the cost, because one term fewer is worth more than a slightly plainer one.
    return float((term.bits & wanted).bit_count() / term.cost**0.5)
