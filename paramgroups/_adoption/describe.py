"""`describe`: the plan that an optimizer follows."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import DEFAULT, Group, Settings
from .._errors import Problems
from .._model.annotations import read_annotations
from .._model.tree import Model, Tree
from .._plan import Plan
from .._planning.claims import Claim
from .._planning.layout import Layout, Subgroup, unique_name
from .._schedules.sizes import Sizes
from .._wrappers import Optimizers
from .held import Held
from .lint import findings
from .reading import read_optimizers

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
    reading = read_optimizers(tree := Tree(model), optimizer)
    reading.refuse_if_empty()
    first = next(held for held in reading.groups if held.rows)
    groups: dict[str, Group] = {}
    subgroups, claims, winner = [], list[Claim](), np.full(len(tree), -1)
    for held in reading.groups:
        rows = [row for row in dict.fromkeys(held.rows) if reading.holders[row][0] is held]
        if rows:
            winner[rows] = len(claims)
            claims.append(Claim(len(groups), f"{held.settings.path} lists it"))
            name = unique_name(held.info.owner if held.info else re.sub(r"[./:@]", "_", held.name), groups)
            group = groups[name] = replace(held.settings, name=name)
            subgroups.append(
                Subgroup(name=held.name, group=group, rules=(), depths={}, factors=(), rows=np.array(rows))
            )
    winner = winner[tree.first_rows]
    trainable = winner >= 0
    winner[~trainable] = len(claims)
    claims.append(Claim(len(groups), "the optimizer does not update it"))
    name = unique_name(_NOT_HELD, groups)
    groups[name] = replace(first.settings, name=name)
    layout = Layout(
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
        winner=winner,
        ruled={},
        excluded={},
        blocks={},
        subgroups=tuple(subgroups),
        warnings=tuple(map(str, findings(reading, optimizer))),
        cuts={
            row: cut for row, (held, *_) in reading.holders.items() if (cut := _cut_of(held, tree.stored_names[row]))
        },
        dtypes=[tensor.dtype for tensor in tree.tensors],
        notes=tuple(dict.fromkeys(note for held in reading.groups for note in _notes(held))),
    )
    return Plan(layout)


def _cut_of(held: Held, name: str) -> Any:
    return held.runtime and held.runtime.model.cuts.get(name)


def _notes(held: Held) -> list[str]:
    notes = []
    if held.info:
        notes += [
            f"{held.info.owner}: {key} {text}" for key in SCHEDULE_KEYS.values() if (text := held.info.configured[key])
        ]
    elif "initial_lr" in held.group:
        notes.append("A scheduler drives the rates, and these are its base rates.")
    if "lr_scale" in held.group and not held.info:
        notes.append("Each rate includes its group's lr_scale.")
    return notes
