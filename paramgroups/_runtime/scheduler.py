"""The scheduler: puts each group's scheduled values into the table."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._config.schedules import SCHEDULE_KEYS
from .._config.values import as_float
from .._errors import suggest, warn
from .._pickles import pack, unpack
from .._schedules.course import spelt_defaults
from .._schedules.envelope import Envelope, Metric
from .._schedules.timeline import Timeline, Track, values_at
from .._torch import SequenceMember
from .released import migrate_scheduler
from .runtime import Runtime, runtime_of
from .schedules import Schedules
from .table import Record
from .unwrap import unwrap

_UNSCHEDULED = Timeline({}, 0)


class Position(NamedTuple):
    """A scheduler's state."""

    step: int
    metrics: list[Metric]
    scales: dict[str | None, float]  # by group, and None for all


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

    # In a SequentialLR, which lets another scheduler set the rates before and after our turn.
    _is_member = _awaits_turn = False
    _started_at = 0

    # No attribute may be called `total_steps`: Accelerate would take this for a OneCycleLR.
    def __init__(self, optimizer: Optimizer, schedules: Schedules) -> None:
        self.optimizer = optimizer
        self._step_count = 1  # Accelerate counts in it
        self._metrics: list[Metric] = []
        self._scales: dict[str | None, float] = {}
        self._metric_comes_apart = False  # a trainer steps at each update, and reports the metric by `_observe`
        self._has_warned = False
        self._attach(schedules)

    def _attach(self, schedules: Schedules, earlier: Schedules | None = None) -> None:
        runtime = runtime_of(unwrap(self.optimizer))
        assert runtime
        self._runtime: Runtime = runtime
        runtime.scheduler = weakref.ref(self)
        # A torch scheduler that has been replayed to this step serves on, or each refresh would replay it anew.
        timelines = earlier.timelines.values() if earlier else ()
        known: dict[Envelope, Envelope] = {
            source: source for timeline in timelines for source, _ in timeline.tracks.values()
        }
        schedules.timelines = {name: timeline.sharing(known) for name, timeline in schedules.timelines.items()}
        self._schedules, self._listeners = schedules, schedules.listeners
        self._takes_metric = bool(self._listeners)
        self._followed: tuple[int, list[tuple[Record, str]], list[Track]] = (-1, [], [])

    @property
    def last_epoch(self) -> int:
        """The step: how often `step` has been called, from the start of the run."""
        return -1 if self._awaits_turn else self._runtime.progress.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self._awaits_turn = step < 0  # SequentialLR takes each member back by one
        self._is_member |= self._awaits_turn
        self._runtime.progress.step = max(step, 0)

    def step(self, metric: float | Tensor | None = None) -> None:
        """Advance by one step.

        Args:
            metric: for ReduceLROnPlateau, which needs one in each `interval` once any warm-up is over.
        """
        progress, step = self._runtime.progress, self.last_epoch + 1
        if metric is not None and self._takes_metric:
            self._note_metric(metric, step)
        elif metric is not None:
            warn("scheduler.step was given a metric, but no group's schedule reads one. Call it without.")
        elif self._takes_metric and self._needs_metric():
            raise TypeError(
                "A group's schedule is ReduceLROnPlateau, which needs a metric. Call scheduler.step(metric). "
                "To pass one only with the last update of each epoch, set interval: epoch in the schedule."
            )
        if step == 1 and 1 < progress.idle == self._schedules.sizes.steps_per_epoch and self._schedules.counts_epochs:
            warn(
                f"scheduler.step was first called after {progress.idle} updates, a whole epoch, but the schedule "
                "counts the epochs itself. Call it after every update."
            )
        progress.move_to(step)
        progress.placed, self._awaits_turn = True, False
        self._write(warns=True)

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
        records = self._runtime.table.follow(self.optimizer.param_groups)
        renamed: dict[Any, str] = {record.group.get("name"): record.name for record in records}
        names = {**renamed, **{name: name for record in records for name in (record.owner, record.name)}}
        if group is not None and group not in names:
            raise ValueError(f'There is no group "{group}". {suggest(group, map(str, names))}')
        key = None if group is None else names[group]
        for record in records:
            if key in (None, record.owner, record.name) and record.group.get("lr") is None:
                raise ValueError(f'Group "{record.name}" has no lr to scale. Name a group that has one.')
        self._accept_loaded_rates()
        self._scales = {**self._scales, key: self._scales.get(key, 1.0) * number}
        self._write()

    def get_last_lr(self) -> list[Any]:
        """The lr in force in each torch group."""
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in rates]

    get_lr = get_last_lr

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_last_lr()

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        """Each torch group's lr before any schedule."""
        return [group.get("initial_lr", group.get("lr")) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The step as `last_epoch`, and under `metrics` all else that the scheduler was given."""
        # Not under a key of their own: distributed checkpointing loads only where the keys are those that were saved.
        scales = [("scale", group, factor) for group, factor in self._scales.items()]
        metrics = [("metric", *metric) if isinstance(metric, tuple) else metric for metric in self._metrics]
        return {"last_epoch": self.last_epoch, "metrics": [*metrics, *scales]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the stored step. The values come from today's config.

        Args:
            state_dict: what `state_dict` gave, or the state of any torch scheduler, which gives its step.
        """
        position = read_position(state_dict, may_wait=self._is_member)
        if self._takes_metric and "metrics" not in state_dict:
            warn("The scheduler's state is not ours and holds no metrics, so ReduceLROnPlateau starts afresh.")
        self._runtime.progress.placed = True
        self._go_to(position)
        self._accept_loaded_rates()

    # What the rest of the package calls

    def _go_to(self, position: Position) -> None:
        self._runtime.progress.move_to(max(position.step, 0))
        self._metrics, self._scales, self._awaits_turn = position.metrics, position.scales, position.step < 0
        self._started_at = position.step
        self._write_after_load()

    def _write_after_load(self) -> None:
        if not self._is_member:  # else it may be another's turn, whose rates came with the optimizer's state
            self._write()

    def _take_turn(self, step: int) -> None:
        self._runtime.progress.move_to(step)
        self._runtime.progress.placed, self._awaits_turn = True, False
        self._write()

    def _note_metric(self, metric: float | Tensor, step: int) -> None:
        is_timed = any(replay.is_selective for replay in self._listeners)
        self._metrics.append((step, float(metric)) if is_timed else float(metric))

    def _needs_metric(self) -> bool:
        """For the next step."""
        last = self._metrics[-1] if self._metrics else None
        # A run that starts late, or from a state without steps, has had no chance to give one.
        given_at = max(last[0] if isinstance(last, tuple) else 0, self._started_at)
        is_missed = any(replay.misses_metric(self.last_epoch + 1, given_at) for replay in self._listeners)
        return is_missed and not self._metric_comes_apart

    def _observe(self, metric: float | Tensor) -> None:
        self._note_metric(metric, self.last_epoch)
        self._write()

    def _admit(self, record: Record) -> None:
        """Give a group that the user is adding the top-level schedules. Raises if they do not suit it."""
        timeline, description = self._schedules.for_added_group(record.configured["values"])
        record.configured.update(description)
        record.defaults = spelt_defaults(self._schedules.defaults)
        timelines = {**self._schedules.timelines, record.name: timeline}
        self._attach(dataclasses.replace(self._schedules, timelines=timelines), self._schedules)

    def _admit_restored(self, records: list[Record]) -> None:
        """Groups that were added in an earlier run, and that a trainer has put straight back into `param_groups`."""
        for record in records:
            is_scheduled = any(record.configured[key] for key in SCHEDULE_KEYS.values())
            if record.added and is_scheduled and record.name not in self._schedules.timelines:
                self._admit(record)

    def _rate_at(self, record: Record, step: int) -> float | None:
        tracks = self._schedules.timelines.get(record.name, _UNSCHEDULED).listed()
        rates = values_at([track for track in tracks if track.what == "lr"], step, self._metrics)
        return rates[0] * self._scale_of(record) if rates else None

    def _write(self, only: Record | None = None, *, warns: bool = False) -> None:
        table = self._runtime.table
        records = table.follow(self.optimizer.param_groups)
        if self._followed[0] != table.version:
            self._admit_restored(records)
            self._followed = table.version, *self._tracks_of(records)
        _, targets, tracks = (None, *self._tracks_of([only])) if only else self._followed
        values = values_at(tracks, self._runtime.progress.step, self._metrics)
        if self._scales:
            values = [v * self._scale_of(record) if what == "lr" else v for (record, what), v in zip(targets, values)]
        if (edited := table.set_scheduled(targets, values)) and warns and not self._has_warned:
            self._has_warned, (record, what) = True, edited[0]
            warn(
                f'The {what} of group "{record.name}" was edited, and its schedule has now overwritten that. '
                "To change a rate for good, call scheduler.scale(factor, group).",
                callers=1,
            )
        if self._scales or not warns:
            self._scale_unscheduled(records)

    def _tracks_of(self, records: list[Record]) -> tuple[list[tuple[Record, str]], list[Track]]:
        targets, tracks = [], []
        for record in records:
            for track in self._schedules.timelines.get(record.name, _UNSCHEDULED).listed():
                targets.append((record, track.what))
                tracks.append(track)
                if (
                    track.what == "lr" and "initial_lr" not in record.group
                ):  # where torch's schedulers look for the base
                    self._runtime.table.add_keys(record, {"initial_lr": record.configured["values"]["lr"]})
        return targets, tracks

    def _scale_of(self, record: Record) -> float:
        return math.prod(factor for key, factor in self._scales.items() if key in (None, record.owner, record.name))

    def _scale_unscheduled(self, records: list[Record]) -> None:
        """These are multiplied once and not set at every step, so that other edits of them last."""
        for record in records:
            lr, wanted = record.group.get("lr"), self._scale_of(record)
            if lr is None or record.scaled_by in (None, wanted):
                continue
            if "lr" not in self._schedules.timelines.get(record.name, _UNSCHEDULED).tracks:
                unscaled = float(lr) / record.scaled_by if record.scaled_by else record.configured["values"]["lr"]
                self._runtime.table.set_values(record, {"lr": unscaled * wanted})
            record.scaled_by = wanted

    def _accept_loaded_rates(self) -> None:
        """A rate from a checkpoint has been scaled already, whichever of optimizer and scheduler is loaded first."""
        for record in self._runtime.table.records:
            if record.scaled_by is None:
                record.scaled_by = self._scale_of(record)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in ("_runtime", "_followed", "_listeners")}
        return {**state, "_schedules": pack(self._schedules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_tracks" in state:
            state = migrate_scheduler(state, Schedules)
        vars(self).update(state)
        self._attach(unpack(state["_schedules"]))


def read_position(state_dict: Any, *, may_wait: bool = False) -> Position:
    state = state_dict if isinstance(state_dict, Mapping) else {}
    step, given = state.get("last_epoch"), state.get("metrics", [])
    if type(step) is not int or step < -may_wait:
        raise ValueError(
            f"This is no scheduler's state: last_epoch is {step!r}. Pass what scheduler.state_dict() gave."
        )
    position = Position(step, [], {})
    for item in given if isinstance(given, (list, tuple)) else [None]:
        match item:
            case int() | float():
                position.metrics.append(item)
            case ["metric", int() as at, int() | float() as value]:
                position.metrics.append((at, value))
            case ["scale", str() | None as group, int() | float() as factor]:
                position.scales[group] = factor
            case _:
                raise ValueError("The scheduler's state is damaged: metrics is not a list of numbers.")
    return position
