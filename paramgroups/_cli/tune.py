"""`tune`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import Mistake
from .commands import read_config, sizes_in
from .functions import named_function


def tune(args: argparse.Namespace) -> None:
    config, key, settings = read_config(args.config, args.overrides, args)
    if args.plot:
        _check_plot(args.plot)

    from .._factory import OptimizerFactory  # with torch, so only once the files are known to be sound
    from .._tuning.tune import tune
    from .models import build_model, example_for

    with contextlib.redirect_stdout(sys.stderr):
        factory = OptimizerFactory.from_config(settings)
        loss, score, example = (
            named_function(f"--{name}", getattr(args, name)) for name in ("loss", "score", "example")
        )
        assert loss
        model = build_model(args.model, config, with_weights=True, pretrained=True)
        _get_ready(model, args.device)
        result = tune(
            model,
            factory,
            functools.partial(loss, model),
            score=functools.partial(score, model) if score else None,
            budget=args.budget,
            groups=args.groups.split(",") if args.groups else None,
            example=example_for(example, model),
            **sizes_in(args),
        )
    print(result, "", " ".join(result.overrides(key)), sep="\n")
    if args.plot:
        result.plot(args.plot)


def _check_plot(path: Path) -> None:
    """Find out before the search what would fail after it."""
    if not importlib.util.find_spec("matplotlib"):
        raise Mistake("--plot needs matplotlib. Install it, or paramgroups' plot extra.")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not path.parent.is_dir():
        raise Mistake(f"--plot {path}: name a file that ends in .png, .svg or .pdf, in a folder that exists.")


def _get_ready(model: Any, device: str | None) -> None:
    import torch

    for module in model.values() if isinstance(model, Mapping) else [model]:
        if isinstance(module, torch.nn.Module):
            try:
                module.train().to(device)
            except (RuntimeError, AssertionError) as error:  # the second where torch was built without it
                raise Mistake(f"--device {device}: {error}") from None
