"""Builds the model that a command is about, without its weights where that is possible."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig

from .._errors import ConfigError
from .._factory import OptimizerFactory
from .._traverser import Model, Tree
from . import Mistake

T = TypeVar("T")


def with_model(spec: str | None, config: DictConfig, use: Callable[[Any], T]) -> T:
    """Call `use` with the model on the meta device. If an example fails there, try again with real weights."""
    model = build_model(spec, config)
    is_on_meta = any(tensor.is_meta for tensor in Tree(model).tensors)
    try:
        return use(model)
    except ConfigError as error:
        if not is_on_meta or "example" not in dict(error.problems):
            raise
    print("paramgroups: the example does not run on the meta device, so the model gets weights.", file=sys.stderr)
    return use(build_model(spec, config, with_weights=True))


def build_model(spec: str | None, config: DictConfig, *, with_weights: bool = False, pretrained: bool = False) -> Model:
    """Build the model that the command line names. `pretrained` asks for the hub's weights."""
    label = spec or "the config's model node"
    # What the user's code prints must not end up in --json.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            build = _builder(spec, config, pretrained)
            model = build() if with_weights else _on_meta_if_possible(build)
        except Mistake:
            raise
        except Exception as error:  # the user's own code
            raise Mistake(f"cannot build {label}: {type(error).__name__}: {error}") from None
    if not isinstance(model, (torch.nn.Module, Mapping)) or isinstance(model, DictConfig):
        raise Mistake(f"{label} gave a {type(model).__name__}, not a module. Give it a _target_, or pass --model.")
    return model


def example_for(function: Callable[[Any], Any] | None, model: Model) -> Callable[[], Any] | None:
    """Bind the user's function to the model. For a model on the meta device, the inputs are made there too."""
    if function is None:
        return None

    def example() -> object:
        is_on_meta = any(tensor.is_meta for tensor in tensors)
        with torch.device("meta") if is_on_meta else contextlib.nullcontext(), contextlib.redirect_stdout(sys.stderr):
            return function(model)

    tensors = Tree(model).tensors
    return example


def _builder(spec: str | None, config: DictConfig, pretrained: bool) -> Callable[[], Any]:
    if spec is None:
        if not isinstance(config.get("model"), DictConfig):
            raise Mistake("the config has no model node. Pass --model module:callable or --model hf:NAME_OR_FOLDER.")
        if "_target_" not in config.model:  # a mapping of modules
            return lambda: _without_factories(instantiate(config.model, _convert_="partial"))
        return functools.partial(instantiate, config.model)
    if spec.startswith("hf:"):
        return _from_hub(spec.removeprefix("hf:"), pretrained)
    if ":" not in spec:
        raise Mistake(f"--model {spec}: write module:callable, such as models:Detector, or hf:NAME_OR_FOLDER.")
    found = pkgutil.resolve_name(spec)
    return (lambda: found) if isinstance(found, (torch.nn.Module, Mapping)) else found


def _without_factories(built: dict[Any, Any]) -> dict[Any, Any]:
    return {key: item for key, item in built.items() if not isinstance(item, OptimizerFactory)}


def _from_hub(name: str, pretrained: bool) -> Callable[[], Any]:
    try:
        import transformers
    except ImportError:
        raise Mistake("--model hf: needs transformers. Install it, or paramgroups' transformers extra.") from None
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            cls = getattr(transformers, architecture)
            return functools.partial(cls.from_pretrained, name) if pretrained else functools.partial(cls, config)
    print(
        f"paramgroups: {name} names no known architecture, so this is its base model, without a head.", file=sys.stderr
    )
    if pretrained:
        return functools.partial(transformers.AutoModel.from_pretrained, name)
    return functools.partial(transformers.AutoModel.from_config, config)


def _on_meta_if_possible(build: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"):
            return build()
    except Exception:  # such as .item() in a constructor. Any other fault comes again.
        model = build()
    print("paramgroups: the model cannot be built on the meta device, and was built with its weights.", file=sys.stderr)
    return model
