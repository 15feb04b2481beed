"""Measures paramgroups against the code that it replaces, side by side in one run, and prints a Markdown table.

scripts/benchmark [--device cuda] [--threads 2] [--only step,recipe,...]
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import pickle
import platform
import re
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any
from unittest import mock

import peers
import torch
from half_precision import half_bytes, half_loss, half_step
from launches import launches
from pieces import rows, split
from spikes import spike_loss, spike_step
from subjects import (
    AnnotatedBlock,
    Block,
    NewGradients,
    Transformer,
    gpt2,
    lora,
    small_tensors,
    vit_large,
    with_gradients,
)
from timing import compare, report

from paramgroups import OptimizerFactory, load_state, save_state

NO_DECAY = {"no_decay": {"match": {"role": "no_decay"}, "weight_decay_mult": 0}}
ADAMW = OptimizerFactory(optimizer="AdamW", lr=1e-3, weight_decay=0.05, rules=NO_DECAY)
ANNOTATED = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"attention": {"lr": 1e-4}})


def recipe_factory(rate: float, layers: Any = None, **more: Any) -> OptimizerFactory:
    rules = {"depth": {"layer_decay": rate, "layers": layers or {"blocks": "blocks.*", "after": "norm"}}, **NO_DECAY}
    return OptimizerFactory(optimizer="AdamW", lr=1e-3, weight_decay=0.05, rules=rules, **more)


LORA = recipe_factory(0.9, "layers.*")
ROLES = OptimizerFactory(
    lr=1e-3,
    groups={role: {"match": {"role": role}, "optional": True} for role in ("head", "hidden")},
    roles={"head": []},
)
GLOBS = recipe_factory(0.9999, groups={"attention": {"match": "*.attn", "lr": 1e-4}, "stem": {"match": "embed"}})


def by_hand(optimizer: Any, cls: type[Any], **options: Any) -> Any:
    """The same groups of that class, in an optimizer of torch's own."""
    groups = [group for group in optimizer.param_groups if group["optimizer"] == cls.__name__]
    plain = cls([{key: group[key] for key in ("params", "lr", "weight_decay")} for group in groups], **options)
    # The very same state, because where it happens to lie in memory moves the time of a step by 4%.
    plain.state = optimizer.state
    return plain


def _against_hand(what: str, model: Any, factory: OptimizerFactory, rounds: int, at_most: float | None) -> None:
    ours, _ = factory(model)
    measured = compare(ours.step, by_hand(ours, torch.optim.AdamW, fused=True).step, rounds, NewGradients(model))
    report(f"AdamW step, {what}, {len(ours.param_groups)} groups", "the same groups fused by hand", measured, at_most)


def step(device: str) -> None:
    small = small_tensors(2000, device)
    _against_hand("2,000 small tensors", small, ADAMW, 201, 0.5)
    _against_hand("2,000 small tensors", small, recipe_factory(0.99), 201, 0.5)
    _against_hand("448 LoRA matrices of 256 elements", lora(64, 4, device), LORA, 401, 0.6)
    _against_hand("448 LoRA matrices of 1,024 elements", lora(128, 8, device), LORA, 401, 0.6)
    _against_hand("448 LoRA matrices of a 7B model", lora(4096, 8, device), LORA, 101, None)
    _against_hand("GPT-2", gpt2(device), ADAMW, 41, 1.02)
    ours, _ = ADAMW(small)
    hand = by_hand(ours, torch.optim.AdamW, fused=True)
    measured = compare(ours.step, hand.step, 201, NewGradients(small, idle=0.1))
    report("AdamW step, 2,000 small tensors, a random tenth idle", "the same groups fused by hand", measured, None)
    ours, _ = OptimizerFactory(optimizer={"type": "SGD", "momentum": 0.9}, lr=1e-3, rules=NO_DECAY)(small)
    measured = compare(
        ours.step, by_hand(ours, torch.optim.SGD, momentum=0.9, fused=True).step, 201, NewGradients(small)
    )
    report("SGD step, 2,000 small tensors", "the same groups fused by hand", measured, None)


def others(device: str) -> None:
    """The fastest peers that run without a GPU. The two that compile get fewer tensors, or that would take hours."""
    for name, model, rounds in (("GPT-2", gpt2(device), 11), ("2,000 small tensors", small_tensors(2000, device), 51)):
        measured = compare(
            ADAMW(model)[0].step, torch.optim.AdamW(model.parameters()).step, rounds, NewGradients(model)
        )
        report(f"AdamW step, {name}", "torch's default AdamW", measured, None)
    for name, model, rounds in (("GPT-2", gpt2(device), 11), ("200 small tensors", small_tensors(200, device), 201)):
        ours, _ = ADAMW(model)
        for peer, make in (
            ("torch's AdamW, compiled", peers.compiled_step),
            ("heavyball's AdamW", peers.heavyball_step),
        ):
            theirs, fill = make(ours.param_groups), NewGradients(model)
            for _ in range(3):  # they compile again once there is state
                fill()
                theirs()
            report(f"AdamW step, {name}", peer, compare(ours.step, theirs, rounds, fill), None)


def recipe(device: str) -> None:
    for name, model, rounds in (("GPT-2", gpt2(device), 11), ("2,000 small tensors", small_tensors(2000, device), 101)):
        ours, _ = recipe_factory(0.99, max_grad_norm=1.0)(model)
        for peer, make in (("MMEngine", peers.mmengine_step), ("timm", peers.timm_step)):
            measured = compare(ours.step, make(model, 0.99), rounds, NewGradients(model))
            target = 0.2 if peer == "timm" and name != "GPT-2" else None
            report(f"step with layer decay, no-decay and clipping, {name}", peer, measured, target)


def bandwidth(device: str) -> None:
    """AdamW reads four values for each element and writes three, which is as much as a copy of 3.5 times the model."""
    for name, model, factory in (
        ("LoRA of a 7B model", lora(4096, 8, device), LORA),
        ("ViT-L with layer decay", vit_large(device), recipe_factory(0.75)),
        ("GPT-2", gpt2(device), ADAMW),
    ):
        source = torch.ones(7 * sum(tensor.numel() for tensor in model.parameters()) // 2, device=device)
        copy = functools.partial(torch.empty_like(source).copy_, source)
        measured = compare(factory(model)[0].step, copy, 11, NewGradients(model))
        report(f"AdamW step, {name}", "a copy that moves as many bytes", measured, 1.2 if device != "cpu" else None)


def combined(device: str) -> None:
    model = small_tensors(2000, device)
    # SGD and not Muon, whose long step would hide any overhead.
    hidden = {"match": {"role": "hidden"}, "optimizer": {"type": "SGD", "momentum": 0.9}}
    ours, _ = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"hidden": hidden}, roles={"head": []})(model)
    children = [by_hand(ours, torch.optim.AdamW, fused=True), by_hand(ours, torch.optim.SGD, momentum=0.9, fused=True)]
    measured = compare(ours.step, lambda: [child.step() for child in children], 201, NewGradients(model))
    report("CombinedOptimizer.step, 2,000 small tensors", "its children by hand", measured, 1.05)


def checks(device: str) -> None:
    """What the two checks that are on by default add to a step. Each side is the same optimizer."""
    adapted, probed = lora(64, 4, device), small_tensors(200, device).requires_grad_(False)
    for adapter in [module for module in adapted.modules() if hasattr(module, "A")]:
        adapter.base = torch.nn.Linear(8, 8, device=device).requires_grad_(False)
    probed.probe = torch.nn.Linear(768, 100, device=device)
    few: dict[str, Any] = {
        "20 small tensors": small_tensors(20, device),
        "2,000 small tensors": small_tensors(2000, device),
    }
    for name, model in few.items():
        optimizer, _ = OptimizerFactory(optimizer="AdamW", lr=1e-3, max_grad_norm=1.0)(model)
        unchecked = _with_attributes(optimizer, optimizer.step, options={"on_nonfinite": False})
        measured = compare(_with_attributes(optimizer, optimizer.step), unchecked, 601, NewGradients(model))
        report(f"clipped AdamW step, {name}", "`on_nonfinite: false`", measured, 1.05)
    for name, model in {**few, "448 LoRA matrices beside 448 frozen": adapted, "a head on 200 frozen": probed}.items():
        optimizer, _ = ADAMW(model)
        for tensor in filter(lambda tensor: tensor.requires_grad, model.parameters()):
            tensor.grad = torch.randn_like(tensor)

        def steps(optimizer: Any = optimizer) -> None:
            for _ in range(4):  # in which it glances at the frozen tensors once
                optimizer.step()

        measured = compare(_with_attributes(optimizer, steps), _with_attributes(optimizer, steps, watched=None), 401)
        report(f"4 AdamW steps, {name}", "no look for untrained tensors", measured, 1.03)
        runtime = vars(optimizer)["_paramgroups"]
        measured = compare(functools.partial(runtime.watched.strays, runtime.table), optimizer.step, 21)
        report("the walk over that model, once in 1,024 steps", "one step", measured, None)


def _with_attributes(optimizer: Any, work: Any, **attributes: Any) -> Any:
    """Return `work`, during which the optimizer's runtime has these attributes."""
    own = vars(optimizer._paramgroups)
    usual = {key: own[key] for key in ("options", "watched")}
    return lambda: (own.update(usual, **attributes), work(), own.update(usual))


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
            ("the roles head and hidden", ROLES, Block, 4),
        ):
            model = small_tensors(count, "meta", block)
            listing = functools.partial(lambda model: list(model.named_parameters()), model)
            measured = compare(functools.partial(factory.plan, model), listing, rounds)
            report(f"factory.plan, {what}, {count:,} tensors", "list(model.named_parameters())", measured, target)


def build(device: str) -> None:
    model = small_tensors(10_000, device)
    for what, factory in (("no-decay", ADAMW), ("globs, no-decay and layer decay", GLOBS)):
        groups = [
            {key: group[key] for key in ("params", "lr", "weight_decay")} for group in factory(model)[0].param_groups
        ]

        def parts(factory: OptimizerFactory = factory, groups: list[dict[str, Any]] = groups) -> Any:
            return factory.plan(model), torch.optim.AdamW([dict(group) for group in groups], fused=True)

        measured = compare(functools.partial(factory, model), parts, 21 if len(groups) < 10 else 3)
        report(
            f"factory(model), 10,000 tensors, {what}, {len(groups):,} groups",
            "factory.plan and torch's constructor",
            measured,
            1.5 if factory is GLOBS else None,
        )


def _stepped(model: Transformer, factory: OptimizerFactory = ADAMW) -> Any:
    optimizer, _ = factory(with_gradients(model))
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
            report(f"save_state without its flush to disk, {what}", "torch.save", compare(*saves, rounds, clear), None)
        report(f"save_state with it, {what}", "torch.save, which does not flush", compare(*saves, rounds, clear), None)
    for save in saves:
        save()
    load = functools.partial(load_state, directory, ours)
    if what == "200 MB":
        measured = compare(load, lambda: theirs.load_state_dict(torch.load(path)), rounds)
        report(f"load_state, {what}", "torch.load and load_state_dict", measured, None)
    else:
        measured = compare(load, functools.partial(theirs.load_state_dict, theirs.state_dict()), rounds)
        report(f"load_state, {what}", "torch's load_state_dict alone", measured, 1 / 3)


def _peak(action: str, size: int, directory: str) -> float:
    """In a fresh process: how far the resident memory rises, over the size of the state."""

    def kilobytes(key: str) -> int:
        return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    optimizer = _stepped(
        _megabytes(size, "cpu"), recipe_factory(0.9, max_grad_norm=1e-3) if action == "step" else ADAMW
    )
    state = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    function: Any = {"save_state": save_state, "load_state": load_state}.get(action, lambda *_: optimizer.step())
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
            for action, at_most in (("step", 0.01), ("save_state", 1.1), ("load_state", 1.1)):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    ratio = pool.apply(_peak, (action, size, directory))
                verdict = "met" if ratio <= at_most else "MISSED"
                what = f"peak extra memory of {action}, {size:,} MB"
                print(f"| {what} | the state's size | | | {ratio:.3f} | {at_most:.2f} {verdict} |")


def _parts(count: int) -> Any:
    model = {f"part{index}": torch.nn.Parameter(torch.ones(1)) for index in range(count)}
    return functools.partial(OptimizerFactory(lr=1, groups={name: {} for name in model}).per_group, model)


def _refreshing(steps: int) -> Any:
    model, factory = torch.nn.Linear(2, 2), OptimizerFactory(lr=1, schedule={"type": "StepLR", "step_size": 10})

    def work() -> None:
        optimizer, scheduler = factory(model)
        for _ in range(steps):
            scheduler.step()
            factory.refresh(model, optimizer, scheduler)

    return work


def _saving(steps: int) -> Any:
    optimizer, _ = OptimizerFactory(lr=1)(torch.nn.Linear(2, 2))

    def work() -> None:
        with tempfile.TemporaryDirectory() as directory, mock.patch("os.fsync"):
            for step in range(steps):
                save_state(directory, optimizer, step=step)

    return work


def _adding(count: int) -> Any:
    def work() -> None:
        optimizer, _scheduler = OptimizerFactory(lr=1, schedule="linear")(torch.nn.Linear(2, 2), total_steps=10)
        for _ in range(count):
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})

    return work


def _peak_of(work: Any) -> float:
    """Return the peak of Python's own memory, in MB."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return peak


def growth(device: str) -> None:
    """Ten times the size against the size itself. Linear growth is a ratio near 10."""

    def row(what: str, make: Any, size: int, unit: str = "tensors") -> None:
        report(f"{what}, {10 * size:,} {unit}", f"{size:,} {unit}", compare(make(10 * size), make(size), 3), None)

    def memory_row(what: str, make: Any, size: int) -> None:
        large, small = _peak_of(make(10 * size)), _peak_of(make(size))
        cells = f"{large:.1f} MB | {small:.1f} MB | {large / small:.2f}"
        print(f"| {what}, {10 * size:,} tensors | {size:,} tensors | {cells} | |")

    def planning(count: int) -> Any:
        return functools.partial(GLOBS.plan, small_tensors(count, "meta"))

    row("AdamW step", lambda count: _stepped(small_tensors(count, device)).step, 2000)
    row("factory(model)", lambda count: functools.partial(GLOBS, small_tensors(count, device)), 10_000)
    row("factory.per_group, a group for each tensor", _parts, 100)
    row("add_param_group", _adding, 100, "calls")
    row("a refresh after every step, under StepLR", _refreshing, 100, "steps")
    row("save_state into one directory", _saving, 300, "steps")
    for size in (10_000, 100_000):
        row("factory.plan with globs, no-decay and layer decay", planning, size)
    memory_row("its peak memory", planning, 10_000)
    memory_row("peak memory of pickling the parts", lambda count: functools.partial(pickle.dumps, _parts(count)()), 100)
    with tempfile.TemporaryDirectory() as directory:

        def loading(build: Any, size: int) -> Any:
            optimizer = _stepped(build(size, device))
            save_state(directory, optimizer, step=size)
            return functools.partial(load_state, directory, optimizer, step=size)

        row("load_state", functools.partial(loading, small_tensors), 10_000)
        row("load_state", functools.partial(loading, _megabytes), 200, "MB")


PARTS = {
    part.__name__: part
    for part in (
        *(step, others, recipe, bandwidth, combined, checks, scheduler, plan, build, files, memory, growth),
        *(half_bytes, half_step, launches, half_loss, split, rows, spike_step, spike_loss),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="of the CPU; default: %(default)s")
    parser.add_argument("--only", default=",".join(PARTS), help="some of: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - PARTS.keys():
        parser.error(f"--only: unknown {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("--device cuda: this torch sees no GPU.")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    where = torch.cuda.get_device_name() if args.device.startswith("cuda") else f"{args.threads} thread(s)"
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {args.device} ({where})\n")
    print("| work | against | ours | theirs | ratio | at most |\n|---|---|---|---|---|---|")
    for name in args.only.split(","):
        PARTS[name](args.device)


if __name__ == "__main__":
    main()
