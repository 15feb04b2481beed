"""`rows`, `split` and `as_matrices`. The later stages see only the gradient of the rows that train."""

from __future__ import annotations

import dataclasses

import torch

from ..engine import Need
from ..forms.pieces import take_rows
from ..group_info import GroupInfo
from ..update import Stage, Update


class Rows(Stage):
    key = "rows, split or as_matrices"
    needs = (Need.MODEL_SHAPES,)
    changes_forms = True

    @torch.no_grad()
    def select(self, update: Update) -> None:
        cuts = update.runtime.model.cuts
        for index, part in enumerate(update.slices):
            if cuts.keys().isdisjoint(part.names):
                continue
            grads = list(part.grads)
            for place, cut in enumerate(map(cuts.get, part.names)):
                if cut and cut.rows is not None and grads[place] is not None and grads[place].shape == cut.shape:
                    grads[place] = take_rows(cut, grads[place])
            update.slices[index] = dataclasses.replace(part, grads=grads)

    def why_not_captured(self, infos: list[GroupInfo], step: int) -> None:
        return None
