"""What `skip_spikes` costs, and what it saves when a language model meets bad batches."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from subjects import NewGradients, small_tensors
from timing import compare, report
from torch import Tensor

from paramgroups import GroupMonitor, OptimizerFactory

_STEPS, _BATCH, _CONTEXT = 600, 16, 64
_BAD = {start + offset for start in (150, 300, 450, 580) for offset in range(3)}  # four bursts, as from a broken shard


def spike_step(device: str) -> None:
    for count, rounds in ((20, 601), (2000, 201)):
        model = small_tensors(count, device)
        ours, theirs = (
            OptimizerFactory(optimizer="AdamW", lr=1e-3, max_grad_norm=1.0, skip_spikes=key)(model)[0]
            for key in (True, False)
        )
        measured = compare(ours.step, theirs.step, rounds, NewGradients(model))
        report(f"clipped AdamW step with `skip_spikes`, {count:,} small tensors", "without it", measured, 1.05)


def spike_loss(device: str) -> None:
    """The example's model on its text. In a bad batch, every token is one and the same rare one."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from models import TinyLM
    from text import load_tokens, loss_of, windows

    train, held_out = load_tokens(None)

    def run(is_spoilt: bool, **keys: Any) -> tuple[float, int]:
        torch.manual_seed(0)
        model = TinyLM().to(device)
        settings = {
            "optimizer": "AdamW",
            "lr": 3e-3,
            "schedule": {"type": "cosine", "warmup": "5%", "final_factor": 0.1},
        }
        factory = OptimizerFactory.from_config({**settings, "max_grad_norm": 1.0, "optional_tags": True, **keys})
        optimizer, scheduler = factory(model, total_steps=_STEPS)
        monitor = GroupMonitor(optimizer, every=_STEPS - 1)
        for step in range(_STEPS):
            batch: Tensor = windows(train, _BATCH, _CONTEXT, step).to(device)
            loss_of(model, torch.full_like(batch, ord("~")) if is_spoilt and step in _BAD else batch).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        with torch.no_grad():
            loss = loss_of(model.eval(), windows(held_out, 256, _CONTEXT, 0).to(device)).item()
        return loss, int(monitor.read()["skipped_steps"])

    clean, _ = run(False)
    for work, is_spoilt, skips in (
        (f"{len(_BAD)} bad batches, clipping alone", True, False),
        (f"{len(_BAD)} bad batches, `skip_spikes`", True, True),
        ("no bad batch, `skip_spikes`", False, True),
    ):
        loss, skipped = run(is_spoilt, skip_spikes=skips)
        is_met = loss <= 1.02 * clean and (is_spoilt or skipped < 0.01 * _STEPS)
        verdict = f"1.02 {'met' if is_met else 'MISSED'}" if skips else ""
        work = f"loss with {work}, which skipped {skipped} of {_STEPS} steps"
        print(f"| {work} | the clean run | {loss:.4f} | {clean:.4f} | {loss / clean:.3f} | {verdict} |", flush=True)
