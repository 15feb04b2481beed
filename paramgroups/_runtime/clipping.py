"""What happens to the gradients before the update: `on_nonfinite`, and then `max_grad_norm`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import some, warn
from .._torch import foreach_mul_, is_dtensor
from .gradients import Gradients
from .norms import NormMeter, whole_norm
from .runtime import Runtime
from .table import Record

TOTAL = "total"


class _Scope(NamedTuple):
    """Tensors that share one norm."""

    name: str
    max_norm: float | None  # None for those that are not clipped
    positions: list[int]  # among all the step's tensors
    meter: NormMeter


@torch.no_grad()
def check_and_clip(runtime: Runtime, gathered: Gradients) -> bool:
    """False if the step is to be skipped. It clips as `clip_grad_norm_` does, bit for bit where that works."""
    if runtime.share and runtime.share.is_clipped:
        return True
    shards, measured = runtime.model.shard_groups, []
    for scope in _scopes(runtime, gathered.records):
        grads = list(map(gathered.grads.__getitem__, scope.positions))
        present = [grad for grad in grads if grad is not None]
        norm = None if shards else scope.meter.norm_if_uniform(present)
        if not (uniform := norm is not None):
            norm = whole_norm([gathered.params[position] for position in scope.positions], grads, shards)
        assert norm is not None
        measured.append((scope, norm, present, uniform))
    runtime.norms = {scope.name: norm for scope, norm, _, _ in measured if scope.max_norm}

    # The norms are the same on all ranks, so all decide alike.
    suspect = runtime.on_nonfinite and not all(norm.isfinite() for _, norm, _, _ in measured)
    if suspect and not _are_finite(runtime, gathered):
        return False
    for scope, norm, present, uniform in measured:
        if scope.max_norm:
            _multiply(present, torch.clamp(scope.max_norm / (norm + 1e-6), max=1.0), uniform)
    return True


def _scopes(runtime: Runtime, records: list[Record]) -> list[_Scope]:
    """Worked out again only when the groups have changed, or one has thawed."""
    key = runtime.table.version, records
    if runtime.cache.get(__name__, (None,))[0] == key:
        scopes: list[_Scope] = runtime.cache[__name__][1]
        return scopes
    order, start = runtime.model.order, 0
    places: dict[tuple[str, float | None], list[tuple[int, int]]] = {}
    for record in records:
        limit, alone = record.configured["max_grad_norm"], record.configured["clips_alone"]
        if limit or runtime.on_nonfinite:
            name = (f"groups.{TOTAL}" if record.owner == TOTAL else record.owner) if alone and limit else TOTAL
            own = [(order.get(key, len(order)), position) for position, key in enumerate(record.names, start)]
            places.setdefault((name, limit), []).extend(own)
        start += len(record.names)
    # The order of a sum decides its rounding. This is the one of `clip_grad_norm_(model.parameters())`.
    scopes = [_Scope(*scope, [position for _, position in sorted(own)], NormMeter()) for scope, own in places.items()]
    runtime.cache[__name__] = key, scopes
    return scopes


def _are_finite(runtime: Runtime, gathered: Gradients) -> bool:
    """A norm can overflow although every element is finite. Times 0, only an inf or a NaN leaves a trace."""
    names = [
        name
        for name, param, grad in zip(gathered.names, gathered.params, gathered.grads)
        if whole_norm([param], [None if grad is None else grad * 0], runtime.model.shard_groups).isnan()
    ]
    text = f"The gradients of {some(names)} hold inf or NaN"
    if names and runtime.on_nonfinite == "error":
        raise FloatingPointError(f"{text}, and nothing was updated. Set on_nonfinite to skip to pass over such steps.")
    if names and not runtime.has_skipped:
        runtime.has_skipped = True
        warn(f"{text}, so this step is skipped. Further such steps are skipped without a warning.")
    return not names


def _multiply(grads: list[Any], factor: Tensor, uniform: bool) -> None:
    if factor.is_cpu and factor == 1:  # on an accelerator, asking would stall the queue
        return
    by_device: dict[torch.device, list[Tensor]] = {factor.device: grads} if uniform else {}
    for grad in () if uniform else grads:
        by_device.setdefault(grad.device, []).append(grad.to_local() if is_dtensor(grad) else grad)
    for device, local in by_device.items():
        foreach_mul_(local, factor.to(device))
