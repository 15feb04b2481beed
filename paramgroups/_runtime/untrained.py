"""Notices tensors that get gradients and that nobody trains, as they were unfrozen, replaced or added too late."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from .._errors import some
from .._torch import any_requires_grad, is_dtensor, local_shard, own_children, own_parameters
from .._traverser import Container, Mask, Tree
from .table import GroupTable, identities_of

_GLANCE_EVERY, _WALK_EVERY = 4, 1024  # updates
_WATCHED: weakref.WeakSet[WatchedModel] = weakref.WeakSet()  # those that have been walked since the last change


class WatchedModel:
    """The model of one build. It keeps no module alive, and lets go of frozen tensors when the model changes."""

    def __init__(self, tree: Tree, trainable: Mask, frozen_by_config: list[Tensor]) -> None:
        """Remember the model as it is built. `trainable` goes by the tree's indices."""
        self._roots = list(_roots(tree.modules[0], ""))
        # Tensors go by identity: torch cannot swap one to which there is a weak reference.
        self._excused = _by_identity([tree.tensors[index] for index in np.flatnonzero(trainable).tolist()])
        self._frozen_by_config = _by_identity(frozen_by_config)
        self._outside: list[Tensor] | None = None  # those that nobody is known to train. None if that may be stale.
        self._watchers: list[weakref.ref[nn.Module]] = []  # for their callbacks

    def forget(self) -> None:
        """Have the next glance walk the model. This also runs as Python exits, when no global name may be used."""
        self._outside = None

    def may_have_strays(self) -> bool:
        if (outside := self._outside) is None:
            return True
        return any_requires_grad(outside) and any(
            tensor.requires_grad and tensor.grad is not None for tensor in outside
        )

    def strays(self, table: GroupTable) -> dict[str, Tensor]:
        """Return by name the tensors with a gradient that are not in this optimizer, nor known to be in another."""
        named, modules = {}, list[nn.Module]()
        for prefix, root in self._roots:
            if isinstance(root, Tensor):
                named[prefix] = root
            elif (module := root()) is not None:
                named.update(module.named_parameters(prefix))
                modules += module.modules()
        outside = {
            name: tensor
            for (name, tensor), identity in zip(named.items(), identities_of(named.values()))
            if id(identity) not in self._excused and not table.has_tensor(tensor) and tensor.is_leaf
        }
        forget = functools.partial(_forget, weakref.ref(self))
        self._outside, self._watchers = list(outside.values()), [weakref.ref(module, forget) for module in modules]
        _WATCHED.add(self)
        _listen_for_new_parameters()
        return {name: tensor for name, tensor in outside.items() if tensor.requires_grad and tensor.grad is not None}

    def excuse(self, tensors: list[Tensor]) -> None:
        if tensors:
            self._excused.update(_by_identity(tensors))
            self.forget()

    def is_frozen_by_config(self, tensor: Tensor) -> bool:
        return id(identities_of([tensor])[0]) in self._frozen_by_config


class Untrained:
    """Looks at the model from time to time, for one optimizer.

    A walk over the whole model is slow, so it mostly waits for a cause: a frozen tensor has a gradient, some module has
    got a parameter, or one of the model's was freed. A tensor that the walk finds is given one more update, in which
    code without an optimizer may move it.
    """

    def __init__(self) -> None:
        self._suspects: dict[str, float] = {}  # by name, the sum of each tensor when it was found

    def check(self, model: WatchedModel, table: GroupTable, updates: int) -> None:
        """Raise if some tensor is left untrained. `updates` is the number so far."""
        is_due = updates % _GLANCE_EVERY == 0 and (updates % _WALK_EVERY == 0 or model.may_have_strays())
        if is_due or self._suspects:
            self._walk(model, table, is_first=not updates)

    def _walk(self, model: WatchedModel, table: GroupTable, is_first: bool) -> None:
        strays = model.strays(table)
        if is_first:  # a GAN's loop switches whole networks on and off, and does not mean to undo the config
            model.excuse(list(filter(model.is_frozen_by_config, strays.values())))
            strays = {name: tensor for name, tensor in strays.items() if not model.is_frozen_by_config(tensor)}
        sums = {name: _sum_of(tensor) for name, tensor in strays.items()}
        again = [name for name in sums if name in self._suspects]
        held = _held_by_any_optimizer() if again else set()
        untrained = [name for name in again if sums[name] == self._suspects[name] and id(strays[name]) not in held]
        if untrained:
            raise RuntimeError(
                f"{some(untrained)} get gradients, but no optimizer trains them: they were unfrozen, replaced or added "
                "after the build. Call factory.refresh(model, optimizer, scheduler) after such a change. If they are "
                "not to train, set their requires_grad to False."
            )
        model.excuse([strays[name] for name in again])
        self._suspects = {name: value for name, value in sums.items() if name not in again}


def _forget(reference: weakref.ref[WatchedModel], _: object) -> None:
    if model := reference():
        model.forget()


@functools.cache
def _listen_for_new_parameters() -> None:
    def forget_all(*_: object) -> None:
        if _WATCHED:
            for model in list(_WATCHED):
                model.forget()
            _WATCHED.clear()

    register_module_parameter_registration_hook(forget_all)


def _roots(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the user's own modules, as weak references, and the bare tensors of a mapping."""
    if not isinstance(module, Container):
        yield prefix.removesuffix("."), weakref.ref(module)
        return
    yield from ((prefix + name, tensor) for name, tensor in own_parameters(module).items())
    for name, child in own_children(module).items():
        yield from _roots(child, f"{prefix}{name}.") if child is not None else ()


def _by_identity(tensors: list[Tensor]) -> dict[int, Any]:
    identities = identities_of(tensors)
    return dict(zip(map(id, identities), identities))


def _sum_of(tensor: Tensor) -> float:
    local = (local_shard(tensor) if is_dtensor(tensor) else tensor).detach()
    return float(local.abs().sum(dtype=torch.float64 if local.is_cpu else torch.float32))


def _held_by_any_optimizer() -> set[int]:
    """Return the ids of the tensors. Waiting for another optimizer's step would not do, since that may come late."""
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    return {id(param) for group in groups for param in group["params"]}
