"""Measures paramgroups against the code that it replaces, side by side in one run, and prints a Markdown table.

scripts/benchmark [--device cuda] [--only step,recipe,...]
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import platform
import re
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any
from unittest import mock

import peers
import torch
from subjects import AnnotatedBlock, Block, Transformer, gpt2, small_tensors, with_gradients
from timing import compare, report

from paramgroups import OptimizerFactory, load_state, save_state

NO_DECAY = {"no_decay": {"match": {"role": "no_decay"}, "weight_decay_mult": 0}}
ADAMW = OptimizerFactory(optimizer="AdamW", lr=1e-3, weight_decay=0.05, rules=NO_DECAY)
ANNOTATED = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"attention": {"lr": 1e-4}})


def recipe_factory(rate: float, **more: Any) -> OptimizerFactory:
    rules = {"depth": {"layer_decay": rate}, **NO_DECAY}
    return OptimizerFactory(optimizer="AdamW", lr=1e-3, weight_decay=0.05, rules=rules, **more)


GLOBS = recipe_factory(0.9999, groups={"attention": {"match": "*.attn", "lr": 1e-4}, "stem": {"match": "embed"}})


def subjects(device: str) -> Any:
    yield "GPT-2", gpt2(device), 11
    yield "2,000 small tensors", with_gradients(small_tensors(2000, device)), 201


def by_hand(optimizer: Any, cls: type[Any], **options: Any) -> Any:
    """The same groups of that class, in an optimizer of torch's own."""
    groups = [group for group in optimizer.param_groups if group["optimizer"] == cls.__name__]
    plain = cls([{key: group[key] for key in ("params", "lr", "weight_decay")} for group in groups], **options)
    # The very same state, because where it happens to lie in memory moves the time of a step by 4%.
    plain.state = optimizer.state
    return plain


def step(device: str) -> None:
    for name, model, rounds in subjects(device):
        ours, _ = ADAMW(model)
        default = torch.optim.AdamW(model.parameters())
        report(f"AdamW step, {name}", "torch's default AdamW", compare(ours.step, default.step, rounds), 1 / 3)
        fused = by_hand(ours, torch.optim.AdamW, fused=True)
        report(
            f"AdamW step, {name}", "the same groups by hand, fused", compare(ours.step, fused.step, 3 * rounds), 1.03
        )


def recipe(device: str) -> None:
    for name, model, rounds in subjects(device):
        ours, _ = recipe_factory(0.99, max_grad_norm=1.0)(model)
        grads = [parameter.grad for parameter in model.parameters()]
        # Grown before each step, so that every step really has to clip.
        grow = functools.partial(torch._foreach_mul_, grads, 2.0)
        for peer, make in (("MMEngine", peers.mmengine_step), ("timm", peers.timm_step)):
            measured = compare(ours.step, make(model, 0.99), rounds, before=grow)
            report(f"step with layer decay, no-decay and clipping, {name}", peer, measured, 1 / 3)


def combined(device: str) -> None:
    model = with_gradients(small_tensors(2000, device))
    # SGD and not Muon, whose long step would hide any overhead.
    hidden = {"match": {"role": "hidden"}, "optimizer": {"type": "SGD", "momentum": 0.9}}
    ours, _ = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"hidden": hidden})(model)
    children = [by_hand(ours, torch.optim.AdamW, fused=True), by_hand(ours, torch.optim.SGD, momentum=0.9, fused=True)]
    measured = compare(ours.step, lambda: [child.step() for child in children], 601)
    report("CombinedOptimizer.step, 2,000 small tensors", "its children by hand", measured, 1.05)


def scheduler(device: str) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False, device=device) for _ in range(30)))
    groups = {f"g{index}": {"match": str(index), "lr": 1e-3 * (index + 1)} for index in range(30)}
    factory = OptimizerFactory(optimizer="AdamW", lr=1, schedule={"type": "cosine", "warmup": 100}, groups=groups)
    optimizer, ours = factory(model, total_steps=2_000_000)
    plain = by_hand(optimizer, torch.optim.AdamW)
    theirs = torch.optim.lr_scheduler.LambdaLR(plain, lambda step: 1 - step / 2_000_000)
    plain.step()
    report("scheduler.step, 30 groups", "LambdaLR", compare(ours.step, theirs.step, 5001), 1)
    late, early = (functools.partial(factory, model, total_steps=2_000_000, start_step=at) for at in (10**6, 0))
    report("building at step 1,000,000", "building at step 0", compare(late, early, 101), 1.1)


def plan(device: str) -> None:
    for count, rounds in ((10_000, 41), (100_000, 11)):
        for what, factory, block, target in (
            ("annotations only", ANNOTATED, AnnotatedBlock, 2),
            ("globs, no-decay and layer decay", GLOBS, Block, 4),
        ):
            model = small_tensors(count, "meta", block)
            listing = functools.partial(lambda model: list(model.named_parameters()), model)
            measured = compare(functools.partial(factory.plan, model), listing, rounds)
            report(f"factory.plan, {what}, {count:,} tensors", "list(model.named_parameters())", measured, target)


def _stepped(model: Transformer) -> Any:
    optimizer, _ = ADAMW(with_gradients(model))
    optimizer.step()
    return optimizer


def _megabytes(size: int, device: str) -> Transformer:
    """AdamW's state for it has about this size."""
    with torch.device(device):
        return Transformer(512, 8 * size // 200, 64)


def files(device: str) -> None:
    for what, model, rounds in (
        ("200 MB", _megabytes(200, device), 15),
        ("10,000 tensors", small_tensors(10_000, device), 5),
    ):
        ours = _stepped(model)
        theirs = by_hand(ours, torch.optim.AdamW, fused=True)
        with tempfile.TemporaryDirectory() as directory:
            _files(what, ours, theirs, Path(directory), rounds)


def _files(what: str, ours: Any, theirs: Any, directory: Path, rounds: int) -> None:
    path = directory / "torch.pt"
    saves = (lambda: save_state(directory, ours)), (lambda: torch.save(theirs.state_dict(), path))

    def clear() -> None:
        for old in directory.iterdir():
            old.unlink()

    if what == "200 MB":
        with mock.patch("os.fsync"):
            report(f"save_state without its flush to disk, {what}", "torch.save", compare(*saves, rounds, clear), 1)
        report(f"save_state with it, {what}", "torch.save, which does not flush", compare(*saves, rounds, clear), None)
    for save in saves:
        save()
    load = functools.partial(load_state, directory, ours)
    if what == "200 MB":
        measured = compare(load, lambda: theirs.load_state_dict(torch.load(path)), rounds)
        report(f"load_state, {what}", "torch.load and load_state_dict", measured, 1)
    else:
        measured = compare(load, functools.partial(theirs.load_state_dict, theirs.state_dict()), rounds)
        report(f"load_state, {what}", "torch's load_state_dict alone", measured, 1 / 3)


def _peak(action: str, size: int, directory: str) -> float:
    """In a fresh process: how far the resident memory rises, over the size of the state."""

    def kilobytes(key: str) -> int:
        return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    optimizer = _stepped(_megabytes(size, "cpu"))
    state = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    function = save_state if action == "save_state" else load_state
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    function(directory, optimizer)
    return (kilobytes("VmHWM") - before) * 1024 / state


def memory(device: str) -> None:
    if platform.system() != "Linux":
        print("| peak memory | needs Linux's /proc | | | | not measured |")
        return
    for size in (200, 2000):
        with tempfile.TemporaryDirectory() as directory:
            for action in ("save_state", "load_state"):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    ratio = pool.apply(_peak, (action, size, directory))
                verdict = "met" if ratio <= 1.1 else "MISSED"
                what = f"peak extra memory of {action}, {size:,} MB"
                print(f"| {what} | the state's size | | | {ratio:.2f} | 1.10 {verdict} |")


def growth(device: str) -> None:
    """Ten times the size against the size itself. Linear growth is a ratio near 10."""

    def row(what: str, make: Any, size: int, unit: str = "tensors") -> None:
        report(f"{what}, {10 * size:,} {unit}", f"{size:,} {unit}", compare(make(10 * size), make(size), 3), None)

    def planning(count: int) -> Any:
        return functools.partial(GLOBS.plan, small_tensors(count, "meta"))

    row("AdamW step", lambda count: _stepped(small_tensors(count, device)).step, 2000)
    row("factory(model)", lambda count: functools.partial(GLOBS, small_tensors(count, device)), 10_000)
    for size in (10_000, 100_000):
        row("factory.plan with globs, no-decay and layer decay", planning, size)
    peaks = []
    for work in (planning(100_000), planning(10_000)):
        tracemalloc.start()
        work()
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    cells = f"{peaks[0]:.0f} MB | {peaks[1]:.1f} MB | {peaks[0] / peaks[1]:.2f}"
    print(f"| its peak memory, 100,000 tensors | 10,000 tensors | {cells} | |")
    with tempfile.TemporaryDirectory() as directory:

        def loading(build: Any, size: int) -> Any:
            optimizer = _stepped(build(size, device))
            save_state(directory, optimizer, step=size)
            return functools.partial(load_state, directory, optimizer, step=size)

        row("load_state", functools.partial(loading, small_tensors), 10_000)
        row("load_state", functools.partial(loading, _megabytes), 200, "MB")


PARTS = {part.__name__: part for part in (step, recipe, combined, scheduler, plan, files, memory, growth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default=",".join(PARTS), help="some of: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - PARTS.keys():
        parser.error(f"--only: unknown {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("--device cuda: this torch sees no GPU.")
    torch.manual_seed(0)
    where = torch.cuda.get_device_name() if args.device.startswith("cuda") else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {args.device} ({where})\n")
    print("| work | against | ours | theirs | ratio | at most |\n|---|---|---|---|---|---|")
    for name in args.only.split(","):
        PARTS[name](args.device)


if __name__ == "__main__":
    main()
