"""What a monitor does in a step: it samples each group's rate and norms, and counts what happens between samples."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import LOGGER, is_logging, some
from .._torch import TorchGroup
from .clipping import TOTAL, Measured, measured_so_far
from .engine import Engine, Need, Slice
from .norms import NormMeter, float32_norms
from .update import Stage, Update

Sample = dict[str, float]
FIGURES = ("lr", "grad_norm", "peak_grad_norm", "weight_norm", "update_ratio", "skipped_steps", "clipped_steps")
COUNTS = FIGURES[-2:]
K = TypeVar("K")
_NEEDS = (Need.MODEL_TENSORS,)


class Monitor(Stage):
    """Watches one optimizer. For one that is not ours, hooks call `begin`, `look_at_gradients` and `end`."""

    key = "GroupMonitor"
    needs: tuple[Need, ...] = _NEEDS

    def __init__(self, named_groups: Callable[[], dict[str, TorchGroup]], every: int) -> None:
        self.steps = 0
        self.on_sample: Callable[[int, Sample], None] = lambda step, sample: None
        self.named_groups, self.every = named_groups, every
        self.idle = IdleTensors()
        self._figures: Sample = {}  # of the sample that is being taken
        self._weights: dict[str, list[Tensor]] = {}
        self._between = _BetweenSamples()
        self._engine = Engine()
        self._update: Callable[[], Update | None] = lambda: None  # weak, since it holds the gradients
        self._goes_on = False  # the step has further calls: SAM's second half, or other tensors' hooks
        self._last_step = -1
        self._squares: dict[int, float] = {}  # of the gradients that hooks have freed, by the id of their group's list

    def select(self, update: Update) -> None:
        engine = update.runtime.engine
        # It is called again after each closure, and for SAM's second half, when the weights have been moved already.
        # An engine with tensors of its own calls it for each group.
        is_same_step = (
            update is self._update() or self._goes_on or (_hides_tensors(engine) and update.step == self._last_step)
        )
        if not is_same_step:
            self.begin(engine)
        self._update, self._goes_on, self._last_step = weakref.ref(update), False, update.step

    def before(self, update: Update) -> None:
        self.look_at_gradients(update)

    def after(self, update: Update) -> None:
        self._goes_on = not update.has_gradients or update.only is not None
        if self._goes_on:
            return
        if not _hides_tensors(self._engine):
            self._between.add(update)
            if self._figures:
                self._figures.update(self._between.take(self._names_by_id()))
        self.end(update.number)

    def tolerates_inf(self) -> bool:
        return not self._weights  # a sampled step waits for the device anyway

    @torch.no_grad()
    def begin(self, engine: Engine) -> None:
        """Count a step, and if it is to be sampled, copy the weights."""
        is_sampled = self.steps % self.every == 0
        self.steps += 1
        self._engine, self._figures, self._weights, self._squares = engine, {}, {}, {}
        for name, group in self.named_groups().items() if is_sampled else ():
            if group.get("lr") is not None:
                self._figures[f"lr/{name}"] = float(group["lr"])
            if not _hides_tensors(engine):
                self._weights[name] = [param.detach().clone() for param in group["params"]]
                self._figures[f"weight_norm/{name}"] = self._norm(group["params"], self._weights[name])

    @torch.no_grad()
    def look_at_gradients(self, update: Update | None = None) -> None:
        if update and update.only:
            return self._look_at_one(update.only)
        if not self._weights:
            return self.idle.look(self._engine)
        # A hook zeroes a frozen group's gradients, but some engines do not run it.
        frozen = (
            {id(live.group["params"]) for live in update.live_groups if live.is_frozen_at(update.step)}
            if update
            else ()
        )
        training: dict[str, Tensor] = {}
        for name, group in self._sampled_groups():
            params = group["params"]
            if id(params) in frozen:
                self._figures[f"grad_norm/{name}"] = 0.0
            elif f"grad_norm/{name}" not in self._figures:  # LBFGS calls its closure several times
                grads = [update.true_gradient(param.grad) if update else param.grad for param in params]
                freed = self._squares.get(id(params), 0.0)
                self._figures[f"grad_norm/{name}"] = math.sqrt(freed + self._norm(params, grads) ** 2)
                names = group.get("param_names") or [f"{name}[{index}]" for index in range(len(params))]
                training.update(zip(names, params))
        if training:
            self.idle.sample(self._engine, training)

    def _look_at_one(self, only: Slice) -> None:
        self.idle.look_at_one(self._engine, only.params[0], only.grads[0], is_sampled=bool(self._weights))
        if self._weights:
            key = id(only.live.group["params"])
            self._squares[key] = self._squares.get(key, 0.0) + self._norm(only.params, only.grads) ** 2

    @torch.no_grad()
    def end(self, step: int) -> None:
        for name, group in self._sampled_groups():
            params, weight = group["params"], self._figures[f"weight_norm/{name}"]
            moved = self._norm(params, [old.sub_(param) for old, param in zip(self._weights[name], params)])
            self._figures[f"update_ratio/{name}"] = moved / weight if weight else 0.0
        figures, self._figures, self._weights = self._figures, {}, {}
        if figures:
            self._report(step, dict(sorted(figures.items(), key=lambda item: FIGURES.index(item[0].partition("/")[0]))))

    def _report(self, step: int, sample: Sample) -> None:
        self.on_sample(step, sample)

    def _sampled_groups(self) -> list[tuple[str, TorchGroup]]:
        return [item for item in self.named_groups().items() if item[0] in self._weights] if self._weights else []

    def _names_by_id(self) -> dict[int, str]:
        return {id(group): name for name, group in self.named_groups().items()}

    def _norm(self, params: list[Tensor], tensors: list[Any]) -> float:
        return float(self._engine.norm(params, tensors, NormMeter(in_float32=True)))


def _hides_tensors(engine: Engine) -> bool:
    return not engine.lacks.keys().isdisjoint(_NEEDS)


class LoggedMonitor(Monitor):
    """The key `monitor`. Its samples go to a trainer's logger, and without one to `logging`."""

    key = "monitor"
    needs = ()  # where an engine hides the tensors, it gives the rates

    def __init__(self) -> None:
        super().__init__(dict, 1)
        # An integration sets it. It takes a sample and its step, and returns whether the trainer has a logger.
        self.send: Callable[[Sample, int], bool] = lambda sample, step: False
        self._label = ""

    def select(self, update: Update) -> None:
        runtime, scheduling = update.runtime, update.runtime.live_scheduling()
        # Optimizers that step apart log side by side, so their counts and their parts' groups need their own names.
        part, only = (scheduling.schedules.part, scheduling.schedules.only) if scheduling else (None, None)
        table, prefix, self._label = runtime.table, f"{part}/" if part else "", part or "+".join(only or ())
        self.named_groups = lambda: {prefix + live.name: live.group for live in table.live_groups}
        self.every = runtime.options[self.key]["every"]
        if not self.steps:
            self.steps = update.number  # so that a resumed run samples the same steps
        super().select(update)

    def _report(self, step: int, sample: Sample) -> None:
        idle = self.idle.names()
        sample = {**sample, "without_gradient": len(idle)} if "skipped_steps" in sample else sample
        if self._label:
            shared = (*COUNTS, "without_gradient", f"peak_grad_norm/{TOTAL}")
            sample = {f"{key}/{self._label}" if key in shared else key: value for key, value in sample.items()}
        if not self.send(sample, step) and is_logging():
            LOGGER.info("step %d: %s", step, ", ".join(f"{key} {value:.4g}" for key, value in sample.items()))
        if idle and step and is_logging():  # at the first step, all that lies before a layer of zeros has none
            LOGGER.info("step %d: no gradient since the last sample in %s", step, some(idle))


class _BetweenSamples:
    """Counts and peaks over the steps since the last sample. They stay on the device until the next."""

    def __init__(self) -> None:
        self._counts: dict[str, Any] = dict.fromkeys(COUNTS, 0)
        self._of_scopes: dict[str, Tensor] = {}  # the peaks, by the name that they are reported under
        self._of_torch_groups: dict[tuple[int, ...], Tensor] = {}  # a vector of peaks, by the ids of its torch groups
        self._owners: dict[str, tuple[Any, tuple[int, ...], Tensor]] = {}  # for each scope; see `_of_groups`

    @torch.no_grad()
    def add(self, update: Update) -> None:
        flags = [flag for flag in (update.found_inf, vars(update.optimizer).get("found_inf")) if flag is not None]
        is_skipped = update.skipped or (bool(flags) and _any([flag > 0 for flag in flags]))
        self._counts["skipped_steps"] = self._counts["skipped_steps"] + is_skipped
        if update.limits:
            is_clipped = _any([norms > limit for norms, limit in update.limits])
            self._counts["clipped_steps"] = self._counts["clipped_steps"] + (is_clipped > is_skipped)
        for measured in measured_so_far(update):
            if by_group := self._of_groups(update, measured):
                _keep_peak(self._of_torch_groups, *by_group)
            if (name := measured.scope.name) == TOTAL or not by_group:
                # A scope may span several torch groups, of which one has the scope's name.
                _keep_peak(self._of_scopes, name if name == TOTAL else f"{TOTAL}/{name}", measured.norm)

    def _of_groups(self, update: Update, measured: Measured) -> tuple[tuple[int, ...], Tensor] | None:
        """Return the ids of a scope's torch groups and their norms, if those need no second look at the gradients."""
        scope, each, runtime = measured.scope, measured.scope.meter.each, update.runtime
        if not runtime.engine.shows_shapes or runtime.peers.stage_keys or update.deferred_factors:
            return None
        is_present = [grad is not None for grad in measured.grads]
        if self._owners.get(scope.name, (None,))[0] != (scope, is_present):
            of_tensor = list(
                chain.from_iterable(
                    repeat(id(group_slice.live.group), len(group_slice.params)) for group_slice in update.slices
                )
            )
            owners = [of_tensor[position] for position, present in zip(scope.positions, is_present) if present]
            number_of = {group: number for number, group in enumerate(dict.fromkeys(owners))}
            numbers = torch.tensor([number_of[group] for group in owners], dtype=torch.int64, device="cpu")
            numbers = numbers.to(measured.norm.device, non_blocking=True)
            self._owners[scope.name] = (scope, is_present), tuple(number_of), numbers
        _, groups, numbers = self._owners[scope.name]
        if each is None:
            return (groups, measured.norm[None]) if len(groups) == 1 else None
        each = each.float()
        return groups, each.new_zeros(len(groups)).index_add_(0, numbers, each * each).sqrt_()

    def take(self, names: dict[int, str]) -> Sample:
        """Return the figures, and begin anew. `names` has each torch group's name by its id."""
        peaks = {name: float(peak) for name, peak in self._of_scopes.items()}
        for groups, vector in self._of_torch_groups.items():
            for name, peak in zip(map(names.get, groups), vector.tolist()):
                if name:
                    peaks[name] = max(peak, peaks.get(name, 0))
        figures: Sample = {key: int(count) for key, count in self._counts.items()}
        self._counts, self._of_scopes, self._of_torch_groups = dict.fromkeys(COUNTS, 0), {}, {}
        return figures | {f"peak_grad_norm/{name}": peak for name, peak in peaks.items()}


def _keep_peak(peaks: dict[K, Tensor], key: K, norm: Tensor) -> None:
    norm = norm.nan_to_num(0.0, 0.0)  # such a step is skipped, or ends the run
    peaks[key] = torch.maximum(peaks.get(key, norm), norm)


def _any(flags: list[Tensor]) -> Tensor:
    return torch.stack([flag.any().to(flags[0].device) for flag in flags]).any() if len(flags) > 1 else flags[0].any()


class IdleTensors:
    """Finds the tensors whose gradient is missing or all zero in every step from one sample to the next.

    Between samples it reads only the gradients that were missing or zero at the last one: in a healthy run, none.
    """

    def __init__(self) -> None:
        self._idle: dict[str, weakref.ref[Tensor]] = {}  # as of the last sample
        self._unseen: list[weakref.ref[Tensor]] = []  # no gradient has come since then, or only one that is in doubt
        self._in_doubt = WeakIdKeyDictionary()  # for each of those, the sum of its norms since then
        self._had_one = WeakIdKeyDictionary()  # since the last sample
        self._had_one_now = WeakIdKeyDictionary()  # from a backward hook, in the step that is being sampled

    def names(self) -> list[str]:
        """Return those of the last sample that have had no gradient since either."""
        return [
            name for name, ref in self._idle.items() if (param := ref()) is not None and not self._has_had_one(param)
        ]

    def look(self, engine: Engine) -> None:
        """Look at a step between two samples."""
        unseen, doubtful = [], []
        for ref in self._unseen:
            if (param := ref()) is None:
                continue
            if param in self._in_doubt:
                unseen.append(ref)
                doubtful.append(param)
            elif param.grad is None and engine.shows_shapes:  # else other processes may have a piece of it
                unseen.append(ref)
            else:
                self._had_one[param] = True
        self._unseen = unseen
        for param, norm in zip(doubtful, _norms(engine, doubtful)):
            self._in_doubt[param] = self._in_doubt[param] + norm

    def look_at_one(self, engine: Engine, param: Tensor, grad: Tensor, *, is_sampled: bool) -> None:
        if is_sampled:
            self._had_one_now[param] = bool(engine.norm([param], [grad], NormMeter(in_float32=True)))
        elif param in self._in_doubt:
            self._in_doubt[param] = self._in_doubt[param] + engine.norm([param], [grad], NormMeter(in_float32=True))
        else:
            self._had_one[param] = True

    def sample(self, engine: Engine, params: dict[str, Tensor]) -> None:
        """Look at a sampled step, and begin the next span."""
        norms = _norms(engine, list(params.values()))
        silent = {
            name: param
            for (name, param), norm in zip(params.items(), _as_floats(norms))
            if not norm and not self._had_one_now.get(param) and (param.numel() or not engine.shows_shapes)
        }
        self._idle = {name: weakref.ref(param) for name, param in silent.items() if not self._has_had_one(param)}
        self._unseen = list(map(weakref.ref, params.values()))
        self._in_doubt = WeakIdKeyDictionary(dict.fromkeys(silent.values(), 0.0))
        self._had_one, self._had_one_now = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def _has_had_one(self, param: Tensor) -> bool:
        return param in self._had_one or bool(self._in_doubt.get(param, 0.0))


def _norms(engine: Engine, params: list[Tensor]) -> list[Any]:
    """Return the norm of each one's gradient, over all processes. That of a missing one is 0."""
    norms: list[Any] = [0.0] * len(params)
    whole = []
    for place, param in enumerate(params):
        if engine.shows_shapes and type(param.grad) is Tensor and not param.grad.is_sparse:
            whole.append(place)
        elif param.grad is not None or not engine.shows_shapes:
            norms[place] = engine.norm([param], [param.grad], NormMeter(in_float32=True))
    for place, norm in zip(whole, float32_norms([params[place].grad for place in whole])):  # type: ignore[misc]
        norms[place] = norm
    return norms


def _as_floats(norms: list[Tensor | float]) -> list[float]:
    """Read them with one wait for the device."""
    tensors = [norm for norm in norms if isinstance(norm, Tensor)]
    values = iter(torch.stack([norm.to(tensors[0]) for norm in tensors]).tolist() if tensors else ())
    return [next(values) if isinstance(norm, Tensor) else norm for norm in norms]
