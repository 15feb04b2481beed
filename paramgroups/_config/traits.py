"""What each optimizer class is like. All that differs between classes is data in the table below."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.optim import Optimizer

from .._helpers import by_class
from .._torch import unhooked_step

TORCH_OPTIMIZERS: dict[str, type[Optimizer]] = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
# The arguments through which a class takes the optimizer that it wraps.
INNER_KEYS = ("base_optimizer", "optimizer", "wrapped_optimizer", "optimizer_class")


@dataclass(frozen=True, kw_only=True)
class Traits:
    is_torch: bool = False  # one of torch's own classes, and no subclass
    refused: str | None = None  # why it cannot be used

    # Kernels. We choose them only for torch's own classes, since a subclass may do anything in its step.
    fused_on: tuple[str, ...] = ()  # the device types with a fused kernel
    fuses_dtensors: bool = False
    fuses_halves_on_cpu: bool = True
    direct_kernel: str | None = None  # the kernel that we may call ourselves
    gains_by_foreach: bool = False  # on the CPU, for small tensors
    foreach_takes_tensor_lr: bool = True

    # State
    moments: tuple[str, ...] = ()  # the keys of tensors that have the parameter's shape and dtype
    optional_moments: Mapping[str, str] = field(
        default_factory=dict
    )  # an option -> the moment that exists while it is on
    factored: Mapping[str, int] = field(default_factory=dict)  # a key -> the dimension that is reduced to 1 in it
    counts_steps: bool = True  # each tensor has a `step`. Then the class creates state only for an empty entry.
    initial_value_option: str | None = (
        None  # the option with the moment's first value, which torch reads from `defaults` only
    )
    needs_gradients_dtype: bool = False  # its step fails on moments of another dtype
    joint_state: bool = False  # one history over all its tensors, so it takes one group
    pickled: tuple[str, str] | None = None  # where its state dict has bytes that it unpickles

    # What it takes
    matrices_only: bool = False
    needs_shapes: bool = False  # so it cannot work on flattened tensors
    reads_weight_changes: bool = False  # it learns from how far the weights have moved, so noise in them misleads it
    rounds_by_itself: bool = False  # it keeps the updates of half-precision weights, unless an option turns that off
    needs_graph: bool = False  # it differentiates the gradients again
    sparse: str | None = None  # sparse gradients: "only", "without decay", or None for never
    decoupled_decay: bool = False
    one_rate: bool = False  # all its groups step at one lr
    rests_at_zero: bool = False  # all the same, a group with an lr of 0 stands still
    ignores_lr_under: str | None = None  # the option under which it works out a rate by itself
    ignores_unknown_options: bool = False  # it has `**kwargs` only in order to drop them

    # How it is called
    takes_closure: bool = False  # it may do more with a closure than to call it once
    needs_closure: bool = False

    @property
    def is_elementwise(self) -> bool:
        """Any dense piece of a tensor can be stepped by itself."""
        return self.is_torch and not (self.needs_shapes or self.joint_state or self.sparse == "only")

    @property
    def has_kernels(self) -> bool:
        """We may choose a kernel for it, and so must check that kernel on every step."""
        return bool(self.fused_on) or self.gains_by_foreach


_FUSED = {"fused_on": ("cpu", "cuda"), "gains_by_foreach": True}
_ADAM_MOMENTS = {"moments": ("exp_avg", "exp_avg_sq")}
# By package and class name. A class gets the rows of all its bases.
_TABLE: dict[str, dict[str, Any]] = {
    "torch.Adadelta": {"gains_by_foreach": True, "moments": ("square_avg", "acc_delta")},
    "torch.Adafactor": {
        "moments": ("variance",),
        "factored": {"row_var": -1, "col_var": -2},
        "needs_shapes": True,
        "decoupled_decay": True,
    },
    "torch.Adagrad": {
        **_FUSED,
        "fused_on": ("cpu",),
        "moments": ("sum",),
        "initial_value_option": "initial_accumulator_value",
        "sparse": "without decay",
    },
    "torch.Adam": {
        **_FUSED,
        **_ADAM_MOMENTS,
        "fuses_dtensors": True,
        "direct_kernel": "adam",
        "foreach_takes_tensor_lr": False,
        "optional_moments": {"amsgrad": "max_exp_avg_sq"},
        "needs_gradients_dtype": True,
    },
    "torch.AdamW": {"decoupled_decay": True},
    "torch.Adamax": {"gains_by_foreach": True, "moments": ("exp_avg", "exp_inf")},
    "torch.ASGD": {"moments": ("ax",)},
    "torch.LBFGS": {"joint_state": True, "reads_weight_changes": True},
    "torch.Muon": {
        "moments": ("momentum_buffer",),
        "counts_steps": False,
        "matrices_only": True,
        "needs_shapes": True,
        "decoupled_decay": True,
    },
    "torch.NAdam": {**_ADAM_MOMENTS, "gains_by_foreach": True},
    "torch.RAdam": _ADAM_MOMENTS,
    "torch.RMSprop": {
        "gains_by_foreach": True,
        "moments": ("square_avg",),
        "optional_moments": {"momentum": "momentum_buffer", "centered": "grad_avg"},
    },
    "torch.Rprop": {"moments": ("prev", "step_size")},
    "torch.SGD": {
        **_FUSED,
        "fuses_halves_on_cpu": False,  # before torch 2.14 it leaves them unchanged
        "direct_kernel": "sgd",
        "optional_moments": {"momentum": "momentum_buffer"},
        "counts_steps": False,
        "sparse": "without decay",
    },
    "torch.SparseAdam": {**_ADAM_MOMENTS, "sparse": "only"},
    "torch.ZeroRedundancyOptimizer": {
        "refused": "keeps its state in a private optimizer, where it cannot be resumed by name. "
        "Name the inner class, and pass zero_redundancy=True to the factory, or use fully_shard."
    },
    "*.DAdapt*": {"one_rate": True},
    "*.Prodigy": {"one_rate": True, "reads_weight_changes": True},
    "dadaptation.*": {"rests_at_zero": True},
    "prodigyopt.*": {"rests_at_zero": True},
    "*.Ada[hH]essian": {"needs_graph": True},
    "pytorch_optimizer.SophiaH": {"needs_graph": True},
    "*.SAM": {"needs_closure": True},
    "pytorch_optimizer.*SAM": {"needs_closure": True},
    "*.AliG": {"needs_closure": True},
    "heavyball.*": {"rounds_by_itself": True},
    "optimi.*": {"rounds_by_itself": True},
    "heavyball.SAMWrapper": {"needs_closure": True},
    "heavyball.SplitOpt": {"refused": "only combines optimizers. Name each class in the group that it is for."},
    "heavyball.StatefulOptimizer": {"pickled": ("heavyball", "precond_schedule")},
    "pytorch_optimizer.AdaFactor": {"ignores_lr_under": "relative_step"},
    "pytorch_optimizer.BaseOptimizer": {"ignores_unknown_options": True},
    "pytorch_optimizer.SafeFP16Optimizer": {"refused": "trains copies of the tensors. Use torch.amp in its place."},
}
_KERNEL_TRAITS = ("fused_on", "direct_kernel", "gains_by_foreach")


@by_class
def traits_of(cls: type) -> Traits:
    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        name = f"{base.__module__.partition('.')[0]}.{base.__name__}"
        for pattern, row in _TABLE.items():
            found.update(row if fnmatchcase(name, pattern) else {})
    is_torch = cls in TORCH_OPTIMIZERS.values()
    if not is_torch:
        found = {key: value for key, value in found.items() if key not in _KERNEL_TRAITS}
    closure = inspect.signature(unhooked_step(cls)).parameters.get("closure")
    found.setdefault("needs_closure", closure is not None and closure.default is closure.empty)
    takes_closure = found["needs_closure"] if is_torch else closure is not None
    return Traits(**found, is_torch=is_torch, takes_closure=takes_closure)
