"""`lint`: the mistakes that hand-written groups tend to have."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._classes.traits import traits_of
from .._model.tree import Mask, Model, Tree
from .._planning.rounding import HALVES, has_own_remedy
from .._report.audit import Finding, audit_tree
from .._roles.example import Example, observed
from .._roles.roles import Roles
from .._runtime.lr_scale import includes_scale
from .._torch import incoming_gradient_hooks
from .._wrappers import Optimizers, optimizers_in
from .held import Held
from .reading import Reading, read_optimizers

# The updates of these are about as large as the rate, whatever the size of the gradient.
_BY_LR = re.compile(r"Adam(?!ax)|RMSprop|Lion|Muon|SOAP", re.IGNORECASE)
_TYPICAL_WEIGHT = 0.02  # the size at which most weights start
_SAMPLE = 65_536  # of a large tensor's elements
# Other libraries' words for torch's keys.
_SYNONYMS = {"learning_rate": "lr", "rate": "lr", "wd": "weight_decay", "decay": "weight_decay", "epsilon": "eps"}
# Keys that training loops read, and that are near an option's name on purpose.
_DELIBERATE = re.compile(r"^(initial|base|max|min|peak|use|apply|is|no)_|_(scale|mult|multiplier|factor|start|end)$")
# A network that follows another by averaging. A Transformer's `target_embedding` is none.
_FOLLOWER = re.compile(r"(?:^|[._])(?:targets?|targ|ema|teacher|momentum)(?!_?(?:emb|tok|vocab))[._\d]", re.IGNORECASE)
_OTHER_UPDATE = re.compile(r"adam|sgd|lion|sign|rmsprop", re.IGNORECASE)


def lint(model: Model, optimizer: Optimizers, *, example: Example | None = None) -> list[Finding]:
    """List likely mistakes in any optimizer's groups, each with a `kind`, a `name` and a `message` with the remedy.

    The kinds are `audit`'s, and `decayed`, `declared`, `misspelt`, `lr_scale`, `muon`, `masked` and `rounding`.
    The list is empty for a sound optimizer.

    Args:
        model: the model that the optimizer trains.
        optimizer: any torch optimizer, or a list of them. Call it once the scheduler exists. It is left as it is.
        example: a function that runs one forward pass and returns its outputs. It shows which layers are heads.

    >>> import torch
    >>> from paramgroups import lint
    >>> model = torch.nn.Linear(2, 2)
    >>> print(*lint(model, torch.optim.AdamW([{"params": model.parameters(), "weight_decy": 0}])))
    param_groups[0] has the key "weight_decy", which AdamW does not read. Rename it to "weight_decay".
    """
    return findings(read_optimizers(observed(Tree(model), example), optimizer), optimizer)


def findings(reading: Reading, optimizer: Any) -> list[Finding]:
    tree, roles = reading.tree, Roles(reading.tree)
    trained, decayed = tree.nothing(), tree.nothing()
    for row, holders in reading.holders.items():
        trained[row], decayed[row] = True, any(held.settings.weight_decay for held in holders)
    declared = tree.under_any_name(roles.declared_no_decay) & decayed
    text = "is decayed, but the model declares it free of decay. Put it in a group with weight_decay=0."
    return [
        *_without_target_networks(reading, audit_tree(tree, optimizer)),
        *_decayed_unlike_others(roles, trained & ~decayed, decayed & ~declared, decayed),
        *(Finding("declared", name, f"{name} {text}") for name in _names(tree, declared)),
        *_misspelt(reading),
        *(finding for inner in optimizers_in(optimizer) for finding in _unapplied_scale(reading, inner)),
        *_on_muon(reading, roles),
        *_masked(reading, roles),
        *_rounded_away(reading),
    ]


def _without_target_networks(reading: Reading, found: list[Finding]) -> list[Finding]:
    """Leave out the tensors of a network that follows a trained one by averaging. No optimizer should have them."""
    tree = reading.tree
    kinds = {name: (name.rpartition(".")[2], tuple(shape)) for name, shape in zip(tree.stored_names, tree.shapes)}
    trained = {kinds[tree.stored_names[row]] for row in reading.holders}
    followers = {name for name, kind in kinds.items() if kind in trained and _FOLLOWER.search(name)}
    return [finding for finding in found if finding.kind != "missing" or finding.name not in followers]


def _names(tree: Tree, rows: Mask) -> list[str]:
    return [tree.stored_names[row] for row in np.flatnonzero(rows).tolist()]


def _decayed_unlike_others(roles: Roles, spared: Mask, suspects: Mask, decayed: Mask) -> Iterator[Finding]:
    tree, matrices = roles.tree, (spared | decayed) & (roles.tree.ndims >= 2) & ~roles.norm

    def is_singled_out(row: int) -> bool:
        """Return whether the nearest module with matrices decays them, so that sparing this tensor was a choice."""
        node = int(tree.owners[row])
        while node and not matrices[tree.rows(node)].any():
            node = tree.parent(node)
        return bool((matrices & decayed)[tree.rows(node)].any())

    kinds = {
        "norm weight": roles.norm & ~roles.bias,
        "norm bias": roles.norm & roles.bias,
        "bias": roles.bias & ~roles.norm,
    }
    for kind, rows in kinds.items():
        if (rows & suspects).any():
            example = next(filter(is_singled_out, np.flatnonzero(rows & spared).tolist()), None)
            if example is not None:
                for name in _names(tree, rows & suspects):
                    text = f"{name} is decayed, but another {kind}, {tree.stored_names[example or 0]}, is not."
                    yield Finding(
                        "decayed", name, f"{text} Spare them by their type and not by name, as role: no_decay does."
                    )


def _misspelt(reading: Reading) -> Iterator[Finding]:
    for held in reading.groups:
        read = ["lr", "weight_decay", *held.options]
        for key in (key for key in held.unread if isinstance(key, str) and not _DELIBERATE.search(key)):
            word = key.lower().replace("-", "_")
            near = [_SYNONYMS[word]] if word in _SYNONYMS else difflib.get_close_matches(word, read, 1, 0.75)
            if near and near[0] in read:
                text = f'{held.settings.path} has the key "{key}", which {held.classes[0].__name__} does not read.'
                yield Finding("misspelt", held.name, f'{text} Rename it to "{near[0]}".')


def _unapplied_scale(reading: Reading, optimizer: Any) -> Iterator[Finding]:
    groups = optimizer.param_groups
    unscaled = groups[0].get("initial_lr", getattr(optimizer, "defaults", {}).get("lr")) if groups else None
    if includes_scale([group.get("lr") for group in groups], groups, unscaled):
        return
    own = set(map(id, groups))
    for held in reading.groups:
        is_read = "lr_scale" in held.options
        if id(held.group) in own and held.group.get("lr_scale", 1) != 1 and held.rows and not is_read:
            text = (
                f"{held.settings.path} has the lr_scale {float(held.group['lr_scale']):.4g}, which nothing has applied."
            )
            yield Finding("lr_scale", held.name, f"{text} Only timm's schedulers read that key: multiply the lr by it.")


def _on_muon(reading: Reading, roles: Roles) -> Iterator[Finding]:
    tree = reading.tree
    for held in reading.groups:
        if not _is_under_muon(held):
            continue
        known_head = tree.nothing() if roles.found_head.rows is None else roles.head
        embedding, head = tree.under_any_name(roles.embedding), tree.under_any_name(known_head)
        for row in (row for row in held.rows if (embedding | head)[row] and tree.ndims[row] > 1):
            what = "is an embedding table" if embedding[row] else "is the model's head"
            name = tree.stored_names[row]
            yield Finding("muon", name, f"{name} {what}, and Muon is for hidden matrices. Train it with AdamW.")


def _is_under_muon(held: Held) -> bool:
    """Return whether Muon updates this group. A class with two kinds of update tells by a flag or a word."""
    options = {**held.unread, **held.options}
    flags = {str(key).lower(): value for key, value in options.items() if isinstance(value, bool)}
    own = [*dict(held.settings.group_options).values(), *held.unread.values()]
    words = [value for value in own if isinstance(value, str) and "muon" not in value.lower()]
    is_off = any(not value for key, value in flags.items() if re.fullmatch(r"(use|is)_muon", key))
    is_off |= any(value for key, value in flags.items() if re.fullmatch(r"(use|is)_(fallback|adamw?)", key))
    return "muon" in held.classes[-1].__name__.lower() and not is_off and not any(map(_OTHER_UPDATE.match, words))


def _masked(reading: Reading, roles: Roles) -> Iterator[Finding]:
    """Find decayed tables with a hook on their gradient. It is not called, since it may record what it gets."""
    tree = reading.tree
    hooked = [row for row in reading.holders if incoming_gradient_hooks(tree.tensors[row])]
    if len(hooked) == len(reading.holders) > 1:  # a logger's
        return
    tables = {tuple(tree.shapes[row]) for row in np.flatnonzero(roles.embedding)}  # a head has the same rows
    for row in hooked:
        if reading.holders[row][0].settings.weight_decay and tuple(tree.shapes[row]) in tables:
            name = tree.stored_names[row]
            text = f"{name} has a hook on its gradient. If that zeroes rows, weight decay still shrinks them."
            yield Finding("masked", name, f"{text} Select the others with the key rows.")


def _rounded_away(reading: Reading) -> Iterator[Finding]:
    tree = reading.tree
    for row, (held, *_) in reading.holders.items():
        tensor, lr = tree.tensors[row], held.settings.lr
        if tensor.dtype not in HALVES or not lr or not _BY_LR.search(held.classes[-1].__name__):
            continue
        is_settled = held.info and ("precision" in held.info.configured or held.info.rounds_by_default)
        if is_settled or has_own_remedy(map(traits_of, held.classes), held.options):
            continue
        name, limit = tree.stored_names[row], 4 * lr / torch.finfo(tensor.dtype).eps
        if (share := _share_unmoved(tensor, lr)) is None:
            share = float(limit < _TYPICAL_WEIGHT)
            effect = f"leaves every weight above {limit:.2g} unchanged"
        else:
            effect = f"leaves {share:.0%} of its weights unchanged"
        if share > 0.5:
            text = f"{name} is {tensor.dtype}, in which an update of the lr, {lr:.3g}, {effect}."
            yield Finding("rounding", name, f"{text} Build with our factory, or keep the weights in float32.")


def _share_unmoved(tensor: torch.Tensor, lr: float) -> float | None:
    """Return the share of the weights that an update of `lr` leaves as they are. None where they cannot be read."""
    if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    sample = tensor.detach().flatten()[:: max(tensor.numel() // _SAMPLE, 1)].abs()
    return float(((sample.float() + lr).to(tensor.dtype) == sample).float().mean()) if len(sample) else 0.0
