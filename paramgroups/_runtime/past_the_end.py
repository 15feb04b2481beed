"""Warns of updates that do nothing, because the schedule has ended at a rate of 0."""

from __future__ import annotations

import math

from torch import Tensor

from .._errors import warn
from .group_info import GroupInfo
from .scheduling import Scheduling

_PATIENCE = 3  # such updates. A loop may well take one too many.


class PastTheEnd:
    """It never raises, since the run may be about to save."""

    def __init__(self) -> None:
        self._seen = 0

    def check(self, scheduling: Scheduling, infos: list[GroupInfo]) -> None:
        clock, schedules = scheduling.runtime.clock, scheduling.schedules
        total = schedules.sizes.total_steps or math.inf
        if clock.step < total or self._seen >= _PATIENCE:
            return
        rates = [own.group["lr"] for own in infos if schedules.drives_lr(own) and not own.is_frozen_at(clock.step)]
        if not rates or any((isinstance(lr, Tensor) and not lr.is_cpu) or lr for lr in rates):  # reading would wait
            return
        self._seen += 1
        if self._seen == _PATIENCE:
            warn(
                f"The schedule has ended at a rate of 0, so its groups no longer train. It is at step {clock.step} of "
                f"{total}, and this optimizer has made {clock.updates} updates. Step the scheduler once for each "
                "update, and not for each batch that you accumulate, or raise total_steps."
            )
