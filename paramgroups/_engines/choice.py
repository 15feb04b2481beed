"""Chooses the engine: from the model at the build, or from the optimizer where the user has wired one up by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import Problems, config_error
from .._model.tree import Tree
from .._planning.layout import Layout
from .._runtime.backward import IN_REPLICAS, has_other_processes
from .._runtime.children import tensors_of
from .._runtime.engine import Engine, Need
from .._runtime.names import identities_of
from .._runtime.peers import Peers
from .._runtime.refusals import check_class, check_stages
from .._runtime.runtime import Runtime
from .._runtime.stages import stages_set_in
from .._torch import is_dtensor, never_compiled
from .deepspeed import DeepSpeedByHand
from .deepspeed_experts import differ_between_processes
from .fsdp import Fsdp1
from .pipeline import PipelineStages

# Attributes that DeepSpeed leaves on each tensor that it takes over: with ZeRO 1 and 2, in bfloat16, and with ZeRO 3.
_DEEPSPEEDS_MARKS = ("param_idx_in_group", "_hp_mapping", "ds_id")


def engine_for(tree: Tree) -> Engine:
    return Fsdp1(tree) if tree.fsdp1 else Engine()


def refuse_replicas(tree: Tree) -> None:
    """Raise unless gradients are final when their hooks run, as `in_backward` needs."""
    is_sharded = tree.fsdp1 or any(map(is_dtensor, tree.tensors))  # an engine says what it lacks
    if not is_sharded and (tree.distributed or has_other_processes()):
        raise config_error([("in_backward", IN_REPLICAS.removeprefix("in_backward "))])


def peers_for(norm_group: Any, layout: Layout) -> Peers:
    return Peers() if norm_group is None else PipelineStages(norm_group, layout.settings)


def zero_redundancy_for(tree: Tree) -> tuple[Engine, Callable[[Optimizer], Optimizer]]:
    """Return the engine for `zero_redundancy=True`, and the function that wraps the optimizer."""
    problems = Problems()
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        problems.add("zero_redundancy", "needs a process group. Call torch.distributed.init_process_group first.")
    if tree.fsdp1 or any(map(is_dtensor, tree.tensors)):
        problems.add("zero_redundancy", "is for DDP, and this model is sharded already, with its state. Leave it out.")
    problems.raise_any()
    from .zero import ZeroRedundancy, ZeroRedundancyOptimizer  # slow to import

    engine = ZeroRedundancy()
    return engine, lambda inner: ZeroRedundancyOptimizer(inner, engine)


def detect_engine(optimizer: Optimizer, runtime: Runtime) -> None:
    """Switch to DeepSpeed if it has taken an optimizer that was built without it. Raise if the config cannot hold."""
    if not runtime.clock.is_fresh or type(runtime.engine) is not Engine:
        return
    identities = runtime.table.infos[0].identities
    if not identities or identities[0].keys().isdisjoint(_DEEPSPEEDS_MARKS):
        return
    ours = {id(identity) for info in runtime.table.infos for identity in info.identities}
    for group in optimizer.param_groups:
        if not ours.isdisjoint(map(id, identities_of(group["params"]))):
            return  # the marks are from `zero.Init` or from an earlier run
    engine, problems = DeepSpeedByHand(), Problems()
    check_stages(engine, stages_set_in(runtime), problems)
    for child in runtime.children.values():
        check_class(engine, child.settings_for_trial(runtime.defaults), problems)
    problems.raise_any()
    runtime.engine = engine


@never_compiled
def refuse_partial_norms(optimizer: Optimizer, runtime: Runtime) -> None:
    """Raise if DeepSpeed has given the processes different tensors, and nobody has told us."""
    if type(runtime.engine) is not Engine or runtime.peers.stage_keys:
        return
    keys = [stage.key for stage in stages_set_in(runtime) if Need.ALL_GRADIENTS in stage.needs]
    if keys and has_other_processes() and differ_between_processes(tensors_of(optimizer.param_groups)):
        raise RuntimeError(
            f"{' and '.join(keys)} would see only this process's experts or tensor-parallel shards, so the replicas "
            "would drift apart. Build through paramgroups.integrations.deepspeed.initialize, or let the engine clip."
        )
