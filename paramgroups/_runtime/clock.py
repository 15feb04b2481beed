"""Where a run stands: the step and all counts. Only the clock's own methods change them."""

from __future__ import annotations

from dataclasses import dataclass

from .._errors import some, warn
from .group_info import GroupInfo

# Updates at a rate of 0, with no scheduler step between them, after which we warn.
_PATIENCE = 3
_SKIPPED = 20  # updates that a GradScaler may skip at the start of a run


@dataclass(kw_only=True)
class Clock:
    step: int = 0  # the scheduler's `last_epoch`
    tokens: int | None = None  # None until the scheduler has been given some
    is_started: bool = False  # the scheduler was stepped, loaded or started late
    is_fresh: bool = True  # the optimizer has neither stepped nor loaded
    updates: int = 0
    loaded_step: int = 0  # where the scheduler stood in the checkpoint that was loaded since the last update
    loaded_updates: int = 0  # as a plain checkpoint or a trainer counted them, until compared with the step

    # A callback may put another scheduler in our place. Then the updates tell when `frozen_until` is over.
    is_replaced: bool = False
    updates_since_move: int = 0
    updates_per_move: int = 0  # between the scheduler's last two moves
    counted_to: int = 0  # the last step at which groups were unfrozen by counting `optimizer.step()` calls

    @property
    def reading(self) -> int:
        """The step, or where it would be by now if another scheduler had not taken over."""
        pace, waited = self.updates_per_move, self.updates_since_move
        # A scheduler that moves once an epoch is not overdue merely because one epoch is longer.
        if self.is_replaced and (pace <= 1 or waited >= 2 * pace):
            return self.step + waited // max(pace, 1)
        return self.step

    # What the scheduler does

    def move_to(self, step: int, *, starts: bool = True) -> None:
        self.step, self.is_started = step, self.is_started or starts
        self.updates_per_move, self.updates_since_move = self.updates_since_move or self.updates_per_move, 0

    def set_tokens(self, tokens: int | None) -> None:
        self.tokens = tokens

    def set_step(self, step: int) -> None:
        """Take an assignment to the scheduler's `last_epoch`, which is no move."""
        self.step = step

    # What the optimizer does

    def note_load(self, step: int, updates: int = 0) -> None:
        """Note a load. `step` is where the scheduler stood at the save. A plain torch checkpoint has only `updates`."""
        self.is_fresh, self.loaded_step, self.loaded_updates = False, step or updates, updates

    def expect_updates(self, updates: int) -> None:
        """Take a trainer's count of the updates so far, which the scheduler's step should agree with."""
        self.loaded_updates = updates

    def note_use(self) -> None:
        """Note that the optimizer has got state in some other way than by a step or a load."""
        self.is_fresh = False

    def note_step(self, infos: list[GroupInfo], has_torch_scheduler: bool) -> None:
        """Note a call of `step` that cannot be counted as an update."""
        if self.loaded_step and not self.step and not has_torch_scheduler:
            self._resume_without_scheduler(infos)
        self.is_fresh, self.loaded_step = False, 0

    def count_update(self, infos: list[GroupInfo], has_torch_scheduler: bool) -> int:
        """Count an update, warn of mistakes that show only now, and return the reading that holds for the update."""
        if not self.is_replaced:
            is_overdue = self.updates_since_move >= self.updates_per_move > 0
            self.is_replaced = has_torch_scheduler or (is_overdue and any(map(GroupInfo.has_another_lr, infos)))
        if self.loaded_step and not self.step:
            self._resume_without_scheduler(infos)
        reading = self.reading
        self.updates += 1
        self.updates_since_move += 1
        self.is_fresh, self.loaded_step = False, 0
        if self.updates_since_move == _PATIENCE and not self.step:
            self._warn_if_stuck(infos)
        if reading < self.counted_to:
            self._warn_if_counted_too_far(infos, reading)
        return reading

    def thaw_by_counting(self, infos: list[GroupInfo], reading: int) -> list[GroupInfo]:
        """Return the groups that only the count of updates has unfrozen since the last call."""
        if reading <= self.step:
            return []
        last, self.counted_to = max(self.step, self.counted_to), reading
        return _thawing_between(infos, last, reading)

    def _resume_without_scheduler(self, infos: list[GroupInfo]) -> None:
        self.loaded_updates = 0
        if self.is_replaced:
            self.updates_since_move += self.loaded_step
        elif any(info.configured["schedule"] or info.frozen_until for info in infos):
            warn(
                f"The optimizer was resumed from step {self.loaded_step}, but its scheduler is at step 0, so the "
                "schedule starts again. Load the scheduler's state too, or pass start_step to the factory."
            )

    def take_other_unit(self, moves: int) -> tuple[int, int] | None:
        """Return the step at which the run resumed, and the one that fits the optimizer's count, if the two disagree.

        The scheduler has moved so many times since then. It takes two to know how often it is stepped.
        """
        if moves < 2 or not self.updates_per_move:
            return None
        resumed_at, fitting, self.loaded_updates = self.step - moves, self.loaded_updates // self.updates_per_move, 0
        # The count lags after skipped updates, so a step that is somewhat higher proves nothing.
        disagree = fitting > 1.5 * resumed_at + 1 or resumed_at > 1.5 * fitting + _SKIPPED
        return (resumed_at, fitting) if disagree else None

    def _warn_if_stuck(self, infos: list[GroupInfo]) -> None:
        def is_stuck(info: GroupInfo) -> bool:
            if info.frozen_until:
                return not self.is_replaced
            return bool(info.configured["schedule"] and not info.group["lr"] and info.configured["values"]["lr"])

        if stuck := [info.name for info in infos if is_stuck(info)]:
            warn(
                f"The optimizer keeps stepping, but its scheduler has not moved and holds the lr of {some(stuck)} "
                "at 0. Call scheduler.step() after optimizer.step()."
            )

    def _warn_if_counted_too_far(self, infos: list[GroupInfo], reading: int) -> None:
        early = [info.name for info in _thawing_between(infos, reading, self.counted_to)]
        self.counted_to = 0
        if early:
            warn(
                f"While our scheduler stood still beside another, frozen_until counted updates, and {some(early)} "
                "began to train too early. Step our scheduler after every update, or name the other in the config."
            )


def _thawing_between(infos: list[GroupInfo], first: int, last: int) -> list[GroupInfo]:
    return [info for info in infos if info.is_frozen_at(first) and not info.is_frozen_at(last)]
