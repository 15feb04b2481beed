"""One run that every engine must equal: no-decay, two rates, a warm-up, clipping and a group that starts late."""

import math
import os

import torch
from helpers import NO_DECAY, Net, loss_of
from torch.distributed.fsdp import FullyShardedDataParallel
from trainers import STEPS, TOKENS

from paramgroups import OptimizerFactory

THAW, CLIP = 3, 0.1
CONFIG = {
    "optimizer": {"type": "AdamW", "eps": 1e-3},  # with a tiny eps, Adam hardly feels the clipping
    "lr": 0.01,
    "weight_decay": 0.5,
    "schedule": {"type": "cosine", "warmup": 2},
    "max_grad_norm": CLIP,
    "groups": {"top": {"match": "head", "lr": 0.05, "frozen_until": THAW}},
    "rules": {**NO_DECAY, "still": {"match": "blocks.0.norm", "frozen": True}},
}
BATCHES = TOKENS.split(8)


def factory(**changes):
    return OptimizerFactory(**{**CONFIG, **changes})


def share(tokens):
    return tokens[int(os.environ.get("RANK", 0)) :: int(os.environ.get("WORLD_SIZE", 1))]


def factor(step):
    return step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2


def by_hand(clip=CLIP, thaw=THAW, make=lambda groups: torch.optim.AdamW(groups, eps=1e-3), freezes=True):
    """In one process, with torch alone."""
    model = Net()
    model.blocks[0].norm.requires_grad_(not freezes)
    groups = [
        {"params": [param], "lr": 0.05 if "head" in name else 0.01, "weight_decay": 0.5 * (param.ndim > 1)}
        for name, param in model.named_parameters()
    ]
    optimizer = make(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for step, tokens in enumerate(BATCHES):
        optimizer.zero_grad()
        loss_of(model, tokens).backward()
        if step < thaw:
            model.head.zero_grad()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return dict(model.state_dict())


def whole(model):
    """The weights of a model under FSDP1 or FSDP2."""
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return {name: param.detach().clone() for name, param in model.named_parameters()}
    return {name: param.full_tensor().detach() for name, param in model.named_parameters()}


def assert_close(weights, expected, atol=2e-6):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=atol)
