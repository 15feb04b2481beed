"""Chooses the engine: from the model at the build, or from the optimizer where the user has wired one up by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._config.settings import Settings
from .._errors import Problems, config_error
from .._planning.data import PlanData
from .._runtime.backward import IN_REPLICAS, has_other_processes
from .._runtime.build import check_class, check_stages
from .._runtime.clipping import scope_key
from .._runtime.engine import Engine, Need, Peers, ScopeKey
from .._runtime.inner import tensors_of
from .._runtime.runtime import Runtime
from .._runtime.stages import stages_set_by, stages_set_in
from .._runtime.table import identities_of
from .._torch import is_dtensor, never_compiled, summed_over
from .._traverser import Tree
from .deepspeed import DeepSpeedByHand, differ_between_processes
from .fsdp import Fsdp1

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Attributes that DeepSpeed leaves on each tensor that it takes over: with ZeRO 1 and 2, in bfloat16, and with ZeRO 3.
_DEEPSPEEDS_MARKS = ("param_idx_in_group", "_hp_mapping", "ds_id")


def engine_for(tree: Tree) -> Engine:
    return Fsdp1(tree) if tree.fsdp1 else Engine()


def refuse_replicas(tree: Tree) -> None:
    """Raise unless gradients are final when their hooks run, as `in_backward` needs."""
    is_sharded = tree.fsdp1 or any(map(is_dtensor, tree.tensors))  # an engine says what it lacks
    if not is_sharded and (tree.distributed or has_other_processes()):
        raise config_error([("in_backward", IN_REPLICAS.removeprefix("in_backward "))])


def peers_for(norm_group: ProcessGroup | None, data: PlanData) -> Peers:
    return Peers() if norm_group is None else PipelineStages(norm_group, data.settings)


def zero_redundancy_for(tree: Tree) -> tuple[Engine, Callable[[Optimizer], Optimizer]]:
    """Return the engine for `zero_redundancy=True`, and the function that wraps the optimizer."""
    problems = Problems()
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        problems.add("zero_redundancy", "needs a process group. Call torch.distributed.init_process_group first.")
    if tree.fsdp1 or any(map(is_dtensor, tree.tensors)):
        problems.add("zero_redundancy", "is for DDP, and this model is sharded already, with its state. Leave it out.")
    problems.raise_any()
    from .zero import ZeroRedundancy, ZeroRedundancyOptimizer

    engine = ZeroRedundancy()
    return engine, lambda inner: ZeroRedundancyOptimizer(inner, engine)


def detect_engine(optimizer: Optimizer, runtime: Runtime) -> None:
    """Switch to DeepSpeed if it has taken an optimizer that was built without it. Raise if the config cannot hold."""
    if not runtime.clock.is_fresh or type(runtime.engine) is not Engine:
        return
    identities = runtime.table.live_groups[0].identities
    if not identities or identities[0].keys().isdisjoint(_DEEPSPEEDS_MARKS):
        return
    ours = {id(identity) for live in runtime.table.live_groups for identity in live.identities}
    for group in optimizer.param_groups:
        if not ours.isdisjoint(map(id, identities_of(group["params"]))):
            return  # the marks are from `zero.Init` or from an earlier run
    engine, problems = DeepSpeedByHand(), Problems()
    check_stages(engine, stages_set_in(runtime), problems)
    for inner in runtime.inner_optimizers.values():
        check_class(engine, inner.settings, problems)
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


# `norm_group`: pipeline stages, each with an optimizer for its own part of the model.


_MUST_AGREE = {Need.ALL_GRADIENTS, Need.LATER_UPDATE}  # stages with these needs decide when norms are taken


class PipelineStages(Peers):
    def __init__(self, process_group: ProcessGroup | None, settings: Settings) -> None:
        if not isinstance(process_group, dist.ProcessGroup):
            text = f"is {process_group!r}. Pass a process group that this process is in, such as mesh.get_group('pp')."
            raise config_error([("norm_group", text)])
        self._process_group = process_group
        # From the config and not from the optimizer, so that all stages send the same list, whichever groups they have.
        groups = [settings.top, *settings.written_groups.values()]
        keys = [scope_key(group.name, group.max_grad_norm, group.clips_alone) for group in groups]
        self._keys = sorted({*keys, scope_key("", None, False)}, key=str)
        stages = stages_set_by(settings, groups)
        self.stage_keys = [stage.key for stage in stages if _MUST_AGREE.intersection(stage.needs)]
        self.accumulates = any(Need.LATER_UPDATE in stage.needs for stage in stages)

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        zero = torch.zeros((), dtype=torch.float64, device=like.device)
        squares = torch.stack([norms.get(key, zero).to(zero) for key in self._keys]).square()
        squares = summed_over(squares, self._process_group)
        dtype = torch.promote_types(like.real.dtype, torch.float32)
        return {**norms, **dict(zip(self._keys, squares.sqrt().to(dtype)))}

    def join_names(self, names: list[str]) -> list[str]:
        of_stages: list[Any] = [None] * self._process_group.size()
        dist.all_gather_object(of_stages, names, group=self._process_group)
        return [name for of_stage in of_stages for name in of_stage]
