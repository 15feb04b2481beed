"""The rows of the table in `runtime/test_table.py`: each feature's config, and the same run in torch alone."""

import dataclasses
import math

import hydra
import pytorch_optimizer
import torch
from helpers import Net, batch, loss_of
from torch import nn, optim

STEPS = 7
RATES = {"default": 0.01, "top": 0.05}
EPS, DECAY = 1e-3, 0.5  # with a tiny eps, Adam hardly feels the clipping
TOKENS = (5, 5, 30, 10, 5, 25, 20)  # of each step, in a run of 100


@dataclasses.dataclass(frozen=True)
class Feature:
    clip: float = 0
    own_clip: float = 0  # of the top group
    spoilt_step: int = -1  # at which one process has a loss of NaN
    thaw: int = 0  # of the top group
    has_schedules: bool = False
    is_monitored: bool = False
    stops: tuple[int, ...] = ()  # at which the run is stored, built anew and loaded
    top_class: str = ""
    each_clip: float = 0  # of the top group's tensors
    end: int = STEPS  # of the top group's training
    every: int = 1  # steps between the top group's updates
    schedules_options: bool = False
    counts_tokens: bool = False
    by_shape: bool = False
    has_masters: bool = False
    in_backward: bool = False
    has_rows: bool = False  # these, and the pieces, cross the edge between two processes' shards
    has_pieces: bool = False
    spike_step: int = -1  # at which one process has a far higher loss

    def model(self):
        return Net().to(torch.bfloat16 if self.has_masters else torch.float32)

    def loss(self, model, step, rank=0, processes=1, device="cpu"):
        # In bfloat16, the mean of two halves' gradients would not be the whole's.
        tokens = batch(step) if self.has_masters else batch(step)[rank::processes]
        loss = loss_of(model, tokens.to(device))
        factors = {self.spoilt_step: math.nan, self.spike_step: 1e4} if rank == processes - 1 else {}
        return loss * factors[step] if step in factors else loss

    def scheduler_arguments(self, step):
        return {"tokens": TOKENS[step]} if self.counts_tokens else {}

    def config(self):
        top, rules = {"match": "head", "lr": RATES["top"]}, {}
        config = {"optimizer": {"type": "AdamW", "eps": EPS}, "lr": RATES["default"], "weight_decay": DECAY}
        config.update(groups={"top": top}, rules=rules, total_steps=STEPS)
        if self.clip:
            config["max_grad_norm"] = self.clip
        if self.own_clip or self.each_clip:
            top["max_grad_norm"] = self.own_clip or {"each": self.each_clip}
        if self.spoilt_step >= 0:
            config["on_nonfinite"] = "skip"
        if self.spike_step >= 0:
            config["skip_spikes"] = {"window": 6, "sigmas": 100}
        if self.thaw:
            top["frozen_until"] = self.thaw
        if self.has_schedules:
            config.update(schedule={"type": "cosine", "warmup": 2}, weight_decay_schedule="linear")
        if self.top_class:
            top["optimizer"] = {"type": self.top_class, **({"momentum": 0.9} if self.top_class == "SGD" else {})}
        if self.end < STEPS:
            top["frozen_after"] = self.end
        if self.every > 1:
            top["update_every"] = self.every
        if self.schedules_options:
            config["option_schedules"] = {"eps": "linear", "beta1": "linear"}
        if self.counts_tokens:
            config.update(schedule="linear", total_steps="100 tokens", tokens_per_step=10)
        if self.by_shape:
            config["groups"]["default"] = {"group_by": "shape"}
        if self.has_masters:
            config["precision"] = "master"
        if self.in_backward:
            config["in_backward"] = True
        if self.has_rows:
            rules["some"] = {"match": "embed", "rows": "2:8"}
        if self.has_pieces:
            rules["fused"] = {"match": "head.weight", "split": [3, 7]}
        return config

    def assert_same(self, found, expected):
        if not self.has_masters:
            torch.testing.assert_close(found, expected, rtol=0, atol=3e-6)
            return
        # Another kernel's last bit may tip a weight into its neighbour. Without masters, half of them differ.
        same = torch.cat([(found[name] == tensor).flatten() for name, tensor in expected.items()])
        assert same.float().mean() > 0.97
        torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-3)

    def by_hand(self, with_sam=False):
        """Return the last weights, and the figures that a monitor should give at each step."""
        run = ByHand(self, with_sam)
        samples = [run.step(step) for step in range(STEPS)]
        return dict(run.filled().state_dict()), samples


class ByHand:
    """The optimizers get float32 copies of the tensors, rows and pieces, as parameters of their own."""

    def __init__(self, feature, with_sam):
        self.feature, self.with_sam, self.model = feature, with_sam, feature.model()
        views = self.views(torch.Tensor.detach)
        self.tensors = {name: [nn.Parameter(view.float().clone()) for view in own] for name, own in views.items()}
        self.groups = {name: {"params": params} for name, params in self.tensors.items()}
        self.gathered = []  # the top group's gradients since its last update
        default, top = self.groups.values()
        if with_sam:
            self.optimizers = [pytorch_optimizer.SAM([default, top], optim.AdamW, eps=EPS)]
        elif feature.top_class:
            options = {"momentum": 0.9} if feature.top_class == "SGD" else {}
            self.optimizers = [optim.AdamW([default], eps=EPS), class_of(feature.top_class)([top], **options)]
        else:
            self.optimizers = [optim.AdamW([default, top], eps=EPS)]

    def views(self, of):
        table, weight = of(self.model.embed.weight), of(self.model.head.weight)
        return {
            "default": [table[2:8] if self.feature.has_rows else table, *map(of, self.model.blocks.parameters())],
            "top": [*weight.split([3, 7] if self.feature.has_pieces else 10), of(self.model.head.bias)],
        }

    def filled(self):
        for name, views in self.views(torch.Tensor.detach).items():
            for view, param in zip(views, self.tensors[name]):
                view.copy_(param.detach())
        return self.model

    def step(self, step):
        self.set_values(step)
        before = {name: _joined(params) for name, params in self.tensors.items()}
        if self.with_sam:
            self.backward(step)
            self.optimizers[0].first_step()
        norms = self.backward(step)
        if step not in (self.feature.spoilt_step, self.feature.spike_step):
            self.gather()
            self.clip()
            for optimizer in self.optimizers:
                optimizer.second_step() if self.with_sam else optimizer.step()
        sample = {}
        for name, old in before.items():
            figures = {"lr": self.groups[name]["lr"], "grad_norm": norms[name], "weight_norm": old.norm()}
            figures["update_ratio"] = (_joined(self.tensors[name]) - old).norm() / old.norm()
            sample.update({f"{key}/{name}": float(value) for key, value in figures.items()})
        return sample

    def top_trains(self, step):
        return self.feature.thaw <= step < self.feature.end

    def set_values(self, step):
        feature, factor, left = self.feature, 1, 1 - step / STEPS
        if feature.has_schedules:
            factor = step / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2
        if feature.counts_tokens:
            factor = left = 1 - sum(TOKENS[:step]) / 100
        for name, group in self.groups.items():
            group["lr"] = RATES[name] * factor * (name == "default" or self.top_trains(step))
            group["weight_decay"] = DECAY * (left if feature.has_schedules else 1)
            if feature.schedules_options:
                group.update(eps=EPS * left, betas=(0.9 * left, 0.999))

    def backward(self, step):
        self.filled().zero_grad()
        self.feature.loss(self.model, step).backward()
        grads = self.views(lambda param: param.grad.float())
        for name, own in grads.items():
            for param, grad in zip(self.tensors[name], own):
                param.grad = grad.clone() if name == "default" or self.top_trains(step) else None
        norms = {name: _joined(own).norm() for name, own in grads.items()}
        return norms if self.top_trains(step) else {**norms, "top": 0.0}  # a frozen group's gradients are zeroed

    def gather(self):
        top = self.tensors["top"]
        if self.feature.every == 1 or top[0].grad is None:
            return
        self.gathered.append([param.grad for param in top])
        is_due = len(self.gathered) == self.feature.every
        for param, grads in zip(top, zip(*self.gathered)):
            param.grad = sum(grads) / len(grads) if is_due else None
        if is_due:
            self.gathered.clear()

    def clip(self):
        feature, (default, top) = self.feature, self.tensors.values()
        if feature.own_clip:
            nn.utils.clip_grad_norm_(top, feature.own_clip)
        if feature.each_clip:
            nn.utils.clip_grad_norm_(top[:-1], feature.each_clip)  # the pieces of one tensor
            nn.utils.clip_grad_norm_(top[-1], feature.each_clip)
        if feature.clip:
            nn.utils.clip_grad_norm_(default + ([] if feature.own_clip or feature.each_clip else top), feature.clip)


def class_of(name):
    return hydra.utils.get_class(name) if "." in name else getattr(optim, name)


def _joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


FEATURES = {
    "nothing": Feature(),
    "clipping": Feature(clip=0.1),
    "own_clipping": Feature(clip=0.1, own_clip=0.02),
    "nonfinite": Feature(spoilt_step=2),
    "frozen_until": Feature(clip=0.1, thaw=3),
    "schedules": Feature(has_schedules=True),
    "spike": Feature(clip=0.1, spike_step=4, stops=(3,)),
    "monitor": Feature(clip=0.1, is_monitored=True),
    "resume": Feature(thaw=3, has_schedules=True, stops=(0, 2, 3, 5)),
    "several_classes": Feature(clip=0.1, top_class="SGD"),
    "all": Feature(0.1, 0.02, 4, 3, True, True, (2, 5), "SGD"),
    "each_clipping": Feature(clip=0.1, each_clip=0.02),
    "frozen_after": Feature(clip=0.1, end=3, stops=(4,)),
    "update_every": Feature(clip=0.1, every=3, stops=(0, 1, 5)),
    "option_schedules": Feature(schedules_options=True, by_shape=True, stops=(3,)),
    "tokens": Feature(counts_tokens=True, stops=(0, 3)),
    "master": Feature(clip=0.1, has_masters=True, stops=(0, 3)),
    "in_backward": Feature(in_backward=True, has_rows=True, thaw=2, has_schedules=True, stops=(3,)),
    "rows": Feature(clip=0.1, has_rows=True, stops=(0, 3)),
    "split": Feature(has_pieces=True, top_class="Adafactor", stops=(0, 3)),
    "all_forms": Feature(
        **{"clip": 0.1, "each_clip": 0.02, "spoilt_step": 2, "thaw": 1, "end": 6, "every": 2, "stops": (2, 3, 5)},
        **{"schedules_options": True, "counts_tokens": True, "has_masters": True, "has_rows": True, "has_pieces": True},
    ),
}
