"""The gradients' norms, and what goes by them: `max_grad_norm` and `on_nonfinite`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import some, warn
from .._torch import foreach_mul_, is_capturing, is_fake
from .engine import Need, ScopeKey, Slice, joined
from .groups import LiveGroup
from .norms import NormMeter, float32_norms
from .update import Stage, Update

# Measures the gradients' norms once for each update, for clipping and for the check for inf and NaN.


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
        key = update.runtime.table.version, [group_slice.live for group_slice in update.slices]
        if key != self._found_for:
            self._found_for, self._scopes = key, _find_scopes(update)
        return self._scopes


def measure(update: Update) -> list[Measured]:
    """Return each scope's norm and gradients. A second call in one update gives the same again."""
    if __name__ not in update.notes:
        update.notes[__name__] = _measure(update)
    measured: list[Measured] = update.notes[__name__]
    return measured


def measured_so_far(update: Update) -> list[Measured]:
    """Return what `measure` has given in this update, if some stage has called it."""
    measured: list[Measured] = update.notes.get(__name__, [])
    return measured


def all_norms(update: Update) -> list[Tensor]:
    """Return norms that between them cover all gradients, also those that count in a later update."""
    norms = [measured.norm for measured in measure(update)]
    return [*norms, _norm_of_waiting(update)] if update.waiting or update.runtime.peers.accumulates else norms


def forget_norms(update: Update) -> None:
    """Drop the measured norms, after a stage has changed the gradients."""
    update.notes.pop(__name__, None)


@torch.no_grad()
def _norm_of_waiting(update: Update) -> Tensor:
    """Return the norm of the gradients that count in a later update."""
    params, grads = joined(update.waiting, "params"), joined(update.waiting, "grads")
    norm = update.runtime.engine.norm(params, grads, NormMeter(in_float32=True))
    return update.runtime.peers.join_norms({(TOTAL, None): norm}, _any_tensor(update))[TOTAL, None]


def _any_tensor(update: Update) -> Tensor:
    tensor: Tensor = next(param for live in update.runtime.table.live_groups for param in live.group["params"])
    return tensor


@torch.no_grad()
def _measure(update: Update) -> list[Measured]:
    kept, engine = update.runtime.instance_of(GradientNorms), update.runtime.engine
    params, grads = joined(update.slices, "params"), joined(update.slices, "grads")
    measured = []
    for scope in kept.scopes(update):
        in_scope = list(map(grads.__getitem__, scope.positions))
        if update.deferred_factors and not update.deferred_factors.keys().isdisjoint(map(id, in_scope)):
            true = list(map(update.true_gradient, in_scope))
            norm = engine.norm(map(params.__getitem__, scope.positions), true, NormMeter(in_float32=True))
        else:
            norm = engine.norm(map(params.__getitem__, scope.positions), in_scope, scope.meter)
        measured.append(Measured(scope, norm, in_scope))
    if update.runtime.peers.stage_keys:
        measured = _over_all_peers(update, measured)
    kept.latest = {scope.name: norm for scope, norm, _ in measured if scope.max_norm}
    return measured


def _over_all_peers(update: Update, measured: list[Measured]) -> list[Measured]:
    here = {(item.scope.name, item.scope.max_norm): item for item in measured}
    norms = update.runtime.peers.join_norms({key: item.norm for key, item in here.items()}, _any_tensor(update))
    return [
        here[key]._replace(norm=norm) if key in here else Measured(Scope(*key, [], NormMeter()), norm, [])
        for key, norm in norms.items()
    ]


def scope_key(owner: str, limit: float | None, clips_alone: bool) -> ScopeKey:
    """Return the name and the limit of the norm in which the tensors of a config's group count."""
    if limit and clips_alone:
        return f"groups.{owner}" if owner == TOTAL else owner, limit
    return TOTAL, limit or None


def _find_scopes(update: Update) -> list[Scope]:
    order, start = update.runtime.model.order, 0
    measures_all = any(stage.needs_every_norm for stage in update.stages)
    places: dict[ScopeKey, list[tuple[int, int]]] = {}
    for group_slice in update.slices:
        configured = group_slice.live.configured
        owner = group_slice.live.clipped_with or group_slice.live.owner
        name, limit = scope_key(owner, configured["max_grad_norm"], configured["clips_alone"])
        if limit or measures_all:
            ranked = [(order.get(key, len(order)), position) for position, key in enumerate(group_slice.names, start)]
            places.setdefault((name, limit), []).extend(ranked)
        start += len(group_slice.names)
    # The order of a sum decides its rounding. This is the one of `clip_grad_norm_(model.parameters())`.
    return [
        Scope(*scope, [position for _, position in sorted(ranked)], NormMeter()) for scope, ranked in places.items()
    ]


# `on_nonfinite`: skips an update whose gradients hold inf or NaN, or raises. Clipping checks without the key too.


_REMEDY = "Set on_nonfinite to skip to pass over such steps, or to false for no check."
_MOST_SKIPS = 100
_SEND_EVERY = 8  # updates after which the flag on an accelerator is copied to the host


class NonFinite(Stage):
    key = "on_nonfinite"
    needs = (Need.ALL_GRADIENTS,)
    needs_every_norm = True

    @staticmethod
    def may_skip(value: object) -> bool:
        return bool(value == "skip")

    def __init__(self) -> None:
        self._has_warned = False
        self._in_a_row = 0

    def before(self, update: Update) -> None:
        # The norms are the same on all ranks, so all decide alike.
        if all(is_fake(norm) or norm.isfinite() for norm in all_norms(update)):
            self._in_a_row = 0
            return
        text = _what_is_wrong(update)
        if update.runtime.options[self.key] == "error":
            raise FloatingPointError(f"{text}, and nothing was updated. {_REMEDY}")
        self._in_a_row += 1
        if self._in_a_row >= _MOST_SKIPS:
            raise FloatingPointError(
                f"{text}. That is the {_MOST_SKIPS}th such step in a row, so the run no longer trains. Go back to a "
                "checkpoint, and lower the rate or mend the model there."
            )
        update.skipped = True
        if not self._has_warned:
            self._has_warned = True
            warn(f"{text}, so this step is skipped. Further such steps are skipped without a warning.")


def check_before_clipping(update: Update, norms: list[Tensor]) -> None:
    """Do what `on_nonfinite` does when it is left out. Clipping by a norm of NaN would spoil every gradient."""
    runtime, on_device = update.runtime, []
    if runtime.options.get(NonFinite.key) is not None or "found_inf" in vars(update.optimizer) or update.only:
        return
    for norm in norms:
        if is_fake(norm):
            continue
        if not norm.is_cpu:
            on_device.append(norm)
        elif not math.isfinite(norm.item()):
            raise FloatingPointError(f"{_what_is_wrong(update)}, and nothing was updated. {_REMEDY}")
    if on_device and not is_capturing():
        update.skip_on_device(runtime.instance_of(LateCheck).note(on_device, update.number))


class LateCheck:
    """Checks norms on an accelerator without waiting for it.

    A flag there stays 1 from the first bad norm on, and torch's fused kernels then leave the weights alone. The host
    reads a copy, which arrives when it may.
    """

    def __init__(self) -> None:
        self._flag: Tensor | None = None
        self._bad_steps: Tensor | None = None  # from the first bad one on
        self._step = 0
        self._copy: Tensor | None = None  # of `_report`
        self._unsent = 0

    def note(self, norms: list[Tensor], step: int) -> Tensor:
        """Raise if an earlier update's flag has arrived. Else return the flag with these norms in it."""
        self._raise_if(self._copy)
        if self._flag is None or self._bad_steps is None:
            self._flag = torch.zeros((), dtype=torch.float32, device=norms[0].device)
            self._bad_steps = torch.zeros_like(self._flag)
        device, self._step = self._flag.device, step
        total = norms[0] if len(norms) == 1 else torch.stack([norm.to(device) for norm in norms]).max()
        self._flag = torch.where((total < math.inf).to(device), self._flag, 1.0)
        self._bad_steps += self._flag
        self._unsent += 1
        if self._unsent == _SEND_EVERY:
            if self._copy is None:
                self._copy = torch.zeros((), dtype=torch.float32, device="cpu")
                self._copy = self._copy.pin_memory() if self._flag.is_cuda else self._copy  # or the copy would wait
            self._copy.copy_(self._report(), non_blocking=True)
            self._unsent = 0
        return self._flag

    def wait(self) -> None:
        """Raise if any update so far had a bad norm."""
        self._raise_if(None if self._flag is None else self._report())

    def _report(self) -> Tensor:
        """Return 0, or else 1 more than the first bad step."""
        assert self._flag is not None and self._bad_steps is not None
        return self._flag * (self._step + 2 - self._bad_steps).clamp(min=1)

    def _raise_if(self, report: Tensor | None) -> None:
        if report is not None and (found := int(report.item())):
            self._flag = self._copy = None
            raise FloatingPointError(
                f"In step {found - 1}, the gradients held inf or NaN. Since then torch's fused kernels have left the "
                f"weights as they were, and any other update has spoilt them: go back to a checkpoint. {_REMEDY}"
            )


@torch.no_grad()
def _what_is_wrong(update: Update) -> str:
    engine, names = update.runtime.engine, []
    for name, param, grad in zip(
        *(joined([*update.slices, *update.waiting], key) for key in ("names", "params", "grads"))
    ):
        # Times 0, only an inf or a NaN leaves a trace.
        if engine.norm([param], [None if grad is None else grad * 0], NormMeter()).isnan():
            names.append(name)
    # A NaN spreads from where it begins towards the input, so the last tensor that has one is nearest to the cause.
    order = update.runtime.model.order
    names = sorted(update.runtime.peers.join_names(names), key=lambda name: -order.get(name, len(order)))
    when = f"In step {update.number}"
    if not names:
        return f"{when}, the norm of the gradients overflows"
    hint = " (the first of them is the last in the model)" if len(names) > 1 else ""
    return f"{when}, the gradients of {some(names)} hold inf or NaN{hint}"


# `max_grad_norm`: clips as `clip_grad_norm_` does, bit for bit where that works.


class Clipping(Stage):
    key = "max_grad_norm"
    needs = (Need.ALL_GRADIENTS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        check_before_clipping(update, [norm for _, norm, _ in measure(update)])
        for scope, norm, grads in measure(update):
            if not scope.max_norm:
                continue
            update.limits.append((norm, scope.max_norm))
            factor = torch.clamp(scope.max_norm / (norm + 1e-6), max=1.0)
            if factor.is_cpu and not is_fake(factor) and factor == 1:  # on an accelerator, asking would stall the queue
                continue
            present = [grad for grad in grads if grad is not None]
            if (
                scope.meter.were_uniform
                and not update.deferred_factors
                and present
                and present[0].device == factor.device
            ):
                foreach_mul_(present, factor)
            else:
                update.multiply(present, factor)

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> None:
        return None


# `max_grad_norm: {each: ...}`: clips each tensor's gradient by its own norm.


class ClippingEach(Stage):
    key = "max_grad_norm_each"
    needs = (Need.MODEL_TENSORS,)

    @torch.no_grad()
    def before(self, update: Update) -> None:
        limited = [
            (group_slice, limit)
            for group_slice in update.slices
            if (limit := group_slice.live.configured.get(self.key))
        ]
        measured = [batch for group_slice, limit in limited for batch in _measure_each(update, group_slice, limit)]
        if not update.runtime.peers.stage_keys:  # the stages of a pipeline do not share these norms
            check_before_clipping(update, [norms.max() for _, _, norms in measured])
        for grads, limit, norms in measured:
            update.limits.append((norms, limit))
            factors = torch.clamp(limit / (norms + 1e-6), max=1.0).unbind()
            update.multiply_each([pair for pair in zip(grads, factors) if pair[0] is not None])

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> None:
        return None


def _measure_each(update: Update, group_slice: Slice, limit: float) -> Iterator[tuple[list[Any], float, Tensor]]:
    """Yield gradients, their limit and a vector of their norms. Whole, dense ones on one device come together."""
    engine, whole = update.runtime.engine, dict[Any, list[Tensor]]()
    for param, grad in zip(group_slice.params, group_slice.grads):
        if engine.shows_shapes and type(grad) is Tensor and not grad.is_sparse:
            whole.setdefault((grad.device, grad.dtype), []).append(grad)
        elif grad is not None or not engine.shows_shapes:  # other processes may have a piece of it
            yield [grad], limit, engine.norm([param], [update.true_gradient(grad)], NormMeter(in_float32=True))[None]
    for grads in whole.values():
        yield grads, limit, torch.stack(float32_norms(list(map(update.true_gradient, grads))))
