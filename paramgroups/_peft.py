"""Has PEFT save what trains beside its adapters, such as rows of a table or the norms. By itself it leaves those out.

`PeftModel.from_pretrained` and `load_adapter` load every tensor that an adapter's file has.
"""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ._torch import WRAPPED, is_dtensor
from ._traverser import Tree
from ._wrappers import lineage


def save_trained_tensors_too(tree: Tree) -> None:
    """Give each PEFT model a `save_pretrained` that also writes the other tensors that train now."""
    for model in [module for _, module in tree.annotated if ("peft", "PeftModel") in lineage(type(module))]:
        adapters = set(cast(Any, model).peft_config)
        trained = [_without_wrappers(name) for name, tensor in model.named_parameters() if tensor.requires_grad]
        earlier = trained_beside_adapters(model)
        if names := [name for name in trained if adapters.isdisjoint(name.split("."))]:
            # Those of an earlier stage stay, since they differ from the base model's too.
            vars(model)["save_pretrained"] = functools.partial(save_with_trained, model, sorted({*earlier, *names}))


def _without_wrappers(name: str) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPED.values())


def trained_beside_adapters(model: nn.Module) -> list[str]:
    saver = vars(model).get("save_pretrained")
    return saver.args[1] if isinstance(saver, functools.partial) and saver.func is save_with_trained else []


def save_with_trained(model: Any, names: list[str], /, *args: Any, **kwargs: Any) -> None:
    """Stand in for `save_pretrained` of a PEFT model. The name is public because pickled models hold it.

    Args:
        model: the `PeftModel`.
        names: the tensors that train beside its adapters. They are written into each adapter's file.
        *args: the arguments of its own `save_pretrained`.
        **kwargs: its keywords.
    """
    save = type(model).save_pretrained
    save(model, *args, **kwargs)
    call = inspect.signature(save).bind(model, *args, **kwargs)
    call.apply_defaults()
    options = call.arguments
    state = {
        _without_wrappers(name): tensor for name, tensor in (kwargs.get("state_dict") or model.state_dict()).items()
    }
    tensors = {name: state[name] for name in names if name in state}  # a merge may have renamed some
    tensors = {
        name: (tensor.full_tensor() if is_dtensor(tensor) else tensor).to("cpu", copy=True)
        for name, tensor in tensors.items()
    }
    for adapter in options["selected_adapters"] or model.peft_config if options["is_main_process"] else ():
        folder = Path(options["save_directory"], "" if adapter == "default" else adapter)
        if options["safe_serialization"]:
            path = folder / "adapter_model.safetensors"
            found = {
                name: tensor.clone() for name, tensor in load_file(path).items()
            }  # it maps the file that we replace
            save_file({name: tensor.contiguous() for name, tensor in (tensors | found).items()}, path, {"format": "pt"})
        else:
            path = folder / "adapter_model.bin"
            torch.save(tensors | torch.load(path, weights_only=True), path)


save_with_trained.__module__, save_with_trained.__qualname__ = "paramgroups", "Plan.save_with_trained"
