"""A copy of a module that has shapes and no values, and the means to run it."""

from __future__ import annotations

import enum
import functools
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._model import wrappers
from .._model.tree import Tree
from .._torch import CHILDREN, PARAMETERS, PRE_HOOKS, TorchDispatchMode, map_operands, module_machinery, tensors_in

# How far the copy follows objects that are no modules. A model may hold its trainer, and through that all else.
_OBJECTS_DEEP = 2
_LONGEST = 10_000  # A longer list holds data, and its items are not looked into.
_SHARED = (type, enum.Enum, types.ModuleType, str, int, float)


class MetaCopier:
    """Copies modules with all their attributes, so that a forward pass of the copy changes nothing in the original.

    `copy.deepcopy` would also copy hooks, process groups and datasets, and would leave closures with the original.
    """

    def __init__(self, tree: Tree) -> None:
        self._shapes = dict(zip(map(id, tree.tensors), tree.shapes))  # whole, also where the tensor is a shard
        self._copies: dict[int, tuple[Any, Any]] = {}  # by id. It holds the original, so that no id is used again.

    def copy(self, value: Any, depth: int = 0) -> Any:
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

    def _note(self, original: Any, copied: Any) -> Any:
        self._copies[id(original)] = original, copied
        return copied

    def _tensor(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        empty = torch.empty(shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
        return nn.Parameter(empty, tensor.requires_grad) if id(tensor) in self._shapes else empty

    def _module(self, module: nn.Module) -> Any:
        if (inner := wrappers.without_engines(module)) is not module:
            return self.copy(inner)
        cls = next(base for base in type(module).__mro__ if wrappers.DISTRIBUTED.isdisjoint(wrappers.lineage(base)))
        if isinstance(module, nn.Linear) and not module.weight.is_floating_point():  # quantised, and maybe packed
            sizes = module.in_features, module.out_features
            layer = nn.Linear(*sizes, bias=module.bias is not None, device="meta", dtype=torch.float32)
            return self._note(module, layer.requires_grad_(False))
        twin = self._note(module, object.__new__(cls))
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

    def _object(self, value: Any, depth: int) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, functools.partial):
            function, args, keywords = (self.copy(part, depth - 1) for part in (value.func, value.args, value.keywords))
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

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
            args = args[0], [_all_true(own) if own is not None and own.dtype == torch.bool else own for own in args[1]]
        result = function(*args, **kwargs)
        if name in ("all", "eq"):
            self._true[result] = True
        return result


def _all_true(mask: Tensor) -> Tensor:
    return torch.ones(mask.shape, dtype=torch.bool, device="cpu")
