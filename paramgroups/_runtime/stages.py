"""The features of the step, in their order. Those of a few lines stand here, and the others have a file each."""

from __future__ import annotations

import dataclasses
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .._config.settings import Group, Settings
from .._errors import Problems, some
from .._planning.limits import HALVES, require_key
from .._schedules.timeline import has_stopped, is_frozen
from .._torch import before_clipping
from .._views.tensors import take_rows
from .._views.view import precision_in, views_in
from .accumulation import Accumulation
from .clipping import Clipping, ClippingEach, NonFinite
from .engine import Need, Slice, joined, whole_groups
from .groups import LiveGroup
from .monitor import LoggedMonitor
from .runtime import Runtime
from .spikes import SkipSpikes
from .update import Stage, Update

# `in_backward`: each tensor is updated as soon as its gradient is whole. `_runtime.backward` has the hooks.


_SCALER = (
    "in_backward cannot work with a GradScaler: the weights have been updated already, by scaled gradients. "
    "Start again without the scaler, in bfloat16, or without in_backward."
)
_STAGES: weakref.WeakSet[InBackward] = weakref.WeakSet()


class InBackward(Stage):
    key = "in_backward"
    needs = (Need.FINAL_GRADIENTS,)

    def __init__(self) -> None:
        self.updated: set[int] = set()  # the ids of the tensors that a hook has updated since the last `step`
        _STAGES.add(self)
        before_clipping(_refuse_clipping)

    def note_gradient(self, name: str, param: Tensor) -> None:
        """Raise if it is the tensor's second since the last `step`."""
        if id(param) in self.updated:
            param.grad = None
            raise RuntimeError(
                f"{name} has a second gradient before optimizer.step(), but in_backward has updated it already. "
                "Call step after every backward. To accumulate gradients, remove in_backward."
            )
        self.updated.add(id(param))

    def select(self, update: Update) -> None:
        if update.only is None:
            self.updated.clear()
            if "found_inf" in vars(update.optimizer):
                raise RuntimeError(_SCALER)


def _refuse_clipping(params: list[Tensor], limit: float) -> None:
    """Raise if somebody clips tensors that have been updated. Trainers ask for a norm by clipping to inf."""
    if limit != math.inf and any(not stage.updated.isdisjoint(map(id, params)) for stage in _STAGES):
        raise RuntimeError(
            "The loop clips the gradients, but in_backward has used and freed them already, so this step was not "
            "clipped. Remove in_backward, or remove the clipping and set max_grad_norm: {each: ...} in the config."
        )


# `frozen_until` and `frozen_after`: leave the groups that wait, or have stopped, out of the update.


class Freezing(Stage):
    key = "frozen_until"
    needs = (Need.FROZEN_GRADIENTS,)

    def select(self, update: Update) -> None:
        update.slices = [group_slice for group_slice in update.slices if not group_slice.live.is_frozen_at(update.step)]

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> str | None:
        if waiting := [live.name for live in live_groups if is_frozen(live.frozen_until, step)]:
            return f"frozen_until: no replay would ever update {some(waiting)}. Capture after the last thaw."
        return None


class Stopping(Freezing):
    key = "frozen_after"

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> str | None:
        ends = {live.name: end for live in live_groups if (end := live.configured.get(self.key))}
        if going := [name for name, end in ends.items() if not has_stopped(end, step)]:
            return f"frozen_after: the replays would never stop updating {some(going)}. Capture after that."
        return None


# `rows`, `split` and `as_matrices`. The later stages see only the gradient of the rows that train.


class Rows(Stage):
    key = "rows, split or as_matrices"
    needs = (Need.MODEL_SHAPES,)
    changes_views = True

    @torch.no_grad()
    def select(self, update: Update) -> None:
        cuts = update.runtime.model.cuts
        for index, group_slice in enumerate(update.slices):
            if cuts.keys().isdisjoint(group_slice.names):
                continue
            grads = list(group_slice.grads)
            for place, cut in enumerate(map(cuts.get, group_slice.names)):
                if cut and cut.rows is not None and grads[place] is not None and grads[place].shape == cut.shape:
                    grads[place] = take_rows(cut, grads[place])
            update.slices[index] = dataclasses.replace(group_slice, grads=grads)

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> None:
        return None


# `precision`: the class updates float32 values of half-precision tensors. `_views.precision` makes those.


class Precision(Stage):
    """It also takes part without its key, wherever a tensor is in half precision."""

    key = "precision"
    changes_views = True

    def select(self, update: Update) -> None:
        for group_slice in update.slices:
            if group_slice.live.rounds_by_default:
                _check_default(update, group_slice)
            pairs = zip(group_slice.params, group_slice.grads)
            halves = [grad for param, grad in pairs if grad is not None and precision_in(group_slice.live, param)]
            update.deferred_factors.update(dict.fromkeys(map(id, halves)))

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> str | None:
        for live in live_groups:
            counts_on_device = live.rounds_by_default and live.group.get("capturable")
            if not counts_on_device and any(precision_in(live, p) == "stochastic" for p in live.group["params"]):
                return "precision: every replay would round with the same draws. Write master."
        return None


def _check_default(update: Update, group_slice: Slice) -> None:
    """Raise as the build does, for a model that was cast after it."""
    runtime = update.runtime
    settings = runtime.inner_optimizers[group_slice.live.optimizer].settings.optimizer
    dtypes: dict[str, torch.dtype] = {
        name: p.dtype for name, p in zip(group_slice.names, group_slice.params) if p.dtype in HALVES
    }
    require_key(settings, dtypes, problems := Problems())
    problems.raise_any()


# GradScaler's work, which it leaves to an optimizer with `fused: true` so that no step waits for the device.
#
# For one step it sets two attributes of the optimizer: `grad_scale`, by which the gradients are still multiplied, and
# `found_inf`, which says whether to skip. torch's fused kernels read both on the device.


def with_scaler(stages: list[Stage]) -> list[Stage]:
    """Add the stages that do what the kernel cannot. They set an attribute to None once they have dealt with it."""
    return [_Unscaling(stages), *stages, _Skipping()]


def step_handles_scaling(runtime: Runtime) -> bool:
    """Return whether a GradScaler should leave unscaling and skipping to the step."""
    if runtime.options.get(InBackward.key):  # so that the step learns of the scaler, and can refuse it
        return True
    if views := views_in(runtime.model.cuts, runtime.table.live_groups):  # the scaler itself refuses float16 gradients
        return any(view.precision and param.dtype == torch.float16 for param, view in views.items())
    has_kernels = all(inner.traits.has_kernels for inner in runtime.inner_optimizers.values())
    return has_kernels and all(live.group.get("fused") for live in runtime.table.live_groups)


class _Unscaling(Stage):
    def __init__(self, others: list[Stage]) -> None:
        self._others = others

    @torch.no_grad()
    def before(self, update: Update) -> None:
        optimizer: Any = update.optimizer
        if optimizer.grad_scale is not None and (self._others or not update.kernel_reads_scaler):
            slices = [*update.slices, *update.waiting]
            frozen = set(update.live_groups).difference(group_slice.live for group_slice in slices)
            grads = joined([*slices, *whole_groups([live for live in update.live_groups if live in frozen])], "grads")
            update.multiply([grad for grad in grads if grad is not None], optimizer.grad_scale.float().reciprocal())
            optimizer.grad_scale = None
        if not all(stage.tolerates_inf() for stage in self._others):
            _skip_on_host(update)

    def tolerates_inf(self) -> bool:
        return True


class _Skipping(Stage):
    """It comes last, because processes may differ in their kernels, and must all join the other stages' sums."""

    def before(self, update: Update) -> None:
        if not update.kernel_reads_scaler:
            _skip_on_host(update)

    def tolerates_inf(self) -> bool:
        return True


def _skip_on_host(update: Update) -> None:
    optimizer: Any = update.optimizer
    update.skipped, optimizer.found_inf = bool(optimizer.found_inf), None


# In the order in which they run before the update.
STAGES: list[type[Stage]] = [
    LoggedMonitor,
    InBackward,
    Freezing,
    Stopping,
    Rows,
    Precision,
    NonFinite,
    SkipSpikes,
    Accumulation,
    Clipping,
    ClippingEach,
]


def stages_set_by(settings: Settings, groups: list[Group]) -> list[type[Stage]]:
    """Return the stages whose key a config sets, at the top level or in one of `groups`."""
    given = [settings.options, *(group.controls for group in groups)]
    keys = {key for values in given for key, value in values.items() if value}
    if any(entry.cut_keys for entry in (*groups, *settings.rules.values())):
        keys.add(Rows.key)
    return [stage for stage in STAGES if stage.key in keys]


def stages_set_in(runtime: Runtime) -> list[type[Stage]]:
    """Return the stages whose key a running optimizer has, at the top level or in some group."""
    settings = [runtime.options, *(live.configured for live in runtime.table.live_groups)]
    keys = {stage.key for stage in STAGES if any(values.get(stage.key) for values in settings)}
    if runtime.model.cuts:
        keys.add(Rows.key)
    return [stage for stage in STAGES if stage.key in keys or stage.key in runtime.peers.stage_keys]


def histories_of(runtime: Runtime) -> tuple[tuple[str, Any], ...]:
    """Return each stage's key and history, for a checkpoint."""
    found = [(stage.key, runtime.instance_of(stage).history()) for stage in STAGES if runtime.options.get(stage.key)]
    return tuple(item for item in found if item[1] is not None)


def set_histories(runtime: Runtime, histories: tuple[tuple[str, Any], ...]) -> None:
    for stage in [stage for stage in STAGES if runtime.options.get(stage.key)]:
        runtime.instance_of(stage).set_history(dict(histories).get(stage.key))


class ActiveStages:
    """Finds the stages that take part, anew only when the groups or the engine have changed."""

    def __init__(self) -> None:
        self._found_for: object = None
        self._stages: list[Stage] = []
        self._with_halves: list[Stage] = []

    def stages_for(self, runtime: Runtime, has_halves: bool = False) -> list[Stage]:
        engine = runtime.engine
        if self._found_for != (runtime.table.version, engine):
            self._found_for = runtime.table.version, engine
            chosen = stages_set_in(runtime)
            self._stages, self._with_halves = (
                [
                    runtime.instance_of(stage)
                    for stage in STAGES
                    if stage in wanted and stage.key not in engine.does_itself
                ]
                for wanted in (chosen, [*chosen, Precision])
            )
        # A watcher sees the gradients before any stage has changed them, and the weights after all have.
        return [*runtime.watchers, *(self._with_halves if has_halves else self._stages)]
