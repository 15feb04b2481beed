"""Where a run stands: the one step count, and the mistakes that show only once training runs."""

from __future__ import annotations

from dataclasses import dataclass

from .._errors import some, warn
from .table import Record

# Updates at a rate of 0, with no scheduler step between them, after which we warn.
_PATIENCE = 3


@dataclass(kw_only=True)
class Progress:
    step: int = 0  # the scheduler's `last_epoch`
    placed: bool = False  # the scheduler was stepped, loaded or started late
    pristine: bool = True  # the optimizer has neither stepped nor loaded
    is_distributed_load: bool = False  # the last thing that it did was to load a distributed checkpoint
    updates: int = 0
    loaded_step: int = 0  # where the scheduler stood in the checkpoint that was last loaded

    # A callback may put another scheduler in our place. Then updates tell when `frozen_until` is over.
    idle: int = 0  # updates since the scheduler last moved
    interval: int = 0  # updates between its last two moves
    has_rival: bool = False  # something else sets the rates
    counted_to: int = 0  # the highest step that was reckoned from updates

    def move_to(self, step: int) -> None:
        self.step, self.interval, self.idle = step, self.idle or self.interval, 0

    @property
    def step_for_thawing(self) -> int:
        """The step, or where it would be by now if another scheduler had not taken over."""
        # A scheduler that moves once an epoch is not overdue merely because one epoch is longer.
        if self.has_rival and (self.interval <= 1 or self.idle >= 2 * self.interval):
            return self.step + self.idle // max(self.interval, 1)
        return self.step

    def begin_update(self, records: list[Record], has_torch_scheduler: bool) -> int:
        """Count an update, and give the step that decides which groups take part in it."""
        if not self.has_rival:
            overdue = self.idle >= self.interval > 0
            self.has_rival = has_torch_scheduler or (overdue and any(map(Record.has_another_lr, records)))
        if self.loaded_step and not self.step:
            self._resume_without_scheduler(records)
        step = self.step_for_thawing
        self.updates, self.idle, self.loaded_step = self.updates + 1, self.idle + 1, 0
        self.pristine = self.is_distributed_load = False
        if self.updates == _PATIENCE and not self.step:
            self._warn_if_stuck(records)
        if step < self.counted_to:
            if early := [record.name for record in records if step < record.frozen_until <= self.counted_to]:
                warn(
                    f"While our scheduler stood still beside another, frozen_until counted updates, and {some(early)} "
                    "began to train too early. Step our scheduler after every update, or name the other in the config."
                )
            self.counted_to = 0
        return step

    def _resume_without_scheduler(self, records: list[Record]) -> None:
        if self.has_rival:
            self.idle += self.loaded_step
        elif any(record.configured["schedule"] or record.frozen_until for record in records):
            warn(
                f"The optimizer was resumed from step {self.loaded_step}, but its scheduler is at step 0, so the "
                "schedule starts again. Load the scheduler's state too, or pass start_step to the factory."
            )

    def _warn_if_stuck(self, records: list[Record]) -> None:
        def is_stuck(record: Record) -> bool:
            if record.frozen_until:
                return not self.has_rival
            return bool(record.configured["schedule"] and not record.group["lr"] and record.configured["values"]["lr"])

        if stuck := [record.name for record in records if is_stuck(record)]:
            warn(
                f"The optimizer keeps stepping, but its scheduler has not moved and holds the lr of {some(stuck)} "
                "at 0. Call scheduler.step() after optimizer.step()."
            )
