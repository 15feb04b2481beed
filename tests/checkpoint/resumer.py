"""Continues every run that a test has saved, in a process of its own: `resumer.py DIRECTORY`."""

import sys
from pathlib import Path

import torch
from helpers import MUON, Net, batch, loss_of

from paramgroups import OptimizerFactory, load_state

STEPS = 8
SCHEDULES = {
    "cosine": {"type": "cosine", "warmup": 3},
    "OneCycleLR": "OneCycleLR",
    "MultiStepLR": {"type": "MultiStepLR", "milestones": [2, 5]},
    "ReduceLROnPlateau": {"type": "ReduceLROnPlateau", "patience": 1, "factor": 0.5},
}
KINDS = ("one", "combined", "parts")


def start(kind, schedule):
    """The model, and what save_state and load_state take."""
    model = Net()
    factory = OptimizerFactory(
        lr=0.1, total_steps=STEPS, schedule=SCHEDULES[schedule], groups={} if kind == "one" else MUON
    )
    return model, (factory.per_group(model),) if kind == "parts" else factory(model)


def advance(model, stateful, schedule, step):
    model.zero_grad()
    loss_of(model, batch(step)).backward()
    stateful[0].step()
    metric = float(step % 4) if schedule == "ReduceLROnPlateau" else None
    stateful[1].step(metric) if len(stateful) == 2 else stateful[0].step_schedulers(metric=metric)


if __name__ == "__main__":
    for directory in Path(sys.argv[1]).iterdir():
        kind, schedule = directory.name.split("-")
        for stop in range(STEPS):
            model, stateful = start(kind, schedule)
            model.load_state_dict(torch.load(directory / f"model{stop}.pt"))
            load_state(directory, *stateful, step=stop, strict=True)
            for step in range(stop, STEPS):
                advance(model, stateful, schedule, step)
            torch.save(model.state_dict(), directory / f"final{stop}.pt")
