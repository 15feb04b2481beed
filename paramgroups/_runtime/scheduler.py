"""`GroupScheduler`: torch's interface, in front of `Scheduling`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._compat.pickles import scheduler_state
from .._pickles import pack, unpack, versioned
from .._torch import SequenceMember
from .schedules import Schedules
from .scheduling import STORED, Scheduling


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

    def state_dict(self) -> dict[str, Any]:
        """Return the step as `last_epoch`, and under `metrics` all else that the scheduler was given."""
        return self._scheduling.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
        stored = {key: getattr(scheduling, key) for key in STORED}
        return versioned(schedules=pack(scheduling.schedules), attributes=attributes, **stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = scheduler_state(state)
        attributes = dict(state["attributes"])
        self._scheduling = Scheduling(attributes.pop("optimizer"), unpack(state["schedules"]))
        self._scheduling.has_foreign_step = attributes.pop("_has_foreign_step", False)
        vars(self._scheduling).update({key: state[key] for key in STORED})
        vars(self).update(attributes)


def scheduling_of(scheduler: GroupScheduler) -> Scheduling:
    return scheduler._scheduling  # noqa: SLF001
