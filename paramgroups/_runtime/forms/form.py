"""`Form`: how the class sees one tensor."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..._planning.cut import Cut
from ..._planning.rounding import HALVES
from ..group_info import GroupInfo

_text_of = functools.cache(str)


class Form(NamedTuple):
    precision: str | None = None  # "master" or "stochastic"
    cut: Cut | None = None
    name: str = ""

    @property
    def target_count(self) -> int:
        """The number of its targets."""
        return len(self.cut.piece_shapes) if self.cut else 1


def precision_of(setting: str | bool | None, dtype: torch.dtype) -> str | None:
    """Return what a group's `precision` means for a tensor. One that became float16 after the build gets a master."""
    if not isinstance(setting, str) or dtype not in HALVES:
        return None
    return setting if dtype == torch.bfloat16 else "master"


def dtypes_seen(info: GroupInfo) -> list[str]:
    """Return, as text, the dtype in which the class sees each tensor of a group."""
    dtypes = map(attrgetter("dtype"), info.group["params"])
    if info.configured.get("precision"):
        return [_text_of(torch.float32 if dtype in HALVES else dtype) for dtype in dtypes]
    return list(map(_text_of, dtypes))


def form_of(cuts: Mapping[str, Cut], info: GroupInfo, name: str, param: Tensor) -> Form | None:
    """Return None for a tensor that the class sees as it is."""
    precision, cut = precision_of(info.configured.get("precision"), param.dtype), cuts.get(name)
    if cut and cut.shape != param.shape:
        raise RuntimeError(
            f"{name} has the shape {tuple(param.shape)}, but the plan has {cut.text}. "
            "After such a change of the model, call factory.refresh."
        )
    return Form(precision, cut, name) if precision or cut else None


def has_forms(cuts: Mapping[str, Cut], info: GroupInfo) -> bool:
    if cuts and not cuts.keys().isdisjoint(info.names):
        return True
    return bool(info.configured.get("precision")) and any(param.dtype in HALVES for param in info.group["params"])


def forms_in(cuts: Mapping[str, Cut], infos: Iterable[GroupInfo]) -> dict[Tensor, Form]:
    forms = {}
    for info in infos:
        if has_forms(cuts, info):
            for name, param in zip(info.names, info.group["params"]):
                if form := form_of(cuts, info, name, param):
                    forms[param] = form
    return forms
