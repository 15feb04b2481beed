"""Step 1 of the precedence rule: which one group each tensor belongs to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._config.amending import amend
from .._config.selectors import describe
from .._config.settings import DEFAULT, Group, Settings
from .._config.values import Duration
from .._errors import Problems
from .._model.annotations import Annotations
from .._model.tree import Ints, Mask
from .._schedules.sizes import Sizes
from .selection import Selection


class Claim(NamedTuple):
    """The group that some tensors have ended in."""

    group: int  # its place among the plan's groups; 0 is default
    reason: str


CutOut = tuple[str, str]  # a group whose `match` has taken tensors from another named group, and that other


class Bid(NamedTuple):
    """A match or an annotation that would put a tensor into a group of the config."""

    group: Group
    reason: str


class Contest(NamedTuple):
    """All bids for one name of a tensor, less those that an `exclude` has taken back. The strongest come first."""

    matches: tuple[Bid, ...] = ()  # from the config's last on
    tags: tuple[Bid, ...] = ()  # from the nearest on

    @property
    def bids(self) -> tuple[Bid, ...]:
        return *self.matches, *self.tags

    @property
    def kept_tags(self) -> list[Bid]:
        """The nearest tag, after those around it that say `keep_tags`. A tag that names `default` ends the list."""
        kept: dict[Group, Bid] = {}
        for bid in self.tags:
            if bid.group.name == DEFAULT:
                break
            if not kept or bid.group.keep_tags:
                kept.setdefault(bid.group, bid)
        return list(reversed(kept.values()))


class Claims:
    """Puts every tensor into a group.

    Attributes:
        groups: those of the config, each followed by the forms of it that tags have amended.
        claims: each outcome that occurs.
        winner: for each row, its index in `claims`. It is the same for all names of a tensor.
        contests: each set of bids that occurs.
        contest_of: for each row, its index in `contests`.
        conflicts: by its first row, the problem of a tied tensor that two groups claim under different names.
    """

    def __init__(
        self, settings: Settings, selection: Selection, annotations: Annotations, sizes: Sizes, problems: Problems
    ) -> None:
        self._settings, self._tree, self._sizes, self._problems = settings, selection.tree, sizes, problems
        self._nobody = Bid(settings.groups[DEFAULT], "no match or annotation claims it")
        self._amended: dict[tuple[Group, ...], Group] = {}
        self.conflicts: dict[int, tuple[str, str]] = {}
        self._collect_bids(selection, annotations)

        outcomes: dict[Bid, int] = {}
        outcome_of = np.zeros(len(self.contests), np.int64)
        is_untied = np.bincount(self._tree.first_rows, minlength=len(self._tree))[self._tree.first_rows] == 1
        for index in np.flatnonzero(np.bincount(self.contest_of[is_untied])).tolist():
            outcome_of[index] = outcomes.setdefault(self._decide(self.contests[index]), len(outcomes))
        self.winner = outcome_of[self.contest_of]
        for tied in self._tree.ties.values():
            self.winner[tied] = outcomes.setdefault(self._decide(self._joined(tied)), len(outcomes))

        place = {name: index for index, name in enumerate(settings.groups)}
        found = dict.fromkeys([*settings.groups.values(), *(outcome.group for outcome in outcomes)])
        self.groups = sorted(found, key=lambda group: [place[origin.name] for origin in group.origins])
        index_of = {group: index for index, group in enumerate(self.groups)}
        self.claims = [Claim(index_of[group], reason) for group, reason in outcomes]

    @property
    def group_of(self) -> Ints:
        """For each row, its index in `groups`."""
        return np.array([claim.group for claim in self.claims], np.int64)[self.winner]

    def cut_out(self, trainable: Mask) -> tuple[CutOut, ...]:
        """Return where tensors that train would be stepped with another group, were it not for a `match`."""
        found = []
        for index, claim in dict(zip(self.contest_of[trainable].tolist(), self.winner[trainable].tolist())).items():
            contest, group = self.contests[index], self.groups[self.claims[claim].group]
            if contest.matches and group.steps_with == contest.matches[0].group.name:
                losers = [bid.group.name for bid in contest.bids if bid.group not in group.origins]
                found += [(group.steps_with, name) for name in losers[:1] if name != DEFAULT]
        return tuple(dict.fromkeys(found))

    def _collect_bids(self, selection: Selection, annotations: Annotations) -> None:
        groups = self._settings.groups
        self.contests = [Contest()]  # at first, one for each tag
        for tag in annotations.tags[1:]:
            own = [Bid(groups[name], f'{tag} names "{name}"') for name in tag.names if name in groups]
            self.contests.append(Contest(tags=(*own[:1], *self.contests[tag.farther].tags)))
        self.contest_of = annotations.nearest.copy()
        for group in groups.values():
            if group.match is not None:
                bid = Bid(group, f"{group.path}.match: {describe(group.match)}")
                self._change(selection.rows(group.match, group), _with_match, bid)
        for group in [group for group in groups.values() if group.exclude]:
            excluded = selection.excluded(group)
            has_bid = np.array([any(bid.group is group for bid in contest.bids) for contest in self.contests])
            selection.taken_back[group.name] = self._tree.under_any_name(excluded & has_bid[self.contest_of])
            self._change(excluded, _without_group, Bid(group, ""))

    def _change(self, rows: Mask, change: Callable[[Contest, Bid], Contest], bid: Bid) -> None:
        """Change the contests of these rows. Rows that shared one go on sharing one, so there are few."""
        old, new_of_row = np.unique(self.contest_of[rows], return_inverse=True)
        self.contest_of[rows] = len(self.contests) + new_of_row
        self.contests += [change(self.contests[index], bid) for index in old.tolist()]

    def _decide(self, contest: Contest) -> Bid:
        """Return the last match, or else the nearest tag. A group that says `keep_tags` is amended by the tags."""
        first = contest.matches[0] if contest.matches else self._nobody
        tags = [bid for bid in contest.kept_tags if bid.group is not first.group]
        if not tags or (contest.matches and not first.group.keep_tags):
            return (*contest.bids, first)[0]
        # A tag that names one of a recipe's own groups adds to that group, as its match does.
        joins_a_match = tags[0].group.match is not None and tags[0].group.keep_tags
        has_first = contest.matches or (first.group.keep_tags and not joins_a_match)
        layers = [first, *tags] if has_first else tags
        group = self._amend(tuple(bid.group for bid in layers), tags[0].group)
        reasons = [bid.reason for bid in layers if bid.group in group.origins and bid is not self._nobody]
        return Bid(group, ", and ".join(reasons))

    def _amend(self, layers: tuple[Group, ...], outer_tag: Group) -> Group:
        def steps_of(duration: Duration) -> int:
            return self._sizes.steps(duration, "", Problems())  # its timeline reports a size that is missing

        if layers not in self._amended:
            group = amend(self._settings, layers[0], layers[1:], steps_of, self._problems)
            if group.made_of:
                steps_with = outer_tag if outer_tag in group.made_of else group.made_of[0]
                group = self._amended.setdefault(group.made_of, replace(group, outer_tag=steps_with.name))
            self._amended[layers] = group
        return self._amended[layers]

    def _joined(self, rows: list[int]) -> Contest:
        """Return one contest for all names of a tied tensor."""
        contests = {row: self.contests[self.contest_of[row]] for row in rows}
        by_match, conflict = self._strongest({row: contest.matches for row, contest in contests.items()})
        if (*contests[by_match].matches, self._nobody)[0].group.keep_tags:
            by_tag, between_tags = self._strongest({row: contest.tags for row, contest in contests.items()})
            conflict = conflict or between_tags
        else:
            by_match, conflict = self._strongest({row: contest.bids for row, contest in contests.items()})
            by_tag = by_match
        if conflict:
            self.conflicts[rows[0]] = conflict
        return Contest(contests[by_match].matches, contests[by_tag].tags)

    def _strongest(self, bids: dict[int, tuple[Bid, ...]]) -> tuple[int, tuple[str, str] | None]:
        """Return the row whose first group beats each other's under a name that both bid for, or else a problem."""
        first: dict[Group, int] = {}  # for each group that wins under some name, that name's row
        for row, own in bids.items():
            if own and own[0].group.name != DEFAULT:
                first.setdefault(own[0].group, row)
        beats = {(own[0].group, other.group) for own in bids.values() for other in own[1:]}
        for group, row in first.items():
            if all((group, other) in beats and (other, group) not in beats for other in first.keys() - {group}):
                return row, None
        return (next(iter(first.values())), self._conflict(first)) if first else (next(iter(bids)), None)

    def _conflict(self, first: dict[Group, int]) -> tuple[str, str]:
        sides = [(group, self._tree.names[first[group]]) for group in self._settings.groups.values() if group in first]
        listed = " and ".join(f'"{name}" (in group {group.name})' for group, name in sides)
        remedy = " and ".join(f"{group.path}.exclude: {name}" for group, name in sides[1:])
        text = f"{listed} are one tied tensor, which can be in one group only. To keep it in {sides[0][0].name}, add"
        return sides[-1][0].path, f"{text} {remedy}"


def _with_match(contest: Contest, bid: Bid) -> Contest:
    return contest._replace(matches=(bid, *contest.matches))


def _without_group(contest: Contest, bid: Bid) -> Contest:
    return Contest(*(tuple(other for other in bids if other.group is not bid.group) for bids in contest))
