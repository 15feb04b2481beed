"""Half-precision weights that their rate is too small to move."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch

from .._classes.mentions import words_in
from .._errors import some
from .._memo import by_class
from .._model.tree import Tree
from .layout import Subgroup

HALVES = (torch.float16, torch.bfloat16)
TYPICAL_WEIGHT = 0.02  # the size at which most weights start
# The updates of these are about as large as the rate, whatever the size of the gradient.
_BY_LR = re.compile(r"Adam(?!ax)|RMSprop|Lion|Muon|SOAP", re.IGNORECASE)
_REMEDIES = re.compile(r"kahan|stochastic|master|compensat", re.IGNORECASE)


def largest_moved(lr: float, dtype: torch.dtype) -> float:
    """Above this size, a weight always rounds back to itself after an update of `lr`."""
    return 4 * lr / torch.finfo(dtype).eps


def steps_by_lr(cls: type, options: Mapping[str, Any]) -> bool:
    """Whether it adds about `lr` to each weight, and does nothing against the rounding."""
    switches = [value for key, value in options.items() if _REMEDIES.search(key)]
    return bool(_BY_LR.search(cls.__name__)) and not (any(switches) if switches else _has_remedy(cls))


@by_class
def _has_remedy(cls: type) -> bool:
    return cls.__module__.startswith("heavyball") or any(map(_REMEDIES.search, words_in(cls)))


def notes_on_rounding(subgroups: tuple[Subgroup, ...], tree: Tree) -> Iterator[str]:
    for dtype in filter(set(map(attrgetter("dtype"), tree.tensors)).__contains__, HALVES):
        stuck: dict[str, float] = {}
        for subgroup in subgroups:
            lr, optimizer = subgroup.base("lr"), subgroup.group.optimizer.chain[-1]
            is_small = lr and largest_moved(lr, dtype) < TYPICAL_WEIGHT and steps_by_lr(optimizer.cls, optimizer.values)
            if is_small and any(tree.tensors[row].dtype == dtype for row in subgroup.rows.tolist()):
                stuck[subgroup.group.name] = max(lr or 0, stuck.get(subgroup.group.name, 0))
        if stuck:
            lr = max(stuck.values())
            yield (
                f"Weights of {some(list(stuck))} are {dtype}, in which an update of {lr:.3g} rounds away for every "
                f"weight above {largest_moved(lr, dtype):.2g}. Keep them in float32, and use autocast."
            )
