"""What an optimizer of ours knows beyond its groups, and the guards that run before each step."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._config.settings import Group
from .._errors import some, warn
from .clipping import clip
from .compiling import CompileGuard
from .groups import TorchGroup, configured
from .kernels import FusionGuard

# Updates at a rate of 0, with no scheduler step between them, after which we warn.
_PATIENCE = 3


@dataclass(kw_only=True)
class Book:
    home: Group  # the settings for groups that are added by hand; without schedules or selectors, so it pickles
    classes: dict[str, type]  # by the groups' `optimizer` key
    fusion: FusionGuard
    compiling: CompileGuard
    order: dict[str, int] = field(default_factory=dict)  # each name's place in the model
    other_names: dict[str, list[str]] = field(default_factory=dict)  # of tied tensors
    shard_groups: dict[Tensor, Any] = field(default_factory=dict)  # FSDP1's process groups
    flattened: bool = False  # FSDP1 hides the shapes
    added: set[str] = field(default_factory=set)  # the names of groups from add_param_group
    on_meta: bool = False
    last_thaw: int = 0  # the latest frozen_until

    scheduler: weakref.ref[Any] | None = None
    scheduler_step: int = 0
    loaded_step: int = 0  # where the scheduler stood in the checkpoint that was last loaded
    updates: int = 0
    pristine: bool = True  # neither stepped nor loaded
    padded: bool = False  # see dcp.py
    _sorted: dict[Any, list[int]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "scheduler": None, "shard_groups": {}}  # a copied scheduler links itself again

    def live_scheduler(self) -> Any:
        return self.scheduler and self.scheduler()

    def is_held(self, group: TorchGroup) -> bool:
        return bool(self.scheduler_step < configured(group)["frozen_until"])

    def check(self, groups: list[TorchGroup]) -> None:
        """Catch the mistakes that show only once training runs."""
        self.updates += 1
        self.pristine = False
        if self.on_meta:
            if any(param.is_meta for group in groups for param in group["params"]):
                raise RuntimeError(
                    "This optimizer holds tensors on the meta device, and would train nothing. "
                    "Give the model real tensors first, then call plan.build(model) or factory.refresh."
                )
            self.on_meta = False
        if self.scheduler_step or not (self.loaded_step or self.updates == _PATIENCE):
            return
        scheduled = [group for group in groups if configured(group)["schedule"] or self.is_held(group)]
        if self.loaded_step and scheduled:
            warn(
                f"The optimizer was resumed from step {self.loaded_step}, but its scheduler is at step 0, so the "
                "schedule starts again. Load the scheduler's state too, or pass start_step to the factory."
            )
        self.loaded_step = 0
        stuck = [g["name"] for g in scheduled if self.is_held(g) or (not g["lr"] and configured(g)["values"]["lr"])]
        if stuck and self.updates == _PATIENCE:
            warn(
                f"The optimizer keeps stepping, but its scheduler has not moved and holds the lr of {some(stuck)} "
                "at 0. Call scheduler.step() after optimizer.step()."
            )

    def clip(self, groups: list[TorchGroup]) -> None:
        scopes: dict[tuple[str | None, float], list[TorchGroup]] = {}
        for group in groups:
            settings = configured(group)
            if settings["max_grad_norm"]:
                scope = group["group"] if settings["clips_alone"] else None
                scopes.setdefault((scope, settings["max_grad_norm"]), []).append(group)
        for (_, max_norm), members in scopes.items():
            clip(self._in_model_order(members), max_norm, self.shard_groups)

    def _in_model_order(self, groups: list[TorchGroup]) -> list[Tensor]:
        """The order of a sum decides its rounding. This is the one of `clip_grad_norm_(model.parameters())`."""
        params = [param for group in groups for param in group["params"]]
        key = tuple((group["name"], len(group["params"])) for group in groups)
        if key not in self._sorted:
            places = [self.order.get(name, len(self.order)) for group in groups for name in group["param_names"]]
            indices = list(range(len(params)))
            self._sorted[key] = sorted(indices, key=places.__getitem__) if len(places) == len(params) else indices
        return [params[index] for index in self._sorted[key]]
