"""What modules declare: `param_groups = {"backbone": "slow"}` tags all tensors of `self.backbone` as `slow`.

Each entry of such a mapping is a *tag*, and the key `self` tags the module itself. Tags nest as modules do.
`read_annotations` finds the nearest for each tensor. What the name `slow` means is up to the config, in `_grouping`.

A tensor is known by its index in a `Tree`, which `_traverser` explains.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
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
    """One entry of a module's `param_groups`. Repeated blocks share their tags."""

    outer: int  # the number of the tag that encloses this one, or 0
    names: tuple[str, ...]  # of groups and rules
    source: str  # such as `Detector.param_groups`. It is empty for a key of a mapping that stands for the model.
    key: str

    def __str__(self) -> str:
        return f'{self.source}["{self.key}"]' if self.source else f'the model\'s key "{self.key}"'


class Annotations(NamedTuple):
    tags: list[Tag]  # Number 0 means "no tag". A tag comes after the one that encloses it.
    nearest: Ints  # for each index, the number of its nearest tag

    def chain(self, number: int) -> Iterator[Tag]:
        """Yield a tag, and then each one that encloses it."""
        while number:
            yield self.tags[number]
            number = self.tags[number].outer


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
    attributes = vars(unwrap(module))
    # A new dict, as shallow copies of the module share the old one. Lists, as TorchScript can keep those.
    attributes[ANNOTATED] = {**attributes.get(ANNOTATED, {}), **{key: list(names) for key, names in entries.items()}}
    return module


def read_annotations(tree: Tree, problems: Problems) -> Annotations:
    """Return a model's tags, and the nearest one for each tensor.

    A tag on a parameter is nearer than one on its module, and that is nearer than one on a module around it. Of two
    tags on one thing, the nearer is the one that the inner module has written.
    """
    numbers = {Tag(0, (), "", ""): 0}
    nearest = np.zeros(len(tree) + 1, np.int64)  # the extra place is for tags that cover nothing
    # Outer tags are written first, so that the nearest one is left standing.
    for placed in sorted(_place_tags(tree, problems), key=_OUTERMOST_FIRST):
        tensors = slice(placed.target, placed.target + 1) if placed.is_on_tensor else tree.indices(placed.target)
        outer = nearest.item(tensors.start)  # so far all these tensors have one tag, which encloses this one
        tag = Tag(outer, placed.names, placed.source, placed.key)
        nearest[tensors] = numbers.setdefault(tag, len(numbers))  # a new tag gets the next number
    return Annotations(list(numbers), nearest[:-1])


class _Placed(NamedTuple):
    """A tag, with the module or the tensor that its key names."""

    is_on_tensor: bool
    target: int  # the tensor's index, or the module's node
    writer: int  # the node that has the `param_groups`
    ends_in_self: bool  # the key is such as `backbone.self`, which counts as nearer than `backbone`
    names: tuple[str, ...]
    source: str
    key: str


_OUTERMOST_FIRST = attrgetter("is_on_tensor", "target", "writer", "ends_in_self")


def _place_tags(tree: Tree, problems: Problems) -> Iterator[_Placed]:
    node_of: dict[str, int] = {}  # by the prefix of its names. A model without tags needs none of these caches.
    indices_of: dict[int, dict[str, list[int]]] = {}
    entries_of_class: dict[type, dict[str, tuple[str, tuple[str, ...]]]] = {}
    for node, module in tree.annotated:
        entries, prefix = _entries_of(module, node, entries_of_class, problems), tree.prefixes[node]
        if entries and not node_of:
            node_of = dict(zip(tree.prefixes, range(len(tree.prefixes))))
        for key, (source, names) in entries.items():
            is_declared = bool(source)  # else the model is a mapping, whose key "self" is a name like any other
            child = node if key == "self" and is_declared else node_of.get(f"{prefix}{key}.")
            if child is not None:
                yield _Placed(False, child, node, False, names, source, key)
            elif indices := _parameter_indices(tree, node_of, node, key, indices_of):
                yield from (_Placed(True, index, node, False, names, source, key) for index in indices)
            elif key.endswith(".self") and (child := node_of.get(prefix + key.removesuffix("self"))) is not None:
                yield _Placed(False, child, node, True, names, source, key)
            else:
                _report_unless_none(tree, node_of, node, source, key, problems)
                yield _Placed(True, len(tree), node, False, names, source, key)  # so that its names still get checked


def _entries_of(
    module: nn.Module, node: int, known: dict[type, Any], problems: Problems
) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return a module's own annotations as key -> (source, names). `known` caches those of a whole class."""
    cls, attributes = type(module), vars(module)
    if cls in known and "param_groups" not in attributes and ANNOTATED not in attributes:
        return known[cls]
    if isinstance(module, Container):
        return {} if node else {key: ("", (key,)) for key in (*own_parameters(module), *own_children(module))}
    name = class_of(module).__name__
    declared, added = None, attributes.get(ANNOTATED)
    if isinstance(module, torch.jit.ScriptModule):
        declared = getattr(module, "param_groups", getattr(class_of(module), "param_groups", None))
        added = added or getattr(module, ANNOTATED, None)
    elif "param_groups" in attributes or hasattr(cls, "param_groups"):
        try:
            # Not getattr: wrappers forward it, and Module.__getattr__ hides a property's own error.
            declared = object.__getattribute__(module, "param_groups")
        except AttributeError as error:
            problems.add(f"{name}.param_groups", f"reading it raised AttributeError: {error}. Correct the property.")
    if inspect.ismethod(declared):  # k-diffusion, for one, makes torch's groups in a method of this name
        declared = None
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


def _checked(mapping: object, source: str, problems: Problems) -> dict[str, tuple[str, ...]]:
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
    for segment in key.split("."):
        if (child := node_of.get(f"{tree.prefixes[node]}{segment}.")) is None:
            break
        node = child
    module = tree.modules[node]
    if not source or any(
        segment in slots and slots[segment] is None for slots in (own_children(module), own_parameters(module))
    ):
        return
    if getattr(module, segment, True) is not None:
        start = len(tree.prefixes[node])
        children = [tree.prefixes[child][start:-1] for child in tree.children(node)]
        children += [tree.names[index][start:] for index in tree.own_indices(node)]
        text = f'{class_of(module).__name__} has no module or parameter "{segment}".'
        problems.add_if_strict(f'{source}["{key}"]', f"{text} {suggest(segment, [*children, 'self'])}")
