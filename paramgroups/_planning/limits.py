"""What an optimizer class, a kernel or a dtype cannot take, or would ignore."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._config.optimizers import OptimizerSettings
from .._config.settings import Group
from .._config.traits import Traits
from .._errors import Problems, some
from .._torch import is_dtensor
from .._traverser import Mask, Tree
from .data import PlannedGroup
from .parts import by_kind, split_further
from .pieces import Pieces

# Where half-precision weights are rounded at random by default, and where the config has to choose.


HALVES = (torch.float16, torch.bfloat16)
_REMEDIES = re.compile(r"kahan|stochastic_(round|fp)|master_weight", re.IGNORECASE)  # in the names of options


def has_own_remedy(chain: Iterable[Traits], options: Mapping[str, Any]) -> bool:
    """Return whether a class keeps the updates that half precision would round away."""
    switches = [value for key, value in options.items() if _REMEDIES.search(str(key)) and isinstance(value, bool)]
    return any(switches) if switches else any(traits.rounds_by_itself for traits in chain)


def rounds_by_default(group: Group) -> bool:
    """Return whether a group leaves it to us how its half-precision tensors are rounded."""
    if group.precision is not None:
        return False
    chain = [link.traits for link in group.optimizer.chain]
    return chain[0].is_torch or not has_own_remedy(chain, {**group.optimizer.values, **dict(group.group_options)})


def require_key(optimizer: OptimizerSettings, halves: Mapping[str, torch.dtype], problems: Problems) -> None:
    """Report the half-precision tensors that the default cannot round. `halves` has their dtypes by name."""
    remedy = "Set precision to master, which keeps a float32 value of each, or to false to lose small updates."
    chain = [link.traits for link in optimizer.chain]
    if halves and any(traits.needs_graph for traits in chain):
        text = f"{some(list(halves), 4)} are in half precision, and {optimizer.title} cannot be given float32 copies."
        problems.add("precision", f"is missing. {text} Keep them in float32, or set it to false to lose small updates.")
    elif names := [name for name, dtype in halves.items() if dtype == torch.float16]:
        problems.add("precision", f"is missing, and {some(names, 4)} are float16. {remedy}")
    elif halves and any(traits.reads_weight_changes for traits in chain):
        text = f"{some(list(halves), 4)} are bfloat16, whose random rounding would mislead {optimizer.title}."
        problems.add("precision", f"is missing. {text} {remedy}")


def check_precision(
    planned_groups: Sequence[PlannedGroup], tree: Tree, dtypes: list[torch.dtype], problems: Problems
) -> None:
    for planned_group in planned_groups:
        if planned_group.group.precision != "stochastic":
            continue
        optimizer, indices = planned_group.group.optimizer, planned_group.indices.tolist()
        if any(link.traits.reads_weight_changes for link in optimizer.chain) and any(
            dtypes[r] in HALVES for r in indices
        ):
            text = f"{optimizer.title} learns from how the weights move, and random rounding misleads it. Write master."
            problems.add(planned_group.group.sources["precision"], text)
        if unfit := [tree.stored_names[index] for index in indices if dtypes[index] == torch.float16]:
            text = f"stochastic is for bfloat16, and {some(unfit, 4)} are float16. Write master for those."
            problems.add(planned_group.group.sources["precision"], text)


def notes_on_rounding(planned_groups: Sequence[PlannedGroup], dtypes: list[torch.dtype]) -> Iterator[str]:
    if set(dtypes).isdisjoint(HALVES):
        if any(planned_group.group.precision for planned_group in planned_groups):
            yield (
                "precision does nothing while no weight is bfloat16 or float16. Under autocast, and under FSDP's mixed "
                "precision, the float32 weights are the masters already."
            )
        return
    left = {
        dtypes[index]
        for planned in planned_groups
        if rounds_by_default(planned.group)
        for index in planned.indices.tolist()
    }
    if torch.bfloat16 in left:
        yield "bfloat16 weights are rounded at random, so that small updates are not lost. precision chooses otherwise."
    if torch.float16 in left:
        yield "float16 weights need precision: master. Without the key, the build refuses them, except under DeepSpeed."


# What an optimizer class cannot take.


def check_limits(
    planned_groups: Sequence[PlannedGroup], tree: Tree, sparse: Mask, cuts: dict[int, Pieces], problems: Problems
) -> None:
    for group, its_groups in groupby(planned_groups, attrgetter("group")):
        traits = group.optimizer.chain[-1].traits
        is_choosy = traits.matrices_only or traits.needs_graph or traits.sparse == "only" or tree.sparse_tables
        if is_choosy or group.base("eps") is None:
            for planned_group in its_groups:
                _check_tensors(planned_group, tree, sparse, cuts, problems)
                _check_eps(planned_group, problems)
    for planned_group in [planned_group for planned_group in planned_groups if planned_group.group.update_every]:
        _check_gathering(planned_group, tree, sparse, problems)
    if any(
        group.lr is None or not group.optimizer.takes("lr") for group in {planned.group for planned in planned_groups}
    ):
        _check_rates_are_read(planned_groups, problems)


def _check_gathering(planned_group: PlannedGroup, tree: Tree, sparse: Mask, problems: Problems) -> None:
    optimizer, path = planned_group.group.optimizer, planned_group.group.path_of("update_every")
    if any(link.traits.needs_closure or link.traits.needs_graph for link in optimizer.chain):
        problems.add(
            path, f"{optimizer.title} works out further gradients in its step, so it takes no mean. Remove it."
        )
    if names := [tree.stored_names[index] for index in planned_group.indices.tolist() if sparse[index]]:
        problems.add(path, f"cannot gather the sparse gradients of {some(names, 4)}. Set sparse=False, or remove it.")


def _check_eps(planned_group: PlannedGroup, problems: Problems) -> None:
    group = planned_group.group
    if group.base("eps") is None:
        for factor in planned_group.factors:
            if factor.what == "eps":
                remedy = f"Set eps in its block if it takes one number, or exclude the group {group.name}."
                problems.add(factor.source, f"{group.optimizer.title} has no single eps to multiply. {remedy}")


def _check_tensors(
    planned_group: PlannedGroup, tree: Tree, sparse: Mask, cuts: dict[int, Pieces], problems: Problems
) -> None:
    optimizer = planned_group.group.optimizer.chain[-1]
    traits, name = optimizer.traits, optimizer.cls.__name__

    def refuse(test: Callable[[int], object], text: str, remedy: str) -> None:
        if unfit := [
            f"{tree.stored_names[index]} {tuple(tree.shapes[index])}" for index in planned_group.indices if test(index)
        ]:
            problems.add(planned_group.group.path_of("optimizer"), f"{name} {text}: {some(unfit, 4)}. {remedy}")

    if traits.needs_graph:
        has_master = planned_group.group.precision
        refuse(
            lambda index: index in cuts or (has_master and tree.tensors[index].dtype in HALVES),
            "differentiates the gradient by its own tensors, so it cannot be given copies or pieces of",
            "Remove precision, rows, split and as_matrices.",
        )
    if traits.matrices_only:
        refuse(
            lambda index: (
                len(cuts[index].piece_shapes[0] if index in cuts else tree.shapes[index]) != 2
                or tree.tensors[index].is_complex()
            ),
            "takes real 2-D tensors only, and cannot take",
            "Select with match: {role: hidden}, or add them to exclude. For kernels and experts, set as_matrices.",
        )
    if traits.sparse == "only":
        # A layer that is not torch's may well produce sparse gradients through the functional API.
        refuse(
            lambda index: not sparse[index] and _is_torch_layer(tree.modules[tree.owners[index]]),
            "takes sparse gradients only, and these get dense ones",
            "Give them another optimizer, or build the table with sparse=True.",
        )
    elif traits.is_torch and tree.sparse_tables:
        if not traits.sparse:
            remedy = "Put them in a group with optimizer: SparseAdam and weight_decay: 0, or set sparse=False."
            refuse(sparse.item, "cannot take the sparse gradients of", remedy)
        elif planned_group.base("weight_decay"):
            remedy = "Put them in a group with weight_decay: 0."
            refuse(sparse.item, "cannot add weight decay to the sparse gradients of", remedy)


def _is_torch_layer(module: torch.nn.Module) -> bool:
    package = type(module).__module__
    return package.startswith("torch.nn.modules.") and not package.endswith((".module", ".container"))


def _check_rates_are_read(planned_groups: Sequence[PlannedGroup], problems: Problems) -> None:
    """Report each key that is about the rate, and that acts in none of the torch groups that it reaches."""
    idle: dict[str, str] = {}
    acting: set[str] = set()
    for planned_group in planned_groups:
        group, title = planned_group.group, planned_group.group.optimizer.title
        schedule = group.schedules.get("lr")
        paths = [factor.path for factor in planned_group.factors if factor.what == "lr"]
        paths += [schedule.path] if schedule and not schedule.is_flat else []
        if group.lr is None and not group.optimizer.needs_lr:
            text = f"does nothing for {group.path}, where {title} has no lr. Give it one, or remove this."
            idle |= dict.fromkeys(paths, text)
        elif group.lr is not None and not group.optimizer.takes("lr"):
            option = group.optimizer.chain[-1].traits.ignores_lr_under
            remedy = f" under {option}. Set that to false." if option else ". Remove this, or set it to null."
            text = f"does nothing for {group.path}, as {title} takes no lr{remedy}"
            idle |= dict.fromkeys([*paths, group.sources["lr"]], text)
        else:
            acting.update(paths, [group.sources.get("lr", "")])
    for path in [path for path in idle if path not in acting]:
        # A sweep over classes keeps the top-level lr, which only some of them take.
        (problems.warn if path == "lr" else problems.add)(path, idle[path])


# Which tensors suit torch's fused kernels, so that the others get a torch group of their own.

PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_FLOATS = (*HALVES, torch.float32, torch.float64)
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
    if tensor.dtype not in _FLOATS or (tensor.dtype in HALVES and tensor.is_cpu and not traits.fuses_halves_on_cpu):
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
