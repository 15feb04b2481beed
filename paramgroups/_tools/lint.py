"""`audit` and `lint`: the mistakes that hand-written groups tend to have. `describe` shows them in a plan."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .._annotations import read_annotations
from .._checkpoint.match import other_shape, shape_in_state
from .._checkpoint.saved import read_live
from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import DEFAULT, Group, Settings
from .._config.traits import traits_of
from .._errors import Problems
from .._grouping import Claim
from .._plan import Plan
from .._planning.data import PlanData, PlannedGroup, unique_name
from .._planning.limits import HALVES, has_own_remedy
from .._planning.pieces import Pieces
from .._roles.example import Example, with_example
from .._roles.roles import Roles
from .._runtime.engine import Need
from .._runtime.groups import includes_scale
from .._runtime.inner import tensors_of
from .._runtime.runtime import runtime_of
from .._schedules.sizes import Sizes
from .._torch import incoming_gradient_hooks
from .._traverser import Mask, Model, Tree
from .._wrappers import Optimizers, named_groups, optimizers_in
from .observed import ObservedGroup, ObservedOptimizer, read_optimizers


class Finding(NamedTuple):
    """One likely mistake that `audit` or `lint` found.

    Attributes:
        kind: a word by which to filter, such as `missing`.
        name: the tensor's name.
        message: a sentence that says what is wrong.

    >>> from paramgroups import Finding
    >>> print(Finding("missing", "head.bias", "head.bias is in no group."))
    head.bias is in no group.
    """

    kind: str
    name: str
    message: str

    def __str__(self) -> str:
        return self.message


def audit(model: Model, optimizer: Optimizers) -> list[Finding]:
    """List where an optimizer no longer fits its model. The list is empty when all is well.

    It finds trainable tensors that the optimizer lacks (`missing`), tensors that the model no longer has or whose state
    is for another shape (`stale`), and tensors that are listed twice (`duplicate`).

    Args:
        model: the model as it is now.
        optimizer: any torch optimizer, or what `factory.per_group` returned.

    >>> import torch
    >>> from paramgroups import audit
    >>> model = torch.nn.Linear(2, 2)
    >>> [(finding.kind, finding.name) for finding in audit(model, torch.optim.SGD([model.weight]))]
    [('missing', 'bias')]
    """
    return audit_tree(Tree(model), optimizer)


def audit_tree(tree: Tree, optimizer: Optimizers) -> list[Finding]:
    for inner in optimizers_in(optimizer):
        if runtime := runtime_of(inner):
            runtime.engine.require("An audit", Need.MODEL_TENSORS)
    name_of = tree.names_by_id()
    findings = []
    holders: dict[int, list[str]] = {}
    for group_name, group in named_groups(optimizer).items():
        names = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            if id(param) not in name_of:
                name_of[id(param)] = name = names[index] if index < len(names) else f"{group_name}[{index}]"
                text = f"{name} {tuple(param.shape)} is in the optimizer but not in the model, so its updates are lost."
                findings.append(Finding("stale", name, f"{text} Build the optimizer again, or refresh it."))
            holders.setdefault(id(param), []).append(group_name)
    for param, shape in (found for inner in optimizers_in(optimizer) for found in _resized(inner)):
        text = f"{name_of[id(param)]} has the shape {tuple(param.shape)}, but its state is for {shape}."
        findings.append(Finding("stale", name_of[id(param)], f"{text} Build the optimizer again, or refresh it."))
    for key, groups in holders.items():
        # The config's parts may overlap.
        parts = {name.partition("/")[0] for name in groups} if getattr(optimizer, "is_by_part", False) else {""}
        if len(groups) > len(parts):
            text = f"{name_of[key]} is listed {len(groups)} times (in {', '.join(groups)}), and updated as often."
            findings.append(Finding("duplicate", name_of[key], f"{text} List it once."))
    for name, tensor, first in zip(tree.stored_names, tree.tensors, tree.is_first):
        if first and tensor.requires_grad and id(tensor) not in holders:
            text = f"{name} is trainable but not in the optimizer, so it never changes."
            findings.append(Finding("missing", name, f"{text} Freeze it, or add it, as factory.refresh does."))
    return findings


def _resized(optimizer: Optimizer) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Yield the tensors that were resized in place, each with the shape of its state."""
    runtime = runtime_of(optimizer)
    saved = read_live(optimizer, runtime) if runtime else None
    for param in tensors_of(optimizer.param_groups):
        if not (entry := optimizer.state.get(param)):
            continue
        if runtime and saved:
            traits = runtime.inner_optimizers[str(saved.by_id[id(param)].group.optimizer)].traits
            shape = other_shape(saved.by_id[id(param)], param, traits)
        else:
            shape = shape_in_state(entry, param, traits_of(type(optimizer)))
        if shape is not None:
            yield param, shape


# `lint`: the mistakes that hand-written groups tend to have.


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

    The list is empty for a sound optimizer. The kinds are `audit`'s, and these:

    - `decayed`: a norm's tensor or a bias that is decayed, although one of its kind is spared.
    - `declared`: a decayed tensor that the model declares free of decay, as by `no_weight_decay`.
    - `misspelt`: a group's key that the class does not read, and that is near one that it does.
    - `lr_scale`: an `lr_scale` that nothing has applied.
    - `muon`: an embedding table or the head under Muon.
    - `masked`: a decayed table with a hook on its gradient. Rows that the hook masks shrink all the same.
    - `rounding`: a half-precision tensor in which a hand-built Adam, or its like, leaves most weights unchanged.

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
    return findings(read_optimizers(with_example(Tree(model), example), optimizer), optimizer)


def findings(setup: ObservedOptimizer, optimizer: Optimizers) -> list[Finding]:
    tree, roles = setup.tree, Roles(setup.tree)
    trained, decayed = tree.nothing(), tree.nothing()
    for index, holders in setup.holders.items():
        trained[index], decayed[index] = True, any(observed.settings.weight_decay for observed in holders)
    declared = tree.under_any_name(roles.declared_no_decay) & decayed
    text = "is decayed, but the model declares it free of decay. Put it in a group with weight_decay=0."
    return [
        *_without_target_networks(setup, audit_tree(tree, optimizer)),
        *_decayed_unlike_others(roles, trained & ~decayed, decayed & ~declared, decayed),
        *(Finding("declared", name, f"{name} {text}") for name in _names(tree, declared)),
        *_misspelt(setup),
        *(finding for inner in optimizers_in(optimizer) for finding in _unapplied_scale(setup, inner)),
        *_on_muon(setup, roles),
        *_masked(setup, roles),
        *_rounded_away(setup),
    ]


def _without_target_networks(setup: ObservedOptimizer, found: list[Finding]) -> list[Finding]:
    """Leave out the tensors of a network that follows a trained one by averaging. No optimizer should have them."""
    tree = setup.tree
    kinds = {name: (name.rpartition(".")[2], tuple(shape)) for name, shape in zip(tree.stored_names, tree.shapes)}
    trained = {kinds[tree.stored_names[index]] for index in setup.holders}
    followers = {name for name, kind in kinds.items() if kind in trained and _FOLLOWER.search(name)}
    return [finding for finding in found if finding.kind != "missing" or finding.name not in followers]


def _names(tree: Tree, mask: Mask) -> list[str]:
    return [tree.stored_names[index] for index in np.flatnonzero(mask).tolist()]


def _decayed_unlike_others(roles: Roles, spared: Mask, suspects: Mask, decayed: Mask) -> Iterator[Finding]:
    tree, matrices = roles.tree, (spared | decayed) & (roles.tree.ndims >= 2) & ~roles.norm

    def is_singled_out(index: int) -> bool:
        """Return whether the nearest module with matrices decays them, so that sparing this tensor was a choice."""
        node = int(tree.owners[index])
        while node and not matrices[tree.indices(node)].any():
            node = tree.parent(node)
        return bool((matrices & decayed)[tree.indices(node)].any())

    kinds = {
        "norm weight": roles.norm & ~roles.bias,
        "norm bias": roles.norm & roles.bias,
        "bias": roles.bias & ~roles.norm,
    }
    for kind, indices in kinds.items():
        if (indices & suspects).any():
            example = next(filter(is_singled_out, np.flatnonzero(indices & spared).tolist()), None)
            if example is not None:
                for name in _names(tree, indices & suspects):
                    text = f"{name} is decayed, but another {kind}, {tree.stored_names[example or 0]}, is not."
                    yield Finding(
                        "decayed", name, f"{text} Spare them by their type and not by name, as role: no_decay does."
                    )


def _misspelt(setup: ObservedOptimizer) -> Iterator[Finding]:
    for observed in setup.groups:
        read = ["lr", "weight_decay", *observed.options]
        for key in (key for key in observed.unread if isinstance(key, str) and not _DELIBERATE.search(key)):
            word = key.lower().replace("-", "_")
            near = [_SYNONYMS[word]] if word in _SYNONYMS else difflib.get_close_matches(word, read, 1, 0.75)
            if near and near[0] in read:
                text = (
                    f'{observed.settings.path} has the key "{key}", which {observed.classes[0].__name__} does not read.'
                )
                yield Finding("misspelt", observed.name, f'{text} Rename it to "{near[0]}".')


def _unapplied_scale(setup: ObservedOptimizer, optimizer: Optimizer) -> Iterator[Finding]:
    groups = optimizer.param_groups
    unscaled = groups[0].get("initial_lr", getattr(optimizer, "defaults", {}).get("lr")) if groups else None
    if includes_scale([group.get("lr") for group in groups], groups, unscaled):
        return
    group_ids = set(map(id, groups))
    for observed in setup.groups:
        is_read = "lr_scale" in observed.options
        if (
            id(observed.group) in group_ids
            and observed.group.get("lr_scale", 1) != 1
            and observed.indices
            and not is_read
        ):
            scale = float(observed.group["lr_scale"])
            text = f"{observed.settings.path} has the lr_scale {scale:.4g}, which nothing has applied."
            yield Finding(
                "lr_scale", observed.name, f"{text} Only timm's schedulers read that key: multiply the lr by it."
            )


def _on_muon(setup: ObservedOptimizer, roles: Roles) -> Iterator[Finding]:
    tree = setup.tree
    for observed in setup.groups:
        if not _is_under_muon(observed):
            continue
        known_head = tree.nothing() if roles.found_head.indices is None else roles.head
        embedding, head = tree.under_any_name(roles.embedding), tree.under_any_name(known_head)
        for index in (index for index in observed.indices if (embedding | head)[index] and tree.ndims[index] > 1):
            what = "is an embedding table" if embedding[index] else "is the model's head"
            name = tree.stored_names[index]
            yield Finding("muon", name, f"{name} {what}, and Muon is for hidden matrices. Train it with AdamW.")


def _is_under_muon(observed: ObservedGroup) -> bool:
    """Return whether Muon updates this group. A class with two kinds of update tells by a flag or a word."""
    options = {**observed.unread, **observed.options}
    flags = {str(key).lower(): value for key, value in options.items() if isinstance(value, bool)}
    settings = [*dict(observed.settings.group_options).values(), *observed.unread.values()]
    words = [value for value in settings if isinstance(value, str) and "muon" not in value.lower()]
    is_off = any(not value for key, value in flags.items() if re.fullmatch(r"(use|is)_muon", key))
    is_off |= any(value for key, value in flags.items() if re.fullmatch(r"(use|is)_(fallback|adamw?)", key))
    return "muon" in observed.classes[-1].__name__.lower() and not is_off and not any(map(_OTHER_UPDATE.match, words))


def _masked(setup: ObservedOptimizer, roles: Roles) -> Iterator[Finding]:
    """Find decayed tables with a hook on their gradient. It is not called, since it may record what it gets."""
    tree = setup.tree
    hooked = [index for index in setup.holders if incoming_gradient_hooks(tree.tensors[index])]
    if len(hooked) == len(setup.holders) > 1:  # a logger's
        return
    tables = {tuple(tree.shapes[index]) for index in np.flatnonzero(roles.embedding)}  # a head has the same rows
    for index in hooked:
        if setup.holders[index][0].settings.weight_decay and tuple(tree.shapes[index]) in tables:
            name = tree.stored_names[index]
            text = f"{name} has a hook on its gradient. If that zeroes rows, weight decay still shrinks them."
            yield Finding("masked", name, f"{text} Select the others with the key rows.")


def _rounded_away(setup: ObservedOptimizer) -> Iterator[Finding]:
    tree = setup.tree
    for index, (observed, *_) in setup.holders.items():
        tensor, lr = tree.tensors[index], observed.settings.lr
        if tensor.dtype not in HALVES or not lr or not _BY_LR.search(observed.classes[-1].__name__):
            continue
        is_settled = observed.live and ("precision" in observed.live.configured or observed.live.rounds_by_default)
        if is_settled or has_own_remedy(map(traits_of, observed.classes), observed.options):
            continue
        name, limit = tree.stored_names[index], 4 * lr / torch.finfo(tensor.dtype).eps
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


# `describe`: the plan that an optimizer follows.


_NOT_HELD = "not_trained"


def describe(model: Model, optimizer: Optimizers) -> Plan:
    """Return what each tensor gets from any optimizer, as a `Plan`: print it, ask it `why`, or take its `to_dict()`.

    The values are those before any schedule, and its warnings are what `lint` finds.

    Args:
        model: the model that the optimizer trains.
        optimizer: any torch optimizer, or a list of them. It is left as it is.

    >>> import torch
    >>> from paramgroups import describe
    >>> model = torch.nn.Linear(2, 2)
    >>> optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.2}], lr=0.1)
    >>> describe(model, optimizer).to_dict()["tensors"]["bias"]["lr"]
    0.2
    """
    setup = read_optimizers(tree := Tree(model), optimizer)
    setup.refuse_if_empty()
    first = next(observed for observed in setup.groups if observed.indices)
    groups: dict[str, Group] = {}
    planned_groups, claims, claim_of = [], list[Claim](), np.full(len(tree), -1)
    for observed in setup.groups:
        indices = [index for index in dict.fromkeys(observed.indices) if setup.holders[index][0] is observed]
        if indices:
            claim_of[indices] = len(claims)
            claims.append(Claim(len(groups), f"{observed.settings.path} lists it"))
            name = unique_name(observed.live.owner if observed.live else re.sub(r"[./:@]", "_", observed.name), groups)
            group = groups[name] = replace(observed.settings, name=name)
            planned_groups.append(
                PlannedGroup(
                    name=observed.name, group=group, rules=(), depths={}, factors=(), indices=np.array(indices)
                )
            )
    claim_of = claim_of[tree.first_indices]
    trainable = claim_of >= 0
    claim_of[~trainable] = len(claims)
    claims.append(Claim(len(groups), "the optimizer does not update it"))
    name = unique_name(_NOT_HELD, groups)
    groups[name] = replace(first.settings, name=name)
    data = PlanData(
        settings=Settings(
            top=replace(first.settings, name=DEFAULT),
            groups=groups,
            rules={},
            rules_off=frozenset(),
            total_steps=None,
            strict=True,
            warnings=(),
        ),
        sizes=Sizes(),
        model_name=tree.model_name,
        names=tree.stored_names,
        shapes=tree.shapes,
        ties=tree.ties,
        is_first=tree.is_first,
        arrived_trainable=tree.requires_grad,
        trainable=trainable,
        sparse=tree.nothing(),
        annotations=read_annotations(tree, Problems()),
        claims=claims,
        claim_of=claim_of,
        ruled={},
        excluded={},
        blocks={},
        planned_groups=tuple(planned_groups),
        warnings=tuple(map(str, findings(setup, optimizer))),
        cuts={
            index: cut
            for index, (observed, *_) in setup.holders.items()
            if (cut := _cut_of(observed, tree.stored_names[index]))
        },
        dtypes=[tensor.dtype for tensor in tree.tensors],
        notes=tuple(dict.fromkeys(note for observed in setup.groups for note in _notes(observed))),
    )
    return Plan(data)


def _cut_of(observed: ObservedGroup, name: str) -> Pieces | None:
    return observed.runtime.model.cuts.get(name) if observed.runtime else None


def _notes(observed: ObservedGroup) -> list[str]:
    notes = []
    if observed.live:
        notes += [
            f"{observed.live.owner}: {key} {text}"
            for key in SCHEDULE_KEYS.values()
            if (text := observed.live.configured[key])
        ]
    elif "initial_lr" in observed.group:
        notes.append("A scheduler drives the rates, and these are its base rates.")
    if "lr_scale" in observed.group and not observed.live:
        notes.append("Each rate includes its group's lr_scale.")
    return notes
