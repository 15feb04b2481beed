"""What AdamW costs in bfloat16, in bytes and in time, and what loss it reaches. These are parts of `speed.py`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import Work, compare, report, seconds
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from paramgroups import OptimizerFactory

MATRICES, WIDTH = 64, 1024
_EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def masters_by_hand(model: nn.Module) -> Work:
    params = list(model.parameters())
    masters = [param.detach().float() for param in params]
    optimizer = torch.optim.AdamW(masters, fused=True)

    def step() -> None:
        for master, param in zip(masters, params):
            assert param.grad is not None
            master.grad = param.grad.float()
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_copy_([param.detach() for param in params], masters)

    return step


def optimi_step(model: nn.Module, **options: Any) -> Any:
    import optimi

    return optimi.AdamW(model.parameters(), lr=1e-3, kahan_sum=True, **options).step


def _torchao(model: nn.Module) -> Any:
    from torchao.optim import _AdamW

    return _AdamW(model.parameters(), bf16_stochastic_round=True).step


def _ours(model: nn.Module, **settings: Any) -> Any:
    return OptimizerFactory(optimizer="AdamW", lr=1e-3, **settings)(model)[0].step


# For each set-up, what makes its step, and the most bytes that it should take.
SET_UPS: dict[str, tuple[Callable[[nn.Module], Work], float | None]] = {
    "float32 by hand": (lambda model: torch.optim.AdamW(model.parameters(), fused=True).step, None),
    "plain bfloat16 by hand": (lambda model: torch.optim.AdamW(model.parameters()).step, None),
    "master weights by hand": (masters_by_hand, None),
    "optimi, with Kahan sums": (optimi_step, None),
    "torchao, rounding at random": (_torchao, None),
    "master": (functools.partial(_ours, precision="master"), 15),
    "stochastic": (_ours, 8.8),
    "stochastic, clipped, with a table of a third of the weights": (functools.partial(_ours, max_grad_norm=1.0), 8.8),
    "stochastic with in_backward": (functools.partial(_ours, in_backward=True), 7),
}


def _model(name: str, device: str, count: int = MATRICES, width: int = WIDTH) -> nn.Module:
    dtype = torch.float32 if name.startswith("float32") else torch.bfloat16
    in_table = count // 3 if "table" in name else 0
    outputs = [width] * (count - in_table) + [width * in_table] * bool(in_table)
    return nn.Sequential(*(nn.Linear(width, size, bias=False, dtype=dtype, device=device) for size in outputs))


def _backward(model: Any) -> None:
    model.zero_grad()
    # Each layer reads the input, so that no gradient vanishes. Tiny numbers would slow the CPU down.
    inputs = torch.randn_like(model[0].weight[:8])
    torch.stack([layer(inputs).sum() for layer in model]).sum().backward()


def _peak_bytes(name: str, device: str) -> float:
    """In a fresh process, return the peak over three whole steps, for each parameter."""

    def resident(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    def train(count: int) -> None:
        step = SET_UPS[name][0](model := _model(name, device, count))
        for _ in range(3):
            _backward(model)
            step()

    torch.set_num_threads(1)
    train(1)  # loads and compiles all code
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident("VmRSS")
        train(MATRICES)
        return (resident("VmHWM") - before) / (MATRICES * WIDTH**2)
    torch.cuda.reset_peak_memory_stats()
    train(MATRICES)
    return torch.cuda.max_memory_allocated() / (MATRICES * WIDTH**2)


def half_bytes(device: str) -> None:
    frees_at_once = mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536")  # or freed tensors would count
    for name, (_, at_most) in SET_UPS.items():
        with frees_at_once, multiprocessing.get_context("spawn").Pool(1) as pool:
            size = pool.apply(_peak_bytes, (name, device))
        verdict = f"{at_most} {'met' if size <= at_most else 'MISSED'}" if at_most else ""
        print(f"| peak bytes a parameter, {name} | | {size:.1f} | | | {verdict} |", flush=True)


@functools.cache
def _set_up(name: str, device: str) -> tuple[nn.Module, Work]:
    torch.set_num_threads(1)
    return (model := _model(name, device)), SET_UPS[name][0](model)


def _time_of_a_step(name: str, device: str) -> float:
    model, step = _set_up(name, device)
    _backward(model)
    return seconds(step)


def _in_processes_of_their_own(ours: str, theirs: str, device: str) -> tuple[float, float, float]:
    """On the CPU, the time of a step depends on what else has used the heap."""
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as first, context.Pool(1) as second:
        sides = (first, ours), (second, theirs)
        rounds = [[pool.apply(_time_of_a_step, (name, device)) for pool, name in sides] for _ in range(13)][2:]
    mine, other = zip(*rounds)
    return statistics.median(a / b for a, b in rounds), statistics.median(mine), statistics.median(other)


def half_step(device: str) -> None:
    on_cpu = device == "cpu"
    against_hand = [("master", "master weights by hand"), ("stochastic", "plain bfloat16 by hand")]
    for ours, theirs, at_most in (
        *((*pair, 1.5 if on_cpu else None) for pair in against_hand),
        ("master", "float32 by hand", None if on_cpu else 1.1),
        ("stochastic", "float32 by hand", None if on_cpu else 0.7),
        ("master", "optimi, with Kahan sums", None if on_cpu else 1),
        ("stochastic", "torchao, rounding at random", 1),
    ):
        report(f"AdamW step, {ours}", theirs, _in_processes_of_their_own(ours, theirs, device), at_most)
    for ours, theirs in against_hand if on_cpu else ():
        with mock.patch.dict(os.environ, MALLOC_TRIM_THRESHOLD_=str(2**33), MALLOC_MMAP_THRESHOLD_=str(2**25)):
            measured = _in_processes_of_their_own(ours, theirs, device)
        report(f"AdamW step, {ours}, where malloc never returns memory", theirs, measured, 1.5)

    small = [_model("", device, 1000, 16) for _ in range(2)]
    for model in small:
        _backward(model)
    measured = compare(_ours(small[0]), torch.optim.AdamW(small[1].parameters()).step, 11)
    report("AdamW step, stochastic, 1,000 tensors of 16 by 16", "plain bfloat16 by hand", measured, None)

    def whole_step(count: int) -> Work:
        step = SET_UPS["stochastic with in_backward"][0](model := _model("", device, count, 32))
        return lambda: (_backward(model), step())  # type: ignore[func-returns-value]

    measured = compare(whole_step(2000), whole_step(200), 7)
    report("backward and step, stochastic with in_backward, 2,000 tensors", "200 tensors", measured, None)


class _ProductsInFloat32(TorchDispatchMode):
    """Gives what the bfloat16 kernels do, which add up in float32. On most CPUs they take 15 times as long."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func.overloadpacket.__name__ in ("mm", "addmm", "bmm")
        if is_product and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return func(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def _loss_after(make: Callable[[], nn.Module], data: Any, precision: str | bool | None, lr: float) -> float:
    from text import loss_of

    torch.manual_seed(0)
    batches, held_out = data
    model = make().eval().to(torch.float32 if precision is None else torch.bfloat16)  # `eval` turns dropout off
    factory = OptimizerFactory(
        optimizer="AdamW", lr=lr, weight_decay=0.1, schedule="cosine", precision=precision, optional_tags=True
    )
    optimizer, scheduler = factory(model.to(held_out.device), total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        with _ProductsInFloat32():
            loss_of(model, batch).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return float(torch.stack([loss_of(model.float(), batch) for batch in held_out]).mean())


def half_loss(device: str) -> None:
    """The loss on held-out text, of the last weights in float32."""
    sys.path.insert(0, str(_EXAMPLES))
    from models import TinyLM
    from text import load_tokens, windows
    from transformers import AutoModelForCausalLM

    def batches(tokens: Tensor, count: int, size: int) -> Tensor:
        return windows(tokens, count * size, 64, seed=0).view(count, size, -1).to(device)

    hub = "distilbert/distilgpt2"
    for title, make, tokenizer, steps, size, lr in (
        ("the example's model", TinyLM, None, 600, 16, 2e-4),
        ("distilgpt2", functools.partial(AutoModelForCausalLM.from_pretrained, hub), hub, 60, 2, 5e-5),
    ):
        train, held_out = load_tokens(tokenizer)
        data = batches(train, steps, size), batches(held_out, 16, size)
        exact = _loss_after(make, data, None, lr)
        for precision, at_most in ((False, None), ("master", 1.01), ("stochastic", 1.01)):
            loss = _loss_after(make, data, precision, lr)
            verdict = f"{at_most} {'met' if loss / exact <= at_most else 'MISSED'}" if at_most else ""
            work = f"loss of {title} after {steps} steps at {lr:g}, {precision or 'plain bfloat16'}"
            print(f"| {work} | float32 | {loss:.4f} | {exact:.4f} | {loss / exact:.3f} | {verdict} |", flush=True)
