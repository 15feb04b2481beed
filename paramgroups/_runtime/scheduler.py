"""The scheduler: puts each group's scheduled values into the table."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._compat.pickles import scheduler_state
from .._config.schedules import SCHEDULE_KEYS
from .._config.values import as_float
from .._errors import some, suggest, warn
from .._pickles import pack, unpack, versioned
from .._schedules.descriptions import spelt_defaults
from .._schedules.timed_curve import Metric
from .._schedules.timeline import Track, values_at
from .._torch import SequenceMember
from .._wrappers import unwrap
from .base_rates import BaseRates, base_rate, factors_between, warn_of_edited_initial_lr, warn_of_stored_base_lrs
from .group_info import GroupInfo
from .position import Position, plateau_of, read_position, stored_metric
from .resuming import convert_epochs, refuse_other_unit
from .runtime import Runtime, runtime_of
from .scales import Scales, follow_renamed_groups, keys_of, scale_of, scaled_alone, unused_keys
from .schedules import Schedules

# What a pickle holds, and the attribute of each.
_STORED = {
    "metrics": "_metrics",
    "scales": "_scales",
    "metric_comes_apart": "_metric_comes_apart",
    "has_warned": "_has_warned",
    "is_in_sequence": "_is_in_sequence",
    "awaits_turn": "_awaits_turn",
    "started_at": "_started_at",
}
_NOT_STORED = ("_runtime", "_schedules", "_followed", "_listeners", "_checks_scales", "_count_tokens")


class _Followed(NamedTuple):
    """What the scheduler writes at each step, as of one version of the table."""

    version: int
    targets: list[tuple[GroupInfo, str]]
    tracks: list[Track]  # for each target
    gated: list[GroupInfo]  # their lr has no schedule, and is 0 while they are frozen
    pasted: list[GroupInfo]  # their lr comes from a pasted scheduler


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
    _has_foreign_step = False  # it has loaded the state of another class

    # No attribute may be called `total_steps`: Accelerate would take this for a OneCycleLR.
    def __init__(self, optimizer: Optimizer, schedules: Schedules) -> None:
        self.optimizer = optimizer
        self._step_count = 1  # Accelerate counts in it
        self._metrics: list[Metric] = []
        self._scales: Scales = {}
        self._metric_comes_apart = False  # a trainer steps at each update, and reports the metric by `_observe`
        self._has_warned = False
        # In a SequentialLR, which lets another scheduler set the rates before and after our turn.
        self._is_in_sequence = self._awaits_turn = False
        self._started_at = 0
        self._attach(schedules)

    def _attach(self, schedules: Schedules, earlier: Schedules | None = None) -> None:
        runtime = runtime_of(unwrap(self.optimizer))
        assert runtime
        self._runtime: Runtime = runtime
        runtime.scheduler = weakref.ref(self)
        schedules.share_sources(earlier)
        self._schedules, self._listeners = schedules, schedules.listeners
        self._followed = _Followed(-1, [], [], [], [])
        self._count_tokens: Callable[[], int] | None = vars(self).get("_count_tokens")  # a trainer's, for each step
        self._checks_scales = False  # at the next step, because they were loaded

    @property
    def _takes_metric(self) -> bool:
        return bool(self._listeners)

    @property
    def last_epoch(self) -> int:
        """The step: how often `step` has been called, from the start of the run."""
        return -1 if self._awaits_turn else self._runtime.clock.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self._awaits_turn = step < 0  # SequentialLR takes each of its schedulers back by one
        self._is_in_sequence |= self._awaits_turn
        self._runtime.clock.set_step(max(step, 0))

    def step(self, metric: float | Tensor | None = None, *, tokens: int | Tensor | None = None) -> None:
        """Advance by one step.

        Args:
            metric: for ReduceLROnPlateau, which needs one in each `interval` once any warm-up is over.
            tokens: the tokens of this update, over all processes. Durations in tokens then go by their sum.
        """
        clock, step = self._runtime.clock, self.last_epoch + 1
        if tokens is None and self._count_tokens:
            tokens = self._count_tokens()
        total = clock.tokens if tokens is None and clock.tokens is None else self._tokens_after(tokens)
        self._take_edits()
        if metric is not None and self._takes_metric:
            self._note_metric(metric, step)
        elif self._takes_metric and self._needs_metric():
            raise TypeError(
                "A group's schedule is ReduceLROnPlateau, which needs a metric. Call scheduler.step(metric). "
                "To pass one only with the last update of each epoch, set interval: epoch in the schedule."
            )
        updates = clock.updates_since_move
        is_first = step == self._started_at + 1
        if is_first and 1 < updates == self._schedules.sizes.steps_per_epoch and self._schedules.counts_epochs:
            raise RuntimeError(
                f"scheduler.step was first called after {updates} updates, a whole epoch, but the schedule "
                "counts the epochs itself. Call it after every update."
            )
        clock.move_to(step)
        clock.set_tokens(total)
        self._awaits_turn = False
        self._write(warns=True)
        if self._checks_scales:
            self._warn_of_unused_scales()
        if clock.loaded_updates and self._has_foreign_step:
            refuse_other_unit(self, self._started_at)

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
        number = as_float(factor)
        if number is None or not 0 <= number < math.inf:
            raise ValueError(f"factor is {factor!r}. Pass a finite number that is not negative.")
        infos = self._runtime.table.sync_groups(self.optimizer.param_groups)
        renamed: dict[Any, str] = {info.group.get("name"): info.name for info in infos}
        names = {**renamed, **{name: name for info in infos for name in keys_of(info) if name}}
        if group is not None and group not in names:
            raise ValueError(f'There is no group "{group}". {suggest(group, map(str, names))}')
        key = None if group is None else names[group]
        for info in infos:
            if key in keys_of(info) and info.group.get("lr") is None:
                raise ValueError(f'Group "{info.name}" has no lr to scale. Name a group that has one.')
        self._take_edits()
        self._accept_loaded_rates()
        self._scales = {**self._scales, key: self._scales.get(key, 1.0) * number}
        self._write()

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
        return BaseRates(self._base_rates(self._infos()), self._set_base_rates)

    @base_lrs.setter
    def base_lrs(self, rates: list[Any]) -> None:
        self._set_base_rates(list(rates))

    def state_dict(self) -> dict[str, Any]:
        """Return the step as `last_epoch`, and under `metrics` all else that the scheduler was given."""
        self._take_edits()
        # Not under a key of their own: distributed checkpointing loads only where the keys are those that were saved.
        scales = [("scale", group, factor) for group, factor in self._scales.items()]
        metrics = list(map(stored_metric, self._metrics))
        tokens = [] if self._runtime.clock.tokens is None else [("tokens", self._runtime.clock.tokens)]
        return {"last_epoch": self.last_epoch, "metrics": [*metrics, *scales, *tokens]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the stored step. The values come from today's config.

        Args:
            state_dict: what `state_dict` gave, or the state of any torch scheduler, which gives its step.
        """
        position = read_position(state_dict, may_wait=self._is_in_sequence)
        if self._takes_metric and "metrics" not in state_dict:
            bases = [info.configured["values"]["lr"] for info in self._infos() if self._schedules.of(info).listeners]
            position.metrics.extend(plateau_of(state_dict, max(bases)))
        self._load(position)
        self._has_foreign_step = "metrics" not in state_dict
        self._convert_epochs()
        warn_of_stored_base_lrs(state_dict.get("base_lrs"), self._infos(), self._schedules, self._scales)

    # What the rest of the package calls

    def _load(self, position: Position) -> None:
        self._go_to(position, places=True)
        self._accept_loaded_rates()
        self._checks_scales = bool(self._scales)

    @property
    def _position(self) -> Position:
        return Position(self.last_epoch, list(self._metrics), dict(self._scales), self._runtime.clock.tokens)

    def _go_to(self, position: Position, *, places: bool = False) -> None:
        """Set the state. With `places` it is the user's choice, which no load of the optimizer changes."""
        self._runtime.clock.move_to(max(position.step, 0), starts=False)
        if places:
            self._runtime.clock.place()
        self._runtime.clock.set_tokens(position.tokens)
        self._metrics, self._scales, self._awaits_turn = position.metrics, position.scales, position.step < 0
        self._started_at = position.step
        self._write_after_load()

    def _write_after_load(self) -> None:
        """Set the values anew, after the optimizer or the scheduler has loaded."""
        self._follow_renamed_groups()
        if not self._is_in_sequence:  # else it may be another's turn, whose rates came with the optimizer's state
            self._write()

    def _follow_renamed_groups(self) -> None:
        self._scales = follow_renamed_groups(self._scales, self._runtime.table.sync_groups(self.optimizer.param_groups))

    def _warn_of_unused_scales(self) -> None:
        self._checks_scales = False
        if unused := unused_keys(self._scales, self._runtime.table.infos):
            warn(
                f"The scheduler's state has a scale for {some(unused)}, and no group has such a name now. If a group "
                "was renamed, call scheduler.scale(factor, group) with its new name.",
                callers=1,
            )

    def _convert_epochs(self) -> None:
        """Convert a step that another scheduler has counted in epochs. Either of the two loads may be the last."""
        if self._has_foreign_step and self._schedules.counts_epochs:
            convert_epochs(self, self._schedules.sizes.steps_per_epoch)

    def _infos(self) -> list[GroupInfo]:
        return self._runtime.table.sync_groups(self.optimizer.param_groups)

    def _base_rates(self, infos: list[GroupInfo]) -> list[Any]:
        return [base_rate(info, self._schedules, self._scales) for info in infos]

    def _set_base_rates(self, rates: list[Any]) -> None:
        factors = factors_between(infos := self._infos(), self._base_rates(infos), rates)
        self._accept_loaded_rates()
        for name, factor in factors.items():
            self._scales = scaled_alone(self._scales, infos, name, factor)

    def _tokens_after(self, tokens: Any) -> int | None:
        """Return the count after a step with these tokens. Steps without a count have the planned number."""
        clock, planned = self._runtime.clock, self._schedules.sizes.tokens_per_step
        number = planned or 0 if tokens is None else as_float(tokens)
        if number is None or not 0 <= number < math.inf or number % 1:
            raise ValueError(f"tokens is {tokens!r}. Pass a whole number that is not negative.")
        if tokens is not None and not planned:
            return clock.tokens
        return (clock.step * (planned or 0) if clock.tokens is None else clock.tokens) + int(number)

    @property
    def _by_tokens(self) -> float | None:
        """The steps that the tokens or the epochs so far would have taken as planned. None where that is the step."""
        clock, sizes = self._runtime.clock, self._schedules.sizes
        if sizes.counted == "epoch":
            return clock.step + clock.epochs_ahead if clock.epochs_ahead else None
        return self._steps_for(clock.tokens)

    def _follow_epochs(self, planned_step: int) -> None:
        """Take the step at which the run would be by a trainer's count of epochs, were all as long as planned."""
        clock = self._runtime.clock
        if planned_step - clock.step != clock.epochs_ahead:
            self._take_edits()
            clock.set_epochs_ahead(planned_step - clock.step)
            self._write()

    def _keep_time(self, step: int) -> None:
        """Take a trainer's step while another scheduler sets the rates. A group that thaws gets its first from us."""
        clock = self._runtime.clock
        waiting = [info for info in self._infos() if info.is_frozen_at(clock.step)]
        clock.move_to(step)
        self._hold_by_tokens(self._infos())
        for info in [info for info in waiting if not info.is_frozen_at(step) and not info.group.get("lr")]:
            self._runtime.table.mark_seen(info)
            self._write_only(info)

    def _take_turn(self, step: int) -> None:
        self._runtime.clock.move_to(step)
        self._awaits_turn = False
        self._write()

    def _note_metric(self, metric: float | Tensor, step: int) -> None:
        is_timed = any(replay.is_selective for replay in self._listeners)
        step += self._runtime.clock.epochs_ahead
        self._metrics.append((step, float(metric)) if is_timed else float(metric))

    def _needs_metric(self) -> bool:
        """Return whether the next step must be given one."""
        last = self._metrics[-1] if self._metrics else None
        # A run that starts late, or from a state without steps, has had no chance to give one.
        given_at = max(last[0] if isinstance(last, tuple) else 0, self._started_at)
        is_missed = any(replay.misses_metric(self.last_epoch + 1, given_at) for replay in self._listeners)
        return is_missed and not self._metric_comes_apart

    def _observe(self, metric: float | Tensor, *, is_chosen: bool = False) -> None:
        """Take a trainer's metric. With `is_chosen` the trainer keeps the interval, so that each one counts."""
        self._take_edits()
        if is_chosen and not any(replay.ignores_until for replay in self._listeners):
            self._metrics.append(float(metric))
        else:
            self._note_metric(metric, self.last_epoch)
        self._write()

    def _admit(self, info: GroupInfo) -> None:
        """Give a group that the user is adding the top-level schedules. Raises if they do not suit it."""
        values = info.configured["values"]
        if "lr" in self._schedules.defaults.schedules and "initial_lr" in values:  # as torch's schedulers read it
            values["lr"] = values["initial_lr"]
        timeline, description = self._schedules.for_added_group(values)
        info.configured.update(description)
        info.defaults = spelt_defaults(self._schedules.defaults)
        listeners = self._schedules.add(info.name, timeline).listeners
        self._listeners = list(dict.fromkeys([*self._listeners, *listeners]))

    def _admit_restored(self, infos: list[GroupInfo]) -> None:
        """Schedule the groups that were added in an earlier run, which a trainer has put back into `param_groups`."""
        for info in infos:
            is_scheduled = any(map(info.configured.get, (*SCHEDULE_KEYS.values(), "option_schedules")))
            if info.added and is_scheduled and not info.split_from and info.name not in self._schedules.timelines:
                self._admit(info)

    def _set_base_of_added(self, info: GroupInfo, base: float) -> None:
        """Draw the schedule of a group that the user has added from another base value."""
        info.configured["values"]["lr"] = base
        self._admit(info)
        self._runtime.table.add_keys(info, {"initial_lr": base})
        self._followed = self._followed._replace(version=-1)

    def _steps_for(self, tokens: int | None) -> float | None:
        return None if tokens is None else self._schedules.sizes.steps_for(tokens)

    def _rate_at(self, info: GroupInfo, step: int, by_tokens: float | None = None) -> float | None:
        tracks = self._schedules.of(info).listed()
        rates = values_at([track for track in tracks if track.what == "lr"], step, self._metrics, by_tokens)
        return rates[0] * scale_of(self._scales, info) if rates else None

    def _write(self, *, warns: bool = False) -> None:
        table = self._runtime.table
        infos = table.sync_groups(self.optimizer.param_groups)
        if self._followed.version != table.version:
            self._admit_restored(infos)
            self._followed = self._follow(infos)
        edited = self._set(self._followed)
        if self._followed.pasted and self._schedules.follow_late_options(self._followed.pasted):
            self._followed = self._follow(infos)
            self._set(self._followed)
        if self._schedules.sizes.tokens_per_step or self._schedules.sizes.counted == "epoch":
            self._hold_by_tokens(infos)
        if edited and warns and not self._has_warned:
            self._has_warned, (info, what) = True, edited[0]
            warn(
                f'The {what} of group "{info.name}" was edited, and its schedule has now overwritten that. '
                "To change a rate for good, call scheduler.scale(factor, group).",
                callers=1,
            )
        if warns and not self._has_warned:
            self._has_warned = warn_of_edited_initial_lr(infos, self._schedules, self._scales)
        if self._scales or not warns:
            self._scale_unscheduled(infos)

    def _hold_by_tokens(self, infos: list[GroupInfo]) -> None:
        by_tokens, step = self._by_tokens, self._runtime.clock.step
        for info in infos:
            if any((timeline := self._schedules.of(info)).freezes_by_tokens):
                self._runtime.table.hold(info, None if by_tokens is None else timeline.is_frozen_at(step, by_tokens))

    def _write_only(self, info: GroupInfo) -> None:
        self._set(self._follow([info]))
        self._scale_unscheduled([info])

    def _set(self, followed: _Followed) -> list[tuple[GroupInfo, str]]:
        """Set each target to its track's value, and return those that somebody else had edited."""
        values = values_at(followed.tracks, self._runtime.clock.step, self._metrics, self._by_tokens)
        if self._scales:
            factors = [scale_of(self._scales, info) if what == "lr" else 1.0 for info, what in followed.targets]
            values = [value * factor for value, factor in zip(values, factors)]
        for info in followed.gated:
            self._gate(info)
        return self._runtime.table.set_scheduled(followed.targets, values)

    def _gate(self, info: GroupInfo) -> None:
        """Hold a rate without a schedule at 0 while its group is frozen. At other times it is the user's."""
        timeline, table = self._schedules.of(info), self._runtime.table
        was_at_zero = not info.group["lr"] if info.is_at_zero is None else info.is_at_zero
        info.is_at_zero = timeline.is_frozen_at(self._runtime.clock.step, self._by_tokens)
        if info.is_at_zero and not (was_at_zero and not info.was_edited("lr")):
            table.set_values(info, {"lr": 0.0})
        elif was_at_zero and not info.is_at_zero:
            info.scaled_by = scale_of(self._scales, info)
            if not info.group["lr"]:  # else another scheduler has just set it
                table.set_values(info, {"lr": timeline.tracks["lr"][1] * info.scaled_by})

    def _follow(self, infos: list[GroupInfo]) -> _Followed:
        followed = _Followed(self._runtime.table.version, [], [], [], [])
        for info in infos:
            timeline = self._schedules.of(info)
            for track in timeline.listed():
                if track.what == "lr" and not self._schedules.drives_lr(info):
                    followed.gated.append(info)
                else:
                    followed.targets.append((info, track.what))
                    followed.tracks.append(track)
                # That is where torch's schedulers look for the base.
                if track.what == "lr" and "initial_lr" not in info.group:
                    self._runtime.table.add_keys(info, {"initial_lr": info.configured["values"]["lr"]})
            if timeline.replay:
                followed.pasted.append(info)
        return followed

    def _take_edits(self) -> None:
        """Turn an edit of an lr into a scale, under a pasted scheduler under which it would last by hand."""
        for info in self._followed.pasted:
            if self._is_in_sequence or not info.group or not info.was_edited("lr"):
                continue
            replay, clock = self._schedules.of(info).replay, self._runtime.clock
            if replay and replay.keeps_edits and (ours := self._rate_at(info, clock.step, self._by_tokens)):
                factor = float(info.group["lr"]) / ours
                self._scales = scaled_alone(self._scales, self._infos(), info.name, factor)
                self._runtime.table.mark_seen(info, ["lr"])

    def _scale_unscheduled(self, infos: list[GroupInfo]) -> None:
        """Scale the rates that have no schedule. They are multiplied once, so that other edits of them last."""
        for info in infos:
            lr, wanted = info.group.get("lr"), scale_of(self._scales, info)
            if lr is None or info.scaled_by in (None, wanted):
                continue
            if not self._schedules.drives_lr(info) and not info.is_at_zero:
                unscaled = float(lr) / info.scaled_by if info.scaled_by else info.configured["values"]["lr"]
                self._runtime.table.set_values(info, {"lr": unscaled * wanted})
            info.scaled_by = wanted

    def _accept_loaded_rates(self) -> None:
        """Note that a rate from a checkpoint has its scale, whichever of optimizer and scheduler is loaded first."""
        for info in self._runtime.table.infos:
            if info.scaled_by is None:
                info.scaled_by = scale_of(self._scales, info)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {key: value for key, value in vars(self).items() if key not in _NOT_STORED}
        stored = {key: attributes.pop(name) for key, name in _STORED.items()}
        return versioned(schedules=pack(self._schedules), attributes=attributes, **stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = scheduler_state(state)
        vars(self).update(state["attributes"], **{name: state[key] for key, name in _STORED.items()})
        self._attach(unpack(state["schedules"]))
