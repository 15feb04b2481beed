"""Builds the model that a command is about, without its weights where that is possible."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig

from . import Mistake


def build_model(spec: str | None, config: DictConfig) -> Any:
    label = spec or "the config's model node"
    # What the user's code prints must not end up in --json.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            model = _on_meta_if_possible(_builder(spec, config))
        except Mistake:
            raise
        except Exception as error:  # the user's own code
            raise Mistake(f"cannot build {label}: {type(error).__name__}: {error}") from None
    if not isinstance(model, (torch.nn.Module, Mapping)) or isinstance(model, DictConfig):
        raise Mistake(f"{label} gave a {type(model).__name__}, not a module. Give it a _target_, or pass --model.")
    return model


def _builder(spec: str | None, config: DictConfig) -> Callable[[], Any]:
    if spec is None:
        if not isinstance(config.get("model"), DictConfig):
            raise Mistake("the config has no model node. Pass --model module:callable or --model hf:NAME_OR_FOLDER.")
        if "_target_" not in config.model:  # a mapping of modules
            return functools.partial(instantiate, config.model, _convert_="partial")
        return functools.partial(instantiate, config.model)
    if spec.startswith("hf:"):
        return _from_hub(spec.removeprefix("hf:"))
    if ":" not in spec:
        raise Mistake(f"--model {spec}: write module:callable, such as models:Detector, or hf:NAME_OR_FOLDER.")
    found = pkgutil.resolve_name(spec)
    return (lambda: found) if isinstance(found, (torch.nn.Module, Mapping)) else found


def _from_hub(name: str) -> Callable[[], Any]:
    try:
        import transformers
    except ImportError:
        raise Mistake("--model hf: needs transformers. Install it, or paramgroups' transformers extra.") from None
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return functools.partial(getattr(transformers, architecture), config)
    print(
        f"paramgroups: {name} names no known architecture, so this is its base model, without a head.", file=sys.stderr
    )
    return functools.partial(transformers.AutoModel.from_config, config)


def _on_meta_if_possible(build: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"):
            return build()
    except Exception:  # such as .item() in a constructor. Any other fault comes again.
        model = build()
    print("paramgroups: the model cannot be built on the meta device, and was built with its weights.", file=sys.stderr)
    return model
