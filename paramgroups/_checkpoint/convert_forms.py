"""Converts the state of a tensor that its class sees in another form, one target at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._classes.traits import Traits
from .._runtime.forms import precision
from .._runtime.forms.entries import CUT, Entry, join_entries, split_entry
from .._runtime.forms.form import Form
from .._runtime.forms.scratch import Scratch
from .._runtime.forms.shards import sharded_like
from .._runtime.group_info import GroupInfo
from .._runtime.store import entry_key, is_stage_key
from .convert_state import StateConverter


def converted_entry(
    converter: StateConverter,
    info: GroupInfo,
    form: Form | None,
    param: Tensor,
    entry: Entry,
    traits: Traits,
    dtype: Any,
) -> Entry:
    """Convert one tensor's saved state for its present form. `dtype` is what the class saw when it was saved."""
    group = info.with_kernel()
    if form and form.is_default and traits.is_elementwise and not form.cut:
        form = None  # its state is that of a plain bfloat16 tensor, and needs no copy
    if form is None and not any(map(is_stage_key, entry)):
        return converter.entry(entry, param, group, traits, dtype)
    form = form or Form()
    own, pieces = split_entry(entry, form.target_count)
    for index, piece in enumerate(pieces):
        like = _like_target(form, param, index)
        if precision.NARROW in own or (form.precision == "master" and own.keys().isdisjoint(precision.KEYS)):
            precision.widen_moments(piece := _with_own_dicts(piece), own, Scratch())
        pieces[index] = converter.entry(piece, like, group, traits, dtype, owner=param)
        if form.precision == "stochastic":
            for holder, key in precision.averages_in(pieces[index], like.shape, traits):
                holder[key] = holder[key].bfloat16()
                if form.stores_draws:
                    precision.note_narrow(own, key)
    if form.precision == "stochastic":
        converter.forget()  # its float32 moments
    own = {key: value for key, value in own.items() if is_wanted(key, info, form, param)}
    has_rows = form.cut and form.cut.rows is not None
    like = torch.empty(0, device=param.device) if has_rows else param
    return join_entries(form, converter.entry(own, like, {}, Traits(), None, owner=param), pieces)


def is_wanted(key: str, info: GroupInfo, form: Form, param: Tensor) -> bool:
    """Return whether today's config still has a use for one of the stages' keys."""
    if key == precision.NARROW:
        return form.stores_draws
    if key in precision.KEYS:
        return key == precision.key_for(form, param.dtype)
    return key == CUT or any(value and key.startswith(entry_key(name, "")) for name, value in info.configured.items())


def _with_own_dicts(entry: Entry) -> Entry:
    return {key: _with_own_dicts(value) if type(value) is dict else value for key, value in entry.items()}


def _like_target(form: Form, param: Tensor, index: int) -> Tensor:
    """Return a tensor with a target's shape, dtype and layout, and without values."""
    dtype = torch.float32 if form.precision else param.dtype
    if not form.cut:
        return torch.empty_like(param, dtype=dtype) if form.precision else param
    piece = torch.empty(form.cut.piece_shapes[index], dtype=dtype, device=param.device)
    return sharded_like(piece, param) if form.cut.rows is None else piece
