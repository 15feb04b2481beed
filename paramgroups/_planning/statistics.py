"""`frozen_stats`: which norm layers keep their running statistics."""

from __future__ import annotations

from collections.abc import Iterator

from .._config.settings import DEFAULT, Entry, Group, Settings
from .._errors import Problems, some
from .._grouping import Membership
from .._roles.roles import is_norm_class
from .._schedules.sizes import Sizes
from .._traverser import Mask, Tree


def layers_with_statistics(tree: Tree) -> list[int]:
    return [n for n in tree.nodes_of(is_norm_class) if getattr(tree.modules[n], "running_mean", None) is not None]


def select_layers(settings: Settings, tree: Tree, sizes: Sizes, problems: Problems) -> dict[Entry, list[int]]:
    """Return the nodes of the layers that each entry with `frozen_stats` selects."""
    if all(entry.frozen_stats is None for entry in (*settings.groups.values(), *settings.rules.values())):
        return {}
    layers = layers_with_statistics(tree)
    # Selectors see tensors, so a layer without parameters gets a stand-in for its weight.
    padded = tree.with_weights(
        {n: tree.modules[n].get_buffer("running_mean") for n in layers if not tree.own_indices(n)}
    )
    membership = Membership(settings, padded, sizes, problems)
    in_head = _before_the_head(layers, tree, membership) if "head" in membership.selection.roles_used else {}

    def selects(entry: Entry, indices: Mask, node: int) -> bool:
        return bool(
            indices[in_head[node] if node in in_head and isinstance(entry, Group) else padded.own_indices(node)].any()
        )

    return {
        entry: [node for node in layers if selects(entry, indices, node)]
        for entry, indices in membership.indices.items()
        if entry.frozen_stats is not None
    }


def _before_the_head(layers: list[int], tree: Tree, padded: Membership) -> dict[int, int]:
    """Return the head's first index for each layer without weights right before it that no group names.

    Such a layer has no pretrained statistics. It goes with the head, as in a linear probe.
    """
    head, default = padded.selection.roles.head, padded.selection.indices_of_group[DEFAULT]
    indices = {node: padded.selection.tree.own_indices(node).start for node in layers if not tree.own_indices(node)}
    return {node: index + 1 for node, index in indices.items() if default[index] and head[index + 1 : index + 2].any()}


def switches(selected: dict[Entry, list[int]], tree: Tree) -> dict[str, Entry]:
    """Map each layer's name to the entry that decides for it. Any true wins, under any of the layer's names."""
    ordered = sorted(selected, key=lambda entry: bool(entry.frozen_stats))
    deciding = {id(tree.modules[node]): entry for entry in ordered for node in selected[entry]}
    nodes = sorted({node for found in selected.values() for node in found})
    return {tree.prefixes[node][:-1]: deciding[id(tree.modules[node])] for node in nodes}


def notes_on_statistics(tree: Tree, trainable: Mask, decided: dict[str, Entry]) -> Iterator[str]:
    """Note frozen layers whose statistics still move. It is no warning, because many recipes want that."""
    if trainable.all():
        return
    moving = [
        name
        for node in layers_with_statistics(tree)
        if (name := tree.prefixes[node][:-1]) not in decided
        and getattr(tree.modules[node], "track_running_stats", False)
        and "train" not in vars(tree.modules[node])
        and not trainable[_around(tree, node)].any()
    ]
    if moving:
        yield (
            f"frozen norm layers still update their running statistics in training mode: {some(moving, 3)}. "
            "To keep those too, set frozen_stats to true in a group or rule that selects the layers."
        )


def _around(tree: Tree, node: int) -> slice:
    """Return a layer's indices, or those of the nearest module around it that has some."""
    while node and (indices := tree.indices(node)).start == indices.stop:
        node = tree.parent(node)
    return tree.indices(node)
