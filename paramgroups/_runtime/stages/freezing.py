"""`frozen_until` and `frozen_after`: leave the groups that wait, or have stopped, out of the update."""

from __future__ import annotations

from ..._errors import some
from ..._schedules.timeline import has_stopped, is_frozen
from ..engine import Need
from ..group_info import GroupInfo
from ..update import Stage, Update


class Freezing(Stage):
    key = "frozen_until"
    needs = (Need.FROZEN_GRADIENTS,)

    def select(self, update: Update) -> None:
        update.slices = [part for part in update.slices if not part.info.is_frozen_at(update.step)]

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
