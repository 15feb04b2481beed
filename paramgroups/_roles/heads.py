"""The role `head`: seen in the example, declared, seen in our own pass, tagged, or else refused."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import Problems, some
from .._model.annotations import read_annotations
from .._model.tree import Mask, Observation, Tree
from .._model.wrappers import unwrap
from .._torch import CONVOLUTION, own_children
from .maps import TABLES, is_transposed, layer_weights, matrices, output_width
from .own_pass import holders_of, own_pass

HEAD_TAG = "head"
# The tensors that an earlier plan has found in a head that trains. If they are frozen now, that was on purpose.
_TRAINED_HEADS = WeakIdKeyDictionary()


class Head(NamedTuple):
    rows: Mask | None  # None if it is not known
    evidence: str  # or else why it is not


def find_head(tree: Tree) -> Head:
    if not matrices(tree).any():
        return Head(tree.nothing(), "the model has no layers")
    head = _seen(tree, tree.observation, "the example") if tree.observation else Head(None, "")
    if head.rows is None:
        head = _declared(tree) or head
    if head.rows is None and not tree.observation:
        seen = own_pass(tree, ~tree.nothing())
        head = Head(None, seen) if isinstance(seen, str) else _seen(tree, seen, "a pass on the meta device")
    if head.rows is None:
        head = _tagged(tree) or head
    if head.rows is not None:
        _TRAINED_HEADS.update({tree.tensors[row]: True for row in np.flatnonzero(head.rows & tree.requires_grad)})
    return head


def _seen(tree: Tree, seen: Observation, where: str) -> Head:
    if frozen := _frozen_behind_trained(tree, seen.head):
        return Head(None, f"{some(frozen, 3)} gives an output but is frozen, so it may be a constant behind the head")
    return Head(seen.head, f"it gives an output in {where}")


def _frozen_behind_trained(tree: Tree, head: Mask) -> list[str]:
    if tree.adapted or not tree.requires_grad.any():  # all was frozen at one stroke
        return []
    rows = np.flatnonzero(head & matrices(tree) & ~tree.requires_grad).tolist()
    rows = [row for row in rows if not tree.suffixes.get(row, "").startswith(":g")]  # as DINO fixes a magnitude
    return [tree.stored_names[row] for row in rows if tree.tensors[row] not in _TRAINED_HEADS]


def _declared(tree: Tree) -> Head | None:
    for node in holders_of(tree, ~tree.nothing()):
        for find, evidence in (
            (_outside_base_model, "it is the only layer outside base_model"),
            (_classifiers, "get_classifier() gives it"),
        ):
            if layers := find(tree, node):
                return Head(_rows_of(tree, layers), evidence)
        if layers := _last_in_sequence(tree, node):
            rows = _rows_of(tree, layers)
            return None if _frozen_behind_trained(tree, rows) else Head(rows, "it is the last layer of a Sequential")
    return None


def _outside_base_model(tree: Tree, node: int) -> list[int]:
    """Return the layer that a model of transformers has beside its body, if it has just one."""
    model: Any = tree.modules[node]
    body = getattr(model, "base_model_prefix", None)
    if body not in own_children(model) or matrices(tree)[tree.own_rows(node)].any():
        return []
    beside = [
        child for child in tree.children(node) if tree.component_name(child) in own_children(model).keys() - {body}
    ]
    layers = [layer for child in beside for layer in _layers_in(tree, child)]
    return layers if len(layers) == 1 and _is_linear(tree, layers[0]) else []


def _classifiers(tree: Tree, node: int) -> list[int]:
    """Return what timm's `get_classifier` gives, if each is one layer and no other layer has its width."""
    model: Any = tree.modules[node]
    if not hasattr(model, "pretrained_cfg") or not hasattr(
        type(model), "get_classifier"
    ):  # elsewhere it may mean anything
        return []
    given = model.get_classifier()
    given = [unwrap(own) for own in (given if isinstance(given, (list, tuple)) else [given]) if own is not None]
    found = [_layers_in(tree, inner) for inner, module in enumerate(tree.modules) if module in given]
    if not found or any(len(layers) != 1 or not _is_linear(tree, layers[0]) for layers in found):
        return []
    layers, weights = [layers[0] for layers in found], layer_weights(tree)
    is_theirs = _rows_of(tree, layers)
    theirs, others = (
        {output_width(tree, row) for row in np.flatnonzero(weights & own).tolist()} for own in (is_theirs, ~is_theirs)
    )
    return [] if theirs & others else layers


def _last_in_sequence(tree: Tree, node: int) -> list[int]:
    if type(tree.modules[node]).forward is not nn.Sequential.forward:
        return []
    last = [child for child in tree.children(node) if _layers_in(tree, child)][-1:]
    return last if not last or _is_linear(tree, last[0]) else _last_in_sequence(tree, last[0])


def _layers_in(tree: Tree, node: int) -> list[int]:
    """Return the modules in or below one that have a matrix. An adapter counts with its layer."""
    if node in tree.adapted:
        return [node]
    has_matrix = any(sum(size > 1 for size in tree.shapes[row]) > 1 for row in tree.own_rows(node))
    own = [node] if has_matrix or isinstance(tree.modules[node], (nn.Linear, CONVOLUTION, *TABLES)) else []
    return own + [layer for child in tree.children(node) for layer in _layers_in(tree, child)]


def _is_linear(tree: Tree, node: int) -> bool:
    return isinstance(module := tree.modules[node], (nn.Linear, CONVOLUTION)) or is_transposed(type(module))


def _rows_of(tree: Tree, layers: list[int]) -> Mask:
    rows = tree.nothing()
    for layer in layers:
        rows[tree.rows(layer) if layer in tree.adapted else tree.own_rows(layer)] = True
    return rows


def _tagged(tree: Tree) -> Head | None:
    annotations = read_annotations(tree, Problems())
    has_tag = [any(HEAD_TAG in tag.names for tag in annotations.chain(own)) for own in range(len(annotations.tags))]
    return Head(np.array(has_tag)[annotations.nearest], f'the tag "{HEAD_TAG}" covers it') if any(has_tag) else None
