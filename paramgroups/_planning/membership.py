"""Which rows each group and each rule has, and whether one has too few."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from .._config.selectors import tests_of
from .._config.settings import DEFAULT, Entry, Group, Rule, Settings
from .._errors import Problems, nearest
from .._model.annotations import read_annotations
from .._model.tree import Mask, Tree
from .._roles.maps import layer_weights
from .._schedules.sizes import Sizes
from .claims import Claims
from .selection import SPELT, Selection
from .tags import check_tags, named_by_annotations


class Membership:
    """The rows of each group and each rule.

    Attributes:
        rows: those that get an entry's settings. A tensor is in one of these groups, which may be an amended one.
        named: for the config's own entries, those that answer to its name. So `hidden/encoder` counts for both.
        ruled: those of each rule, by its name.
    """

    def __init__(
        self, settings: Settings, tree: Tree, sizes: Sizes, problems: Problems, excused: Collection[str] = ()
    ) -> None:
        self._settings, self._tree, self._problems = settings, tree, problems
        self.annotations = read_annotations(tree, problems)
        check_tags(settings, self.annotations, problems)
        self.selection = Selection(settings, tree, problems, excused)
        if settings.roles:
            self.selection.replace_roles()
        self.claims = Claims(settings, self.selection, self.annotations, sizes, problems)
        self.group_of = self.claims.group_of
        self.rows: dict[Entry, Mask] = {group: self.group_of == i for i, group in enumerate(self.claims.groups)}
        self.named: dict[Entry, Mask] = {group: self.rows[group] for group in settings.groups.values()}
        for group in self.claims.groups:
            for origin in group.made_of:
                self.named[origin] = self.named[origin] | self.rows[group]
        self.selection.rows_of_group = {group.name: rows for group, rows in self.named.items()}
        self.ruled = {name: self._reach(rule) for name, rule in settings.rules.items()}
        for by_entry in (self.rows, self.named):
            by_entry.update({settings.rules[name]: rows for name, rows in self.ruled.items()})

    def _reach(self, rule: Rule) -> Mask:
        """Return the rows that a rule applies to. They are the same for all names of a tensor."""
        tree, selection = self._tree, self.selection
        named: list[bool] = []
        for tag in self.annotations.tags:
            named.append((bool(tag.source) and rule.name in tag.names) or (tag.farther > 0 and named[tag.farther]))
        rows = selection.rows(rule.match, rule) | np.array(named)[self.annotations.nearest]
        if rule.match is None and not any(named):
            if rule.layer_decay:
                rows = ~tree.nothing()
            elif not rule.optional:
                text = f"has no match, and no annotation names it. {self._annotation_hint(rule.name)}Add a match."
                self._problems.add_if_strict(rule.path, text)
        rows = tree.under_any_name(rows)
        if rule.exclude:
            selection.taken_back[rule.name] = rows & selection.excluded(rule)
            rows = rows & ~selection.taken_back[rule.name]
        spelt = any(test.kind in SPELT for test in tests_of(rule.match))
        if (spelt or rule.layer_decay) and not rows.any() and not rule.optional and rule.name not in selection.reported:
            self._problems.warn(rule.path, "selects no parameter, so it does nothing. Loosen its match or exclude.")
        return rows

    def _annotation_hint(self, name: str) -> str:
        near = nearest(name, sorted(named_by_annotations(self.annotations) - {name}))
        source = next((tag.source for tag in self.annotations.tags if near in tag.names and tag.source), None)
        return f'{source} names "{near}": did you mean that? ' if near else ""

    @property
    def frozen(self) -> Mask:
        """The rows for which the config says `frozen: true`."""
        rows: Mask = np.logical_or.reduce([self._tree.nothing(), *(own for e, own in self.rows.items() if e.frozen)])
        return rows

    def check_groups(self, trainable: Mask) -> None:
        frozen = self.frozen
        for group in self._settings.groups.values():
            rows = self.named[group]
            if group.name in self.selection.reported:
                continue
            if not rows.any():
                if not group.optional and not self._yields_to_tags(group):
                    self._report_empty(group)
            elif not trainable[rows].any() and not frozen[rows].all() and self._is_meant_to_train(group, trainable):
                remedy = "Set frozen to false to train them, or to true if that is meant."
                self._problems.warn(group.path, f"all its parameters are frozen, so its settings do nothing. {remedy}")

    def _is_meant_to_train(self, group: Group, trainable: Mask) -> bool:
        if group.name != DEFAULT or group.written:
            return not group.optional
        # Its settings are the top level's. Those may be there for other groups, or for the adapters of a frozen base.
        source = self._settings.top.sources.get("lr")
        heirs = (other for other in self.claims.groups if other.sources.get("lr") == source)
        return bool(source) and not self._tree.adapted and not any(trainable[self.rows[heir]].any() for heir in heirs)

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
