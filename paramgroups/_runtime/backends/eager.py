"""The usual backend: our checked kernels for torch's classes that have some, and each other class's own step."""

from __future__ import annotations

import functools
from typing import Any

from ..slices import Slice
from ..update import Update
from . import Apply
from .class_step import slices_by_child, step_class
from .kernels import KernelStep, scaler_is_on_device


def prepare(args: tuple[Any, ...], kwargs: dict[str, Any], update: Update, slices: list[Slice]) -> Apply:
    """`args` and `kwargs` are for the classes' own `step`. The result is that of a single class."""
    steps: list[Apply] = []
    update.kernel_reads_scaler = scaler_is_on_device(update.optimizer)
    for child, own in slices_by_child(update.runtime, slices).items():
        if child.traits.has_kernels and not args and not kwargs:
            steps.append((kernel_step := KernelStep(update, child, own)).run)
            update.kernel_reads_scaler &= kernel_step.is_all_fused
        else:
            update.kernel_reads_scaler = False
            steps.append(functools.partial(step_class, update, child, own, args, kwargs))

    def apply() -> Any:
        results = [step() for step in steps]
        return results[0] if results and len(update.runtime.children) == 1 else None

    return apply
