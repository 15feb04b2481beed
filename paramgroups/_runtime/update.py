"""`Update`, which is what one step works on, and `Stage`, which is one feature of the step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import foreach_mul_
from .engine import Need, Slice, whole_groups
from .groups import LiveGroup
from .norms import multiply_all
from .runtime import Runtime

History = tuple[Any, ...]  # of numbers, and of tuples of those


class Stage:
    """One feature of the step. An optimizer has one instance of each, made without arguments.

    A stage takes part where the config sets its `key`, at the top level or in a group. It finds the value in
    `runtime.options` or in the group's `configured`.
    """

    key = ""
    needs: tuple[Need, ...] = ()
    changes_views = False  # it shows the class other tensors than the model's; see `_views`
    needs_every_norm = False  # also that of the groups which are not clipped

    @staticmethod
    def may_skip(value: object) -> bool:
        """Return whether it can skip an update, under this value of its key."""
        return False

    def select(self, update: Update) -> None:
        """Choose what is updated, by replacing `update.slices`. The gradients may not be there yet."""

    def before(self, update: Update) -> None:
        """Read the final gradients, change them in place, or set `update.skipped`."""

    def after(self, update: Update) -> None:
        """Look at the result, or write it back. It is called for a skipped update too."""

    def history(self) -> History | None:
        """Return what a checkpoint must keep beside the tensors' state. None for nothing."""

    def set_history(self, history: History | None) -> None:
        """Take what `history` gave, or None."""

    def tolerates_inf(self) -> bool:
        """Return whether the stage may run on an update that the kernel then skips, without the host knowing."""
        return False

    def why_not_captured(self, live_groups: list[LiveGroup], step: int) -> str | None:
        """Return why the replays of a CUDA graph could not do the stage's work, with a remedy. None if they can."""
        return f"{self.key} decides anew at each step, which a replay cannot. Remove it, or step outside the graph."


@dataclass(eq=False)
class Update:
    optimizer: Optimizer
    runtime: Runtime
    stages: list[Stage]
    live_groups: list[LiveGroup]  # all groups that the call is for. The class sees them, also those without a slice.
    step: int  # the clock's
    # False until a class has called its closure, and in the first of SAM's two half steps.
    has_gradients: bool = True
    skipped: bool = False
    kernel_reads_scaler: bool = False  # the backend unscales and skips on the device, as a GradScaler says
    found_inf: Tensor | None = None  # on an accelerator, 1 if the fused kernels are to leave the weights alone
    kernels_can_skip: bool = False  # every tensor goes to such a kernel
    limits: list[tuple[Tensor, float]] = field(default_factory=list)  # the norms that were clipped, each with its limit
    only: Slice | None = None  # the one tensor of a call from a backward hook
    # id(grad) -> the factor to apply after its cast to float32, or None for none yet. Empty if none will be cast.
    deferred_factors: dict[int, Tensor | None] = field(default_factory=dict)
    slices: list[Slice] = field(default_factory=list)
    waiting: list[Slice] = field(default_factory=list)  # their gradients count in a later update
    notes: dict[str, Any] = field(default_factory=dict)  # what one stage has worked out, and the next may use

    def select(self) -> list[Slice]:
        """Fetch the tensors and their gradients, let the stages choose, and return this process's part."""
        self.slices, self.notes, self.deferred_factors = (
            [self.only] if self.only else whole_groups(self.live_groups),
            {},
            {},
        )
        for stage in self.stages:
            stage.select(self)
        return self.runtime.engine.own_share(self.slices)

    def before(self) -> None:
        for stage in self.stages:
            if self.has_gradients and not self.skipped:
                stage.before(self)

    def after(self) -> None:
        for stage in reversed(self.stages):
            stage.after(self)

    @property
    def has_views(self) -> bool:
        return any(stage.changes_views for stage in self.stages)

    @property
    def number(self) -> int:
        """The step to name in a message or a log. The scheduler may never be stepped."""
        return max(self.step, self.runtime.clock.updates - 1)

    @property
    def count(self) -> int:
        """The clock's number for this update. One from a backward hook comes before the clock has counted it."""
        return self.runtime.clock.count(ahead=self.only is not None)

    def skip_on_device(self, flag: Tensor) -> None:
        """Have the fused kernels leave weights and state alone if `flag` is 1."""
        self.found_inf = flag if self.found_inf is None else torch.maximum(self.found_inf, flag)

    def found_inf_on(self, device: torch.device) -> Tensor | None:
        flag = self.found_inf
        return None if flag is None or device.type != flag.device.type else flag.to(device, non_blocking=True)

    def multiply(self, grads: list[Tensor], factor: Tensor) -> None:
        """Multiply gradients in place. Where that would round in half precision, note the factor for later."""
        for key in self.deferred_factors.keys() & map(id, grads):
            earlier = self.deferred_factors[key]
            self.deferred_factors[key] = factor if earlier is None else earlier * factor.to(earlier.device)
        multiply_all([grad for grad in grads if id(grad) not in self.deferred_factors], factor)

    def multiply_each(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Do the same for gradients that each have a factor of their own."""
        plain = []
        for grad, factor in pairs:
            if id(grad) in self.deferred_factors or type(grad) is not Tensor or grad.device != factor.device:
                self.multiply([grad], factor)
            else:
                plain.append((grad, factor))
        if plain:
            foreach_mul_(*map(list, zip(*plain)))

    def true_gradient(self, grad: Tensor) -> Any:
        """Return a gradient with the factor that is still to be applied."""
        factor = self.deferred_factors.get(id(grad))
        return grad if factor is None else grad.float() * factor.to(grad.device)
