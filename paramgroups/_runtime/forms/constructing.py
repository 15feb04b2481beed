"""Constructs a class on targets, so that it checks those and makes its first state for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._config.settings import Group
from ..construct import Request, construct
from .form import Form
from .targets import TargetsWithValues
from .view import places_in


def construct_in_forms(
    defaults: Group, requests: Sequence[Request], forms: Mapping[Tensor, Form], resident: dict[str, list[Tensor]] | None
) -> Optimizer:
    """Do as `construct`, and return an instance whose groups and state go by the parameters."""
    traits, targets = defaults.optimizer.traits, {}
    for param in [param for request in requests for param in request.params if param in forms]:
        # torch's classes make no state here, except Adagrad. Float32 values of the whole model would be wasted.
        if (
            traits.is_elementwise
            and not forms[param].cut
            and (forms[param].is_default or not traits.initial_value_option)
        ):
            continue
        kept = None if resident is None else resident.setdefault(forms[param].name, [])
        targets[param] = TargetsWithValues(forms[param], param, traits, kept)
        targets[param].writes_back = False
        targets[param].open([])
    param_of = {id(tensor): param for param, own in targets.items() for tensor in own.tensors}
    shown = [
        [tensor for param in request.params for tensor in (targets[param].tensors if param in targets else [param])]
        for request in requests
    ]
    instance = construct(defaults, [dataclasses.replace(request, params=own) for request, own in zip(requests, shown)])
    for group in instance.param_groups:  # in the class's order, since some sort their tensors
        group["params"] = list(dict.fromkeys(param_of.get(id(tensor), tensor) for tensor in group["params"]))
    for own in targets.values():
        own.close(places_in(instance))
    return instance
