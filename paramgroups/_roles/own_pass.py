"""Our own forward pass, for a config that needs one and has no `example`. It runs a copy on the meta device."""

from __future__ import annotations

import contextlib
import inspect
import io
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import ConfigError, some
from .._model.tree import Mask, Observation, Tree
from .._model.wrappers import lineage
from .._torch import CONVOLUTION
from .example import observe
from .keeping import Snapshot
from .maps import TABLES, is_map_class, matrices
from .meta_copy import MetaCopier, WithoutValues

_BATCH = 2  # a BatchNorm needs more than one
# By the number of dimensions that a convolution slides over, the sizes to try.
_SIZES: dict[int, list[tuple[int, ...]]] = {
    1: [(16000,), (3000,), (256,), (64,)],
    2: [(size, size) for size in (224, 256, 32, 28, 64, 299, 128, 96, 84, 384, 512)],
    3: [(16, 224, 224), (64, 64, 64), (96, 96, 96)],
}


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def own_pass(tree: Tree, rows: Mask) -> Observation | str:
    """Return what a pass shows of a module that has all these rows, or else why there is none.

    The whole model is tried first, and then each holder further in.
    """
    failures = []
    for node in holders_of(tree, rows):
        if node not in tree.own_passes:
            tree.own_passes[node] = _try_inputs(tree, node)
        if isinstance(found := tree.own_passes[node], Observation):
            return found.for_names(tree.stored_names)
        failures.append(found)
    return next(filter(None, failures), "it has no forward method")


def holders_of(tree: Tree, rows: Mask) -> Iterator[int]:
    """Yield the modules that have all these rows, from the model inward."""
    wanted, node = np.flatnonzero(rows & tree.is_first), 0
    while len(wanted):
        yield node
        inner = [child for child in tree.children(node) if tree.starts[child] <= wanted[0]]
        if not inner or tree.rows(inner[-1]).stop <= wanted[-1]:
            return
        node = inner[-1]


def _try_inputs(tree: Tree, node: int) -> Observation | str:
    module = tree.modules[node]
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if type(module).forward is nn.Module.forward:
        return ""
    errors, gaps = [], []
    for call in _calls(tree, node):
        # Auxiliary heads run only in training, and some models then ask for targets.
        for is_training in (True, False):
            try:
                seen = _run(tree, node, call, is_training)
            except Exception as error:  # the model's own code, on an input that we have made up
                cause = (error.__cause__ or error) if isinstance(error, ConfigError) else error
                errors.append(f"a pass on made-up input raised {type(cause).__name__}: {cause!s:.150}")
                continue
            if not (missed := _missed(tree, node, seen)):
                return seen
            gaps.append(f"a pass on made-up input does not reach {some(missed, 3)}")
        if gaps:
            return gaps[-1]
    return errors[0] if errors else "nothing tells what input it takes"


def _missed(tree: Tree, node: int, seen: Observation) -> list[str]:
    missed = matrices(tree) & ~tree.under_any_name(seen.reached)
    # PEFT keeps the layer that it has replaced by a copy.
    return [name for name in np.array(seen.names)[tree.rows(node)][missed[tree.rows(node)]] if ":original" not in name]


def _run(tree: Tree, node: int, call: Call, is_training: bool) -> Observation:
    generators = Snapshot([], [], with_weights=False)
    try:
        # All processes must come to one plan, also of a model that drops layers at random.
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            copier = MetaCopier(tree)
            twin, args, kwargs = map(copier.copy, (tree.modules[node], call.args, dict(call.kwargs)))
            for module in twin.modules():
                module.training = is_training
                _use_plain_kernels(module)
            with WithoutValues(most_operators=20_000 + 100 * len(tree)):
                seen = observe(Tree(twin), lambda: twin(*args, **kwargs))
    finally:
        generators.restore()
    return seen._replace(names=[tree.prefixes[node] + name for name in seen.names]).for_names(tree.stored_names)


def _use_plain_kernels(twin: Any) -> None:
    """Have the copy of a module of transformers do without kernels that need a GPU, or the values of its data."""
    config = vars(twin).get("config")
    if ("transformers", "PreTrainedConfig") in lineage(type(config)):
        vars(config).update(_attn_implementation_internal="eager", _experts_implementation_internal="batched_mm")
        vars(config).update(use_cache=False)


def _calls(tree: Tree, node: int) -> Iterator[Call]:
    """Yield the inputs that the module's library declares, or else a few that fit its first layer."""
    module: Any = tree.modules[node]
    if (given := getattr(module, "example_input_array", None)) is not None:  # Lightning
        yield Call((), given) if isinstance(given, dict) else Call(given if isinstance(given, tuple) else (given,), {})
    elif hasattr(module, "main_input_name") and hasattr(module, "config"):  # transformers
        yield from (Call((), inputs) for inputs in _for_transformers(module))
    else:
        if size := (getattr(module, "pretrained_cfg", None) or {}).get("input_size"):  # timm
            yield Call((_data(*size),), {})
        layers = [tree.modules[own] for own in tree.nodes_of(_is_layer) if node <= own < tree.after.get(node, node + 1)]
        # A table of tokens or a convolution is often declared after some Linear that comes later.
        entries = [layer for layer in layers if isinstance(layer, (*TABLES, CONVOLUTION))]
        for layer in dict.fromkeys(layers[:1] + entries[:1]):
            yield from (Call((tensor,), {}) for tensor in _fitting(layer))


def _is_layer(cls: type) -> bool:
    return is_map_class(cls) or issubclass(cls, TABLES)


def _fitting(layer: nn.Module) -> list[Tensor]:
    if isinstance(layer, TABLES):
        return [_tokens(8)]
    if isinstance(layer, CONVOLUTION):
        return [_data(layer.in_channels, *size) for size in _SIZES[len(layer.kernel_size)]]
    widths = [getattr(layer, name) for name in ("in_features", "input_size", "embed_dim") if hasattr(layer, name)]
    images = [_data(*shape) for shape in ((3, 224, 224), (3, 32, 32), (1, 28, 28))]  # to be flattened, or cut up
    return [_data(*length, width) for width in widths for length in ((), (8,))] + images


def _for_transformers(model: Any) -> Iterator[dict[str, Tensor]]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 224
    image = (getattr(vision, "num_channels", 3), *(size if isinstance(size, (list, tuple)) else (size, size)))
    video, bins = _data(getattr(vision, "num_frames", 8), *image), getattr(config, "num_mel_bins", 80)
    choices = {
        "input_ids": [_tokens(16), _tokens(128)],
        "decoder_input_ids": [_tokens(16)],
        "pixel_values": [_data(*image), video],
        "pixel_values_videos": [video],
        "input_values": [_data(16000), _data(getattr(config, "max_length", 8), bins)],
        "input_features": [_data(bins, 3000), _data(200, bins), _data(200, 2 * bins)],
    }
    choices = {name: tensors for name, tensors in choices.items() if name in taken}
    for attempt in range(max(map(len, choices.values()), default=0)):
        yield {name: tensors[attempt % len(tensors)] for name, tensors in choices.items()}


def _data(*shape: int) -> Tensor:
    return torch.empty(_BATCH, *shape, dtype=torch.float32, device="meta")


def _tokens(length: int) -> Tensor:
    return torch.empty(_BATCH, length, dtype=torch.long, device="meta")
