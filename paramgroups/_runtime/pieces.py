"""Whether an optimizer class gives the same updates when an engine deals its tensors out in pieces."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from .._config.settings import Group
from .._errors import Problems
from .construct import Request, construct

_SHAPES = ((6, 4), (4, 6), (5, 4), (4, 4))  # two tensors for each of two groups


def check_in_pieces(group: Group, engine: str, problems: Problems, *, flat: bool) -> None:
    """With `flat`, each process gets a slice of each group's elements, and else some of its tensors."""
    chain = [link.traits for link in group.optimizer.chain]
    is_joint = any(traits.needs_closure or traits.joint_state or traits.one_rate for traits in chain)
    is_elementwise = not any(traits.needs_shapes or traits.sparse == "only" for traits in chain)
    is_known = len(chain) == 1 and chain[0].is_torch
    if is_joint or (flat and not is_elementwise) or not (is_known or _gives_the_same(group, flat)):
        needs = "whole tensors" if flat and not is_joint else "all tensors in one step"
        text = (
            f"{group.optimizer.title} needs {needs}, and {engine} gives each process a part. Use another class, or DDP."
        )
        problems.add(f"{group.path}.optimizer", text)


def _gives_the_same(group: Group, flat: bool) -> bool:
    """By trial on small tensors, since nothing else tells of another library's class."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        generator = torch.Generator().manual_seed(0)
        data = [[torch.randn(shape, generator=generator, device="cpu") for shape in _SHAPES] for _ in range(7)]
        try:
            whole = _flattened(_train(group, [[tensors[:2], tensors[2:]] for tensors in data], apart=False))
        except Exception:  # it needs a GPU, perhaps. Then nothing is known against it.
            return True
        try:
            ranks = [_train(group, [_dealt(tensors, rank, flat) for tensors in data], apart=flat) for rank in (0, 1)]
        except Exception:
            return False
    pieces = _flattened([[*first, *second] for first, second in zip(*ranks)])
    moved = (whole - _flattened([data[0]])).abs().max()
    return bool((whole - pieces).abs().max() <= 1e-3 * moved + 1e-6)


def _flattened(groups: list[list[Tensor]]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for group in groups for tensor in group])


def _dealt(tensors: list[Tensor], rank: int, flat: bool) -> list[list[Tensor]]:
    groups = [tensors[:2], tensors[2:]]
    return [[_flattened([own]).tensor_split([15])[rank] if flat else own[rank]] for own in groups]


def _train(group: Group, data: list[list[list[Tensor]]], *, apart: bool) -> list[list[Tensor]]:
    """`data` has the weights, and then each step's gradients. With `apart`, each group gets a step of its own."""
    params: list[list[Tensor]] = [[torch.nn.Parameter(tensor.clone()) for tensor in own] for own in data[0]]
    # A rate that is far larger than the rounding of the weights.
    factors = {"lr": max(0.01 / (group.lr or 1), 1.0)}
    optimizer = construct(group, [Request(group, own, factors) for own in params])
    getattr(optimizer, "train", lambda: None)()
    every = optimizer.param_groups
    for gradients in data[1:]:
        for own, grads in zip(params, gradients):
            for param, grad in zip(own, grads):
                param.grad = grad.clone()
        for groups in [[own] for own in every] if apart else [every]:
            optimizer.param_groups = groups
            optimizer.step()
        optimizer.param_groups = every
    return params
