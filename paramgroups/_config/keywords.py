"""The factory's keywords, for type checkers. A test holds them against `TOP_KEYS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    _Block = Mapping[Any, Any] | DataclassInstance
else:
    _Block = Mapping[Any, Any]

# Text is allowed wherever a number is, because PyYAML reads 1e-4 as text.
_Number = float | str
_Typed = str | Callable[..., Any] | _Block


class Keywords(TypedDict, total=False):
    lr: _Number | torch.Tensor | None
    weight_decay: _Number | torch.Tensor | None
    optimizer: _Typed | None
    schedule: _Typed | None
    weight_decay_schedule: _Typed | None
    momentum_schedule: _Typed | None
    option_schedules: _Block | None
    max_grad_norm: _Number | _Block | None
    group_options: _Block | None
    precision: str | bool | None
    on_resize: str | None
    groups: _Block | None
    rules: _Block | None
    parts: _Block | None
    roles: _Block | None
    base_shapes: torch.nn.Module | Callable[[], Any] | _Block | None
    total_steps: _Number | None
    steps_per_epoch: _Number | None
    tokens_per_step: _Number | None
    on_nonfinite: str | bool | None
    in_backward: bool | None
    optional_tags: bool | None
    strict: bool | None
