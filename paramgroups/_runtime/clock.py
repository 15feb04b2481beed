"""Where a run stands: the step and all counts. Only the clock's own methods change them."""

from __future__ import annotations

from dataclasses import dataclass

from .._errors import some, warn
from .groups import LiveGroup

# Updates with no scheduler step between them, after which the scheduler counts as standing still.
_PATIENCE = 3
_PER_UPDATE = 7_919  # large and odd, so that a count seldom comes again
SKIPPED = 20  # updates that a GradScaler may skip at the start of a run


@dataclass(kw_only=True)
class Clock:
    step: int = 0  # the scheduler's `last_epoch`
    tokens: int | None = None  # None until the scheduler has been given some
    epochs_ahead: int = 0  # by how many planned steps a trainer's count of epochs is ahead of the step
    is_started: bool = False  # the scheduler was stepped, loaded or started late
    is_placed: bool = False  # the user has said where it stands: by a load, by `start_step` or by `last_epoch`
    is_fresh: bool = True  # the optimizer has neither stepped nor loaded
    updates: int = 0
    loaded_step: int = 0  # where the scheduler stood in the checkpoint that was loaded since the last update
    loaded_updates: int = 0  # as a plain checkpoint or a trainer counted them, until compared with the step
    updates_since_move: int = 0
    updates_per_move: int = 0  # between the scheduler's last two moves

    @property
    def missed_steps(self) -> int:
        """How far the scheduler is behind, because only the optimizer was loaded.

        It may have moved a little since, over skipped updates. A loop that has stepped it up to there misses none.
        """
        if self.is_placed or self.step > SKIPPED or 0 < self.step >= self.loaded_step - 1:
            return 0
        return self.loaded_step

    @property
    def step_in_force(self) -> int:
        """The step that holds for the next update."""
        return self.step + self.missed_steps if self.loaded_step else self.step

    def count(self, ahead: int = 0) -> int:
        """Return a number that differs for each update. A resume gets it back, if the scheduler moves after each."""
        return self.step_in_force + _PER_UPDATE * (self.updates_since_move + ahead)

    # What the scheduler does

    def move_to(self, step: int, *, starts: bool = True) -> None:
        self.step, self.is_started = step, self.is_started or starts
        self.updates_per_move, self.updates_since_move = self.updates_since_move or self.updates_per_move, 0

    def place(self) -> None:
        self.is_placed = self.is_started = True

    def set_tokens(self, tokens: int | None) -> None:
        self.tokens = tokens

    def set_epochs_ahead(self, steps: int) -> None:
        self.epochs_ahead = steps

    def set_step(self, step: int) -> None:
        """Take an assignment to the scheduler's `last_epoch`, which is no move."""
        self.step, self.is_placed = step, True

    # What the optimizer does

    def note_load(self, step: int, updates: int = 0) -> None:
        """Note a load. `step` is where the scheduler stood at the save. A plain torch checkpoint has only `updates`."""
        self.is_fresh, self.loaded_updates = False, updates
        self.loaded_step = 0 if self.step else step or updates

    def expect_updates(self, updates: int) -> None:
        """Take a trainer's count of the updates so far, which the scheduler's step should agree with."""
        self.loaded_updates = updates

    def note_use(self) -> None:
        """Note that the optimizer has got state in some other way than by a load or an update that can be counted."""
        self.is_fresh, self.loaded_step = False, 0

    def count_update(self, live_groups: list[LiveGroup], has_torch_scheduler: bool) -> int:
        """Count an update, report mistakes that show only now, and return the step that holds for the update."""
        if has_torch_scheduler and self.updates_since_move >= max(_PATIENCE - 1, 2 * self.updates_per_move):
            self._refuse_to_stand_still(live_groups)
        self.updates += 1
        self.updates_since_move += 1
        self.is_fresh, self.loaded_step = False, 0
        if self.updates_since_move == _PATIENCE and not self.step:
            self._warn_if_stuck(live_groups, has_torch_scheduler)
        return self.step

    def _refuse_to_stand_still(self, live_groups: list[LiveGroup]) -> None:
        """Raise if another scheduler has taken the place of ours, and a group should have thawed or stopped by now."""
        due = self.step + self.updates_since_move
        if late := [live.name for live in live_groups if live.is_frozen_at(self.step) != live.is_frozen_at(due)]:
            raise RuntimeError(
                f"frozen_until and frozen_after of {some(late)} count the steps of the scheduler that the factory "
                f"returned, and it has stood still for {self.updates_since_move} updates beside another scheduler. "
                "Step it after every update too. For a count of epochs, write a duration such as 2 epochs."
            )

    def _warn_if_stuck(self, live_groups: list[LiveGroup], has_torch_scheduler: bool) -> None:
        def is_stuck(live: LiveGroup) -> bool:
            if live.frozen_until:
                return not has_torch_scheduler  # then it is an error, once the thaw is due
            return bool(live.configured["schedule"] and not live.group["lr"] and live.configured["values"]["lr"])

        if stuck := [live.name for live in live_groups if is_stuck(live)]:
            warn(
                f"The optimizer has made {self.updates_since_move} updates, but its scheduler has not moved and holds "
                f"the lr of {some(stuck)} at 0. Call scheduler.step() after optimizer.step()."
            )
