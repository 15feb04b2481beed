"""The base rates of groups that other people's code has made, and timm's `lr_scale`, which is a part of them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .values import TorchGroup, plain


def base_rate(group: TorchGroup, defaults: Mapping[str, Any]) -> Any:
    """Return a group's rate before any schedule, which a scheduler leaves in the group. OneCycleLR's is its peak."""
    is_one_cycle = group.keys() >= {"initial_lr", "min_lr", "max_lr"} and "max_lr" not in defaults
    return group["max_lr"] if is_one_cycle else group.get("initial_lr", group.get("lr"))


def base_rates(groups: Sequence[TorchGroup], defaults: Mapping[str, Any], *, scaled: bool = True) -> list[Any]:
    """Return each group's base rate. With `scaled`, multiply it by the group's `lr_scale`, unless that was done."""
    rates = [base_rate(group, defaults) for group in groups]
    if not scaled or includes_scale(rates, groups, defaults.get("lr")):
        return rates
    return [
        rate and plain(rate) * plain(group["lr_scale"]) if "lr_scale" in group else rate
        for rate, group in zip(rates, groups)
    ]


def includes_scale(rates: Sequence[Any], groups: Sequence[TorchGroup], unscaled: Any) -> bool:
    """Return whether somebody has multiplied `rates` by each group's `lr_scale`.

    `unscaled` is the optimizer's own rate.
    """
    pairs = [(plain(rate), plain(group.get("lr_scale", 1))) for rate, group in zip(rates, groups) if rate is not None]
    scales = {scale for _, scale in pairs}
    if scales <= {1} or not any(rate for rate, _ in pairs):
        return True
    if 0 in scales:
        return not any(rate for rate, scale in pairs if not scale)
    if len(scales) == 1:
        return unscaled is not None and not any(math.isclose(rate, plain(unscaled)) for rate, _ in pairs)
    # If dividing by `lr_scale` leaves fewer distinct rates, assume that it was applied already.
    return len({f"{rate / scale:.6g}" for rate, scale in pairs}) < len({f"{rate:.6g}" for rate, _ in pairs})
