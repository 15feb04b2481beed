"""Sees through wrappers, so that a tag or a config means the same before and after DDP, FSDP, PEFT or a trainer.

DDP turns `backbone.weight` into `module.backbone.weight`, and the walk in `_traverser` turns it back with `unwrapped`.
A wrapper is told by its class, and never by the name of a child. The wrappers around optimizers follow at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer

from ._helpers import by_class
from ._torch import WRAPPED, TorchGroup, own_children, own_parameters, pre_hooks, pruned_name, scripted_class

# (package, class) -> the child that holds the wrapped module. By name, so that nothing has to be imported.
_INNER = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    **{("torch", name): child for name, child in WRAPPED.items()},
    ("deepspeed", "DeepSpeedEngine"): "module",
    **{(package, "_FabricModule"): "_forward_module" for package in ("lightning", "lightning_fabric")},
    ("peft", "PeftModel"): "base_model",
    ("peft", "PeftMixedModel"): "base_model",
    ("peft", "BaseTuner"): "model",
    ("peft", "AdaptionPromptModel"): "model",
    ("peft", "BaseTunerLayer"): "base_layer",
    ("peft", "ModulesToSaveWrapper"): "original_module",
    ("peft", "TrainableTokensWrapper"): "token_adapter",
}
FSDP1 = ("torch", "FullyShardedDataParallel")
ADAPTED = ("peft", "BaseTunerLayer")
# These fix what is trainable when they wrap.
DISTRIBUTED = {
    ("torch", "DistributedDataParallel"),
    ("torch", "FSDPModule"),
    ("torch", "DDP"),
    FSDP1,
    ("deepspeed", "DeepSpeedEngine"),
}


@by_class
def lineage(cls: type) -> frozenset[tuple[str, str]]:
    """Return the package and the name of a class and of each of its bases."""
    return frozenset((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)


def _inner_name(module: nn.Module) -> str | None:
    return next((_INNER[key] for key in lineage(type(module)) & _INNER.keys()), None)


def is_bare(module: nn.Module) -> bool:
    """Return whether modules of this class are no wrappers, nor parametrized or scripted, and can skip `unwrapped`."""
    special = lineage(type(module)) & {*_INNER, *DISTRIBUTED, ("torch", "ScriptModule")}
    return not special and not parametrize.is_parametrized(module)


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside all wrappers."""
    while (name := _inner_name(module)) and (inner := own_children(module).get(name)) is not None:
        module = inner
    return module


def without_engines(module: nn.Module) -> nn.Module:
    """Return the module inside wrappers that shard, compile or checkpoint it. PEFT's are part of what it computes."""
    while (name := _inner_name(module)) and all(package != "peft" for package, _ in lineage(type(module))):
        module = own_children(module)[name]
    return module


def makes_a_weight(hook: object) -> bool:
    """Return whether a forward pre-hook is one of torch's that compute a weight from other tensors."""
    return isinstance(hook, (WeightNorm, SpectralNorm, prune.BasePruningMethod))


def class_of(module: nn.Module) -> type:
    """Return a module's class, or for a scripted one the class that it was made from, if only by name."""
    if isinstance(module, torch.jit.ScriptModule):
        origin = scripted_class(module)
        return origin or _named_class(getattr(module, "original_name", type(module).__name__))
    return type(module)


@functools.lru_cache(maxsize=1024)
def _named_class(name: str) -> type:
    return getattr(nn, name, None) or type(name, (nn.Module,), {})


class Copies(list[tuple[nn.Module, str]]):
    """Modules that stand under one name, each with the suffix that keeps its tensors' stored names unique."""

    def simplest(self) -> nn.Module | Copies:
        """Return the module itself if there is just one, without a suffix."""
        (module, suffix), *others = self
        return self if suffix or others else module


@dataclass
class Unwrapped:
    """A module and all its wrappers, as one."""

    layers: list[nn.Module] = field(default_factory=list)  # outermost first
    parameters: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)  # by (name, suffix)
    children: dict[str, Copies] = field(default_factory=dict)


def unwrapped(copies: Copies) -> Unwrapped:
    """Return the tensors and the children of a wrapped module, under the names that they had before."""
    result = Unwrapped()
    for module, suffix in copies:
        _add(result, module, suffix)
    return result


def _add(result: Unwrapped, module: nn.Module, suffix: str) -> None:
    result.layers.append(module)
    for name, letter, tensor in _own_parameters(module):
        key = (name, letter + suffix)
        while key in result.parameters:  # a wrapper's child has the name of one of the model's
            key = (name, key[1] + ":again")
        result.parameters[key] = tensor
    inner = _inner_name(module)
    for name, child in own_children(module).items():
        if child is None or (name == "parametrizations" and parametrize.is_parametrized(module)):
            continue
        if inner == "_forward_module" and name == "_original_module":  # the same model once more
            continue
        if name == inner:
            _add(result, child, suffix + (":original" if name == "original_module" else ""))
        elif inner == "original_module" and name == "modules_to_save":
            for adapter, copy in child.named_children():
                _add(result, copy, suffix + ("" if adapter == "default" else f":{adapter}"))
        else:
            result.children.setdefault(name, Copies()).append((child, suffix))


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield each tensor with the name that it stands for, and a suffix where several stand for one."""
    renamed: dict[str, tuple[str, str]] = {}
    hook: Any
    for hook in pre_hooks(module):
        if isinstance(hook, WeightNorm):
            renamed.update({f"{hook.name}_{letter}": (hook.name, f":{letter}") for letter in "gv"})
        elif isinstance(hook, (SpectralNorm, prune.BasePruningMethod)):
            name = hook.name if isinstance(hook, SpectralNorm) else pruned_name(hook)
            renamed[f"{name}_orig"] = (name, "")
    for name, tensor in own_parameters(module).items():
        if tensor is not None:
            yield *renamed.get(name, (name, "")), tensor
    if parametrize.is_parametrized(module):
        for name, chain in module.get_submodule("parametrizations").named_children():
            is_weight_norm = type(next(chain.children())).__name__ == "_WeightNorm"
            for key, parameter in chain.named_parameters(remove_duplicate=False):
                if "." in key:  # the parametrization's own tensor
                    yield f"{name}.{key}", "", parameter
                else:
                    letter = key.removeprefix("original")
                    yield name, letter and f":{'gv'[int(letter)] if is_weight_norm else letter}", parameter


# Looks through the wrappers that trainers put around optimizers and schedulers.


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


def optimizers_in(given: object) -> list[Optimizer]:
    """Return the one optimizer, or those of a list, a mapping or a GroupOptimizers."""
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, (list, tuple)) else [given]
    found = [innermost(item[0] if isinstance(item, tuple) and isinstance(given, Mapping) else item) for item in items]
    if not found or not all(isinstance(optimizer, Optimizer) for optimizer in found):
        raise TypeError(
            f"Expected an optimizer, a list of them or what factory.per_group returned, not a {type(given).__name__}."
        )
    return found


def named_groups(given: Any) -> dict[str, TorchGroup]:
    """Return every torch group by its name. One without a name of its own is called by its position."""
    named: dict[str, dict[str, Any]] = {}
    optimizers = optimizers_in(given)
    # The config's parts have the same groups.
    prefixes = [f"{part}/" for part in given] if getattr(given, "is_by_part", False) else [""] * len(optimizers)
    for prefix, optimizer in zip(prefixes, optimizers):
        for group in optimizer.param_groups:
            name = prefix + str(group.get("name", f"group{len(named)}"))
            named[f"{name}/{len(named)}" if name in named else name] = group
    return named
