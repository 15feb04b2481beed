"""`precision`: the class updates float32 values of half-precision tensors. `forms.precision` makes those."""

from __future__ import annotations

from ..forms.form import precision_of
from ..group_info import GroupInfo
from ..update import Stage, Update


class Precision(Stage):
    key = "precision"
    changes_forms = True

    def select(self, update: Update) -> None:
        for part in update.slices:
            if setting := part.info.configured.get(self.key):
                pairs = zip(part.params, part.grads)
                halves = [grad for param, grad in pairs if grad is not None and precision_of(setting, param.dtype)]
                update.deferred_factors.update(dict.fromkeys(map(id, halves)))

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> str | None:
        if any(info.configured.get(self.key) == "stochastic" for info in infos):
            return "precision: every replay would round with the same draws. Write master."
        return None
