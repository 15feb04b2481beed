"""`View`: how the class sees one tensor."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .._helpers import is_wrapper
from .._planning.limits import HALVES
from .._planning.pieces import Pieces
from .._runtime.groups import LiveGroup, entry_key, is_stage_key
from .._torch import TensorState, is_dtensor, local_shard

_text_of = functools.cache(str)
_HALVES, _DTYPE = frozenset(HALVES), attrgetter("dtype")


class View(NamedTuple):
    precision: str | None = None  # "master" or "stochastic"
    cut: Pieces | None = None
    name: str = ""
    is_default: bool = False  # the config leaves `precision` out, and so nothing is added to the state

    @property
    def stores_draws(self) -> bool:
        return self.precision == "stochastic" and not self.is_default

    @property
    def target_count(self) -> int:
        """The number of its targets."""
        return len(self.cut.piece_shapes) if self.cut else 1


def precision_for(setting: str | bool | None, rounds_by_default: bool, param: Tensor) -> str | None:
    """Return what a group's `precision`, or the default, means for one tensor."""
    if rounds_by_default:  # but a tensor that is made of others, such as a quantised one, rounds by itself
        is_ours = param.dtype == torch.bfloat16 and not is_wrapper(local_shard(param) if is_dtensor(param) else param)
        return "stochastic" if is_ours else None
    if not isinstance(setting, str) or param.dtype not in HALVES:
        return None
    return setting if param.dtype == torch.bfloat16 else "master"  # it may have become float16 after the build


def precision_in(live: LiveGroup, param: Tensor) -> str | None:
    return precision_for(live.configured.get("precision"), live.rounds_by_default, param)


def has_halves(params: Iterable[Tensor]) -> bool:
    return not _HALVES.isdisjoint(map(_DTYPE, params))


def dtypes_seen(live: LiveGroup) -> list[str]:
    """Return, as text, the dtype in which the class sees each tensor of a group."""
    dtypes = map(_DTYPE, live.group["params"])
    if live.configured.get("precision"):
        return [_text_of(torch.float32 if dtype in HALVES else dtype) for dtype in dtypes]
    return list(map(_text_of, dtypes))


def view_of(cuts: Mapping[str, Pieces], live: LiveGroup, name: str, param: Tensor) -> View | None:
    """Return None for a tensor that the class sees as it is."""
    precision, cut = precision_in(live, param), cuts.get(name)
    if cut and cut.shape != param.shape:
        raise RuntimeError(
            f"{name} has the shape {tuple(param.shape)}, but the plan has {cut.text}. "
            "After such a change of the model, call factory.refresh."
        )
    return View(precision, cut, name, live.rounds_by_default) if precision or cut else None


def has_views(cuts: Mapping[str, Pieces], live: LiveGroup) -> bool:
    if cuts and not cuts.keys().isdisjoint(live.names):
        return True
    return bool(live.rounds_by_default or live.configured.get("precision")) and has_halves(live.group["params"])


def views_in(cuts: Mapping[str, Pieces], live_groups: Iterable[LiveGroup]) -> dict[Tensor, View]:
    views = {}
    for live in live_groups:
        if has_views(cuts, live):
            for name, param in zip(live.names, live.group["params"]):
                if view := view_of(cuts, live, name, param):
                    views[param] = view
    return views


# One parameter's entry in the state, which holds the entries of all its targets and the stages' own keys.


_OF_PIECE = re.compile(r"piece (\d+):")
CUT = entry_key("cut", "text")  # says which rows and pieces the state is for


def split_entry(entry: TensorState, count: int) -> tuple[TensorState, list[TensorState]]:
    """Return the stages' keys, and the class's entry for each of `count` targets."""
    stage_state, pieces = {}, [TensorState() for _ in range(count)]
    for key, value in entry.items():
        if is_stage_key(key):
            stage_state[key] = value
        elif count > 1 and isinstance(key, str) and (found := _OF_PIECE.match(key)):
            pieces[int(found[1])][key[found.end() :]] = value
        elif count > 1 and isinstance(key, tuple):
            pieces[key[0]][key[1]] = value
        else:
            pieces[0][key] = value
    return stage_state, pieces


def join_entries(view: View, stage_state: TensorState, pieces: Sequence[TensorState]) -> TensorState:
    """Return one flat dict, because distributed checkpoints take no other.

    The first target's keys stay as they are, since torch's classes look for `step` when they are unpickled.
    """
    entry = dict(pieces[0])
    for index, piece in enumerate(pieces[1:], 1):
        entry.update({f"piece {index}:{key}" if isinstance(key, str) else (index, key): piece[key] for key in piece})
    entry.update(stage_state)
    if view.cut and entry:
        entry[CUT] = view.cut.text
    return entry
