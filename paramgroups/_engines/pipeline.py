"""`norm_group`: pipeline stages, each with an optimizer for its own part of the model."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._config.settings import Settings
from .._errors import config_error
from .._runtime.engine import Need
from .._runtime.gradient_norms import scope_key
from .._runtime.peers import Peers, ScopeKey
from .._runtime.stages import stages_set_by
from .._torch import summed_over

_MUST_AGREE = {Need.ALL_GRADIENTS, Need.LATER_UPDATE}  # stages with these needs decide when norms are taken


class PipelineStages(Peers):
    def __init__(self, process_group: Any, settings: Settings) -> None:
        if not isinstance(process_group, dist.ProcessGroup):
            text = f"is {process_group!r}. Pass a process group that this process is in, such as mesh.get_group('pp')."
            raise config_error([("norm_group", text)])
        self._process_group = process_group
        # From the config and not from the optimizer, so that all stages send the same list, whichever groups they have.
        groups = [settings.top, *settings.written_groups.values()]
        keys = [scope_key(group.name, group.max_grad_norm, group.clips_alone) for group in groups]
        self._keys = sorted({*keys, scope_key("", None, False)}, key=str)
        self.stage_keys = [
            stage.key for stage in stages_set_by(settings, groups) if _MUST_AGREE.intersection(stage.needs)
        ]
        self.gathers = any(group.update_every for group in groups)

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        zero = torch.zeros((), dtype=torch.float64, device=like.device)
        squares = torch.stack([norms.get(key, zero).to(zero) for key in self._keys]).square()
        squares = summed_over(squares, self._process_group)
        dtype = torch.promote_types(like.real.dtype, torch.float32)
        return {**norms, **dict(zip(self._keys, squares.sqrt().to(dtype)))}

    def join_names(self, names: list[str]) -> list[str]:
        of_stages: list[Any] = [None] * self._process_group.size()
        dist.all_gather_object(of_stages, names, group=self._process_group)
        return [name for own in of_stages for name in own]
