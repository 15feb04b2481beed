"""FullyShardedDataParallel, which shows each process flat pieces of the tensors, and `fully_shard`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.codec import SHARDED
from .._errors import some, warn
from .._planning.data import PlanData
from .._runtime.accumulation import is_accumulating
from .._runtime.backward import zero_frozen_gradients
from .._runtime.engine import Engine, Need
from .._runtime.groups import LiveGroup
from .._runtime.inner import InnerOptimizer, moment_keys
from .._runtime.norms import NormMeter
from .._torch import TorchGroup, fsdp1_parameters, summed_over
from .._traverser import Model, Tree
from .._wrappers import lineage


def tree_to_train(model: Model) -> Tree:
    """Return the model's tree, with the tensors that a backward pass will fill.

    After a forward pass without gradients, a root of `fully_shard` shows gathered copies until it is resharded.
    """
    tree = Tree(model)
    modules: list[Any] = [tree.modules[node] for node in tree.distributed]
    sharded = [module for module in modules if ("torch", "FSDPModule") in lineage(type(module))]
    for module in sharded:
        module.reshard()
    return Tree(model) if sharded else tree


def leave_frozen_out_of_clipping(data: PlanData, tree: Tree) -> None:
    """Have FullyShardedDataParallel's `clip_grad_norm_` zero the frozen tensors' gradients first.

    Our hooks do that elsewhere, but here autograd sees only the flattened parameters.
    """
    if not any(any(group.freeze_times) for group in data.groups):
        return
    for wrapper in tree.fsdp1:
        wrapper.clip_grad_norm_ = functools.partial(_clip_without_frozen, weakref.ref(wrapper))


def _clip_without_frozen(reference: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper = reference()
    zero_frozen_gradients(wrapper.parameters())
    return type(wrapper).clip_grad_norm_(wrapper, *args, **kwargs)


class Fsdp1(Engine):
    """`fully_shard` needs no engine, since its DTensors describe themselves."""

    shows_shapes = False

    def __init__(self, tree: Tree) -> None:
        groups = {tensor: tree.shard_group(index) for index, tensor in enumerate(tree.tensors)}
        self._process_groups = {tensor: group for tensor, group in groups.items() if group}
        units = [list(fsdp1_parameters(wrapper)) for wrapper in tree.fsdp1]
        self._units = [{id(tensor) for tensor, _, group in unit if group and group.size() > 1} for unit in units]
        self.lacks = {
            Need.WHOLE_TENSORS: "{what} needs matrices, and FullyShardedDataParallel flattens them. Use fully_shard.",
            Need.MODEL_SHAPES: "{what} needs shapes, and FullyShardedDataParallel flattens them. Use fully_shard.",
            Need.FINAL_GRADIENTS: "{what} does not work under FullyShardedDataParallel. Use fully_shard.",
            **({Need.WHOLE_STATE: SHARDED} if self._process_groups else {}),
        }

    def warn_of(self, live_groups: list[LiveGroup], inner_optimizers: Mapping[str, InnerOptimizer]) -> None:
        for unit in self._units:
            kinds: dict[Any, str] = {}
            for live in live_groups:
                traits = inner_optimizers[live.optimizer].traits
                if not unit.isdisjoint(map(id, live.group["params"])):
                    kind = moment_keys(traits, live.group) if traits.is_torch else live.optimizer
                    kinds.setdefault((kind, is_accumulating(live)), live.name)
            if len(kinds) > 1:
                return warn(
                    f"The groups {some(list(kinds.values()))} keep different kinds of state, and have tensors in one "
                    "FullyShardedDataParallel unit, whose state torch then cannot save. Wrap their modules apart."
                )

    def before_load(self, state_dict: Any, live_groups: list[LiveGroup]) -> Any:
        """Put the names in the order of the indices, where `optim_state_dict_to_load` has replaced and sorted those."""
        names = [name for live in live_groups for name in live.names]
        groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        if not groups or not _has_our_indices(groups, names):
            return state_dict
        return {**state_dict, "param_groups": [_in_order_of_indices(group, names) for group in groups]}

    def norm(self, params: Iterable[Tensor], tensors: Sequence[Tensor | None], meter: NormMeter) -> Tensor:
        params = list(params)
        if not self._process_groups or not params:
            return super().norm(params, tensors, meter)
        # A rank that holds no piece of a parameter has no gradient for it, and must still join the sum.
        pieces: dict[Any, list[Tensor]] = {}
        for param, tensor in zip(params, tensors):
            pieces.setdefault(self._process_groups.get(param), []).extend([] if tensor is None else [tensor])
        squares = []
        for group, local in pieces.items():
            squares.append(NormMeter(in_float32=meter.in_float32).norm(local).to(params[0].device, torch.float32) ** 2)
            if group is not None:
                squares[-1] = summed_over(squares[-1], group)
        return torch.stack(squares).sum().sqrt()


def _has_our_indices(groups: list[TorchGroup], names: list[str]) -> bool:
    """Return whether `params` hold places in the loading optimizer, and not in the one that saved."""
    indices = [index for group in groups for index in group["params"]]
    if not all(type(index) is int and index < len(names) for index in indices):
        return False
    if indices != list(range(len(indices))):  # a plain state dict counts up from 0
        return True
    return all({names[index] for index in group["params"]} == set(group.get("param_names", ())) for group in groups)


def _in_order_of_indices(group: TorchGroup, names: list[str]) -> dict[str, Any]:
    by_index, stored = [names[index] for index in group["params"]], group.get("param_names", ())
    ordered = {key: value for key, value in group.items() if key not in ("param_shapes", "param_dtypes")}
    if "param_dtypes" in group and set(stored) == set(by_index):
        ordered["param_dtypes"] = list(map(dict(zip(stored, group["param_dtypes"])).get, by_index))
    return {**ordered, "param_names": by_index}
