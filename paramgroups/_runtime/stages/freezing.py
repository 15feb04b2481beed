"""`frozen_until`: leaves the groups that still wait out of the update."""

from __future__ import annotations

from ..._errors import some
from ..engine import Need
from ..group_info import GroupInfo
from ..update import Stage, Update


class Freezing(Stage):
    key = "frozen_until"
    needs = (Need.FROZEN_GRADIENTS,)

    def select(self, update: Update) -> None:
        update.slices = [part for part in update.slices if not part.info.is_frozen_at(update.step)]
        for info in update.runtime.clock.thaw_by_counting(update.infos, update.step):
            _give_first_rate(update, info)

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> str | None:
        if waiting := [info.name for info in infos if info.is_frozen_at(step)]:
            return f"frozen_until: no replay would ever update {some(waiting)}. Capture after the last thaw."
        return None


def _give_first_rate(update: Update, info: GroupInfo) -> None:
    """Raise the rate from 0. The scheduler that has taken the place of ours may only ever multiply it."""
    if info.group.get("lr") == 0:
        scheduler = update.runtime.live_scheduler()
        lr = scheduler and scheduler._rate_at(info, update.step)
        update.runtime.table.set_values(info, {"lr": lr or info.configured["values"]["lr"]})
