"""Half-precision weights that their rate is too small to move."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._classes.mentions import words_in
from .._errors import Problems, some
from .._memo import by_class
from .._model.roles import Roles
from .._model.tree import Tree
from .layout import Subgroup

HALVES = (torch.float16, torch.bfloat16)
TYPICAL_WEIGHT = 0.02  # the size at which most weights start
# The updates of these are about as large as the rate, whatever the size of the gradient.
_BY_LR = re.compile(r"Adam(?!ax)|RMSprop|Lion|Muon|SOAP", re.IGNORECASE)
_SAMPLE = 65_536  # of a large tensor's elements
_REMEDIES = re.compile(r"kahan|stochastic|master|compensat", re.IGNORECASE)


def largest_moved(lr: float, dtype: torch.dtype) -> float:
    """Return the size above which a weight always rounds back to itself after an update of `lr`."""
    return 4 * lr / torch.finfo(dtype).eps


def steps_by_lr(cls: type, options: Mapping[str, Any]) -> bool:
    """Return whether a class adds about `lr` to each weight, and does nothing against the rounding."""
    switches = [value for key, value in options.items() if _REMEDIES.search(str(key))]
    return bool(_BY_LR.search(cls.__name__)) and not (any(switches) if switches else _has_remedy(cls))


@by_class
def _has_remedy(cls: type) -> bool:
    return cls.__module__.startswith("heavyball") or any(map(_REMEDIES.search, words_in(cls)))


def share_unmoved(tensor: torch.Tensor, lr: float) -> float | None:
    """Return the share of the weights that an update of `lr` leaves as they are. None where they cannot be read."""
    if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    sample = tensor.detach().flatten()[:: max(tensor.numel() // _SAMPLE, 1)].abs()
    return float(((sample.float() + lr).to(tensor.dtype) == sample).float().mean()) if len(sample) else 0.0


def check_precision(subgroups: tuple[Subgroup, ...], tree: Tree, dtypes: list[torch.dtype], problems: Problems) -> None:
    for subgroup in subgroups:
        if subgroup.group.precision != "stochastic":
            continue
        optimizer, rows = subgroup.group.optimizer, subgroup.rows.tolist()
        if any(link.traits.reads_weight_changes for link in optimizer.chain) and any(dtypes[r] in HALVES for r in rows):
            text = f"{optimizer.title} learns from how the weights move, and random rounding misleads it. Write master."
            problems.add(subgroup.group.sources["precision"], text)
        if unfit := [tree.stored_names[row] for row in rows if dtypes[row] == torch.float16]:
            text = f"stochastic is for bfloat16, and {some(unfit, 4)} are float16. Write master for those."
            problems.add(subgroup.group.sources["precision"], text)


def notes_on_rounding(subgroups: tuple[Subgroup, ...], dtypes: list[torch.dtype], roles: Roles) -> Iterator[str]:
    halves = list(filter(set(dtypes).__contains__, HALVES))
    if not halves and any(subgroup.group.precision for subgroup in subgroups):
        yield (
            "precision does nothing while no weight is bfloat16 or float16. Under autocast, and under FSDP's mixed "
            "precision, the float32 weights are the masters already."
        )
    for dtype in halves:
        stuck: dict[str, float] = {}
        for subgroup in [subgroup for subgroup in subgroups if subgroup.group.precision is None]:
            lr, optimizer = subgroup.base("lr"), subgroup.group.optimizer.chain[-1]
            rows = [row for row in subgroup.rows.tolist() if dtypes[row] == dtype]
            size = 1.0 if (roles.norm & ~roles.bias)[rows].any() else TYPICAL_WEIGHT  # norms' weights start at 1
            if lr and rows and largest_moved(lr, dtype) < size and steps_by_lr(optimizer.cls, optimizer.values):
                stuck[subgroup.group.name] = max(lr, stuck.get(subgroup.group.name, 0))
        if stuck:
            lr = max(stuck.values())
            yield (
                f"Weights of {some(list(stuck))} are {dtype}, in which an update of {lr:.3g} rounds away for every "
                f"weight above {largest_moved(lr, dtype):.2g}. Set precision to master, or keep them in float32."
            )
