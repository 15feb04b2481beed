"""The scheduler: writes each group's scheduled values into the optimizer."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import Group
from .._config.values import Percent
from .._errors import Problems, warn
from .._layout.timeline import Source, Timeline, make_timeline
from .groups import TorchGroup, configured, set_momentum, set_value
from .managed import Managed


def describe_schedules(group: Group, timeline: Timeline, total_steps: int | None) -> dict[str, Any]:
    """For a group's `configured` entry: the same exactly as long as its values follow the same course."""
    described: dict[str, Any] = {"frozen_until": timeline.frozen_until}
    for what, schedule in group.schedules.items():
        if what in timeline.tracks and not schedule.is_flat:
            relative = any(isinstance(value, Percent) for value in schedule.options.values())
            ends = schedule.is_closed or schedule.lr_argument == "max_lr"
            depends = (relative or ends) and not isinstance(schedule.options.get("steps"), int)
            described[SCHEDULE_KEYS[what]] = f"{schedule} over {total_steps} steps" if depends else str(schedule)
    return described


class GroupScheduler(LRScheduler):
    """The scheduler that the factory returns. Do not construct it yourself.

    Its state is the step count, `last_epoch`, and the metrics that it was given. It writes only values that have
    a schedule, so any other can be edited by hand or driven by a second scheduler.
    """

    optimizer: Managed

    # No attribute may be called `total_steps`: Accelerate would take this for a OneCycleLR.
    def __init__(self, optimizer: Managed, home: Group, run_length: int | None, only: tuple[str, ...] | None) -> None:
        self.optimizer = optimizer
        self.last_epoch = 0
        self._step_count = 1  # Accelerate counts in it
        self._home = dataclasses.replace(home, match=None, exclude=None, multipliers={}, frozen_until=0)
        self._run_length = run_length
        self._only = only
        self._metrics: list[float] = []
        self._metric_comes_apart = False  # a trainer steps at each update, and reports the metric by `_observe`
        self._placed = False  # stepped, loaded or started late
        self._tracks: dict[str, list[tuple[str, Source, float]]] = {}  # by torch group: what, source, scale
        self._sources: dict[Source, Source] = {}  # so that equal curves are one object, and evaluated once
        self._takes_metric = False
        self._link()

    def _link(self) -> None:
        self.optimizer._book.scheduler = weakref.ref(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()

    def _follow(self, group: TorchGroup, timeline: Timeline, multipliers: Mapping[str, float]) -> None:
        if "lr" in timeline.tracks:  # the base rate, where torch's schedulers look for it
            group.setdefault("initial_lr", configured(group)["values"]["lr"])
        self._tracks[group["name"]] = [
            (what, self._sources.setdefault(source, source), scale * multipliers.get(what, 1.0))
            for what, (source, scale) in timeline.tracks.items()
        ]
        self._takes_metric |= timeline.takes_metric
        self.optimizer._book.compiling.moves_other_values |= bool(timeline.tracks.keys() - {"lr"})

    def _join(self, group: TorchGroup) -> None:
        """A group that was added by hand follows the top-level schedules, from its own base values."""
        values = configured(group)["values"]
        options = {key: values[key] for key in ("betas", "momentum") if key in values}
        signature = dataclasses.replace(self._home.optimizer.signature, defaults={})
        settings = dataclasses.replace(
            self._home,
            lr=values["lr"],
            weight_decay=values.get("weight_decay"),
            optimizer=dataclasses.replace(self._home.optimizer, options=options, signature=signature),
        )
        problems = Problems()
        timeline = make_timeline(settings, self._run_length, problems)
        if problems.errors:
            self.optimizer.param_groups.pop()
            problems.raise_any()
        group["configured"].update(describe_schedules(settings, timeline, self._run_length))
        self._follow(group, timeline, {})
        self._write([group])

    def step(self, metric: float | Tensor | None = None) -> None:
        """Advance by one step. `metric` is for ReduceLROnPlateau, which needs it every time."""
        if metric is not None and self._takes_metric:
            self._metrics.append(float(metric))
        elif metric is not None:
            warn("scheduler.step was given a metric, but no group's schedule reads one. Call it without.")
        elif self._takes_metric and not self._metric_comes_apart:
            raise TypeError(
                "A group's schedule is ReduceLROnPlateau, which needs a metric. Call scheduler.step(metric)."
            )
        self.last_epoch += 1
        self._placed = True
        self._write(self.optimizer.param_groups)

    def _observe(self, metric: float | Tensor) -> None:
        self._metrics.append(float(metric))
        self._write(self.optimizer.param_groups)

    def _move_to(self, step: int, metrics: list[float]) -> None:
        self.last_epoch, self._metrics = step, metrics
        self._write(self.optimizer.param_groups)

    def _write(self, groups: list[TorchGroup]) -> None:
        step = self.optimizer._book.scheduler_step = self.last_epoch
        last: Source | None = None
        for group in groups:
            for what, source, scale in self._tracks.get(group.get("name"), ()):  # type: ignore[arg-type]
                if source is not last:  # neighbours mostly share theirs
                    last, factor = source, source.at(step, self._metrics)
                value = factor * scale
                if what == "momentum":
                    set_momentum(group, value)
                    continue
                if what == "lr" and step < group["configured"]["frozen_until"]:
                    value = 0.0
                if type(group[what]) is float:
                    group[what] = value
                else:
                    set_value(group, what, value)

    def get_last_lr(self) -> list[Any]:
        """The lr in force in each torch group."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [lr.clone() if isinstance(lr, Tensor) else lr for lr in rates]

    get_lr = get_last_lr

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_last_lr()

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        return [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "metrics": list(self._metrics)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go to the stored step. The values come from today's config. A torch scheduler's state gives its step."""
        step, metrics = read_position(state_dict)
        if self._takes_metric and "metrics" not in state_dict:
            warn("The scheduler's state is not ours and holds no metrics, so ReduceLROnPlateau starts afresh.")
        self._placed = True
        self._move_to(step, metrics)


def read_position(state_dict: Any) -> tuple[int, list[float]]:
    state = state_dict if isinstance(state_dict, Mapping) else {}
    step, metrics = state.get("last_epoch"), state.get("metrics", [])
    if type(step) is not int or step < 0:
        raise ValueError(
            f"This is no scheduler's state: last_epoch is {step!r}. Pass what scheduler.state_dict() gave."
        )
    if not isinstance(metrics, (list, tuple)) or not all(isinstance(metric, (int, float)) for metric in metrics):
        raise ValueError("The scheduler's state is damaged: metrics is not a list of numbers.")
    return step, list(metrics)
