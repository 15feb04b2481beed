"""`frozen_until` and `frozen_after`: leave the groups that wait, or have stopped, out of the update."""

from __future__ import annotations

from ..._errors import some
from ..._schedules.timeline import has_stopped, is_frozen
from ..engine import Need
from ..group_info import GroupInfo
from ..update import Stage, Update
from ..values import plain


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
        if waiting := [info.name for info in infos if is_frozen(info.frozen_until, step)]:
            return f"frozen_until: no replay would ever update {some(waiting)}. Capture after the last thaw."
        return None


class Stopping(Freezing):
    key = "frozen_after"

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> str | None:
        ends = {info.name: end for info in infos if (end := info.configured.get(self.key))}
        if going := [name for name, end in ends.items() if not has_stopped(end, step)]:
            return f"frozen_after: the replays would never stop updating {some(going)}. Capture after that."
        return None


def _give_first_rate(update: Update, info: GroupInfo) -> None:
    """Raise the rate from 0. The scheduler that has taken the place of ours may only ever multiply it."""
    if info.group.get("lr") != 0:
        return
    # A group that has trained all along shows what the two schedulers have made of a base rate by now.
    others = [part.info for part in update.slices if part.info.group.get("lr") and part.info.configured["values"]["lr"]]
    alike = [other for other in others if other.configured["schedule"] == info.configured["schedule"]]
    scheduler, base = update.runtime.live_scheduler(), info.configured["values"]["lr"]
    lr = scheduler._rate_at(info, update.step) if scheduler and not alike else None
    if not lr and (other := next(iter(alike or others), None)):
        lr = base * plain(other.group["lr"]) / other.configured["values"]["lr"]
    update.runtime.table.set_values(info, {"lr": lr or base})
