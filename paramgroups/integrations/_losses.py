"""A sentence-transformers loss may have tensors of its own, which neither DDP nor the Trainer knows of."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainerCallback

from .._errors import config_error, warn
from .._torch import CHILDREN, own_children
from .._traverser import Container
from .._wrappers import unwrap

_FILE = "loss.safetensors"


def with_loss(model: nn.Module, trainer: Any) -> Any:
    """Return the model, or a view of it that also has the loss's own tensors, under `loss`."""
    loss = getattr(trainer, "loss", None)
    loss = Container(loss, "loss", 0) if isinstance(loss, Mapping) else loss
    if not isinstance(loss, nn.Module):
        return model
    own = _without(loss, unwrap(model))
    if not {id(param) for param in own.parameters() if param.requires_grad} - set(map(id, model.parameters())):
        return model
    if "loss" in own_children(model):
        raise config_error(
            [("loss", "the model has a submodule of this name, which the loss's tensors need. Rename it.")]
        )
    return _view(model, {**own_children(model), "loss": own})


def _view(module: nn.Module, children: dict[str, Any]) -> nn.Module:
    twin: nn.Module = object.__new__(type(module))
    vars(twin).update(vars(module), **{CHILDREN: children})
    return twin


def _without(loss: nn.Module, model: nn.Module) -> nn.Module:
    kept = {
        name: child for name, child in own_children(loss).items() if child is not None and unwrap(child) is not model
    }
    return _view(loss, {name: _without(child, model) for name, child in kept.items()})


class LossTensors(TrainerCallback):
    """Keeps them equal on all processes, clears their gradients, and stores them beside the optimizer's state."""

    def __init__(self, loss: nn.Module) -> None:
        self._params = {name: param for name, param in loss.named_parameters() if param.requires_grad}

    def on_train_begin(self, args: Any, *_: object, **kwargs: Any) -> None:
        if args.world_size > 1:
            for param in self._params.values():
                dist.broadcast(param.data, 0)

    def on_pre_optimizer_step(self, args: Any, *_: object, **kwargs: Any) -> None:
        if args.world_size == 1:
            return
        params = list(self._params.values())
        used = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device=params[0].device)
        dist.all_reduce(used)
        for param in (param for param, count in zip(params, used.tolist()) if count):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            dist.all_reduce(param.grad.div_(args.world_size))

    def on_step_end(self, *_: object, **kwargs: Any) -> None:
        for param in self._params.values():
            param.grad = None

    def save(self, directory: str) -> None:
        save_file({name: param.detach().contiguous() for name, param in self._params.items()}, Path(directory, _FILE))

    def load(self, directory: str) -> None:
        saved = load_file(path) if (path := Path(directory, _FILE)).exists() else {}
        if missing := [name for name in self._params if name not in saved]:
            warn(f"The checkpoint lacks these tensors of the loss, which start afresh: {', '.join(missing)}.")
        with torch.no_grad():
            for name in self._params.keys() & saved.keys():
                self._params[name].copy_(saved[name])
