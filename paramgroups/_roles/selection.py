"""Evaluates selectors on a model."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

import numpy as np

from .._config.selectors import BLOCK_COUNTS, Selector, Test
from .._config.settings import Entry, Settings
from .._errors import ConfigError, Problems, config_error, nearest_spelling
from .._traverser import Mask, Tree
from .blocks import find_blocks
from .depth import Inference
from .globs import Names, nearest_glob
from .roles import Roles
from .scaling import Fans, find_fans, has_base_shapes
from .stacks import counted, listed, stacks_among

# Kinds of test that spell something out, so that matching nothing is probably a typo.
SPELT = ("name", "regex", "type", "attr")


class Selection:
    def __init__(self, settings: Settings, tree: Tree, problems: Problems, excused: Collection[str] = ()) -> None:
        """Prepare to select from a tree. The entries named in `excused` may match nothing, as if they were optional."""
        self.tree = tree
        self._may_unfreeze = any(
            entry.frozen is False for entry in (*settings.groups.values(), *settings.rules.values())
        )
        self.roles = Roles(tree, may_unfreeze=self._may_unfreeze)
        self.problems = problems
        self.mask_of_group: dict[str, Mask] = {}  # known once the groups are settled, in time for the rules
        self.taken_back: dict[str, Mask] = {}  # by group or rule, for `why`
        self.reported: set[str] = set(excused)  # entries whose emptiness needs no further word
        self.roles_used: set[str] = set()
        self.inferences: list[Inference] = []
        self._settings, self._excused = settings, excused

    @cached_property
    def fans(self) -> Fans:
        return find_fans(self._settings, self.tree, self.problems)

    @property
    def fans_if_used(self) -> Fans | None:
        return self.fans if "fans" in vars(self) else None

    def replace_roles(self) -> None:
        """Apply the key `roles`. Inside it a role is the inferred one, so that `[{role: head}, extra]` adds to it."""
        given = {role: self.mask(selector, None) for role, selector in self._settings.roles}
        self.roles, self.roles_used = Roles(self.tree, given, may_unfreeze=self._may_unfreeze), set()

    def mask(self, selector: Selector | None, entry: Entry | None) -> Mask:
        """Return the indices that `selector` selects. A tied tensor may be selected under only some of its names."""
        selected = self.tree.nothing()
        for entries in selector or ():
            counts = [tests[0] for tests in entries if tests and tests[0].kind in BLOCK_COUNTS]
            mask = ~self.tree.nothing()
            for tests in sorted(entries, key=lambda tests: bool(tests) and tests[0].kind == "grows"):
                if tests and tests[0].kind == "grows":  # last, as only what the others select needs a base shape
                    has_base_shapes(self.fans, self.tree, mask & self.tree.requires_grad, tests[0].path, self.problems)
                    mask &= np.isin(self.fans.growth(), [test.value for test in tests])
                elif not (tests and tests[0] in counts):
                    mask &= np.logical_or.reduce([self.tree.nothing(), *(self._checked(t, entry) for t in tests)])
            selected |= np.logical_and.reduce([mask, *(self._blocks(test, mask, entry) for test in counts)])
        return selected

    def excluded(self, entry: Entry) -> Mask:
        return self.tree.under_any_name(self.mask(entry.exclude, entry))

    def _checked(self, test: Test, entry: Entry | None) -> Mask:
        mask = self._evaluate(test)
        may_be_empty = entry and (entry.optional or entry.name in self._excused)
        if test.kind in SPELT and not may_be_empty and not mask.any():
            remedy = f"Correct it, or set {entry.path}.optional to true." if entry else "Correct it."
            self.reported.update([entry.name] if entry else [])
            self.problems.add_if_strict(test.path, f"{test} matches no parameter. {self._hint(test)}{remedy}")
        return mask

    def _blocks(self, test: Test, among: Mask, entry: Entry | None) -> Mask:
        """Return the indices of the first or last blocks among some indices."""
        tree, seen = self.tree, self.roles.seen(among) if test.value else ""
        stacks = stacks_among(tree, self.roles.stacks, among)
        if isinstance(seen, str):
            blocks = [[node] for node in counted(tree, stacks[0].blocks, among)] if len(stacks) == 1 else []
        else:
            found = find_blocks(tree, seen, among, ~tree.nothing())
            chain = [] if isinstance(found, str) or len({block.height for block in found}) < len(found) else found
            blocks = [block.nodes for block in chain]
        if 0 < test.value <= len(blocks):
            chosen = blocks[: test.value] if test.kind == "first_blocks" else blocks[-test.value :]
            mask = self.roles.below([node for block in chosen for node in block])
            evidence = f"there are {len(blocks)}, {'as declared' if isinstance(seen, str) else 'as they run'}"
            self.inferences.append(Inference(str(test), np.flatnonzero(mask & among), evidence, "a name in its place"))
            return mask
        self.reported.update([entry.name] if entry else [])
        if blocks and test.value:
            self.problems.add(test.path, f"is {test.value}, but there are {len(blocks)} blocks. Lower it.")
        elif len(stacks) > 1 and test.value:
            text = f"there are {len(stacks)} stacks of blocks: {listed(stacks)}. Choose one by a name beside this key."
            self.problems.add(test.path, text)
        elif among.any() and test.value and not (entry and entry.optional):
            self.problems.add(test.path, "no stack of repeated blocks was found. Select the blocks by name.")
        return tree.nothing()

    def _evaluate(self, test: Test) -> Mask:
        tree, value = self.tree, test.value
        if test.kind == "name":  # a colon picks one of several tensors under one name, as a weight norm has
            return (Names(tree.stored_names) if ":" in value else self.roles.names).matching(value)
        if test.kind == "regex":
            return tree.mask(map(bool, map(value.search, tree.names)))
        if test.kind == "type" and isinstance(value, str):
            return self.roles.of_type(lambda cls: any(base.__name__ == value for base in cls.__mro__))
        if test.kind == "type":
            return self.roles.of_type(lambda cls: issubclass(cls, value))
        if test.kind == "ndim":
            return np.equal(tree.ndims, value)
        if test.kind == "attr":
            return self.roles.with_attribute(value)
        if test.kind == "group":
            return self.mask_of_group[value]
        if test.kind == "role":
            self.roles_used.add(value)
            try:
                role: Mask = getattr(self.roles, value)
            except ConfigError as error:  # without the role, all further problems would be false ones
                self.problems.errors += error.problems
                raise config_error(self.problems.errors) from None
            return role
        return tree.mask(map(bool, map(value, tree.names, tree.tensors)))

    def _hint(self, test: Test) -> str:
        near = None
        if test.kind == "type":
            name = getattr(test.value, "__name__", test.value)
            near = nearest_spelling(name, {base.__name__ for cls in self.tree.nodes_by_class for base in cls.__mro__})
        elif test.kind == "name":
            near = nearest_glob(test.value, self.tree.names)
        return f'Did you mean "{near}"? ' if near and near != test.value else ""
