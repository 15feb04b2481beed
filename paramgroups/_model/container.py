"""Lets a mapping of modules, parameters and lists stand where a module does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._errors import config_error
from .._torch import own_children, own_parameters

_MAX_DEPTH = 32


class Container(nn.Module):
    """Holds a mapping's or a list's items without torch's rules for names: a key may be `train`, or have dots."""

    def __init__(self, items: Mapping[Any, Any], path: str, depth: int) -> None:
        super().__init__()
        for key, item in items.items():
            where = f"{path}[{key!r}]"
            if isinstance(item, torch.Tensor):
                if not item.is_leaf:
                    raise config_error([(where, "is computed from other tensors. Pass the parameter itself.")])
                own_parameters(self)[str(key)] = item
            elif item is None or isinstance(item, nn.Module):
                own_children(self)[str(key)] = item
            elif isinstance(item, (Mapping, list, tuple)) and depth < _MAX_DEPTH:
                inner = item if isinstance(item, Mapping) else dict(enumerate(item))
                own_children(self)[str(key)] = Container(inner, where, depth + 1)
            else:
                text = f"found a {type(item).__name__}. Pass a module, a parameter or a list of parameters."
                raise config_error([(where, text)])


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, Mapping):
        return Container(model, "model", 0)
    text = f"found a {type(model).__name__}. Pass the module itself, or a mapping of names to modules or parameters."
    raise config_error([("model", text)])
