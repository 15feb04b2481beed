"""Other people's ways to take the same step, as they come."""

from __future__ import annotations

import logging
from typing import Any

import torch
from subjects import Transformer
from timing import Work


def _plain(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: group[key] for key in ("params", "lr", "weight_decay")} for group in groups]


def compiled_step(groups: list[dict[str, Any]]) -> Work:
    return torch.compile(torch.optim.AdamW(_plain(groups)).step)


def heavyball_step(groups: list[dict[str, Any]]) -> Any:
    import heavyball

    return heavyball.AdamW(_plain(groups)).step


def timm_step(model: Transformer, rate: float) -> Work:
    let_torchvision_import()
    from timm.optim import create_optimizer_v2
    from timm.utils import dispatch_clip_grad

    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05, layer_decay=rate)
    parameters = list(model.parameters())

    def step() -> None:  # as in timm's training script
        dispatch_clip_grad(parameters, 1.0)
        optimizer.step()

    return step


def mmengine_step(model: Transformer, rate: float) -> Any:
    from mmengine.logging import MMLogger
    from mmengine.optim import build_optim_wrapper

    MMLogger.get_current_instance().setLevel(logging.ERROR)
    depth = len(model.blocks)
    keys: dict[str, dict[str, float]] = {name: {"lr_mult": rate ** (depth + 1)} for name in ("embed", "positions")}
    for name, parameter in model.blocks.named_parameters(prefix="blocks"):
        keys[name] = {"lr_mult": rate ** (depth - int(name.split(".")[1])), "decay_mult": float(parameter.ndim > 1)}
    config = {
        "type": "OptimWrapper",
        "optimizer": {"type": "AdamW", "lr": 1e-3, "weight_decay": 0.05},
        "paramwise_cfg": {"custom_keys": keys, "norm_decay_mult": 0.0},
        "clip_grad": {"max_norm": 1.0},
    }
    return build_optim_wrapper(model, config).step


def let_torchvision_import() -> None:
    """timm imports torchvision, whose CUDA wheel stops beside a CPU-only torch for want of two operators."""
    try:
        import torchvision  # noqa: F401
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float threshold) -> Tensor")
