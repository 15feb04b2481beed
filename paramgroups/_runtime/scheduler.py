"""The scheduler. `GroupScheduler` has torch's interface, and `Scheduling` puts the scheduled values into the table."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._config.schedules import SCHEDULE_KEYS
from .._config.values import as_float
from .._errors import some, suggest, warn
from .._schedules.curves import Metric
from .._schedules.descriptions import spelt_defaults
from .._schedules.timeline import Track, values_at
from .._stored.old_pickles import scheduler_state
from .._stored.records import pack, unpack, versioned
from .._torch import SequenceMember, StateDict, TorchGroup, has_torch_scheduler
from .._wrappers import innermost
from .groups import LiveGroup, plain
from .resuming import Position, convert_epochs, plateau_of, read_position, refuse_other_unit, stored_metric
from .runtime import Runtime, runtime_of
from .schedules import (
    BaseRates,
    Scales,
    Schedules,
    factors_between,
    follow_renamed_groups,
    keys_of,
    scale_of,
    scaled_alone,
    scaled_base_rate,
    unused_keys,
    warn_of_edited_initial_lr,
    warn_of_stored_base_lrs,
)
from .table import Target


class GroupScheduler(SequenceMember):
    """The scheduler that the factory returns. Do not construct it yourself.

    It sets only the values that have a schedule, so any other can be edited by hand or driven by a second scheduler.
    Its state is the step count, `last_epoch`, with the metrics and the scales that it was given.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> optimizer, scheduler = OptimizerFactory(lr=1.0, schedule="linear")(torch.nn.Linear(2, 2), total_steps=4)
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.75]
    """

    __module__ = "paramgroups"

    # No attribute may be called `total_steps`: Accelerate would take this for a OneCycleLR.
    def __init__(self, optimizer: Optimizer, schedules: Schedules) -> None:
        self._scheduling = Scheduling(optimizer, schedules)
        self._step_count = 1  # Accelerate counts in it

    @property
    def optimizer(self) -> Optimizer:
        return self._scheduling.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._scheduling.optimizer = optimizer

    @property
    def last_epoch(self) -> int:
        """The step: how often `step` has been called, from the start of the run."""
        return self._scheduling.last_epoch

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self._scheduling.last_epoch = step

    def step(self, metric: float | Tensor | None = None, *, tokens: int | Tensor | None = None) -> None:
        """Advance by one step.

        Args:
            metric: for ReduceLROnPlateau, which needs one in each `interval` once any warm-up is over.
            tokens: the tokens of this update, over all processes. Durations in tokens then go by their sum.
        """
        self._scheduling.step(metric, tokens)

    def scale(self, factor: float, group: str | None = None) -> None:
        """Multiply the lr from now on, on top of any schedule. The factor is stored with the scheduler's state.

        Args:
            factor: a number that is not negative. The factors of several calls multiply.
            group: the name of a group of the config, or of one torch group. Left out, all groups are scaled.

        >>> import torch
        >>> from paramgroups import OptimizerFactory
        >>> _, scheduler = OptimizerFactory(lr=1.0, schedule="linear")(torch.nn.Linear(2, 2), total_steps=4)
        >>> scheduler.scale(0.5)
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.375]
        """
        self._scheduling.scale(factor, group)

    def get_last_lr(self) -> list[Any]:
        """Return the lr in force in each torch group."""
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in rates]

    get_lr = get_last_lr

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_last_lr()

    @property
    def base_lrs(self) -> list[Any]:
        """Each torch group's lr before any schedule. An edit acts as `scale` does, from the next step on."""
        return self._scheduling.base_lrs()

    @base_lrs.setter
    def base_lrs(self, rates: list[Any]) -> None:
        self._scheduling.set_base_lrs(list(rates))

    def state_dict(self) -> StateDict:
        """Return the step as `last_epoch`, and under `metrics` all else that the scheduler was given."""
        return self._scheduling.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Go to the stored step. The values come from today's config.

        Args:
            state_dict: what `state_dict` gave, or the state of any torch scheduler, which gives its step.
        """
        self._scheduling.load_state_dict(state_dict)

    def _take_turn(self, step: int) -> None:
        self._scheduling.take_turn(step)

    def __getstate__(self) -> dict[str, Any]:
        attributes, scheduling = {**vars(self), "optimizer": self.optimizer}, self._scheduling
        del attributes["_scheduling"]
        if scheduling.has_foreign_step:
            attributes["_has_foreign_step"] = True
        stored = {key: getattr(scheduling, key) for key in PICKLED}
        return versioned(schedules=pack(scheduling.schedules), attributes=attributes, **stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = scheduler_state(state)
        attributes = dict(state["attributes"])
        self._scheduling = Scheduling(attributes.pop("optimizer"), unpack(state["schedules"]))
        self._scheduling.has_foreign_step = attributes.pop("_has_foreign_step", False)
        vars(self._scheduling).update({key: state[key] for key in PICKLED})
        vars(self).update(attributes)


def scheduling_of(scheduler: GroupScheduler) -> Scheduling:
    return scheduler._scheduling  # noqa: SLF001


# What a pickle holds.
PICKLED = ("metrics", "scales", "metric_comes_apart", "has_warned", "is_in_sequence", "awaits_turn", "started_at")


class _Followed(NamedTuple):
    """What the scheduler writes at each step, as of one version of the table."""

    version: int
    targets: list[Target]
    curves: list[Track]  # those that the targets follow, each once
    gated: list[LiveGroup]  # their lr has no schedule, and is 0 while they are frozen
    pasted: list[LiveGroup]  # their lr comes from a pasted scheduler
    groups: list[TorchGroup]  # those with an `initial_lr` of ours
    initial_rates: list[float]  # for each of those


class Scheduling:
    """The state and the work behind a `GroupScheduler`, for the rest of the package to call."""

    def __init__(self, optimizer: Optimizer, schedules: Schedules) -> None:
        self.optimizer = optimizer
        self.metrics: list[Metric] = []
        self.scales: Scales = {}
        self.metric_comes_apart = False  # a trainer steps at each update, and reports the metric by `observe`
        self.has_warned = False
        self.has_foreign_step = False  # it has loaded the state of another class
        # In a SequentialLR, which lets another scheduler set the rates before and after our turn.
        self.is_in_sequence = self.awaits_turn = False
        self.started_at = 0
        self.count_tokens: Callable[[], int] | None = None  # a trainer's, for each step
        self.attach(schedules)

    def attach(self, schedules: Schedules, earlier: Schedules | None = None) -> None:
        runtime = runtime_of(innermost(self.optimizer))
        assert runtime
        self.runtime: Runtime = runtime
        runtime.scheduling = weakref.ref(self)
        schedules.share_sources(earlier)
        self.schedules, self.plateau_schedulers = schedules, schedules.plateau_schedulers
        self._followed = _Followed(-1, [], [], [], [], [], [])
        self._checks_scales = False  # at the next step, because they were loaded

    @property
    def takes_metric(self) -> bool:
        return bool(self.plateau_schedulers)

    @property
    def last_epoch(self) -> int:
        """The step: how often `step` has been called, from the start of the run."""
        return -1 if self.awaits_turn else self.runtime.clock.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self.awaits_turn = step < 0  # SequentialLR takes each of its schedulers back by one
        self.is_in_sequence |= self.awaits_turn
        self.runtime.clock.set_step(max(step, 0))

    def step(self, metric: float | Tensor | None, tokens: int | Tensor | None) -> None:
        clock, step = self.runtime.clock, self.last_epoch + 1
        if tokens is None and self.count_tokens:
            tokens = self.count_tokens()
        total = clock.tokens if tokens is None and clock.tokens is None else self._tokens_after(tokens)
        self._take_edits()
        if metric is not None and self.takes_metric:
            self._note_metric(metric, step)
        elif self.takes_metric and self.needs_metric():
            raise TypeError(
                "A group's schedule is ReduceLROnPlateau, which needs a metric. Call scheduler.step(metric). "
                "To pass one only with the last update of each epoch, set interval: epoch in the schedule."
            )
        updates = clock.updates_since_move
        is_first = step == self.started_at + 1
        if is_first and 1 < updates == self.schedules.sizes.steps_per_epoch and self.schedules.counts_epochs:
            raise RuntimeError(
                f"scheduler.step was first called after {updates} updates, a whole epoch, but the schedule "
                "counts the epochs itself. Call it after every update."
            )
        clock.move_to(step)
        clock.set_tokens(total)
        self.awaits_turn = False
        self.write(warns=True)
        if self._checks_scales:
            self._warn_of_unused_scales()
        if clock.loaded_updates and self.has_foreign_step:
            refuse_other_unit(self, self.started_at)

    def scale(self, factor: float, group: str | None) -> None:
        number = as_float(factor)
        if number is None or not 0 <= number < math.inf:
            raise ValueError(f"factor is {factor!r}. Pass a finite number that is not negative.")
        live_groups = self.runtime.table.sync_groups(self.optimizer.param_groups)
        renamed: dict[Any, str] = {live.group.get("name"): live.name for live in live_groups}
        names = {**renamed, **{name: name for live in live_groups for name in keys_of(live) if name}}
        if group is not None and group not in names:
            raise ValueError(f'There is no group "{group}". {suggest(group, map(str, names))}')
        key = None if group is None else names[group]
        for live in live_groups:
            if key in keys_of(live) and live.group.get("lr") is None:
                raise ValueError(f'Group "{live.name}" has no lr to scale. Name a group that has one.')
        self._take_edits()
        self._accept_loaded_rates()
        self.scales = {**self.scales, key: self.scales.get(key, 1.0) * number}
        self.write()

    def base_lrs(self) -> list[Any]:
        return BaseRates(self._base_rates(self.live_groups()), self.set_base_lrs)

    def state_dict(self) -> StateDict:
        self._take_edits()
        # Not under a key of their own: distributed checkpointing loads only where the keys are those that were saved.
        scales = [("scale", group, factor) for group, factor in self.scales.items()]
        metrics = list(map(stored_metric, self.metrics))
        tokens = [] if self.runtime.clock.tokens is None else [("tokens", self.runtime.clock.tokens)]
        return {"last_epoch": self.last_epoch, "metrics": [*metrics, *scales, *tokens]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        position = read_position(state_dict, may_wait=self.is_in_sequence)
        if self.takes_metric and "metrics" not in state_dict:
            bases = [
                live.configured["values"]["lr"]
                for live in self.live_groups()
                if self.schedules.of(live).plateau_schedulers
            ]
            position.metrics.extend(plateau_of(state_dict, max(bases)))
        self.load(position)
        self.has_foreign_step = "metrics" not in state_dict
        self.convert_epochs()
        warn_of_stored_base_lrs(state_dict.get("base_lrs"), self.live_groups(), self.schedules, self.scales)

    def load(self, position: Position) -> None:
        self.go_to(position, places=True)
        self._accept_loaded_rates()
        self._checks_scales = bool(self.scales)

    @property
    def position(self) -> Position:
        return Position(self.last_epoch, list(self.metrics), dict(self.scales), self.runtime.clock.tokens)

    def go_to(self, position: Position, *, places: bool = False) -> None:
        """Set the state. With `places` it is the user's choice, which no load of the optimizer changes."""
        self.runtime.clock.move_to(max(position.step, 0), starts=False)
        if places:
            self.runtime.clock.place()
        self.runtime.clock.set_tokens(position.tokens)
        self.metrics, self.scales, self.awaits_turn = position.metrics, position.scales, position.step < 0
        self.started_at = position.step
        self.write_after_load()

    def write_after_load(self) -> None:
        """Set the values anew, after the optimizer or the scheduler has loaded."""
        self.follow_renamed_groups()
        if not self.is_in_sequence:  # else it may be another's turn, whose rates came with the optimizer's state
            self.write()

    def follow_renamed_groups(self) -> None:
        self.scales = follow_renamed_groups(self.scales, self.runtime.table.sync_groups(self.optimizer.param_groups))

    def _warn_of_unused_scales(self) -> None:
        self._checks_scales = False
        if unused := unused_keys(self.scales, self.runtime.table.live_groups):
            warn(
                f"The scheduler's state has a scale for {some(unused)}, and no group has such a name now. If a group "
                "was renamed, call scheduler.scale(factor, group) with its new name.",
                callers=2,
            )

    def convert_epochs(self) -> None:
        """Convert a step that another scheduler has counted in epochs. Either of the two loads may be the last."""
        if self.has_foreign_step and self.schedules.counts_epochs:
            convert_epochs(self, self.schedules.sizes.steps_per_epoch)

    def live_groups(self) -> list[LiveGroup]:
        return self.runtime.table.sync_groups(self.optimizer.param_groups)

    def _base_rates(self, live_groups: list[LiveGroup]) -> list[Any]:
        return [scaled_base_rate(live, self.schedules, self.scales) for live in live_groups]

    def set_base_lrs(self, rates: list[Any]) -> None:
        factors = factors_between(live_groups := self.live_groups(), self._base_rates(live_groups), rates)
        self._accept_loaded_rates()
        for name, factor in factors.items():
            self.scales = scaled_alone(self.scales, live_groups, name, factor)

    def _tokens_after(self, tokens: int | Tensor | None) -> int | None:
        """Return the count after a step with these tokens. Steps without a count have the planned number."""
        clock, planned = self.runtime.clock, self.schedules.sizes.tokens_per_step
        number = planned or 0 if tokens is None else as_float(tokens)
        if number is None or not 0 <= number < math.inf or number % 1:
            raise ValueError(f"tokens is {tokens!r}. Pass a whole number that is not negative.")
        if tokens is not None and not planned:
            return clock.tokens
        return (clock.step * (planned or 0) if clock.tokens is None else clock.tokens) + int(number)

    @property
    def by_tokens(self) -> float | None:
        """The steps that the tokens or the epochs so far would have taken as planned. None where that is the step."""
        clock, sizes = self.runtime.clock, self.schedules.sizes
        if sizes.counted == "epoch":
            return clock.step + clock.epochs_ahead if clock.epochs_ahead else None
        return self.steps_for(clock.tokens)

    def follow_epochs(self, planned_step: int) -> None:
        """Take the step at which the run would be by a trainer's count of epochs, were all as long as planned."""
        clock = self.runtime.clock
        if planned_step - clock.step != clock.epochs_ahead:
            self._take_edits()
            clock.set_epochs_ahead(planned_step - clock.step)
            self.write()

    def keep_time(self, step: int) -> None:
        """Take a trainer's step while another scheduler sets the rates. A group that thaws gets its first from us."""
        clock = self.runtime.clock
        waiting = [live for live in self.live_groups() if live.is_frozen_at(clock.step)]
        clock.move_to(step)
        self._hold_by_tokens(self.live_groups())
        for live in [live for live in waiting if not live.is_frozen_at(step) and not live.group.get("lr")]:
            self.runtime.table.mark_seen(live)
            self.write_only(live)

    def take_turn(self, step: int) -> None:
        self.runtime.clock.move_to(step)
        self.awaits_turn = False
        self.write()

    def _note_metric(self, metric: float | Tensor, step: int) -> None:
        is_timed = any(replay.is_selective for replay in self.plateau_schedulers)
        step += self.runtime.clock.epochs_ahead
        self.metrics.append((step, float(metric)) if is_timed else float(metric))

    def needs_metric(self) -> bool:
        """Return whether the next step must be given one."""
        last = self.metrics[-1] if self.metrics else None
        # A run that starts late, or from a state without steps, has had no chance to give one.
        given_at = max(last[0] if isinstance(last, tuple) else 0, self.started_at)
        is_missed = any(replay.misses_metric(self.last_epoch + 1, given_at) for replay in self.plateau_schedulers)
        return is_missed and not self.metric_comes_apart

    def observe(self, metric: float | Tensor, *, is_chosen: bool = False) -> None:
        """Take a trainer's metric. With `is_chosen` the trainer keeps the interval, so that each one counts."""
        self._take_edits()
        if is_chosen and not any(replay.ignores_until for replay in self.plateau_schedulers):
            self.metrics.append(float(metric))
        else:
            self._note_metric(metric, self.last_epoch)
        self.write()

    def admit(self, live: LiveGroup) -> None:
        """Give a group that the user is adding the top-level schedules. Raises if they do not suit it."""
        values = live.configured["values"]
        if "lr" in self.schedules.defaults.schedules and "initial_lr" in values:  # as torch's schedulers read it
            values["lr"] = values["initial_lr"]
        timeline, description = self.schedules.for_added_group(values)
        live.configured.update(description)
        live.defaults = spelt_defaults(self.schedules.defaults)
        plateau_schedulers = self.schedules.add(live.name, timeline).plateau_schedulers
        self.plateau_schedulers = list(dict.fromkeys([*self.plateau_schedulers, *plateau_schedulers]))

    def _admit_restored(self, live_groups: list[LiveGroup]) -> None:
        """Schedule the groups that were added in an earlier run, which a trainer has put back into `param_groups`."""
        for live in live_groups:
            is_scheduled = any(map(live.configured.get, (*SCHEDULE_KEYS.values(), "option_schedules")))
            if live.added and is_scheduled and not live.split_from and live.name not in self.schedules.timelines:
                self.admit(live)

    def set_base_of_added(self, live: LiveGroup, base: float) -> None:
        """Draw the schedule of a group that the user has added from another base value."""
        live.configured["values"]["lr"] = base
        self.admit(live)
        self.runtime.table.add_keys(live, {"initial_lr": base})
        self._followed = self._followed._replace(version=-1)

    def steps_for(self, tokens: int | None) -> float | None:
        return None if tokens is None else self.schedules.sizes.steps_for(tokens)

    def rate_at(self, live: LiveGroup, step: int, by_tokens: float | None = None) -> float | None:
        tracks = self.schedules.of(live).listed()
        rates = values_at([track for track in tracks if track.what == "lr"], step, self.metrics, by_tokens)
        return rates[0] * scale_of(self.scales, live) if rates else None

    def write(self, *, warns: bool = False) -> None:
        table = self.runtime.table
        live_groups = table.sync_groups(self.optimizer.param_groups)
        if self._followed.version != table.version:
            self._admit_restored(live_groups)
            self._followed = self._follow(live_groups)
        edited = self._set(self._followed)
        if self._followed.pasted and self.schedules.follow_late_options(self._followed.pasted):
            self._followed = self._follow(live_groups)
            self._set(self._followed)
        if self.schedules.sizes.tokens_per_step or self.schedules.sizes.counted == "epoch":
            self._hold_by_tokens(live_groups)
        if edited and warns and not self.has_warned:
            self.has_warned, (live, what) = True, edited[0]
            warn(
                f'The {what} of group "{live.name}" was edited, and its schedule has now overwritten that. '
                "To change a rate for good, call scheduler.scale(factor, group).",
                callers=2,
            )
        initial_rates = list(map(dict.get, self._followed.groups, repeat("initial_lr")))
        if warns and not self.has_warned and initial_rates != self._followed.initial_rates:
            self.has_warned = warn_of_edited_initial_lr(live_groups, self.schedules, self.scales)
        if self.scales or not warns:
            self._scale_unscheduled(live_groups)

    def _hold_by_tokens(self, live_groups: list[LiveGroup]) -> None:
        by_tokens, step = self.by_tokens, self.runtime.clock.step
        for live in live_groups:
            if any((timeline := self.schedules.of(live)).freezes_by_tokens):
                self.runtime.table.hold(live, None if by_tokens is None else timeline.is_frozen_at(step, by_tokens))

    def write_only(self, live: LiveGroup) -> None:
        self._set(self._follow([live]))
        self._scale_unscheduled([live])

    def _set(self, followed: _Followed) -> list[tuple[LiveGroup, str]]:
        """Set each target to its track's value, and return those that somebody else had edited."""
        targets = followed.targets
        factors = values_at(followed.curves, self.runtime.clock.step, self.metrics, self.by_tokens)
        if self.scales:
            scales = [scale_of(self.scales, live) if what == "lr" else 1.0 for live, what, _, _ in targets]
            factors = [factors[curve] * base for _, _, curve, base in targets]
            targets = [(*target[:2], number, scale) for number, (target, scale) in enumerate(zip(targets, scales))]
        for live in followed.gated:
            self._gate(live)
        return self.runtime.table.set_scheduled(targets, factors)

    def _gate(self, live: LiveGroup) -> None:
        """Hold a rate without a schedule at 0 while its group is frozen. At other times it is the user's."""
        timeline, table = self.schedules.of(live), self.runtime.table
        was_at_zero = not live.group["lr"] if live.is_at_zero is None else live.is_at_zero
        live.is_at_zero = timeline.is_frozen_at(self.runtime.clock.step, self.by_tokens)
        if live.is_at_zero and not (was_at_zero and not live.was_edited("lr")):
            table.set_values(live, {"lr": 0.0})
        elif was_at_zero and not live.is_at_zero:
            live.scaled_by = scale_of(self.scales, live)
            if not live.group["lr"]:  # else another scheduler has just set it
                table.set_values(live, {"lr": timeline.tracks["lr"][1] * live.scaled_by})

    def _follow(self, live_groups: list[LiveGroup]) -> _Followed:
        followed = _Followed(self.runtime.table.version, [], [], [], [], [], [])
        numbers: dict[tuple[int, int], int] = {}
        for live in live_groups:
            timeline = self.schedules.of(live)
            for track in timeline.listed():
                if track.what == "lr" and not self.schedules.drives_lr(live):
                    followed.gated.append(live)
                else:
                    curve = numbers.setdefault((id(track.source), id(track.zero_in)), len(numbers))
                    if curve == len(followed.curves):
                        followed.curves.append(track._replace(scale=1.0))
                    followed.targets.append((live, track.what, curve, track.scale))
                # That is where torch's schedulers look for the base.
                if track.what == "lr":
                    base = live.configured["values"]["lr"]
                    self.runtime.table.add_keys(live, {"initial_lr": live.group.get("initial_lr", base)})
                    followed.groups.append(live.group)
                    followed.initial_rates.append(base)
            if timeline.replay:
                followed.pasted.append(live)
        return followed

    def _take_edits(self) -> None:
        """Turn an edit of an lr into a scale, under a pasted scheduler under which it would last by hand."""
        for live in self._followed.pasted:
            if self.is_in_sequence or not live.group or not live.was_edited("lr"):
                continue
            replay, clock = self.schedules.of(live).replay, self.runtime.clock
            if replay and replay.keeps_edits and (ours := self.rate_at(live, clock.step, self.by_tokens)):
                factor = float(live.group["lr"]) / ours
                self.scales = scaled_alone(self.scales, self.live_groups(), live.name, factor)
                self.runtime.table.mark_seen(live, ["lr"])

    def _scale_unscheduled(self, live_groups: list[LiveGroup]) -> None:
        """Scale the rates that have no schedule. They are multiplied once, so that other edits of them last."""
        for live in live_groups:
            lr, wanted = live.group.get("lr"), scale_of(self.scales, live)
            if lr is None or live.scaled_by in (None, wanted):
                continue
            if not self.schedules.drives_lr(live) and not live.is_at_zero:
                unscaled = float(lr) / live.scaled_by if live.scaled_by else live.configured["values"]["lr"]
                self.runtime.table.set_values(live, {"lr": unscaled * wanted})
            live.scaled_by = wanted

    def _accept_loaded_rates(self) -> None:
        """Note that a rate from a checkpoint has its scale, whichever of optimizer and scheduler is loaded first."""
        for live in self.runtime.table.live_groups:
            if live.scaled_by is None:
                live.scaled_by = scale_of(self.scales, live)


# Warnings of a schedule that has ended, or that never moves. They never raise, since the run may be about to save.


_PATIENCE = 3  # such updates. A loop may well take one too many.


class ScheduleWatch:
    def __init__(self) -> None:
        self._seen = 0
        self._has_warned_of_standstill = False

    def check(self, optimizer: Optimizer, runtime: Runtime, live_groups: list[LiveGroup], step: int) -> None:
        if step and (scheduling := runtime.live_scheduling()):
            self._check_the_end(scheduling, live_groups)
        elif not step and not self._has_warned_of_standstill:
            # A search for the rate, such as Lightning's, puts a scheduler of its own in the place of ours.
            is_replaced = has_torch_scheduler(runtime.engine.outermost(optimizer))
            self._has_warned_of_standstill = not is_replaced and _warn_if_never_moved(runtime, live_groups)

    def _check_the_end(self, scheduling: Scheduling, live_groups: list[LiveGroup]) -> None:
        clock, schedules = scheduling.runtime.clock, scheduling.schedules
        total = schedules.sizes.total_steps or math.inf
        if clock.step < total or self._seen >= _PATIENCE:
            return
        rates = [
            other.group["lr"]
            for other in live_groups
            if schedules.drives_lr(other) and not other.is_frozen_at(clock.step)
        ]
        if not rates or any((isinstance(lr, Tensor) and not lr.is_cpu) or lr for lr in rates):  # reading would wait
            return
        self._seen += 1
        if self._seen == _PATIENCE:
            warn(
                f"The schedule has ended at a rate of 0, so its groups no longer train. It is at step {clock.step} of "
                f"{total}, and this optimizer has made {clock.updates} updates. Step the scheduler once for each "
                "update, and not for each batch that you accumulate, or raise total_steps."
            )


_LONGEST_RUN = 10**7  # updates


def _warn_if_never_moved(runtime: Runtime, live_groups: list[LiveGroup]) -> bool:
    """Warn if a scheduler that is still at step 0 cannot be waiting for the end of the first epoch. Return if so.

    To step it once in each epoch is sound, and nothing tells how long an epoch is unless `steps_per_epoch` does.
    """
    updates, sizes = runtime.clock.updates_since_move, runtime.model.sizes
    is_past_an_epoch = updates > (sizes.steps_per_epoch or math.inf) + _PATIENCE
    if not is_past_an_epoch and updates * (sizes.total_steps or 0) <= _LONGEST_RUN:
        return False
    # For a rate of 0, the clock has given its warning.
    if names := [live.name for live in live_groups if live.configured["schedule"] and plain(live.group["lr"])]:
        warn(
            f"The optimizer has made {updates} updates, and its scheduler is still at step 0, so the schedule of "
            f"{some(names)} never moves. Call scheduler.step() after optimizer.step()."
        )
    return True
