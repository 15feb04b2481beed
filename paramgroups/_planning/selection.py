"""Evaluates selectors on a model."""

from __future__ import annotations

import numpy as np

from .._config.selectors import Selector, Test
from .._config.settings import Entry
from .._errors import Problems, nearest
from .._model.roles import Roles
from .._model.tree import Ints, Mask, Tree

# Kinds of test that spell something out, so that matching nothing is probably a typo.
SPELT = ("name", "regex", "type", "attr")


class Selection:
    def __init__(self, tree: Tree, problems: Problems) -> None:
        self.tree = tree
        self.roles = Roles(tree)
        self.problems = problems
        self.group_names: list[str] = []
        self.group_of: Ints | None = None  # known once the groups are settled, in time for the rules
        self.taken_back: dict[str, Mask] = {}  # by group or rule, for `why`
        self.reported: set[str] = set()  # entries with a test that matches nothing

    def rows(self, selector: Selector | None, entry: Entry) -> Mask:
        """The rows that `selector` selects. A tied tensor may be selected under only some of its names."""
        selected = self.tree.nothing()
        for entries in selector or ():
            mask = ~self.tree.nothing()
            for tests in entries:
                mask &= np.logical_or.reduce([self.tree.nothing(), *(self._checked(test, entry) for test in tests)])
            selected |= mask
        return selected

    def excluded(self, entry: Entry) -> Mask:
        return self.tree.under_any_name(self.rows(entry.exclude, entry))

    def _checked(self, test: Test, entry: Entry) -> Mask:
        mask = self._evaluate(test)
        if test.kind in SPELT and not entry.optional and not mask.any():
            self.reported.add(entry.name)
            remedy = f"Correct it, or set {entry.path}.optional to true."
            self.problems.add_if_strict(test.path, f"{test} matches no parameter. {self._hint(test)}{remedy}")
        return mask

    def _evaluate(self, test: Test) -> Mask:
        tree, value = self.tree, test.value
        if test.kind == "name":
            return self.roles.names.matching(value)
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
            assert self.group_of is not None
            return np.equal(self.group_of, self.group_names.index(value))
        if test.kind == "role":
            role: Mask = getattr(self.roles, value)
            return role
        return tree.mask(map(bool, map(value, tree.names, tree.tensors)))

    def _hint(self, test: Test) -> str:
        near = None
        if test.kind == "type":
            name = getattr(test.value, "__name__", test.value)
            near = nearest(name, {base.__name__ for cls in self.tree.nodes_by_class for base in cls.__mro__})
        elif test.kind == "name":
            near = nearest_glob(test.value, self.tree)
        return f'Did you mean "{near}"? ' if near and near != test.value else ""


def nearest_glob(glob: str, tree: Tree) -> str | None:
    """The name most like `glob`, or the `*.` form of the most similar ending."""
    wanted = glob.removeprefix("*.")
    size = wanted.count(".") + 1
    paths = [name.split(".") for name in (*tree.names[:5000], *tree.names[-5000:])]
    starts = {".".join(parts[:size]) for parts in paths}
    inner = {".".join(parts[index : index + size]) for parts in paths for index in range(1, len(parts))}
    near = nearest(wanted, sorted(starts | inner))
    return near if near is None or (near in starts and wanted == glob) else f"*.{near}"
