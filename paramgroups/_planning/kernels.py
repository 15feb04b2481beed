"""Which tensors suit torch's fused kernels, so that the others get a torch group of their own."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .._config.optimizers import OptimizerSettings
from .._config.traits import Traits
from .._errors import some
from .._torch import is_dtensor
from .._traverser import Mask, Tree
from .data import PlannedGroup
from .parts import by_kind, split_further

PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_KIND, _LAYOUT = attrgetter("dtype", "is_cpu", "is_cuda"), attrgetter("layout")


def is_dense(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    other = _CHANNELS_LAST.get(tensor.ndim)
    return tensor.is_contiguous() or (other is not None and tensor.is_contiguous(memory_format=other))


def why_not_fused(traits: Traits, tensor: Tensor, sparse: bool = False) -> str | None:
    """Return why the fused kernel would fail on a parameter or, worse, be silently wrong."""
    if sparse:
        return "gets sparse gradients"
    if tensor.dtype not in _FLOATS or (tensor.dtype in _HALVES and tensor.is_cpu and not traits.fuses_halves_on_cpu):
        return f"is {tensor.dtype}"
    if is_dtensor(tensor) and not traits.fuses_dtensors:
        return "is a DTensor"
    return None if is_dense(tensor) else "is not dense in memory"


def leaves_kernel_to_us(settings: OptimizerSettings) -> bool:
    named = settings.options.keys() & {"fused", "foreach"} or settings.options.get("differentiable")
    return settings.traits.is_torch and not named


def can_fuse(traits: Traits, tensor: Tensor, sparse: bool = False) -> bool:
    known = type(tensor) in PLAIN_TYPES or is_dtensor(tensor)
    # A plan may be made on the meta device, and the build then chooses for the real one.
    on_device = tensor.device.type in traits.fused_on or (tensor.is_meta and bool(traits.fused_on))
    return known and on_device and not why_not_fused(traits, tensor, sparse)


def is_narrow_moment(traits: Traits, param: Tensor, moment: Tensor) -> bool:
    """Return whether it is a bfloat16 moment of a float32 weight, which only CUDA's fused Adam takes."""
    is_narrow = param.dtype == torch.float32 and moment.dtype == torch.bfloat16
    return is_narrow and param.is_cuda and traits.direct_kernel == "adam"


def are_alike(tensors: list[Tensor]) -> bool:
    """Return whether all tensors are plain, contiguous and of one kind, so that one kernel suits them all."""
    if not tensors or not set(map(type, tensors)) <= PLAIN_TYPES or set(map(_LAYOUT, tensors)) != {torch.strided}:
        return False
    return len(set(map(_KIND, tensors))) == 1 and all(map(Tensor.is_contiguous, tensors))


def split_by_kernel(planned_groups: list[PlannedGroup], tree: Tree, sparse: Mask) -> list[PlannedGroup]:
    """Split the planned groups whose tensors no one kernel can update."""
    if not tree.sparse_tables and are_alike(tree.tensors):
        return planned_groups

    def pieces_of(planned: PlannedGroup) -> list[tuple[str | None, list[int]]]:
        settings = planned.group.optimizer
        if not _is_split(settings):
            return [(None, planned.indices.tolist())]
        traits, may_fuse = settings.traits, leaves_kernel_to_us(settings)

        def kind_of(index: int) -> tuple[bool, bool]:
            tensor = tree.tensors[index]  # no kernel takes DTensors together with plain tensors
            return may_fuse and can_fuse(traits, tensor, sparse.item(index)), is_dtensor(tensor)

        kinds = sorted(by_kind(planned, kind_of).items(), reverse=True)
        return [("" if number else None, indices) for number, (_, indices) in enumerate(kinds)]

    return split_further(planned_groups, pieces_of)


def notes_on_layout(planned_groups: Sequence[PlannedGroup], tree: Tree) -> list[str]:
    """Return a note if `split_by_kernel` makes the torch groups depend on how the model is sharded."""
    if set(map(type, tree.tensors)) <= PLAIN_TYPES:
        return []
    mixed = [
        planned_group.name
        for planned_group in planned_groups
        if _is_split(planned_group.group.optimizer)
        and len({is_dtensor(tree.tensors[index]) for index in planned_group.indices}) > 1
    ]
    if not mixed:
        return []
    return [
        f"Each of {some(mixed)} becomes two torch groups, since only some of its tensors are DTensors. A distributed "
        'checkpoint from another layout lacks the further groups, and its load fails with "Missing key". Plan before '
        "you shard, or load with DefaultLoadPlanner(allow_partial_load=True)."
    ]


def _is_split(settings: OptimizerSettings) -> bool:
    return settings.traits.is_torch and "foreach" in settings.values
