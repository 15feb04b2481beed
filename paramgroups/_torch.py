"""All that we use of torch's private names. `tests/test_torch.py` pins each of them."""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, CyclicLR, LRScheduler, OneCycleLR, SequentialLR
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ._helpers import by_class

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor
    from torch.nn.utils.prune import BasePruningMethod

# The dicts of torch's optimizers. Each class may put anything into them.

TorchGroup = dict[str, Any]  # an item of `param_groups`
TensorState = dict[Any, Any]  # such as {"step": ..., "exp_avg": ...}
State = dict[Any, Any]  # a `TensorState` for each tensor, and whatever else a class keeps there
StateDict = dict[str, Any]

# Modules

# Keys of a module's `__dict__`, for the one loop that is too hot to call the functions below.
PARAMETERS, CHILDREN, PRE_HOOKS = "_parameters", "_modules", "_forward_pre_hooks"
# For each of torch's wrappers, the child that is the wrapped module.
WRAPPED = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return a module's own parameters, also entries that are None and each name of a tensor that is listed twice."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


@functools.cache
def module_machinery() -> frozenset[str]:
    """Return the keys of a module's `__dict__` that hold its hooks, and the function that `compile` has made."""
    return frozenset({name for name in vars(nn.Module()) if "hook" in name} | {"_compiled_call_impl"})


def pruned_name(hook: BasePruningMethod) -> str:
    return str(hook._tensor_name)


def scripted_class(module: nn.Module) -> type | None:
    """Return the class that a scripted module was made from, or None."""
    return getattr(getattr(module, "_concrete_type", None), "py_class", None)


def fsdp1_shows_parameters(wrapper: nn.Module) -> bool:
    return bool(wrapper._use_orig_params)


def fsdp1_parameters(wrapper: Any) -> Iterator[tuple[Tensor, torch.Size, Any]]:
    """Yield each tensor of one FSDP1 wrapper, with its real shape and the process group over which it is spread."""
    if (handle := wrapper._handle) is not None:
        group = handle.process_group if handle.uses_sharded_strategy else None
        for tensor, shape in zip(handle.flat_param._params, handle.flat_param._shapes):
            yield tensor, shape, group


# Optimizers

# Unlike `torch.compiler.disable`, it does not import the compiler when the decorated function is defined.
never_compiled = torch._disable_dynamo
# The compiler passes over the function itself, and still compiles those that it calls.
not_traced = torch._disable_dynamo(recursive=False)

CONVOLUTION = torch.nn.modules.conv._ConvNd
HOOKS = {
    f"{what}_{when}": f"_optimizer_{what}_{when}_hooks"
    for what in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
}


def hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    """Return an optimizer's hooks of one kind, which is a key of `HOOKS`."""
    return list(vars(optimizer).get(HOOKS[kind], {}).values())


def enable_hooks(optimizer: Optimizer) -> None:
    """Run the part of `Optimizer.__init__` that makes hooks work. Classes that wrap another optimizer skip it."""
    for name in HOOKS.values():
        vars(optimizer).setdefault(name, OrderedDict())
    optimizer._patch_step_function()


@contextmanager
def without_hooks(optimizer: Optimizer) -> Iterator[None]:
    kept = {name: vars(optimizer)[name] for name in HOOKS.values()}
    vars(optimizer).update({name: OrderedDict() for name in kept})
    try:
        yield
    finally:
        vars(optimizer).update(kept)


def unhooked_step(cls: type) -> Callable[..., Any]:
    """Return a class's step without torch's wrapper that runs the hooks, which would then run twice."""
    step: Any = cls.step  # type: ignore[attr-defined]
    found: Callable[..., Any] = step.__wrapped__ if getattr(step, "hooked", False) else step
    return found


def has_torch_scheduler(optimizer: Optimizer) -> bool:
    """Return whether one of torch's schedulers has been constructed on it. Ours leaves no such mark."""
    return hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")


class SequenceMember(LRScheduler):
    """The two calls by which SequentialLR starts a scheduler: the first at once, and a later one at its milestone."""

    def _take_turn(self, step: int) -> None:
        raise NotImplementedError

    def _initial_step(self) -> None:
        self._take_turn(self.last_epoch + 1)

    def _update_lr(self, epoch: int | None = None) -> None:
        self._take_turn(self.last_epoch + 1 if epoch is None else epoch)


def scheduler_arguments(scheduler: LRScheduler, group: dict[str, Any], index: int) -> dict[str, Any]:
    """Return, for one group, the arguments that one of torch's schedulers does not keep under their own names."""
    if isinstance(scheduler, SequentialLR):
        return {"schedulers": scheduler._schedulers, "milestones": scheduler._milestones}
    if isinstance(scheduler, ChainedScheduler):
        return {"schedulers": scheduler._schedulers}
    if isinstance(scheduler, CyclicLR):
        up = round(scheduler.total_size * scheduler.step_ratio)
        down, custom = round(scheduler.total_size) - up, scheduler._scale_fn_custom
        scaling = {"scale_fn": custom, "scale_mode": scheduler.scale_mode if custom else "cycle"}
        return {"step_size_up": up, "step_size_down": None if down == up else down, **scaling}
    if not isinstance(scheduler, OneCycleLR):
        return {}
    return {
        "pct_start": (scheduler._schedule_phases[0]["end_step"] + 1) / scheduler.total_steps,
        "three_phase": len(scheduler._schedule_phases) == 3,
        "anneal_strategy": scheduler._anneal_func_type,
        "div_factor": group["max_lr"] / group["initial_lr"],
        "final_div_factor": group["initial_lr"] / group["min_lr"],
        **{key: group[key] for key in ("max_lr", "base_momentum", "max_momentum") if key in group},
    }


def set_handles_scaling(optimizer: Any, handles: bool) -> None:
    """Tell GradScaler whether the optimizer's step unscales and skips by itself."""
    if getattr(optimizer, "_step_supports_amp_scaling", False) != handles:
        optimizer._step_supports_amp_scaling = handles


def silence_capturable_warning(optimizer: Optimizer) -> None:
    """Keep torch from warning of a `capturable` group that steps outside a CUDA graph."""
    optimizer._warned_capturable_if_run_uncaptured = True


def point_lbfgs_at_its_group(optimizer: Any) -> None:
    """Update the reference that LBFGS keeps to the list of its tensors."""
    optimizer._params, optimizer._numel_cache = optimizer.param_groups[0]["params"], None


def check_graph_capture(optimizer: Optimizer) -> None:
    """Raise if a CUDA graph is being captured and a group is not `capturable`."""
    newer = getattr(optimizer, "_accelerator_graph_capture_health_check", None)
    (newer or optimizer._cuda_graph_capture_health_check)()


def summed_over(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Return the sum over the processes. An offloaded tensor travels by the accelerator, where only that can send."""
    devices = (group or torch.distributed.group.WORLD)._device_types  # type: ignore[union-attr]
    can_send = not devices or any(device.type == tensor.device.type for device in devices)
    sent = tensor if can_send else tensor.to(devices[0].type)
    torch.distributed.all_reduce(sent, group=group)
    return sent.to(tensor.device)


def broadcast_parameters(zero: Any) -> None:
    """Send the tensors that this process has updated to the others, as ZeroRedundancyOptimizer's step does."""
    zero._sync_params()


def walk_as_dict(cls: type) -> None:
    """Have torch's `tree_map`, with which people move state dicts, look into a subclass of dict."""
    _pytree.register_pytree_node(
        cls, lambda mapping: (list(mapping.values()), list(mapping)), lambda values, keys: cls(zip(keys, values))
    )


# Tensors

foreach_add_, foreach_mul_, foreach_norm = torch._foreach_add_, torch._foreach_mul_, torch._foreach_norm
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_
# The dict of a tensor's `register_post_accumulate_grad_hook`, or None.
gradient_hooks = operator.attrgetter("_post_accumulate_grad_hooks")


# Until then, `fully_shard` calls such a hook while an offloaded gradient is still on its way to the host.
HOOKS_COME_EARLY = torch.__version__ < "2.13"


def incoming_gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """Return the functions from its `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return _is_dtensor_class(type(value))


@by_class
def _is_dtensor_class(cls: type) -> bool:
    # By name, because the class is slow to import.
    return any(base.__name__ == "DTensor" and base.__module__.startswith("torch.") for base in cls.__mro__)


def local_shard(tensor: Any) -> Tensor:
    """Return what `to_local` gives, without its cost under autograd."""
    shard: Tensor = tensor._local_tensor
    return shard


def is_fake(tensor: Tensor) -> bool:
    """Return whether it is made under FakeTensorMode, and so has no values."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def shares_storage(tensor: Tensor) -> bool:
    """Return whether another tensor uses the same memory."""
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # the tensor and `storage` are the two


def any_requires_grad(tensors: list[Tensor]) -> bool:
    return torch._C._any_requires_grad(tensors)


def is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


@functools.cache
def before_clipping(check: Callable[[list[Tensor], Any], None]) -> None:
    """Have torch's functions that clip gradients call `check` first, with the parameters and the limit."""

    def checked(clip: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clip)
        def checked_clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            check(parameters, args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value")))
            return clip(parameters, *args, **kwargs)

        return checked_clip

    # `clip_grad_norm_` looks the first one up at each call, however it was imported itself.
    utils: Any = nn.utils
    utils.clip_grad._clip_grads_with_norm_ = checked(utils.clip_grad._clip_grads_with_norm_)
    utils.clip_grads_with_norm_ = checked(utils.clip_grads_with_norm_)
    utils.clip_grad_value_ = checked(utils.clip_grad_value_)


def write_count(tensor: Tensor) -> int:
    """Return a number that rises with each change in place. Reading it does not wait for the device."""
    return tensor._version


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and the values as they are, without coalescing."""
    return tensor._indices(), tensor._values()


class WithoutCollectives(TorchDispatchMode):
    """Makes a call that would wait for other processes raise instead."""

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise RuntimeError(f"{op} needs the other processes.")
        return op(*args, **(kwargs or {}))


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Leave inference mode, and modes such as FakeTensorMode, for a trial whose outcome is kept."""
    with _disable_current_modes(), torch.inference_mode(False), torch.device("cpu"):
        yield


# Fused kernels


def fused_kernel(name: str) -> Callable[..., None]:
    """Return torch's fused kernel for adam, adamw or sgd."""
    kernel: Callable[..., None] = getattr(torch, f"_fused_{name}_")
    return kernel


def layout_test(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a fast test of whether other tensors have the types, dtypes, devices, shapes and strides of these.

    It keeps none of them alive. They must be strided, and not of a subclass other than Parameter.
    It also fails if it is given one object twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    test: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return test


@functools.cache
def has_layout_test() -> bool:
    """Return whether `layout_test` sees every difference on this version of torch, by trying it once."""
    with on_real_tensors():
        tensor = torch.zeros(2, 3, dtype=torch.float32)
        others = [tensor.t().contiguous().t(), tensor[:1], tensor.view(6), tensor.double(), tensor.to("meta")]
        others += [tensor.to_sparse(), nn.Parameter(tensor, requires_grad=False)]
        try:
            is_like = layout_test([tensor])
            return is_like(tensor.clone()) and not any(map(is_like, [*others, None, 1.0]))
        except Exception:  # the private class is gone, or takes other arguments
            return False


def is_view(operator: Any) -> bool:
    """Return whether an operator's result shares its memory with the first argument."""
    return any(result.alias_info is not None for result in operator._schema.returns[:1])


def written_by(operator: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that an operator writes to."""
    if not operator._schema.is_mutable:
        return []
    given = {**{argument.name: value for argument, value in zip(operator._schema.arguments, args)}, **kwargs}
    written = [
        argument.name for argument in operator._schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in([given.get(name) for name in written])


def map_operands(function: Callable[[Tensor], Tensor], operands: object) -> Any:
    return _pytree.tree_map_only(Tensor, function, operands)


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results."""
    if isinstance(value, (list, tuple, dict)):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return [value] if isinstance(value, Tensor) else []
