"""Counts what one AdamW step on GPT-2's tensors asks of a GPU: calls that launch a kernel, and bytes. See `speed.py`.

Without a GPU, the eager steps run on the tests' stand-in for CUDA, and the compiled ones through Inductor on the CPU.
"""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from half_precision import SET_UPS, optimi_step
from timing import Work
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paramgroups import OptimizerFactory

_BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768,), (768,), (768, 3072), (3072,), (3072, 768)]
SHAPES = [(50257, 768), (1024, 768), *[*_BLOCK, (768,)] * 12, (768,), (768,)]
_COMPILER = "paramgroups._views.halves.has_compiler"


def _ours(**settings: Any) -> Callable[[nn.Module], Work]:
    return lambda model: OptimizerFactory(optimizer="AdamW", lr=1e-3, **settings)(model)[0].step


# With the most launches that each should take.
EAGER: dict[str, tuple[Callable[[nn.Module], Work], int | None]] = {
    "float32 by hand": (SET_UPS["float32 by hand"][0], None),
    "optimi, with Kahan sums and foreach": (functools.partial(optimi_step, foreach=True), None),
    "master": (_ours(precision="master"), 2 * len(SHAPES)),
    "master, clipped": (_ours(precision="master", max_grad_norm=1.0), 2 * len(SHAPES)),
    "stochastic": (_ours(), 2 * len(SHAPES)),
    "stochastic, clipped": (_ours(max_grad_norm=1.0), 2 * len(SHAPES)),
    "float32, each tensor clipped": (_ours(max_grad_norm={"each": 1.0}), 2 * len(SHAPES)),
}
# With the most bytes.
COMPILED = {"torchao, rounding at random": None, "master": 26, "stochastic": 14}


class Counter(TorchDispatchMode):
    """A multi-tensor call counts as one launch."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name, schema = op(*args, **(kwargs or {})), op.overloadpacket.__name__, op._schema
        is_view = any(own.alias_info and not own.alias_info.is_write for own in schema.returns)
        if is_view or name.startswith(("empty", "new_empty")) or not _bytes_of([args, result]):
            return result
        self.launches += 1
        given = {**{own.name: value for own, value in zip(schema.arguments, args)}, **(kwargs or {})}
        written = {own.name for own in schema.arguments if own.alias_info and own.alias_info.is_write} - {"grads"}
        unread = written if "copy_" in name else {"out"}
        self.bytes += _bytes_of([value for key, value in given.items() if key not in unread])
        self.bytes += _bytes_of([given.get(key) for key in written] if written else result)
        return result


def _bytes_of(values: Any) -> int:
    return sum(own.nbytes for own in tree_leaves(values) if isinstance(own, Tensor) and own.is_cuda)


def _with_gradients(name: str, shapes: list[tuple[int, ...]], device: str) -> nn.Module:
    dtype = torch.float32 if name.startswith("float32") else torch.bfloat16
    model = nn.ParameterList(torch.ones(shape, dtype=dtype).to(device) for shape in shapes)
    for param in model:
        param.grad = torch.ones_like(param)
    return model


def _eagerly(name: str) -> tuple[int, float]:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    _started(importlib.import_module("gpu").start)
    step = EAGER[name][0](model := _with_gradients(name, SHAPES, "cuda"))
    with mock.patch(_COMPILER, return_value=False):
        step()
        with Counter() as counter:
            step()
    return counter.launches, counter.bytes / sum(map(Tensor.numel, model.parameters()))


@functools.cache
def _started(start: Work) -> None:
    start()


def _compiled(name: str, device: str) -> tuple[int, float]:
    """Return Inductor's own counts of the kernels for one tensor, and of the bytes for each weight."""
    from torch._inductor import metrics

    from paramgroups._views.one_kernel import KERNELS, TRIAL_SIZE

    torch.compiler.config.force_disable_caches = True
    torch._logging.set_logs(inductor_metrics=True)
    step = SET_UPS[name][0](_with_gradients(name, [(TRIAL_SIZE,)], device))
    with mock.patch(_COMPILER, return_value=True):
        step()
        step()
    if not all(KERNELS.values()):
        raise RuntimeError("The compiled kernel has failed its trial.")
    return metrics.generated_kernel_count, metrics.num_bytes_accessed / TRIAL_SIZE


def launches(device: str) -> None:
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as pool:
        for name, (_, at_most) in EAGER.items():
            count, size = pool.apply(_eagerly, (name,))
            verdict = f"{at_most} {'met' if count <= at_most else 'MISSED'}" if at_most else ""
            print(f"| launches and bytes a weight, {name} | | {count}; {size:.0f} | | | {verdict} |", flush=True)
    for name, most_bytes in COMPILED.items():
        with context.Pool(1) as pool:
            count, size = pool.apply(_compiled, (name, device))
        verdict = f"{most_bytes} {'met' if round(size) <= most_bytes else 'MISSED'}" if most_bytes else ""
        print(f"| kernels a tensor and bytes a weight, compiled, {name} | | {count}; {size:.0f} | | | {verdict} |")
