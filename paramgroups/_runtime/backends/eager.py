"""The usual backend: our checked kernels for torch's classes that have some, and each other class's own step."""

from __future__ import annotations

import functools
from typing import Any

from ..children import Child
from ..forms.form import has_forms
from ..forms.stepping import APART, stepping_of
from ..slices import Slice
from ..update import Update
from . import Apply
from .apart import step_apart
from .class_step import slices_by_child, step_class
from .halves import step_halves
from .kernels import KernelStep, scaler_is_on_device


def prepare(args: tuple[Any, ...], kwargs: dict[str, Any], update: Update, slices: list[Slice]) -> Apply:
    """Check the tensors, and return the function that updates them. `args` and `kwargs` go to the classes' `step`."""
    steps: list[Apply] = []
    update.kernel_reads_scaler = scaler_is_on_device(update.optimizer)
    has_arguments = bool(args or kwargs)
    for child, own in slices_by_child(update.runtime, slices).items():
        apart = [] if has_arguments else _to_step_apart(update, child, own)
        if apart:
            step = step_halves if child.traits.is_elementwise and update.has_forms else step_apart
            steps.append(functools.partial(step, update, child, apart))
            update.kernel_reads_scaler = False
            taken = set(apart)
            own = [part for part in own if part not in taken]
            if not own:
                continue
        if child.traits.has_kernels and not has_arguments:
            steps.append((kernel_step := KernelStep(update, child, own)).run)
            update.kernel_reads_scaler &= kernel_step.is_all_fused
        else:
            update.kernel_reads_scaler = False
            steps.append(functools.partial(step_class, update, child, own, args, kwargs))

    def apply() -> Any:
        results = [step() for step in steps]
        return results[0] if results and len(update.runtime.children) == 1 else None

    return apply


def _to_step_apart(update: Update, child: Child, slices: list[Slice]) -> list[Slice]:
    """Return the slices whose tensors the class gets a few at a time."""
    runtime = update.runtime
    if update.only or runtime.options.get("in_backward"):
        return slices
    if not update.has_forms:
        return []
    formed = {info for info in runtime.by_child(update.infos)[child] if has_forms(runtime.model.cuts, info)}
    if not formed or stepping_of(runtime, slices[0].info.optimizer) != APART:
        return []
    # Our own calls of a kernel can leave groups out. A class's step would meet their tensors without their forms.
    return [part for part in slices if part.info in formed] if child.traits.has_kernels else slices
