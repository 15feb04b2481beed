"""Looks through the wrappers that trainers put around optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch.optim import Optimizer

from ._model.wrappers import lineage


class OptimizerWrapper(Protocol):
    """A trainer's wrapper around an optimizer."""

    @property
    def param_groups(self) -> Any: ...


_One = Optimizer | OptimizerWrapper
# What the public functions take as `optimizer`. `GroupOptimizers` is a mapping to pairs of optimizer and scheduler.
Optimizers = _One | Sequence[_One] | Mapping[str, _One | tuple[_One, Any]]

_TRAINERS_INNER = {
    ("accelerate", "AcceleratedOptimizer"): "optimizer",
    ("accelerate", "AcceleratedScheduler"): "scheduler",
    ("lightning", "LightningOptimizer"): "optimizer",
    ("lightning", "_FabricOptimizer"): "optimizer",
    ("lightning_fabric", "_FabricOptimizer"): "optimizer",
    ("deepspeed", "DeepSpeedOptimizer"): "optimizer",
    ("paramgroups", "ZeroRedundancyOptimizer"): "optim",
    ("mmengine", "BaseOptimWrapper"): "optimizer",
    ("pytorch_lightning", "LightningOptimizer"): "optimizer",
}


def innermost(wrapped: Any) -> Any:
    """Return the optimizer or the scheduler inside a trainer's wrappers."""
    while found := lineage(type(wrapped)) & _TRAINERS_INNER.keys():
        wrapped = getattr(wrapped, _TRAINERS_INNER[min(found)])
    return wrapped


def optimizers_in(given: Any) -> list[Optimizer]:
    """Return the one optimizer, or those of a list, a mapping or a GroupOptimizers."""
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, (list, tuple)) else [given]
    found = [innermost(item[0] if isinstance(item, tuple) and isinstance(given, Mapping) else item) for item in items]
    if not found or not all(isinstance(optimizer, Optimizer) for optimizer in found):
        raise TypeError(
            f"Expected an optimizer, a list of them or what factory.per_group returned, not a {type(given).__name__}."
        )
    return found


def named_groups(given: Any) -> dict[str, dict[str, Any]]:
    """Return every torch group by its name. One without a name of its own is called by its position."""
    named: dict[str, dict[str, Any]] = {}
    optimizers = optimizers_in(given)
    # The config's parts have the same groups.
    prefixes = [f"{part}/" for part in given] if getattr(given, "_is_by_part", False) else [""] * len(optimizers)
    for prefix, optimizer in zip(prefixes, optimizers):
        for group in optimizer.param_groups:
            name = prefix + str(group.get("name", f"group{len(named)}"))
            named[f"{name}/{len(named)}" if name in named else name] = group
    return named
