"""The `optimizer` block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from .typed import REQUIRED, Signature, locate, read_options, signature_of
from .values import Block, Invalid, show

TORCH_OPTIMIZERS: dict[str, type[Optimizer]] = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    cls: type[Optimizer]
    options: dict[str, Any]  # those that the config gives, without lr and weight decay
    paths: dict[str, str]  # where each of them was written
    signature: Signature

    @property
    def is_torch(self) -> bool:
        return self.cls in TORCH_OPTIMIZERS.values()

    @property
    def groups_only(self) -> bool:
        """The constructor takes nothing but group dicts, so options go in those and cannot be checked."""
        return not self.signature.defaults and not self.signature.open

    @property
    def values(self) -> dict[str, Any]:
        """Every option: as given, or else the class's default."""
        defaults = {key: value for key, value in self.signature.defaults.items() if value is not REQUIRED}
        return {**defaults, **self.options}

    @property
    def takes_weight_decay(self) -> bool:
        return "weight_decay" in self.signature.defaults or self.signature.open or self.groups_only

    @property
    def momentum(self) -> float | None:
        values = self.values
        momentum = values["betas"][0] if values.get("betas") else values.get("momentum")
        return None if momentum is None else float(momentum)


def optimizer_class(value: Any) -> type[Optimizer]:
    cls = locate(value, TORCH_OPTIMIZERS)
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)) or cls is Optimizer:
        raise Invalid(f"found {show(value)}. Name a subclass of torch.optim.Optimizer.")
    if any(base.__name__ == "ZeroRedundancyOptimizer" for base in cls.__mro__):
        raise Invalid(
            "ZeroRedundancyOptimizer keeps its state in a private optimizer, where it cannot be resumed by name. "
            "Name the inner class, and shard with torch.distributed.fsdp.fully_shard."
        )
    return cls


def read_optimizer(block: Block) -> OptimizerSettings | None:
    cls = block.get("type", optimizer_class) if block.has("type") else torch.optim.Adam
    if cls is None:
        return None
    signature = signature_of(cls)
    readable = signature if signature.defaults else Signature("", {}, frozenset(), open=True)
    options = read_options(block, readable, cls.__name__, apart=("type", "lr", "weight_decay"))
    paths = {key: block.path_of(key) for key in options}
    settings = OptimizerSettings(cls=cls, options=options, paths=paths, signature=signature)
    if "params" in options:
        block.problems.add(block.path_of("params"), "the factory chooses the parameters. Remove this key.")
    for name in signature.required:
        if name not in ("lr", "weight_decay") and not block.has(name):
            block.problems.add(block.path_of(name), f"{cls.__name__} needs this option. Give it a value.")
    if settings.is_torch:
        _try_options(settings, block)
    return settings


def _try_options(settings: OptimizerSettings, block: Block) -> None:
    """torch checks values in the constructor and never in a group's dict, so let the constructor see them."""

    def fault(options: dict[str, Any]) -> str | None:
        try:
            settings.cls([torch.zeros(1, 1, device="cpu")], **options)
        except (ValueError, RuntimeError, TypeError) as error:
            return str(error).rstrip(".")
        return None

    if message := fault(settings.options):
        alone = [key for key, value in settings.options.items() if fault({key: value}) == message]
        path = block.path_of(alone[0]) if alone else block.path
        block.problems.add(path, f"{settings.cls.__name__} says: {message}. Correct the value.")
