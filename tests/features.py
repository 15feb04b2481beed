"""The rows of the table in `runtime/test_table.py`: each feature's config, and the same run in torch alone."""

import dataclasses
import math

import pytorch_optimizer
import torch
from helpers import Net, batch, loss_of
from torch import optim

STEPS = 7
RATES = {"default": 0.01, "top": 0.05}
EPS, DECAY = 1e-3, 0.5  # with a tiny eps, Adam hardly feels the clipping


@dataclasses.dataclass(frozen=True)
class Feature:
    clip: float = 0
    own_clip: float = 0  # of the top group
    spoilt_step: int = -1  # at which one process has a loss of NaN
    thaw: int = 0  # of the top group
    has_schedules: bool = False
    is_monitored: bool = False
    stops: tuple[int, ...] = ()  # at which the run is stored, built anew and loaded
    top_is_sgd: bool = False

    def model(self):
        return Net()

    def loss(self, model, step, rank=0, processes=1, device="cpu"):
        loss = loss_of(model, batch(step)[rank::processes].to(device))
        return loss * math.nan if step == self.spoilt_step and rank == processes - 1 else loss

    def config(self):
        top = {"match": "head", "lr": RATES["top"]}
        config = {"optimizer": {"type": "AdamW", "eps": EPS}, "lr": RATES["default"], "weight_decay": DECAY}
        if self.clip:
            config["max_grad_norm"] = self.clip
        if self.own_clip:
            top["max_grad_norm"] = self.own_clip
        if self.spoilt_step >= 0:
            config["on_nonfinite"] = "skip"
        if self.thaw:
            top["frozen_until"] = self.thaw
        if self.has_schedules:
            config.update(schedule={"type": "cosine", "warmup": 2}, weight_decay_schedule="linear")
        if self.top_is_sgd:
            top["optimizer"] = {"type": "SGD", "momentum": 0.9}
        return {**config, "groups": {"top": top}, "total_steps": STEPS}

    def by_hand(self, with_sam=False):
        """Return the last weights, and the figures that a monitor should give at each step."""
        model = self.model()
        tensors = {
            "default": [*model.embed.parameters(), *model.blocks.parameters()],
            "top": [*model.head.parameters()],
        }
        groups = {name: {"params": params} for name, params in tensors.items()}
        optimizers, samples = self._optimizers(list(groups.values()), with_sam), []
        for step in range(STEPS):
            for name, group in groups.items():
                group["lr"] = RATES[name] * self._factor(step) * (name == "default" or step >= self.thaw)
                group["weight_decay"] = DECAY * (1 - step / STEPS if self.has_schedules else 1)
            before = {name: _joined(params) for name, params in tensors.items()}
            if with_sam:
                self._backward(model, step, tensors)
                optimizers[0].first_step()
            norms = self._backward(model, step, tensors)
            if step != self.spoilt_step:
                self._clip(tensors)
                for optimizer in optimizers:
                    optimizer.second_step() if with_sam else optimizer.step()
            samples.append({})
            for name, old in before.items():
                figures = {"lr": groups[name]["lr"], "grad_norm": norms[name], "weight_norm": old.norm()}
                figures["update_ratio"] = (_joined(tensors[name]) - old).norm() / old.norm()
                samples[-1].update({f"{key}/{name}": float(value) for key, value in figures.items()})
        return dict(model.state_dict()), samples

    def _optimizers(self, groups, with_sam):
        if with_sam:
            return [pytorch_optimizer.SAM(groups, optim.AdamW, eps=EPS)]
        if self.top_is_sgd:
            return [optim.AdamW(groups[:1], eps=EPS), optim.SGD(groups[1:], momentum=0.9)]
        return [optim.AdamW(groups, eps=EPS)]

    def _factor(self, step):
        if not self.has_schedules:
            return 1
        return step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2

    def _backward(self, model, step, tensors):
        model.zero_grad()
        self.loss(model, step).backward()
        norms = {name: _joined(param.grad for param in params).norm() for name, params in tensors.items()}
        if step < self.thaw:
            model.head.zero_grad()
        return norms

    def _clip(self, tensors):
        if self.own_clip:
            torch.nn.utils.clip_grad_norm_(tensors["top"], self.own_clip)
        if self.clip:
            torch.nn.utils.clip_grad_norm_(tensors["default"] + ([] if self.own_clip else tensors["top"]), self.clip)


def _joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


FEATURES = {
    "nothing": Feature(),
    "clipping": Feature(clip=0.1),
    "own_clipping": Feature(clip=0.1, own_clip=0.02),
    "nonfinite": Feature(spoilt_step=2),
    "frozen_until": Feature(clip=0.1, thaw=3),
    "schedules": Feature(has_schedules=True),
    "monitor": Feature(clip=0.1, is_monitored=True),
    "resume": Feature(thaw=3, has_schedules=True, stops=(0, 2, 3, 5)),
    "several_classes": Feature(clip=0.1, top_is_sgd=True),
    "all": Feature(0.1, 0.02, 4, 3, True, True, (2, 5), True),
}
