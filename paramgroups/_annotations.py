"""Reads `param_groups` annotations, and works out which of them lie over each tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from ._errors import Problems, suggest
from ._torch import own_children, own_parameters
from ._traverser import ANNOTATED, Container, Ints, Tree
from ._wrappers import class_of, unwrap

M = TypeVar("M", bound=nn.Module)


class Tag(NamedTuple):
    """One annotation, over one chain of farther ones. Repeated blocks share their tags."""

    outer: int  # the index of the next annotation outward; 0 for none
    names: tuple[str, ...]
    source: str  # `Detector.param_groups`; empty for a key of a mapping that is the model
    key: str

    def __str__(self) -> str:
        return f'{self.source}["{self.key}"]' if self.source else f'the model\'s key "{self.key}"'


class Annotations(NamedTuple):
    tags: list[Tag]  # the first is a blank, and every tag comes after its farther one
    nearest: Ints  # for each index, the index of its nearest tag

    def chain(self, index: int) -> Iterator[Tag]:
        while index:
            yield self.tags[index]
            index = self.tags[index].outer


def annotate(module: M, mapping: Mapping[str, str | Sequence[str]]) -> M:
    """Add `param_groups` entries to this one instance, leaving its class alone, and return it.

    Args:
        module: the module to tag, which may be another library's.
        mapping: from "self" or an attribute's name, to the name of a group or a rule, or to a list of names. An entry
            replaces an earlier one with the same key.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, annotate, learning_rates
    >>> model = annotate(torch.nn.Linear(2, 2), {"bias": "fast"})
    >>> learning_rates(OptimizerFactory(lr=0.1, groups={"fast": {"lr": 0.5}})(model)[0])
    {'default': 0.1, 'fast': 0.5}
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"annotate takes a module, not a {type(module).__name__}.")
    problems = Problems()
    entries = _checked(mapping, "annotate", problems)
    problems.raise_any()
    own = vars(unwrap(module))
    # A new dict, as shallow copies of the module share the old one. Lists, as TorchScript can keep those.
    own[ANNOTATED] = {**own.get(ANNOTATED, {}), **{key: list(names) for key, names in entries.items()}}
    return module


def read_annotations(tree: Tree, problems: Problems) -> Annotations:
    node_of: dict[str, int] = {}
    indices_of: dict[int, dict[str, list[int]]] = {}
    known: dict[type, dict[str, tuple[str, tuple[str, ...]]]] = {}
    placed = []  # (is for a parameter, target, source node, ends in .self, names, source, key)
    for node, module in tree.annotated:
        entries = _entries_of(module, node, known, problems)
        if entries and not node_of:
            node_of = dict(zip(tree.prefixes, range(len(tree.prefixes))))
        prefix = tree.prefixes[node]
        for key, (source, names) in entries.items():
            target = node if key == "self" and source else node_of.get(f"{prefix}{key}.")
            if target is not None:
                placed.append((False, target, node, False, names, source, key))
            elif indices := _parameter_indices(tree, node_of, node, key, indices_of):
                placed += [(True, index, node, False, names, source, key) for index in indices]
            elif key.endswith(".self") and (target := node_of.get(prefix + key[:-4])) is not None:
                placed.append((False, target, node, True, names, source, key))
            else:
                _report_unless_none(tree, node_of, node, source, key, problems)
                placed.append((True, len(tree), node, False, names, source, key))  # its names still get checked

    # Outermost first. So each slice is uniform when its turn comes, and what it held is the next annotation outward.
    placed.sort(key=lambda item: item[:4])
    positions: dict[tuple[Any, ...], int] = {(0, (), "", ""): 0}
    nearest = np.zeros(len(tree) + 1, np.int64)
    for is_parameter, target, _, _, names, source, key in placed:
        where = slice(target, target + 1) if is_parameter else tree.indices(target)
        nearest[where] = positions.setdefault((nearest.item(where.start), names, source, key), len(positions))
    return Annotations([Tag(*fields) for fields in positions], nearest[:-1])


def _entries_of(
    module: nn.Module, node: int, known: dict[type, Any], problems: Problems
) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return a module's own annotations as key -> (source, names). `known` caches those of a whole class."""
    cls, own = type(module), vars(module)
    if cls in known and "param_groups" not in own and ANNOTATED not in own:
        return known[cls]
    if isinstance(module, Container):
        return {} if node else {key: ("", (key,)) for key in (*own_parameters(module), *own_children(module))}
    name = class_of(module).__name__
    declared, added = None, own.get(ANNOTATED)
    if isinstance(module, torch.jit.ScriptModule):
        declared = getattr(module, "param_groups", getattr(class_of(module), "param_groups", None))
        added = added or getattr(module, ANNOTATED, None)
    elif "param_groups" in own or hasattr(cls, "param_groups"):
        try:
            # Not getattr: wrappers forward it, and Module.__getattr__ hides a property's own error.
            declared = object.__getattribute__(module, "param_groups")
        except AttributeError as error:
            problems.add(f"{name}.param_groups", f"reading it raised AttributeError: {error}. Correct the property.")
    entries = {}
    for source, mapping in ((f"{name}.param_groups", declared), (f"annotate({name})", added)):
        if mapping is not None:
            entries.update({key: (source, names) for key, names in _checked(mapping, source, problems).items()})
    if (
        declared is getattr(cls, "param_groups", None)
        and added is None
        and not isinstance(module, torch.jit.ScriptModule)
    ):
        known[cls] = entries
    return entries


def _checked(mapping: Any, source: str, problems: Problems) -> dict[str, tuple[str, ...]]:
    if not isinstance(mapping, Mapping):
        remedy = 'Make it a mapping such as {"self": "encoder"}, or a property that returns one.'
        problems.add_if_strict(source, f"is a {type(mapping).__name__}. {remedy}")
        return {}
    entries = {}
    for key, value in mapping.items():
        names = (value,) if isinstance(value, str) or not isinstance(value, Sequence) else tuple(value)
        if isinstance(key, str) and all(isinstance(name, str) for name in names):
            entries[key] = names
        else:
            problems.add(f"{source}[{key!r}]", f"found {value!r}. Map a name to a group or rule, or to a list of them.")
    return entries


def _parameter_indices(
    tree: Tree, node_of: dict[str, int], node: int, key: str, known: dict[int, dict[str, list[int]]]
) -> list[int]:
    """Return the indices of the parameter that a key names. `known` caches each module's indices by name."""
    name = tree.prefixes[node] + key
    owner = node_of.get(name[: name.rfind(".") + 1], node)
    if owner not in known:
        known[owner] = {}
        for index in tree.own_indices(owner):
            known[owner].setdefault(tree.names[index], []).append(index)
    return known[owner].get(name, [])


def _report_unless_none(
    tree: Tree, node_of: dict[str, int], node: int, source: str, key: str, problems: Problems
) -> None:
    """Report a key that names no module or parameter, unless its path runs into an attribute that is None."""
    for part in key.split("."):
        if (child := node_of.get(f"{tree.prefixes[node]}{part}.")) is None:
            break
        node = child
    module = tree.modules[node]
    if not source or any(
        part in held and held[part] is None for held in (own_children(module), own_parameters(module))
    ):
        return
    if getattr(module, part, True) is not None:
        start = len(tree.prefixes[node])
        children = [tree.prefixes[child][start:-1] for child in tree.children(node)]
        children += [tree.names[index][start:] for index in tree.own_indices(node)]
        text = f'{class_of(module).__name__} has no module or parameter "{part}". {suggest(part, [*children, "self"])}'
        problems.add_if_strict(f'{source}["{key}"]', text)
