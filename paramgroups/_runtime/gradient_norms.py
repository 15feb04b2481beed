"""Measures the gradients' norms once for each update, for clipping and for the check for inf and NaN."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .norms import NormMeter
from .peers import ScopeKey
from .slices import joined
from .update import Update

TOTAL = "total"


class Scope(NamedTuple):
    """Tensors that share one norm."""

    name: str
    max_norm: float | None  # None for those that are not clipped
    positions: list[int]  # among all the update's tensors
    meter: NormMeter


class Measured(NamedTuple):
    scope: Scope
    norm: Tensor
    grads: list[Any]


class GradientNorms:
    """What one optimizer keeps between steps."""

    def __init__(self) -> None:
        self.latest: dict[str, Tensor] = {}  # by the name of each scope that is clipped
        self._scopes: list[Scope] = []
        self._found_for: object = None

    def scopes(self, update: Update) -> list[Scope]:
        """Return the scopes. They are worked out again only when the groups have changed, or one has thawed."""
        key = update.runtime.table.version, [part.info for part in update.slices]
        if key != self._found_for:
            self._found_for, self._scopes = key, _find_scopes(update)
        return self._scopes


def measure(update: Update) -> list[Measured]:
    """Return each scope's norm and gradients. A second call in one update gives the same again."""
    if __name__ not in update.notes:
        update.notes[__name__] = _measure(update)
    measured: list[Measured] = update.notes[__name__]
    return measured


def forget_norms(update: Update) -> None:
    """Drop the measured norms, after a stage has changed the gradients."""
    update.notes.pop(__name__, None)


@torch.no_grad()
def norm_of_waiting(update: Update) -> Tensor:
    """Return the norm of the gradients that count in a later update."""
    params, grads = joined(update.waiting, "params"), joined(update.waiting, "grads")
    norm = update.runtime.engine.norm(params, grads, NormMeter(in_float32=True))
    return update.runtime.peers.join_norms({(TOTAL, None): norm}, _any_tensor(update))[TOTAL, None]


def _any_tensor(update: Update) -> Tensor:
    tensor: Tensor = next(param for info in update.runtime.table.infos for param in info.group["params"])
    return tensor


@torch.no_grad()
def _measure(update: Update) -> list[Measured]:
    kept, engine = update.runtime.instance_of(GradientNorms), update.runtime.engine
    params, grads = joined(update.slices, "params"), joined(update.slices, "grads")
    measured = []
    for scope in kept.scopes(update):
        own = list(map(grads.__getitem__, scope.positions))
        if update.deferred_factors and not update.deferred_factors.keys().isdisjoint(map(id, own)):
            true = list(map(update.true_gradient, own))
            norm = engine.norm(map(params.__getitem__, scope.positions), true, NormMeter(in_float32=True))
        else:
            norm = engine.norm(map(params.__getitem__, scope.positions), own, scope.meter)
        measured.append(Measured(scope, norm, own))
    if update.runtime.peers.stage_keys:
        measured = _over_all_peers(update, measured)
    kept.latest = {scope.name: norm for scope, norm, _ in measured if scope.max_norm}
    return measured


def _over_all_peers(update: Update, measured: list[Measured]) -> list[Measured]:
    own = {(item.scope.name, item.scope.max_norm): item for item in measured}
    norms = update.runtime.peers.join_norms({key: item.norm for key, item in own.items()}, _any_tensor(update))
    return [
        own[key]._replace(norm=norm) if key in own else Measured(Scope(*key, [], NormMeter()), norm, [])
        for key, norm in norms.items()
    ]


def scope_key(owner: str, limit: float | None, clips_alone: bool) -> ScopeKey:
    """Return the name and the limit of the norm in which the tensors of a config's group count."""
    if limit and clips_alone:
        return f"groups.{owner}" if owner == TOTAL else owner, limit
    return TOTAL, limit or None


def _find_scopes(update: Update) -> list[Scope]:
    order, start = update.runtime.model.order, 0
    measures_all = update.runtime.options.get("on_nonfinite")
    places: dict[ScopeKey, list[tuple[int, int]]] = {}
    for part in update.slices:
        configured = part.info.configured
        owner = part.info.clipped_with or part.info.owner
        name, limit = scope_key(owner, configured["max_grad_norm"], configured["clips_alone"])
        if limit or measures_all:
            own = [(order.get(key, len(order)), position) for position, key in enumerate(part.names, start)]
            places.setdefault((name, limit), []).extend(own)
        start += len(part.names)
    # The order of a sum decides its rounding. This is the one of `clip_grad_norm_(model.parameters())`.
    return [Scope(*scope, [position for _, position in sorted(own)], NormMeter()) for scope, own in places.items()]
