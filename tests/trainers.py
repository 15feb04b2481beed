"""Runs that the tests start under each trainer, and the plain loop that they must equal."""

import torch
from helpers import MUON, NO_DECAY, Net, batch, loss_of

from paramgroups import OptimizerFactory

STEPS = 6
LATE = {"late": {"match": "head", "frozen_until": 3, "max_grad_norm": 0.05}}
RULES = {**NO_DECAY, "still": {"match": "blocks.0.norm", "frozen": True}}
COMMON = {
    "optimizer": "AdamW",
    "lr": 0.01,
    "schedule": {"type": "cosine", "warmup": 2},
    "max_grad_norm": 0.1,
    "rules": RULES,
}
CONFIGS = {"one": {**COMMON, "groups": LATE}, "muon": {**COMMON, "groups": {**MUON, **LATE}, "roles": {"head": "head"}}}
# Muon rounds its update to bfloat16, so a last bit in the gradient can move it by a percent.
TOLERANCE = {"one": 1e-5, "muon": 3e-3}
TOKENS = torch.cat([batch(step) for step in range(STEPS)])


def factory(kind):
    return OptimizerFactory(**CONFIGS[kind])


def plain_loop(kind):
    model = Net()
    optimizer, scheduler = factory(kind)(model, total_steps=STEPS)
    for tokens in TOKENS.split(8):
        optimizer.zero_grad()
        loss_of(model, tokens).backward()
        optimizer.step()
        scheduler.step()
    return model


# 45 tokens in batches of 4 and accumulated by 5: 12 batches and 3 updates in an epoch, or 6 and 2 in two processes.
BY_EPOCH = {"lr": 1, "schedule": {"type": "linear", "interval": "epoch"}}
ODD_TOKENS = TOKENS[:45]


def rates_by_epoch(processes=1):
    return [lr for lr in (1, 0.75, 0.5, 0.25) for _ in range(3 if processes == 1 else 2)]
