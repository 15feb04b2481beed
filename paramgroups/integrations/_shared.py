"""What the integrations have in common."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._config.values import Amount
from .._engines.fsdp import tree_to_train
from .._errors import config_error
from .._factory import OptimizerFactory, settings_of
from .._freezing import bind
from .._plan import Plan, Takeover, build_pair, build_parts, data_of, log_plan
from .._runtime.backward import has_other_processes, sync_gradient_hooks
from .._runtime.monitor import LoggedMonitor
from .._runtime.runtime import runtime_of
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._schedules.descriptions import sizes_used
from .._torch import StateDict
from .._traverser import Model

if TYPE_CHECKING:
    from lightning import Fabric, Trainer


def build_for_trainer(
    plan: Plan, model: Model, *, unscales: bool = True, swaps_tensors: bool = False, keeps_masters: bool = False
) -> tuple[Optimizer, GroupScheduler]:
    """Do as `plan.build`, for a trainer that does these things of a `Takeover`."""
    data, tree = data_of(plan), tree_to_train(model)
    pair = build_pair(data, tree, bind(data, tree), trainer=Takeover(unscales, swaps_tensors, keeps_masters))
    log_plan(data)
    return pair


def build_several(
    plan: Plan, model: nn.Module, groups: Sequence[str | Sequence[str]] | None
) -> list[tuple[Optimizer, GroupScheduler]]:
    """Build a pair for each item of `groups`. With None, build one for each part, or else for each group."""
    data, tree = data_of(plan), tree_to_train(model)
    indices, trainer = bind(data, tree), Takeover(unscales=True)
    if groups is None:
        return list(build_parts(data, tree, indices, by_part=bool(data.parts), trainer=trainer).values())
    pairs = [build_pair(data, tree, indices, only=only, trainer=trainer) for only in groups]
    log_plan(data)
    return pairs


def send_samples(scheduler: GroupScheduler, send: Callable[[dict[str, float], int], bool]) -> None:
    """Under the key `monitor`, have `send` called with each sample and its step. It returns whether it has a logger."""
    scheduling_of(scheduler).runtime.instance_of(LoggedMonitor).send = send


def send_to_loggers(owner: Trainer | Fabric, sample: dict[str, float], step: int) -> bool:
    """Log through Lightning's Trainer or Fabric."""
    for logger in owner.loggers:
        logger.log_metrics(sample, step=step)
    return bool(owner.loggers)


def decides_clipping(plan: Plan) -> bool:
    """Return whether some group has `max_grad_norm`, if only as `false`."""
    return any("max_grad_norm" in group.sources for group in data_of(plan).groups)


def may_need_epochs(factory: OptimizerFactory) -> bool:
    """Return whether the config counts epochs, or has a scheduler that may be written in them."""
    settings = settings_of(factory)
    durations = [settings.total_steps, *(value for group in settings.groups.values() for value in group.durations)]
    schedules = [schedule for group in settings.groups.values() for schedule in group.schedules.values()]
    return any(isinstance(value, Amount) and value.unit == "epoch" for value in durations) or any(
        schedule.is_scheduler or "steps_per_epoch" in sizes_used(schedule) for schedule in schedules
    )


def ends_by_tokens(factory: OptimizerFactory) -> bool:
    """Return whether the config gives the run's length in tokens. If they are counted, its steps are an estimate."""
    total = settings_of(factory).total_steps
    return isinstance(total, Amount) and total.unit == "token"


def pasted_from_lightning(plan: Plan) -> dict[str, str]:
    """Return the `monitor`, `name`, `unit` and `frequency` beside the scheduler in a block of Lightning's form."""
    schedules = [schedule for group in data_of(plan).groups for schedule in group.schedules.values()]
    pairs = dict.fromkeys(pair for schedule in schedules for pair in schedule.for_lightning)
    if len(monitors := [value for key, value in pairs if key == "monitor"]) > 1:
        raise config_error(
            [("schedule.monitor", f"all groups follow one metric, not {' and '.join(monitors)}. Keep one.")]
        )
    return dict(reversed(pairs))


def deepspeed_config_of(strategy: Any) -> Any:
    """Return the config of Lightning's or Fabric's strategy for DeepSpeed, or None for any other strategy."""
    is_deepspeed = any(base.__name__ == "DeepSpeedStrategy" for base in type(strategy).__mro__)
    return strategy.config if is_deepspeed else None


def follow_swapped_tensors(optimizer: Optimizer, model: Model) -> None:
    """Give the optimizer the tensors that Accelerate has made, by name. Its version 1.15 mixes up those from meta."""
    tree, runtime = tree_to_train(model), runtime_of(optimizer)
    assert runtime
    by_name = dict(zip(tree.stored_names, tree.tensors))
    for live in runtime.table.sync_groups(optimizer.param_groups):
        if not live.added:
            live.group["params"][:] = map(by_name.get, live.names, live.group["params"])
    sync_gradient_hooks(optimizer)


def refuse_under_in_backward(plan: Plan, settings: Mapping[str, Any]) -> None:
    """Raise for each of a trainer's settings that is on, and that needs the gradients to outlast `backward`."""
    if data_of(plan).settings.in_backward and any(settings.values()):
        text = "updates each tensor during backward, which is too early for {}. Turn one of the two off."
        raise config_error([("in_backward", text.format(name)) for name, is_on in settings.items() if is_on])


# Checks that a trainer's library has the private names that our integration works with.


def require_names(package: str, owner: object, names: Iterable[str]) -> None:
    """Raise if the library has dropped a name that we read or override. An override would just never be called."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        found = importlib.import_module(package).__version__
        raise ImportError(
            f"paramgroups relies on {', '.join(missing)} of {package}, which version {found} lacks. "
            f"Upgrade paramgroups, or install an earlier {package}."
        )


# Gives a scheduler the tokens of each update, where a trainer calls its `step` without arguments.


class TokenCounter:
    """Sums the tokens over the batches since the scheduler's last step, and over all processes."""

    def __init__(self, scheduler: GroupScheduler, device: torch.device) -> None:
        if not scheduling_of(scheduler).schedules.sizes.tokens_per_step:
            text = "no duration counts tokens. Write total_steps in tokens, and tokens_per_step as an estimate."
            raise config_error([("count_tokens", text)])
        self._device = device
        self._tokens: int | Tensor = 0
        scheduling_of(scheduler).count_tokens = self._take

    def add(self, tokens: int | Tensor) -> None:
        self._tokens = self._tokens + tokens

    def _take(self) -> int:
        tokens, self._tokens = self._tokens, 0
        if has_other_processes():
            tokens = torch.as_tensor(tokens, dtype=torch.int64, device=self._device)
            torch.distributed.all_reduce(tokens)
        return int(tokens)


# A mapping of models under a trainer that prepares one module at a time.


def prepare_each(
    model: Model, prepare_module: Callable[[nn.Module], Any], device: torch.device, processes: int
) -> tuple[Any, list[Tensor]]:
    """Return the model in its own shape with each module prepared, and the bare tensors that it has.

    No trainer prepares a bare tensor. So we move those, and keep them equal on all processes.
    """
    prepared: dict[int, Any] = {}

    def visit(item: Any) -> object:
        if isinstance(item, Mapping):
            return {key: visit(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return [visit(inner) for inner in item]
        if item is not None and id(item) not in prepared:
            is_bare = isinstance(item, Tensor)
            prepared[id(item)] = _replicated(item, device, processes) if is_bare else prepare_module(item)
        return prepared.get(id(item))

    return visit(model), [item for item in prepared.values() if isinstance(item, Tensor)]


def require_one_module(model: Model, engine: str) -> nn.Module:
    if isinstance(model, Mapping):
        text = f"is a mapping, and {engine} takes one module. Put them into an nn.Module whose forward calls them."
        raise config_error([("model", text)])
    return model


def _replicated(tensor: Tensor, device: torch.device, processes: int) -> Tensor:
    def average(grad: Tensor) -> Tensor:
        dist.all_reduce(mean := grad.contiguous() / processes)
        return mean

    tensor.data = tensor.data.to(device)
    if processes > 1:
        dist.broadcast(tensor.data, 0)
        if tensor.requires_grad:
            tensor.register_hook(average)
    return tensor


class BareTensors:
    """Lets a trainer's checkpoint hold them."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def state_dict(self) -> StateDict:
        return {"tensors": [tensor.detach() for tensor in self._tensors]}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for tensor, saved in zip(self._tensors, state_dict["tensors"], strict=True):
            tensor.copy_(saved)
