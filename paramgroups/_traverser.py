"""One walk over a model, which gives a `Tree`: lists with an item for each tensor, and lists with one for each module.

For a model with two Linears, `backbone` and `head`, those are:

    index  names              node  prefixes     indices(node)
    0      backbone.weight    0     ""           0:4
    1      backbone.bias      1     "backbone."  0:2
    2      head.weight        2     "head."      2:4
    3      head.bias

An *index* stands for one name of a tensor, in the order of `named_parameters(remove_duplicate=False)`, so a tied tensor
has several. A *node* stands for one name of a module, parents first. All tensors below a node are one slice of indices,
and any other set of tensors is a `Mask`. Lists, and no object for each tensor, keep this as fast as torch's walk.
"""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from . import _wrappers as wrappers
from ._errors import config_error, some
from ._torch import (
    CHILDREN,
    PARAMETERS,
    PRE_HOOKS,
    fsdp1_parameters,
    fsdp1_shows_parameters,
    own_children,
    own_parameters,
    pre_hooks,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MAX_DEPTH = 200
MAX_REPEATS = 500_000  # further names of modules that are shared
ANNOTATED = "_paramgroups_annotations"  # where `annotate` keeps its entries

Model = nn.Module | Mapping[str, Any]
Mask = npt.NDArray[np.bool_]
Ints = npt.NDArray[np.int64]
_TABLES = (nn.Embedding, nn.EmbeddingBag)


class Tree:
    """A model's tensors and modules, with every wrapper taken away. Making one changes nothing in the model."""

    def __init__(self, model: Model) -> None:
        # By index. Selectors see `names`. Where several tensors have one name, `suffixes` tells them apart.
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.suffixes: dict[int, str] = {}
        # By node. A prefix is the node's name and a dot, and a module is free of its wrappers.
        self.prefixes: list[str] = []
        self.modules: list[nn.Module] = []
        self.starts: list[int] = []
        self.after: dict[int, int] = {}  # for a node with children, the next node that is not below it
        # The few nodes that need a second look.
        self.annotated: list[tuple[int, nn.Module]] = []  # may have tags, as may each wrapper around one
        self.sparse_tables: list[int] = []
        self.adapted: set[int] = set()  # by PEFT
        self.distributed: list[int] = []
        self.fsdp1: list[Any] = []
        # `_roles` keeps here what forward passes have shown: the user's example, and ours by the node that ran.
        self.observation: Observation | None = None
        self.own_passes: dict[int, Observation | str] = {}  # text says why the pass has failed

        self._bare: dict[type, bool] = {}  # what `is_bare` has said of each class
        self._walk(as_module(model))
        self.starts.append(len(self.names))
        self.ties = _find_ties(self.tensors)
        if isinstance(model, Mapping) and len(set(self.stored_names)) < len(self.names):
            raise config_error([("model", "two tensors get one name from the mapping's keys. Rename a key.")])

    def _walk(self, root: nn.Module) -> None:
        """Fill the lists. This runs for every module, so it reads torch's dicts directly where nothing is special."""
        names, tensors, prefixes, modules, starts = self.names, self.tensors, self.prefixes, self.modules, self.starts
        ordinary: set[type] = set()  # the classes that are no wrappers or embeddings, and have no tags
        above: dict[int, str] = {}  # the ancestors of the module that is being visited, by id
        check_at = MAX_REPEATS

        def visit(components: Mapping[str, Any], parent: str, dot: str) -> None:
            nonlocal check_at
            for component, module in components.items():
                if module is None:
                    continue
                prefix = f"{parent}{component}{dot}"
                prefixes.append(prefix)
                modules.append(module)
                starts.append(len(names))
                state = module.__dict__
                if type(module) in ordinary and not (state[PRE_HOOKS] or "param_groups" in state or ANNOTATED in state):
                    parameters, children = state[PARAMETERS], state[CHILDREN]
                else:
                    parameters, children = self._look_closer(module, ordinary)
                for name, tensor in parameters.items():
                    if tensor is not None:
                        names.append(prefix + name)
                        tensors.append(tensor)
                if children:
                    node, key = len(modules) - 1, id(modules[-1])
                    if key in above or len(above) >= MAX_DEPTH:
                        raise _too_deep(prefix, above.get(key))
                    if node > check_at:
                        check_at = self._check_repeats()
                    above[key] = prefix
                    visit(children, prefix, ".")
                    del above[key]
                    self.after[node] = len(modules)

        try:
            visit({"": root}, "", "")
        finally:
            visit = None  # type: ignore[assignment]  # it refers to itself, and would keep the tensors alive

    def _look_closer(self, module: nn.Module, ordinary: set[type]) -> tuple[Any, Any]:
        """Record what is special about the newest node, and give its parameters and children."""
        node, cls = len(self.modules) - 1, type(module)
        if cls not in self._bare:
            self._bare[cls] = cls is not wrappers.Copies and wrappers.is_bare(module)
            if self._bare[cls] and not hasattr(cls, "param_groups") and not issubclass(cls, _TABLES):
                ordinary.add(cls)
        if self._bare[cls] and not pre_hooks(module):
            self.annotated.append((node, module))
            parameters, children = own_parameters(module), own_children(module)
        else:
            parameters, children = {}, self._add_wrapped(module, node)  # which enters the tensors itself
        core = self.modules[node]
        if isinstance(core, _TABLES) and core.sparse:
            self.sparse_tables.append(node)
        return parameters, children

    def _add_wrapped(self, module: nn.Module, node: int) -> dict[str, Any]:
        """Enter a module and its wrappers as one node, with its tensors. Return its children."""
        # Mostly that is one module, without a suffix. PEFT's `modules_to_save` has several under one name.
        copies = module if isinstance(module, wrappers.Copies) else wrappers.Copies([(module, "")])
        unwrapped = wrappers.unwrapped(copies)
        self.modules[node] = wrappers.unwrap(copies[0][0])
        for layer in unwrapped.layers:
            self.annotated.append((node, layer))
            lineage = wrappers.lineage(type(layer))
            if lineage & wrappers.DISTRIBUTED:
                self.distributed.append(node)
            if wrappers.ADAPTED in lineage:
                self.adapted.add(node)
            if wrappers.FSDP1 in lineage:
                if not fsdp1_shows_parameters(layer):
                    text = "FSDP hides the parameters in one flat tensor. Wrap with use_orig_params=True."
                    raise config_error([("model", text)])
                self.fsdp1.append(layer)
        for (name, suffix), tensor in unwrapped.parameters.items():
            if suffix:
                self.suffixes[len(self.names)] = suffix
            self.names.append(self.prefixes[node] + name)
            self.tensors.append(tensor)
        return {name: copies.simplest() for name, copies in unwrapped.children.items()}

    def _check_repeats(self) -> int:
        """Raise if shared modules have too many names, which can grow exponentially. Return when to check again."""
        if len(self.modules) - len(set(map(id, self.modules))) > MAX_REPEATS:
            text = f"shared modules have more than {MAX_REPEATS:,} names. Register each of them in fewer places."
            raise config_error([("model", text)])
        return len(self.modules) + MAX_REPEATS // 4

    def with_weights(self, weights: dict[int, torch.Tensor]) -> Tree:
        """Return a copy in which these nodes, which have no indices, have one called `weight`."""
        other = copy.copy(self)
        for name, value in vars(Tree).items():
            if isinstance(value, cached_property):
                vars(other).pop(name, None)
        other.names, other.tensors, nodes = self.names.copy(), self.tensors.copy(), sorted(weights)
        for node in reversed(nodes):
            other.names.insert(self.starts[node], f"{self.prefixes[node]}weight")
            other.tensors.insert(self.starts[node], weights[node])
        other.starts = [start + bisect_left(nodes, node) for node, start in enumerate(self.starts)]
        other.suffixes = {index + bisect_left(nodes, self.owners[index]): text for index, text in self.suffixes.items()}
        other.ties = _find_ties(other.tensors)
        other.observation = self.observation and self.observation.for_names(other.stored_names)
        return other

    def __len__(self) -> int:
        return len(self.names)

    def indices(self, node: int) -> slice:
        """Return the indices of a node and of all below it."""
        return slice(self.starts[node], self.starts[self.after.get(node, node + 1)])

    def own_indices(self, node: int) -> range:
        return range(self.starts[node], self.starts[node + 1])

    def children(self, node: int) -> Iterator[int]:
        child, end = node + 1, self.after.get(node, 0)
        while child < end:
            yield child
            child = self.after.get(child, child + 1)

    def parent(self, node: int) -> int:
        """Return a node's parent. The root is its own."""
        return next((other for other in range(node - 1, -1, -1) if self.after.get(other, 0) > node), 0)

    def component_name(self, node: int, *, numbers: bool = True) -> str:
        """Return the last part of a node's name. Without `numbers`, return the last that is no index."""
        segments = self.prefixes[node].split(".")[:-1]
        return next((segment for segment in reversed(segments) if numbers or not segment.isdecimal()), "")

    def component(self, node: int) -> Component:
        return Component(self.component_name(node), self.indices(node), node)

    def components(self, node: int) -> list[Component]:
        """Return a module's own tensors and those of its children that hold tensors, in model order."""
        start = len(self.prefixes[node])
        tensors = [
            Component(self.names[index][start:], slice(index, index + 1), None) for index in self.own_indices(node)
        ]
        children = [
            Component(self.prefixes[child][start:-1], self.indices(child), child) for child in self.children(node)
        ]
        return tensors + [child for child in children if child.indices.start < child.indices.stop]

    def path(self, component: Component) -> str:
        return self.names[component.indices.start] if component.node is None else self.prefixes[component.node][:-1]

    def nodes_of(self, test: Callable[[type], bool]) -> list[int]:
        """Return the nodes whose class passes the test, in model order."""
        return sorted(node for cls, nodes in self.nodes_by_class.items() if test(cls) for node in nodes)

    def indices_by_id(self) -> dict[int, int]:
        """Map each tensor's id to its first index."""
        return dict(zip(map(id, self.tensors), self.first_indices.tolist()))

    def names_by_id(self) -> dict[int, str]:
        return {key: self.stored_names[index] for key, index in self.indices_by_id().items()}

    @property
    def model_name(self) -> str:
        return "model" if isinstance(self.modules[0], Container) else type(self.modules[0]).__name__

    def nothing(self) -> Mask:
        """Return a new mask without any tensor."""
        return np.zeros(len(self), bool)

    def mask(self, flags: Iterable[object]) -> Mask:
        return np.fromiter(flags, bool, len(self))

    def under_any_name(self, mask: Mask) -> Mask:
        """Return `mask`, with all the indices of a tied tensor set where one is."""
        if not self.ties:
            return mask
        hit = self.nothing()
        hit[self.first_indices[mask]] = True
        return hit[self.first_indices]

    @cached_property
    def first_indices(self) -> Ints:
        """For each index, the first index of its tensor."""
        first = np.arange(len(self))
        for index, indices in self.ties.items():
            first[indices] = index
        return first

    @cached_property
    def is_first(self) -> Mask:
        """Each tensor once: a tied one under its first name."""
        return self.first_indices == np.arange(len(self))

    @property
    def is_untied(self) -> Mask:
        """The tensors that have just one name."""
        untied = ~self.nothing()
        for indices in self.ties.values():
            untied[indices] = False
        return untied

    @cached_property
    def stored_names(self) -> list[str]:
        """The names with their suffixes, such as `conv.weight:g`. Checkpoints go by these, as no two are equal."""
        names = self.names.copy()
        for index, suffix in self.suffixes.items():
            names[index] += suffix
        return names

    @cached_property
    def requires_grad(self) -> Mask:
        return self.mask(map(attrgetter("requires_grad"), self.tensors))

    @cached_property
    def _fsdp1_parameters(self) -> dict[int, tuple[torch.Size, Any]]:
        """FSDP1 makes every tensor look flat. By id: the real shape, and the processes that share the tensor."""
        return {id(tensor): (shape, group) for layer in self.fsdp1 for tensor, shape, group in fsdp1_parameters(layer)}

    def shard_group(self, index: int) -> ProcessGroup | None:
        """Return the process group over which FSDP1 has spread an index's tensor, if it has."""
        return self._fsdp1_parameters.get(id(self.tensors[index]), (None, None))[1]

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the whole, unsharded tensors."""
        try:
            # Equal shapes are one object. A new one for each tensor would set off the garbage collector.
            known: dict[Any, Any] = {}
            shapes = [known.setdefault(shape, shape) for shape in map(attrgetter("shape"), self.tensors)]
        except RuntimeError:
            lazy = [name for name, tensor in zip(self.names, self.tensors) if nn.parameter.is_lazy(tensor)]
            text = f"lazy parameters have no shape yet: {some(lazy)}. Run one forward pass first."
            raise config_error([("model", text)]) from None
        if (0,) in known:  # ZeRO-3 leaves each tensor empty
            shapes = [getattr(tensor, "ds_shape", shape) for tensor, shape in zip(self.tensors, shapes)]
        if flat := self._fsdp1_parameters:
            shapes = [flat.get(id(tensor), (shape,))[0] for tensor, shape in zip(self.tensors, shapes)]
        return shapes

    @cached_property
    def ndims(self) -> Ints:
        return np.fromiter(map(len, self.shapes), np.int64, len(self))

    @cached_property
    def owners(self) -> Ints:
        """For each index, the node that holds it."""
        return np.repeat(np.arange(len(self.modules)), np.diff(self.starts))

    @cached_property
    def nodes_by_class(self) -> dict[type, list[int]]:
        nodes: dict[type, list[int]] = {cls: [] for cls in set(map(type, self.modules))}
        for node, cls in enumerate(map(type, self.modules)):
            nodes[cls].append(node)
        for cls in [cls for cls in nodes if issubclass(cls, torch.jit.ScriptModule)]:
            for node in nodes.pop(cls):
                nodes.setdefault(wrappers.class_of(self.modules[node]), []).append(node)
        return nodes


class Component(NamedTuple):
    """A module's child, or one of its own tensors."""

    name: str
    indices: slice
    node: int | None  # None for a tensor

    def __hash__(self) -> int:
        return hash((self.indices.start, self.node))


class Observation(NamedTuple):
    """What one forward pass has shown."""

    names: list[str]  # the stored name of each index
    reached: Mask  # the tensors that count in its outputs
    weights: Mask  # of linear maps
    head: Mask
    attending: Mask  # the weights whose results are multiplied with each other
    # By the first index of each tensor, in the order of use: the bits of the tensors that it depends on, and its own.
    upstream: dict[int, int]
    feeders: dict[int, int] | None = None  # by the index of each weight, the weights whose results it gets directly

    def for_names(self, names: list[str]) -> Observation:
        """Return the same for a model that has changed since. The pass has not reached a tensor with a new name."""
        if names == self.names:
            return self
        index_of = dict(zip(self.names, range(len(self.names))))
        old_indices = np.array([index_of.get(name, -1) for name in names], np.int64)
        new_index = dict(zip(old_indices.tolist(), range(len(names))))

        def moved(mask: npt.ArrayLike) -> Mask:
            found: Mask = np.asarray(mask, bool)[old_indices] & (old_indices >= 0)
            return found

        def moved_bits(bits: int) -> int:
            packed = np.frombuffer(bits.to_bytes(len(self.names) // 8 + 1, "little"), np.uint8)
            mask = moved(np.unpackbits(packed, bitorder="little"))
            return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")

        reached, weights, head, attending = map(moved, (self.reached, self.weights, self.head, self.attending))
        upstream, feeders = (
            {new_index[index]: moved_bits(bits) for index, bits in by_index.items() if index in new_index}
            for by_index in (self.upstream, self.feeders or {})
        )
        return Observation(names, reached, weights, head, attending, upstream, feeders)


def _too_deep(prefix: str, ancestor: str | None) -> Exception:
    if ancestor is not None:
        text = (
            f'is a cycle: "{prefix[:-1]}" is its own ancestor "{ancestor[:-1] or "(the model)"}". '
            "Keep the reference out of torch's sight, in a list or a weakref."
        )
    else:
        text = f'is nested to a depth of more than {MAX_DEPTH}, at "{prefix[:60]}...". Use a flat ModuleList.'
    return config_error([("model", text)])


def _find_ties(tensors: list[torch.Tensor]) -> dict[int, list[int]]:
    """Map the first index of each tensor with several names to all its indices."""
    # By id, because every tensor on the meta device has the same data pointer.
    ids = np.fromiter(map(id, tensors), np.uint64, len(tensors))
    ordered = np.sort(ids)
    indices: dict[int, list[int]] = {}
    for index in np.flatnonzero(np.isin(ids, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
        indices.setdefault(id(tensors[index]), []).append(index)
    return {tied[0]: tied for tied in indices.values()}


# Lets a mapping of modules, parameters and lists stand where a module does.


_MAX_DEPTH = 32


class Container(nn.Module):
    """Holds a mapping's or a list's items without torch's rules for names: a key may be `train`, or have dots."""

    def __init__(self, items: Mapping[Any, Any], path: str, depth: int) -> None:
        super().__init__()
        for key, item in items.items():
            where = f"{path}[{key!r}]"
            if isinstance(item, torch.Tensor):
                if not item.is_leaf:
                    raise config_error([(where, "is computed from other tensors. Pass the parameter itself.")])
                own_parameters(self)[str(key)] = item
            elif item is None or isinstance(item, nn.Module):
                own_children(self)[str(key)] = item
            elif isinstance(item, (Mapping, list, tuple)) and depth < _MAX_DEPTH:
                inner = item if isinstance(item, Mapping) else dict(enumerate(item))
                own_children(self)[str(key)] = Container(inner, where, depth + 1)
            else:
                text = f"found a {type(item).__name__}. Pass a module, a parameter or a list of parameters."
                raise config_error([(where, text)])


def as_module(model: Model) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, Mapping):
        return Container(model, "model", 0)
    text = f"found a {type(model).__name__}. Pass the module itself, or a mapping of names to modules or parameters."
    raise config_error([("model", text)])
