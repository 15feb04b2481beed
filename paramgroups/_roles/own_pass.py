"""Our own forward pass, for a config that needs one and has no `example`. It runs a copy on the meta device.

Made-up input may leave parts of a model out, so what the pass must reach goes by the question:

- the head: every matrix, apart from a frozen copy of the model, such as a teacher, and the pooler of a BERT;
- `hidden`: the matrices that lie in no Linear, whose modules may run by themselves;
- layer decay: each part that the rule selects and that trains. The module that holds them may run by itself.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import io
import random
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _wrappers as wrappers
from .._errors import ConfigError, some
from .._torch import (
    CHILDREN,
    CONVOLUTION,
    PARAMETERS,
    PRE_HOOKS,
    TorchDispatchMode,
    map_operands,
    module_machinery,
    tensors_in,
)
from .._traverser import Mask, Observation, Tree
from .._wrappers import lineage
from .example import observe
from .keeping import Snapshot
from .maps import TABLES, is_map_class, matrices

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


def own_pass(tree: Tree, mask: Mask, *, may_miss: bool = False) -> Observation | str:
    """Return what a pass shows that reaches all matrices among these indices, or else why there is none.

    The whole model is tried first, and then each holder further in. With `may_miss`, any pass is better than none.
    """
    failures, incomplete = [], []
    for node in holders_of(tree, mask):
        if node not in tree.own_passes:
            tree.own_passes[node] = _try_inputs(tree, node)
        if isinstance(found := tree.own_passes[node], str):
            failures.append(found)
            continue
        seen = found.for_names(tree.stored_names)
        if not (missed := _missed(tree, mask, seen)):
            return seen
        incomplete.append(seen)
        failures.append(f"a pass on made-up input does not reach {some(missed, 3)}")
    return incomplete[0] if incomplete and may_miss else next(filter(None, failures), "it has no forward method")


def holders_of(tree: Tree, mask: Mask) -> Iterator[int]:
    """Yield the modules that have all these indices, from the model inward."""
    wanted, node = np.flatnonzero(mask & tree.is_first), 0
    while len(wanted):
        yield node
        inner = [child for child in tree.children(node) if tree.starts[child] <= wanted[0]]
        if not inner or tree.indices(inner[-1]).stop <= wanted[-1]:
            return
        node = inner[-1]


def _try_inputs(tree: Tree, node: int) -> Observation | str:
    module = tree.modules[node]
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted"
    if type(module).forward is nn.Module.forward:
        return ""
    indices, errors, passes = tree.nothing(), list[str](), []
    indices[tree.indices(node)] = True
    for call in _calls(tree, node):
        # Auxiliary heads run only in training, and some models then ask for targets.
        raised = len(errors)
        for is_training in (True, False):
            try:
                passes.append(seen := _run(tree, node, call, is_training))
            except Exception as error:  # the model's own code, on an input that we have made up
                cause = (error.__cause__ or error) if isinstance(error, ConfigError) else error
                errors.append(f"a pass on made-up input raised {type(cause).__name__}: {cause!s:.150}")
                continue
            if not _missed(tree, indices, seen):
                return seen
        if len(errors) == raised:
            break
    if passes:
        return max(passes, key=lambda seen: seen.reached.sum())
    return errors[0] if errors else "nothing tells what input it takes"


def _missed(tree: Tree, mask: Mask, seen: Observation) -> list[str]:
    reached = tree.under_any_name(seen.reached)
    missed = mask & matrices(tree) & ~reached
    if (missed & ~tree.requires_grad).any():
        missed &= ~_frozen_copies(tree, reached)
    for node in tree.nodes_of(lambda cls: ("transformers", "PreTrainedModel") in lineage(cls)):
        # A body such as BERT always runs its pooler, and many callers drop the result.
        for child in [child for child in tree.children(node) if tree.component_name(child) == "pooler"]:
            missed[tree.indices(child)] &= tree.starts[child] not in seen.upstream
    # PEFT keeps the layer that it has replaced by a copy.
    return [name for name in np.array(seen.names)[missed] if ":original" not in name]


def _frozen_copies(tree: Tree, reached: Mask) -> Mask:
    """Return the frozen modules that have not run and equal one that has, such as a teacher."""
    have_run, idle = set(), []
    for node in tree.after:
        below, start = tree.indices(node), len(tree.prefixes[node])
        outline = type(tree.modules[node]), *(name[start:] for name in tree.names[below]), *tree.shapes[below]
        if reached[below].any():
            have_run.add(outline)
        elif not tree.requires_grad[below].any():
            idle.append((below, outline))
    copies = tree.nothing()
    for below, outline in idle:
        copies[below] |= outline in have_run
    return copies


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


def _use_plain_kernels(twin: nn.Module) -> None:
    """Have the copy of a module of transformers do without kernels that need a GPU, or the values of its data."""
    config = vars(twin).get("config")
    if ("transformers", "PreTrainedConfig") in lineage(type(config)):
        vars(config).update(_attn_implementation_internal="eager", _experts_implementation_internal="batched_mm")
        vars(config).update(use_cache=False)
        vars(twin).pop("_output_capturing_hooks_installed", None)  # the copy has no hooks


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
        layers = [
            tree.modules[inner] for inner in tree.nodes_of(_is_layer) if node <= inner < tree.after.get(node, node + 1)
        ]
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


def _for_transformers(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 224
    image = (getattr(vision, "num_channels", 3), *(size if isinstance(size, (list, tuple)) else (size, size)))
    video, bins = _data(getattr(vision, "num_frames", 8), *image), getattr(config, "num_mel_bins", 80)
    choices = {
        "input_ids": [_tokens(16), _tokens(128)],
        "decoder_input_ids": [_tokens(16)],
        "pixel_values": [_data(*image), video, _data(1, *image)],
        "pixel_values_videos": [video],
        "input_values": [_data(16000), _data(getattr(config, "max_length", 8), bins)],
        "input_features": [_data(bins, 3000), _data(200, bins), _data(200, 2 * bins)],
    }
    choices = {name: tensors for name, tensors in choices.items() if name in taken}
    for attempt in range(max(map(len, choices.values()), default=0)):
        yield {name: tensors[attempt % len(tensors)] for name, tensors in choices.items()}
    if "input_ids" in choices and len(choices) > 1:  # pictures and sounds often need further inputs
        yield {"input_ids": _tokens(16)}


def _data(*shape: int) -> Tensor:
    return torch.empty(_BATCH, *shape, dtype=torch.float32, device="meta")


def _tokens(length: int) -> Tensor:
    return torch.empty(_BATCH, length, dtype=torch.long, device="meta")


# A copy of a module that has shapes and no values, and the means to run it.


# How far the copy follows objects that are no modules. A model may hold its trainer, and through that all else.
_OBJECTS_DEEP = 2
T = TypeVar("T")
_LONGEST = 10_000  # A longer list holds data, and its items are not looked into.
_SHARED = (type, enum.Enum, types.ModuleType, str, int, float)


class MetaCopier:
    """Copies modules with all their attributes, so that a forward pass of the copy changes nothing in the original.

    `copy.deepcopy` would also copy hooks, process groups and datasets, and would leave closures with the original.
    """

    def __init__(self, tree: Tree) -> None:
        self._shapes = dict(zip(map(id, tree.tensors), tree.shapes))  # whole, also where the tensor is a shard
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id. It holds the original, so that no id is used again.

    def copy(self, value: object, depth: int = 0) -> Any:
        if value is None or isinstance(value, _SHARED):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, Tensor):
            return self._note(value, self._tensor(value, self._shapes.get(id(value), value.shape)))
        if isinstance(value, nn.Module):
            return self._module(value)
        if type(value) in (dict, OrderedDict, defaultdict, list, deque, set):
            return self._container(value, depth)
        if type(value) is tuple and len(value) <= _LONGEST:
            return tuple(self.copy(item, depth) for item in value)
        return self._object(value, depth + 1) if depth < _OBJECTS_DEEP else value

    def _note(self, original: object, copied: T) -> T:
        self._copies[id(original)] = original, copied
        return copied

    def _tensor(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        empty = torch.empty(shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad) if id(tensor) in self._shapes else empty

    def _module(self, module: nn.Module) -> nn.Module:
        if (inner := wrappers.without_engines(module)) is not module:
            return self.copy(inner)
        cls = next(base for base in type(module).__mro__ if wrappers.DISTRIBUTED.isdisjoint(wrappers.lineage(base)))
        if isinstance(module, nn.Linear) and not module.weight.is_floating_point():  # quantised, and maybe packed
            sizes = module.in_features, module.out_features
            layer = nn.Linear(*sizes, bias=module.bias is not None, device="meta", dtype=torch.float32)
            return self._note(module, layer.requires_grad_(False))
        twin: nn.Module = self._note(module, object.__new__(cls))
        nn.Module.__init__(twin)
        for name, value in vars(module).items():
            if name in (PARAMETERS, CHILDREN):
                vars(twin)[name] = {key: self.copy(item) for key, item in value.items()}
            elif name == PRE_HOOKS:  # other hooks are the user's or an engine's
                vars(twin)[name].update({key: hook for key, hook in value.items() if wrappers.makes_a_weight(hook)})
            elif name not in module_machinery():
                vars(twin)[name] = self.copy(value)
        return twin

    def _container(self, items: Any, depth: int) -> Any:
        copied = self._note(items, items.copy())
        if len(items) <= _LONGEST and not isinstance(items, set):
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                copied[key] = self.copy(items[key], depth)
        return copied

    def _object(self, value: object, depth: int) -> object:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, functools.partial):
            function, args, keywords = (
                self.copy(field, depth - 1) for field in (value.func, value.args, value.keywords)
            )
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.FunctionType):
            cells = tuple(types.CellType(self.copy(cell.cell_contents, depth)) for cell in value.__closure__ or ())
            function = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        # One with a finaliser owns something, such as a file, which its copy would close.
        if type(value).__new__ is not object.__new__ or hasattr(type(value), "__del__"):
            return value
        if not getattr(value, "__dict__", None):
            return value
        copied = self._note(value, object.__new__(type(value)))
        vars(copied).update({name: self.copy(item, depth) for name, item in vars(value).items()})
        return copied


class WithoutValues(TorchDispatchMode):
    """Lets a model run on the meta device, by making up an answer wherever it asks for a value."""

    supports_higher_order_operators = True

    def __init__(self, most_operators: int) -> None:
        super().__init__()
        self._left = most_operators
        self._true = WeakIdKeyDictionary()  # checks ask whether all is well, or whether anything is amiss

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__.partition(".")[0]
        self._left -= 1
        if self._left < 0 or "c10d" in function.namespace:
            raise RuntimeError("it does not end without real values" if self._left < 0 else "it needs other processes")
        if not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return function(*args, **kwargs)
        if name in ("equal", "allclose"):
            return True
        if name in ("_local_scalar_dense", "is_nonzero"):
            return args[0] in self._true if args[0].dtype == torch.bool else 1
        if name == "nonzero":
            return args[0].new_empty((args[0].numel(), args[0].ndim), dtype=torch.long)
        if name == "_to_copy" and kwargs.get("device") and not args[0].is_floating_point():
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=kwargs["device"])
        args, kwargs = map_operands(lambda tensor: tensor.to("meta"), (args, kwargs))
        if name == "_to_copy":
            kwargs["device"] = torch.device("meta")
        elif name == "index":  # the shape of its result follows from a mask's values
            args = (
                args[0],
                [_all_true(index) if index is not None and index.dtype == torch.bool else index for index in args[1]],
            )
        result = function(*args, **kwargs)
        if name in ("all", "eq"):
            self._true[result] = True
        return result


def _all_true(mask: Tensor) -> Tensor:
    return torch.ones(mask.shape, dtype=torch.bool, device="cpu")
