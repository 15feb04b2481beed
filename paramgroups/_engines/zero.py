"""ZeroRedundancyOptimizer: each process updates some of the tensors, and keeps state for those alone."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import optim
from torch.distributed.algorithms.join import Join
from torch.optim import Optimizer

from .._checkpoint.match import LoadReport
from .._helpers import map_tensors
from .._runtime.clock import Clock
from .._runtime.engine import Engine, Need, Slice
from .._runtime.inner import tensors_of
from .._runtime.runtime import runtime_of
from .._torch import StateDict, TorchGroup, broadcast_parameters


class ZeroRedundancy(Engine):
    lacks = {
        Need.LATER_UPDATE: "{what} does not work with zero_redundancy=True. Use DDP alone, or fully_shard.",
        Need.FINAL_GRADIENTS: "{what} does not work with zero_redundancy=True. Use fully_shard.",
        Need.ALL_TENSORS: (
            "{what} needs all tensors in one step, and ZeroRedundancyOptimizer gives each process a part. "
            "Use another class, or DDP."
        ),
        Need.CHANGING_GROUPS: (
            "{what} does not work with zero_redundancy=True. Save the state, build again, and load it."
        ),
    }
    divides = "tensors"

    def __init__(self) -> None:
        self.outer: Callable[[], Any] = lambda: None  # the ZeroRedundancyOptimizer; weak, because it refers to us
        self.own_ids: set[int] = set()
        self.gathered: dict[str, Any] | None = None  # the other processes' state by name, until the next step or load

    def outermost(self, optimizer: Optimizer) -> Optimizer:
        outer: Optimizer = self.outer()
        return outer

    def own_share(self, slices: list[Slice]) -> list[Slice]:
        def own_grads(group_slice: Slice) -> list[Any]:
            return [
                grad if id(param) in self.own_ids else None
                for param, grad in zip(group_slice.params, group_slice.grads)
            ]

        return [dataclasses.replace(group_slice, grads=own_grads(group_slice)) for group_slice in slices]

    def share_update(self) -> None:
        self.gathered = None
        broadcast_parameters(self.outer())

    def keeps_state_of(self, param: Tensor) -> bool:
        return id(param) in self.own_ids

    def complete(self, state_dict: StateDict, clock: Clock) -> StateDict:
        if self.gathered is None and not clock.is_fresh:
            raise RuntimeError(
                "This process has only its own part of the state. Call optimizer.consolidate_state_dict(to=rank) on "
                "every process after the last step, and save on that rank."
            )
        for group in state_dict["param_groups"]:
            pairs = zip(group["params"], map((self.gathered or {}).get, group["param_names"]))
            state_dict["state"].update({key: entry for key, entry in pairs if entry})
        return state_dict

    def after_load(self) -> None:
        self.gathered = None


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """What `zero_redundancy=True` returns. Do not construct it yourself.

    Torch's class decides which process updates which tensor, and sends the updated ones round. Its inner optimizer is
    an ordinary one of ours with all the tensors, so groups, schedules and names are as in one process.
    """

    __module__ = "paramgroups"

    def __init__(self, inner: Optimizer, engine: ZeroRedundancy) -> None:
        def note_own_share(groups: list[TorchGroup]) -> Optimizer:
            engine.own_ids = set(map(id, tensors_of(groups)))
            return inner

        super().__init__([{"params": list(group["params"])} for group in inner.param_groups], note_own_share)  # type: ignore[arg-type]
        self.param_groups, self.defaults, self._engine = inner.param_groups, inner.defaults, engine
        engine.outer = weakref.ref(self)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        Join.notify_join_context(self)
        self.optim.param_groups = self.param_groups
        return self.optim.step(closure, **kwargs)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collect the whole state on rank `to`, which can then save it until the next step. Every process calls it."""
        runtime, state = runtime_of(self.optim), self.optim.state
        assert runtime
        shard = {
            name: map_tensors(state[param], lambda tensor, _: tensor.to("cpu", copy=True))
            for live in runtime.table.sync_names(self.param_groups)
            for name, param in zip(live.names, live.group["params"])
            if self._engine.keeps_state_of(param) and state.get(param) and self.rank != to
        }
        self._engine.gathered = {} if self.rank == to else None
        if self._engine.gathered is None:
            dist.send_object_list([shard], dst=to)
            return
        # One process at a time, because NCCL needs a buffer on the GPU for all that one call brings.
        for rank in range(self.world_size):
            if rank != to:
                received: list[Any] = [None]
                dist.recv_object_list(received, src=rank)
                self._engine.gathered.update(received[0])

    def state_dict(self) -> StateDict:
        """Return the state as from a single process, so that it loads into any number of them."""
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: StateDict) -> LoadReport:  # type: ignore[override]
        """Load the whole state by name, and keep this process's part."""
        return self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: TorchGroup) -> None:
        if self.initialized:
            self.optim.add_param_group(param_group)  # which refuses
        super().add_param_group(param_group)
