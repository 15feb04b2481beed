"""`precision`: the class updates float32 values of half-precision tensors. `forms.precision` makes those."""

from __future__ import annotations

import torch

from ..._errors import Problems
from ..._planning.rounding import HALVES, require_key
from ..forms.form import precision_in
from ..group_info import GroupInfo
from ..slices import Slice
from ..update import Stage, Update


class Precision(Stage):
    """It also takes part without its key, wherever a tensor is in half precision."""

    key = "precision"
    changes_forms = True

    def select(self, update: Update) -> None:
        for part in update.slices:
            if part.info.rounds_by_default:
                _check_default(update, part)
            pairs = zip(part.params, part.grads)
            halves = [grad for param, grad in pairs if grad is not None and precision_in(part.info, param)]
            update.deferred_factors.update(dict.fromkeys(map(id, halves)))

    def tolerates_inf(self) -> bool:
        return True

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> str | None:
        for info in infos:
            counts_on_device = info.rounds_by_default and info.group.get("capturable")
            if not counts_on_device and any(precision_in(info, p) == "stochastic" for p in info.group["params"]):
                return "precision: every replay would round with the same draws. Write master."
        return None


def _check_default(update: Update, part: Slice) -> None:
    """Raise as the build does, for a model that was cast after it."""
    runtime = update.runtime
    settings = runtime.children[part.info.optimizer].settings_for_trial(runtime.defaults).optimizer
    dtypes: dict[str, torch.dtype] = {name: p.dtype for name, p in zip(part.names, part.params) if p.dtype in HALVES}
    require_key(settings, dtypes, problems := Problems())
    problems.raise_any()
