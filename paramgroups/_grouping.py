"""Which one group each tensor is in, and which rules apply to it. Here a model's tags meet the config.

A tensor's group is the last one whose `match` selects it, or else that of its nearest tag which names a group, or else
`default`. So with `groups: {slow: {lr: 0.01}}`, what is tagged `slow` is in that group. `Claims._decide` has this rule.
A group's `exclude` takes it out of that choice. Any number of rules may apply to a tensor, by `match` or by a tag.

A group may say `keep_tags`, as a recipe's `hidden` does; none does by default. It then takes tagged tensors too, and
their tag's group *amends* its settings. That makes a further group, `hidden/slow`, whose `origins` are the two.
Any other group is its own only origin.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ._annotations import Annotations, read_annotations
from ._config.amending import amend
from ._config.selectors import selector_text, tests_of
from ._config.settings import DEFAULT, Entry, Group, Rule, Settings
from ._config.values import Duration
from ._errors import Problems, nearest_spelling, suggest
from ._roles.maps import layer_weights
from ._roles.roles import HEAD_TAG
from ._roles.selection import SPELT, Selection
from ._schedules.sizes import Sizes
from ._traverser import Ints, Mask, Tree


class Membership:
    """The tensors of each group and each rule, as masks. An *entry* is a group or a rule of the config.

    Attributes:
        masks: those that get an entry's settings. Where a tag has amended a group, as `encoder` may amend `hidden`,
            there is a further group here, `hidden/encoder`.
        named: those that answer to an entry's name. So the tensors of `hidden/encoder` count for both.
        ruled: those of each rule, by its name.
        group_of: for each tensor, the number of its group in `claims.groups`.
    """

    def __init__(
        self, settings: Settings, tree: Tree, sizes: Sizes, problems: Problems, excused: Collection[str] = ()
    ) -> None:
        """Work it all out. The entries named in `excused` may be empty."""
        self._settings, self._tree, self._problems = settings, tree, problems
        self.annotations = read_annotations(tree, problems)
        check_tags(settings, self.annotations, problems)
        self.selection = Selection(settings, tree, problems, excused)
        if settings.roles:
            self.selection.replace_roles()
        self.claims = Claims(settings, self.selection, self.annotations, sizes, problems)
        self.group_of = self.claims.group_of
        self.masks: dict[Entry, Mask] = {
            group: self.group_of == number for number, group in enumerate(self.claims.groups)
        }
        self.named: dict[Entry, Mask] = {group: self.masks[group] for group in settings.groups.values()}
        for group in self.claims.groups:
            for origin in group.made_of:  # empty, unless a tag has amended the group
                self.named[origin] = self.named[origin] | self.masks[group]
        # The rules come last, since their `match` may name a group.
        self.selection.mask_of_group = {group.name: mask for group, mask in self.named.items()}
        self.ruled = {name: self._tensors_of_rule(rule) for name, rule in settings.rules.items()}
        for by_entry in (self.masks, self.named):
            by_entry.update({settings.rules[name]: mask for name, mask in self.ruled.items()})

    def _tensors_of_rule(self, rule: Rule) -> Mask:
        """Return the tensors that a rule applies to, each under all its names."""
        tree, selection = self._tree, self.selection
        tag_names_it: list[bool] = []  # for each tag, whether it or one around it names the rule
        for tag in self.annotations.tags:
            is_inherited = tag.outer > 0 and tag_names_it[tag.outer]
            tag_names_it.append(is_inherited or (bool(tag.source) and rule.name in tag.names))
        by_tag = np.array(tag_names_it)[self.annotations.nearest]
        by_match = selection.mask(rule.match, rule)  # `*` crosses dots, so `*.bias` is a `bias` at any depth
        mask = by_match | by_tag
        if rule.match is None and not any(tag_names_it):
            if rule.layer_decay:
                mask = ~tree.nothing()
            elif not rule.optional:
                text = f"has no match, and no annotation names it. {self._annotation_hint(rule.name)}Add a match."
                self._problems.add_if_strict(rule.path, text)
        mask = tree.under_any_name(mask)
        if rule.exclude:
            selection.taken_back[rule.name] = mask & selection.excluded(rule)
            mask = mask & ~selection.taken_back[rule.name]
        spelt = any(test.kind in SPELT for test in tests_of(rule.match))
        if (spelt or rule.layer_decay) and not mask.any() and not rule.optional and rule.name not in selection.reported:
            self._problems.warn(rule.path, "selects no parameter, so it does nothing. Loosen its match or exclude.")
        return mask

    def _annotation_hint(self, name: str) -> str:
        near = nearest_spelling(name, sorted(named_by_annotations(self.annotations) - {name}))
        source = next((tag.source for tag in self.annotations.tags if near in tag.names and tag.source), None)
        return f'{source} names "{near}": did you mean that? ' if near else ""

    @property
    def frozen(self) -> Mask:
        """The tensors for which the config says `frozen: true`."""
        masks = [mask for entry, mask in self.masks.items() if entry.frozen]
        frozen: Mask = np.logical_or.reduce([self._tree.nothing(), *masks])
        return frozen

    def check_empty_groups(self, trainable: Mask) -> None:
        """Report each group that is empty, or in which nothing trains."""
        frozen = self.frozen
        for group in self._settings.groups.values():
            mask = self.named[group]
            if group.name in self.selection.reported:
                continue
            if not mask.any():
                if not group.optional and not self._yields_to_tags(group):
                    self._report_empty(group)
            elif not trainable[mask].any() and not frozen[mask].all() and self._is_meant_to_train(group, trainable):
                remedy = "Set frozen to false to train them, or to true if that is meant."
                self._problems.warn(group.path, f"all its parameters are frozen, so its settings do nothing. {remedy}")

    def _is_meant_to_train(self, group: Group, trainable: Mask) -> bool:
        if group.name != DEFAULT or group.written:
            return not group.optional
        # Its settings are the top level's. Those may be there for other groups, or for the adapters of a frozen base.
        source = self._settings.top.sources.get("lr")
        heirs = (other for other in self.claims.groups if other.sources.get("lr") == source)
        return bool(source) and not self._tree.adapted and not any(trainable[self.masks[heir]].any() for heir in heirs)

    def _yields_to_tags(self, group: Group) -> bool:
        """Return whether a group would have tensors but for tags that keep theirs to themselves."""
        contests = map(self.claims.contests.__getitem__, set(self.claims.contest_of.tolist()))
        takers = (contest.matches[0].group.name if contest.matches else DEFAULT for contest in contests)
        return bool(group.keep_tags) and group.name in takers

    def _report_empty(self, group: Group) -> None:
        roles = self.selection.roles
        for test in tests_of(group.match):
            # These are inferred, and a config that fits one model must build on the next.
            inferred = test.kind == "role" and test.value in ("head", "hidden", "expert")
            if (
                inferred
                and not getattr(roles, test.value).any()
                and (test.value != "head" or layer_weights(roles.tree).any())
            ):
                remedy = f"Name the tensors in roles.{test.value}, or set optional to true."
                self._problems.warn(group.path, f"is empty, as no tensor has the role {test.value}. {remedy}")
                return
        if group.name == DEFAULT:
            remedy = "Other groups claim them all. Remove it"
        elif group.match is not None or group.name in named_by_annotations(self.annotations):
            remedy = "A later match, a nearer annotation or its exclude may take them all. Correct its selection"
        else:
            remedy = f"{self._annotation_hint(group.name)}Give it a match, name it in an annotation"
        self._problems.add_if_strict(group.path, f"no parameter is in this group. {remedy}, or set optional to true.")


class Claim(NamedTuple):
    """The group that some tensors have ended in."""

    group_number: int  # among the plan's groups; 0 is `default`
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
    """Puts every tensor into a group. Each `match` and each tag bids for its tensors, and `_decide` picks the winner.

    Most tensors get the same bids as many others, so each set of bids, a *contest*, is decided once. Its result is a
    *claim*. With `backbone` and `neck` both tagged `slow`:

        tensor            contest_of  contests[...]             claim_of  claims[...]                      group_of
        head.weight       0           no bids                   0         group 0, `default`               0
        backbone.weight   1           `slow`, by the first tag  1         group 1, as the first tag says   1
        neck.weight       2           `slow`, by the second     2         group 1, as the second tag says  1

    Attributes:
        groups: those of the config, each followed by the forms of it that tags have amended.
        claims: each that occurs.
        claim_of: for each tensor, the number of its claim. It is the same under all its names.
        contests: each set of bids that occurs.
        contest_of: for each name of a tensor, the number of its contest.
        conflicts: by its first index, the problem of a tied tensor that two groups claim under different names.
    """

    def __init__(
        self, settings: Settings, selection: Selection, annotations: Annotations, sizes: Sizes, problems: Problems
    ) -> None:
        self._settings, self._tree, self._sizes, self._problems = settings, selection.tree, sizes, problems
        self._nobody = Bid(settings.groups[DEFAULT], "no match or annotation claims it")
        self._amended: dict[tuple[Group, ...], Group] = {}
        self.conflicts: dict[int, tuple[str, str]] = {}
        self._collect_bids(selection, annotations)

        claim_numbers: dict[Bid, int] = {}  # each winning bid is one claim

        def number_of_claim(contest: Contest) -> int:
            return claim_numbers.setdefault(self._decide(contest), len(claim_numbers))

        # Decide each contest that an untied tensor has. A tied one has a contest for each name, which are joined first.
        claim_of_contest = np.zeros(len(self.contests), np.int64)
        for number in np.flatnonzero(np.bincount(self.contest_of[self._tree.is_untied])).tolist():
            claim_of_contest[number] = number_of_claim(self.contests[number])
        self.claim_of = claim_of_contest[self.contest_of]
        for tied in self._tree.ties.values():
            self.claim_of[tied] = number_of_claim(self._joined(tied))

        place_in_config = {name: place for place, name in enumerate(settings.groups)}
        found = dict.fromkeys([*settings.groups.values(), *(bid.group for bid in claim_numbers)])
        self.groups = sorted(found, key=lambda group: [place_in_config[origin.name] for origin in group.origins])
        group_numbers = {group: number for number, group in enumerate(self.groups)}
        self.claims = [Claim(group_numbers[bid.group], bid.reason) for bid in claim_numbers]

    @property
    def group_of(self) -> Ints:
        """For each tensor, the number of its group in `groups`."""
        return np.array([claim.group_number for claim in self.claims], np.int64)[self.claim_of]

    def cut_out(self, trainable: Mask) -> tuple[CutOut, ...]:
        """Return where tensors that train would be stepped with another group, were it not for a `match`."""
        found = []
        for number, claim in dict(zip(self.contest_of[trainable].tolist(), self.claim_of[trainable].tolist())).items():
            contest, group = self.contests[number], self.groups[self.claims[claim].group_number]
            if contest.matches and group.steps_with == contest.matches[0].group.name:
                losers = [bid.group.name for bid in contest.bids if bid.group not in group.origins]
                found += [(group.steps_with, name) for name in losers[:1] if name != DEFAULT]
        return tuple(dict.fromkeys(found))

    def _collect_bids(self, selection: Selection, annotations: Annotations) -> None:
        """Begin with the bids of the tags, add those of each `match`, and take back those that an `exclude` names."""
        groups = self._settings.groups
        self.contests = [Contest()]  # at first, one for each tag
        for tag in annotations.tags[1:]:
            bids = [Bid(groups[name], f'{tag} names "{name}"') for name in tag.names if name in groups]
            # A tag that names a second group has been reported by `check_tags`.
            self.contests.append(Contest(tags=(*bids[:1], *self.contests[tag.outer].tags)))
        self.contest_of = annotations.nearest.copy()  # since so far each contest has its tag's number
        for group in groups.values():
            if group.match is not None:
                bid = Bid(group, f"{group.path}.match: {selector_text(group.match)}")
                self._change(selection.mask(group.match, group), _with_match, bid)
        for group in [group for group in groups.values() if group.exclude]:
            excluded = selection.excluded(group)
            has_bid = np.array([any(bid.group is group for bid in contest.bids) for contest in self.contests])
            selection.taken_back[group.name] = self._tree.under_any_name(excluded & has_bid[self.contest_of])
            self._change(excluded, _without_group, Bid(group, ""))

    def _change(self, mask: Mask, change: Callable[[Contest, Bid], Contest], bid: Bid) -> None:
        """Change the contests of some tensors. Those that shared one go on sharing one, so there are few."""
        old, place_among_new = np.unique(self.contest_of[mask], return_inverse=True)
        self.contest_of[mask] = len(self.contests) + place_among_new
        self.contests += [change(self.contests[number], bid) for number in old.tolist()]

    def _decide(self, contest: Contest) -> Bid:
        """Return the last match, or else the nearest tag, or else `default`. Only `keep_tags` changes that."""
        strongest = contest.bids[0] if contest.bids else self._nobody
        if not any(bid.group.keep_tags for bid in (*contest.bids, self._nobody)):
            return strongest
        outer = contest.matches[0] if contest.matches else self._nobody
        tags = [bid for bid in contest.kept_tags if bid.group is not outer.group]
        a_tag_keeps_tags = not contest.matches and len(tags) > 1
        return self._with_tags(outer, tags) if tags and (outer.group.keep_tags or a_tag_keeps_tags) else strongest

    def _with_tags(self, first: Bid, tags: list[Bid]) -> Bid:
        """Return the outermost group that says `keep_tags`, as the tags inside it amend it."""
        # A tag that names one of a recipe's own groups adds to that group, as its match does.
        joins_a_match = tags[0].group.match is not None and tags[0].group.keep_tags
        has_first = first is not self._nobody or (first.group.keep_tags and not joins_a_match)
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

    def _joined(self, indices: list[int]) -> Contest:
        """Return one contest for all names of a tied tensor."""
        contests = {index: self.contests[self.contest_of[index]] for index in indices}
        by_match, conflict = self._strongest({index: contest.matches for index, contest in contests.items()})
        if (*contests[by_match].matches, self._nobody)[0].group.keep_tags:
            by_tag, between_tags = self._strongest({index: contest.tags for index, contest in contests.items()})
            conflict = conflict or between_tags
        else:
            by_match, conflict = self._strongest({index: contest.bids for index, contest in contests.items()})
            by_tag = by_match
        if conflict:
            self.conflicts[indices[0]] = conflict
        return Contest(contests[by_match].matches, contests[by_tag].tags)

    def _strongest(self, bids: dict[int, tuple[Bid, ...]]) -> tuple[int, tuple[str, str] | None]:
        """Choose among the names of a tied tensor, each with its bids. Return the index of one, and any conflict.

        That name's group must beat each other name's group under some name for which both have bid.
        """
        first: dict[Group, int] = {}  # for each group that wins under some name, that name's index
        for index, ranking in bids.items():
            if ranking and ranking[0].group.name != DEFAULT:
                first.setdefault(ranking[0].group, index)
        beats = {(ranking[0].group, other.group) for ranking in bids.values() for other in ranking[1:]}
        for group, index in first.items():
            if all((group, other) in beats and (other, group) not in beats for other in first.keys() - {group}):
                return index, None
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


# Checks the names in a model's tags against the config.


# The K of `encoder_k` or of `encoderK`, or a digit. Names that differ in one of these are siblings, and no typos.
_COUNTER = re.compile(r"\d|(?<![A-Za-z])[a-z](?![a-z])|(?<![A-Z])[A-Z](?![A-Za-z])")


def named_by_annotations(annotations: Annotations) -> set[str]:
    return {name for tag in annotations.tags if tag.source for name in tag.names} - {DEFAULT}


def check_tags(settings: Settings, annotations: Annotations, problems: Problems) -> None:
    """Report each tag that names two groups, or names nothing in the config and may not be passed over."""
    known = dict.fromkeys([*settings.groups, *settings.rules, *sorted(settings.rules_off)])
    # A recipe's own groups have a match, and their names mean nothing to the model.
    for_tags = [name for name, group in settings.groups.items() if group.match is None]
    for_tags += [name for name, rule in settings.rules.items() if rule.match is None and not rule.layer_decay]
    for tag in annotations.tags:
        if len(groups := [name for name in dict.fromkeys(tag.names) if name in settings.groups]) > 1:
            problems.add(str(tag), f"names the groups {' and '.join(groups)}. A parameter is in one group: keep one.")
        for name in [name for name in tag.names if tag.source and name not in known and name != HEAD_TAG]:
            near = [other for other in for_tags if is_misspelling(name, other)] if settings.optional_tags else known
            if near:
                remedy = f"{suggest(name, near)} Or add groups.{name} to the config"
                remedy += "." if settings.optional_tags else ", or set optional_tags to true."
                problems.add_if_strict(str(tag), f'names "{name}", which is neither a group nor a rule. {remedy}')


def is_misspelling(name: str, other: str) -> bool:
    """Return whether two names differ only in case, in one letter, or in the order of two neighbouring letters."""
    start = _shared_length(name, other)
    end = _shared_length(name[start:][::-1], other[start:][::-1])
    first, second = (text[start : len(text) - end].lower() for text in (name, other))
    if any(_COUNTER.match(text, start) for text, middle in ((name, first), (other, second)) if middle):
        return False
    return max(len(first), len(second)) <= 1 or (len(first) == 2 and first == second[::-1])


def _shared_length(first: str, second: str) -> int:
    """Return how many letters at the start are the same, in any case."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first.lower(), second.lower())))
