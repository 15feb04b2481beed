"""Our optimizer as a ZeroRedundancyOptimizer of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import optim

from ._checkpoint.report import LoadReport
from ._runtime.clipping import check_and_clip
from ._runtime.gradients import gather
from ._runtime.members import tensors_of
from ._runtime.nested import map_tensors
from ._runtime.runtime import Runtime, Share
from ._runtime.step import evaluate


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """What `zero_redundancy=True` returns. Do not construct it yourself.

    Torch's class deals the tensors out and sends the updated ones round. Its inner optimizer is an ordinary one of ours
    with all the tensors, so groups, schedules and names are as ever. It sees only this process's gradients.
    """

    __module__ = "paramgroups"

    def __init__(self, inner: Any, runtime: Runtime) -> None:
        def own_part(groups: list[dict[str, Any]]) -> Any:
            runtime.share = Share(set(map(id, tensors_of(groups))))
            return inner

        super().__init__([{"params": list(group["params"])} for group in inner.param_groups], own_part)  # type: ignore[arg-type]
        self.param_groups, self.defaults, self._runtime = inner.param_groups, inner.defaults, runtime

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        loss = evaluate(closure)
        runtime, share = self._runtime, self._runtime.share
        assert share
        self.optim.param_groups = self.param_groups
        records, step = runtime.table.follow_tensors(self.param_groups), runtime.progress.step_for_thawing
        if not check_and_clip(runtime, gather([record for record in records if record.frozen_until <= step])):
            return loss
        others = {param: param.grad for param in tensors_of(self.param_groups) if id(param) not in share.ids}
        share.is_clipped, share.gathered = True, None
        try:
            for param in others:
                param.grad = None
            super().step(**kwargs)
        finally:
            share.is_clipped = False
            for param, grad in others.items():
                param.grad = grad
        return loss

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Every process must call it. Rank `to` can then give the whole state, until the next step."""
        share, state = self._runtime.share, self.optim.state
        assert share
        own = {
            name: map_tensors(state[param], lambda tensor, _: tensor.to("cpu", copy=True))
            for record in self._runtime.table.follow_names(self.param_groups)
            for name, param in zip(record.names, record.group["params"])
            if id(param) in share.ids and state.get(param) and self.rank != to
        }
        parts: list[Any] | None = [None] * self.world_size if self.rank == to else None
        dist.gather_object(own, parts, dst=to)
        share.gathered = parts and {name: entry for part in parts for name, entry in part.items()}  # type: ignore[assignment]

    def state_dict(self) -> dict[str, Any]:
        """As from a single process, so that it loads into any number of them."""
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> LoadReport:  # type: ignore[override]
        """Every process loads the whole state by name, and keeps its own part."""
        return self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.initialized:
            self.optim.add_param_group(param_group)  # which refuses
        super().add_param_group(param_group)
