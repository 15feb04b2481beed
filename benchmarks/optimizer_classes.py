"""Every optimizer class that ten libraries ship, and what each needs in order to run by hand."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

LIBRARIES = (
    *("torch.optim", "timm.optim", "pytorch_optimizer", "heavyball", "torchao.optim", "bitsandbytes.optim"),
    *("schedulefree", "prodigyopt", "galore_torch", "transformers.optimization"),
)


def classes_of(library: str) -> dict[str, type]:
    """By dotted path. Some are no subclass of torch's Optimizer, and only behave like one."""
    found: dict[type, str] = {}
    for name, value in vars(importlib.import_module(library)).items():
        is_optimizer = isinstance(value, type) and hasattr(value, "step") and hasattr(value, "zero_grad")
        is_own = is_optimizer and value.__module__.partition(".")[0] == library.partition(".")[0]
        if is_own and value is not torch.optim.Optimizer and not issubclass(value, nn.Module):
            found.setdefault(value, f"{library}.{name}")
    return {path: cls for cls, path in found.items()}


@dataclass(frozen=True)
class Recipe:
    options: dict[str, Any] = field(default_factory=dict)
    # Powers of two, so that a class with a float32 lr rounds a scheduled rate in one way only.
    rates: tuple[float, float] | None = (2**-7, 2**-8)
    group_options: tuple[dict[str, Any], dict[str, Any]] = ({}, {})
    one_group: bool = False
    wraps: tuple[str, type] | None = None  # the argument that takes another optimizer, and that one's class
    by_hand: Callable[[type, list[dict[str, Any]], nn.Module], Any] | None = None  # where `cls(groups)` will not do
    calls: str = "step"  # or "closure", "both" for SAM's step after a backward pass, or "hessian"
    sparse: bool = False
    matrices_only: bool = False


def _around(cls: Any, groups: list[dict[str, Any]], model: nn.Module) -> Any:
    return cls(torch.optim.SGD(groups, lr=2**-7))


_MUON = Recipe(group_options=({"use_muon": True}, {"use_muon": False}))
_SAM = Recipe({"momentum": 0.9}, wraps=("base_optimizer", torch.optim.SGD), calls="both")
_GALORE: Any = ({"rank": 4, "update_proj_gap": 3, "scale": 0.5, "proj_type": "std"}, {})
# The first pattern that matches holds.
_RECIPES = {
    "torch.optim.LBFGS": Recipe({"max_iter": 3}, one_group=True, calls="closure"),
    "torch.optim.SparseAdam": Recipe(sparse=True),
    "torch.optim.Muon": Recipe(matrices_only=True),
    "torch.optim.SGD": Recipe({"momentum": 0.9}),
    "*.Ada[hH]essian": Recipe(calls="hessian"),
    "*.SophiaH": Recipe(calls="hessian"),
    "*.DAdapt*": Recipe(rates=(1.0, 1.0)),
    "*.Prodigy": Recipe(rates=(1.0, 1.0)),
    "timm.optim.Lookahead": Recipe({"k": 2}, wraps=("base_optimizer", torch.optim.AdamW)),
    "pytorch_optimizer.*Muon*": _MUON,
    "pytorch_optimizer.AdaGO": _MUON,
    "pytorch_optimizer.BSAM": Recipe({"num_data": 100}, calls="both"),
    "pytorch_optimizer.AdaFactor": Recipe({"relative_step": False}),
    "pytorch_optimizer.AdaShift": Recipe({"keep_num": 2}),
    "pytorch_optimizer.ApolloDQN": Recipe({"warmup_steps": 2}),
    "pytorch_optimizer.SpectralSphere": Recipe(matrices_only=True),
    "pytorch_optimizer.WSAM": Recipe(
        by_hand=lambda cls, groups, model: cls(model, groups, torch.optim.SGD), calls="closure"
    ),
    "pytorch_optimizer.SAM": _SAM,
    "pytorch_optimizer.LookSAM": _SAM,
    "pytorch_optimizer.FriendlySAM": _SAM,
    "pytorch_optimizer.AliG": Recipe({"max_lr": 0.1, "momentum": 0.5}, rates=None, calls="closure"),
    "pytorch_optimizer.A2Grad": Recipe(rates=None),
    "pytorch_optimizer.Ranger21": Recipe({"num_iterations": 20}),
    "pytorch_optimizer.Lookahead": Recipe({"k": 2}, wraps=("optimizer", torch.optim.AdamW)),
    **{
        f"pytorch_optimizer.{name}": Recipe(wraps=("optimizer", torch.optim.AdamW))
        for name in ("TRAC", "Magma", "OrthoGrad", "PCGrad", "ScheduleFreeWrapper")
    },
    "pytorch_optimizer.SafeFP16Optimizer": Recipe(by_hand=_around),
    "pytorch_optimizer.GaLore": Recipe(
        group_options=({"rank": 4, "update_proj_gap": 3, "scale": 0.5, "projection_type": "std"}, {})
    ),
    "heavyball.SAMWrapper": Recipe(calls="closure"),
    "heavyball.PSGDLRA": Recipe({"rank": 2}),
    "bitsandbytes.optim.*LARS*": Recipe({"momentum": 0.9}),
    "bitsandbytes.optim.SGD*": Recipe({"momentum": 0.9}),
    "schedulefree.*Closure": Recipe(calls="closure"),
    "schedulefree.ScheduleFreeWrapper*": Recipe(by_hand=_around),
    "galore_torch.GaLoreAdafactor": Recipe({"relative_step": False}, group_options=_GALORE),
    "galore_torch.*": Recipe(group_options=_GALORE),
    "transformers.optimization.Adafactor": Recipe(rates=None),
}


def recipe_for(path: str) -> Recipe:
    return next((recipe for pattern, recipe in _RECIPES.items() if fnmatchcase(path, pattern)), Recipe())


class Model(nn.Module):
    """Matrices only in `body`, which is the first group. One has 4,096 elements, from which on state is quantised."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.sparse = recipe.sparse
        if recipe.sparse:
            self.body: nn.Module = nn.Embedding(8, 4, sparse=True)
            self.head: nn.Module = nn.Embedding(8, 4, sparse=True)
        else:
            self.body = nn.Sequential(nn.Linear(8, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False), nn.Tanh())
            self.head = nn.Linear(64, 4, bias=not recipe.matrices_only)

    def loss(self, step: int) -> Tensor:
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step)).to(next(self.parameters()).dtype)
        if self.sparse:
            return self.body(inputs.argmax(1)).mul(self.head(inputs.argmin(1))).square().mean()
        return self.head(self.body(inputs)).sub(inputs[:, :4].sin()).float().square().mean()


def by_hand(cls: Any, recipe: Recipe, model: Model) -> Any:
    """As people write it: the first group takes the constructor's lr, and the second has its own."""
    groups: list[dict[str, Any]] = [
        {"params": list(part.parameters()), **options}
        for part, options in zip((model.body, model.head), recipe.group_options)
    ]
    rate = {"lr": recipe.rates[0]} if recipe.rates else {}
    if recipe.rates:
        groups[1]["lr"] = recipe.rates[1]
    if recipe.one_group:
        groups = [{"params": list(model.parameters())}]
    if recipe.by_hand:
        return recipe.by_hand(cls, groups, model)
    arguments = inspect.signature(cls.__init__).parameters
    if recipe.wraps and list(arguments)[1] == recipe.wraps[0]:
        return cls(recipe.wraps[1](groups, **rate), **recipe.options)
    if recipe.wraps:
        return cls(groups, recipe.wraps[1], **rate, **recipe.options)
    if "lr" not in arguments and "kwargs" not in arguments:
        groups[0].update(rate)
        return cls(groups, **recipe.options)
    if cls.__name__ == "PSGDLRA":  # it takes a flat list only
        optimizer = cls(groups[0]["params"], **rate, **recipe.options)
        optimizer.add_param_group(groups[1])
        return optimizer
    return cls(groups, **rate, **recipe.options)


def config_for(path: str, recipe: Recipe) -> dict[str, Any]:
    """The same, for the factory."""
    block = {"type": path, **recipe.options, **({recipe.wraps[0]: recipe.wraps[1].__name__} if recipe.wraps else {})}
    rates = recipe.rates or (None, None)
    groups = {
        "body": {"match": "body", "group_options": recipe.group_options[0]},
        "head": {"match": "head", "lr": rates[1], "group_options": recipe.group_options[1]},
    }
    schedule = {"type": "linear", "steps": 16} if recipe.rates else None
    return {"optimizer": block, "lr": rates[0], "schedule": schedule, "groups": {} if recipe.one_group else groups}
