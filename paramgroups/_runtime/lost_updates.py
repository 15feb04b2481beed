"""Warns at the first step of half-precision weights that their rate is too small to move."""

from __future__ import annotations

from .._errors import some, warn
from .._planning.rounding import HALVES, share_unmoved, steps_by_lr
from .children import with_wrapped
from .forms.precision import local
from .runtime import Runtime


def warn_of_lost_updates(optimizer: object, runtime: Runtime) -> None:
    stuck = []
    for info in runtime.table.infos:
        lr, child = info.configured["values"].get("lr"), runtime.children.get(info.optimizer)
        if not lr or not child or "precision" in info.configured:
            continue
        halves = [(name, p) for name, p in zip(info.names, info.group["params"]) if p.dtype in HALVES]
        innermost = with_wrapped(child.within(optimizer))[-1]  # type: ignore[arg-type]
        cls = child.cls if innermost is child.within(optimizer) else type(innermost)  # type: ignore[arg-type]
        if halves and steps_by_lr(cls, {**vars(innermost), **info.group}):
            stuck += [name for name, param in halves if (share_unmoved(local(param), lr) or 0) > 0.5]
    if stuck:
        warn(
            f"In half precision, most weights of {some(stuck)} are too large for their rate to move them: each update "
            "is rounded away. Set precision to master or stochastic, or to false to accept that."
        )
