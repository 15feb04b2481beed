"""Step 1 of the precedence rule: which one group each tensor belongs to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._config.selectors import describe
from .._config.settings import DEFAULT, Settings
from .._errors import Problems, suggest
from .._model.annotations import Annotations
from .._model.tree import Ints
from .selection import Selection


class Claim(NamedTuple):
    group: int  # its place in the config; 0 is default
    reason: str


class Claims:
    """Settles the claims on every row. `winner` indexes `claims`, and is the same for all names of a tensor."""

    def __init__(self, settings: Settings, selection: Selection, annotations: Annotations, problems: Problems) -> None:
        self._tree, self._annotations = selection.tree, annotations
        self._groups = list(settings.groups.values())
        names = [*settings.groups, *settings.rules, *sorted(settings.rules_off)]
        self._known = {name: index for index, name in enumerate(names)}
        self.claims = [Claim(0, "no match or annotation claims it")]
        self.conflicts: dict[int, tuple[str, str]] = {}  # by first row; a fault only if the tensor is to be trained

        self._of_tag = [self._claim_of_tag(index, settings, problems) for index in range(len(annotations.tags))]
        self._excluded = {i: selection.excluded(group) for i, group in enumerate(self._groups) if group.exclude}
        self._taken_back = {index: self._tree.nothing() for index in self._excluded}
        self._matched = {}
        for index, group in enumerate(self._groups):
            if group.match is not None:
                self._matched[len(self.claims)] = selection.rows(group.match, group)
                self.claims.append(Claim(index, f"{group.path}.match: {describe(group.match)}"))
        self.winner = self._winners()
        for index, rows in self._taken_back.items():
            selection.taken_back[self._groups[index].name] = self._tree.under_any_name(rows)
        for tied in self._tree.ties.values():
            self.winner[tied] = self._settle_tie(tied)

    @property
    def group_of(self) -> Ints:
        return self._groups_of(self.winner)

    def _groups_of(self, claims: Ints) -> Ints:
        return np.array([claim.group for claim in self.claims])[claims]

    def _claim_of_tag(self, index: int, settings: Settings, problems: Problems) -> int:
        """Return the claim that a tag makes, or 0 where it names no group."""
        tag = self._annotations.tags[index]
        known = self._known
        for name in tag.names:
            if tag.source and name not in known:
                remedy = f"{suggest(name, known)} Or add groups.{name} to the config."
                problems.add_if_strict(str(tag), f'names "{name}", which is neither a group nor a rule. {remedy}')
        groups = [name for name in dict.fromkeys(tag.names) if name in settings.groups]
        if len(groups) > 1:
            problems.add(str(tag), f"names the groups {' and '.join(groups)}. A parameter is in one group: keep one.")
        if not groups:
            return 0
        self.claims.append(Claim(known[groups[0]], f'{tag} names "{groups[0]}"'))
        return len(self.claims) - 1

    def _winners(self) -> Ints:
        """Return what `_claims_on(row)[0]` gives, for all rows at once."""
        nearest: list[int] = []
        for tag, claim in zip(self._annotations.tags, self._of_tag):
            nearest.append(claim or (nearest[tag.farther] if tag.farther else 0))
        winner = np.array(nearest)[self._annotations.nearest]
        for claim, rows in self._matched.items():
            winner[rows] = claim
        for group, excluded in self._excluded.items():
            self._taken_back[group] = excluded & (self._groups_of(winner) == group)
            for row in np.flatnonzero(self._taken_back[group]).tolist():
                winner[row] = self._claims_on(row)[0]
        return winner

    def _claims_on(self, row: int) -> list[int]:
        """List a row's claims, strongest first: matches from the last on, annotations from the nearest on, default."""
        claims = [claim for claim, rows in reversed(self._matched.items()) if rows[row]]
        tag = self._annotations.nearest.item(row)
        while tag:
            claims.append(self._of_tag[tag])
            tag = self._annotations.tags[tag].farther
        taken_back = [group for group, excluded in self._excluded.items() if excluded[row]]
        return [claim for claim in claims if claim and self.claims[claim].group not in taken_back] + [0]

    def _settle_tie(self, rows: list[int]) -> int:
        """Choose a tied tensor's group: the one that is stronger than each other group under a name that both claim."""
        first: dict[int, int] = {}  # for each group that wins under some name, that name's row
        for row, claim in zip(rows, self.winner[rows].tolist()):
            if self.claims[claim].group:
                first.setdefault(self.claims[claim].group, row)
        if len(first) > 1:
            ranked = {tuple(self.claims[claim].group for claim in self._claims_on(row)) for row in rows}
            beats = {(groups[0], other) for groups in ranked for other in groups[1:]}
            for group, row in first.items():
                if all((group, other) in beats and (other, group) not in beats for other in first.keys() - {group}):
                    return int(self.winner[row])
            self.conflicts[rows[0]] = self._conflict(first)
        return int(self.winner[next(iter(first.values()), rows[0])])

    def _conflict(self, first: dict[int, int]) -> tuple[str, str]:
        sides = [(self._groups[group], self._tree.names[row]) for group, row in sorted(first.items())]
        listed = " and ".join(f'"{name}" (in group {group.name})' for group, name in sides)
        remedy = " and ".join(f"{group.path}.exclude: {name}" for group, name in sides[1:])
        text = f"{listed} are one tied tensor, which can be in one group only. To keep it in {sides[0][0].name}, add"
        return sides[-1][0].path, f"{text} {remedy}"


def named_by_annotations(annotations: Annotations) -> set[str]:
    return {name for tag in annotations.tags if tag.source for name in tag.names} - {DEFAULT}
