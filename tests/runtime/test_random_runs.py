"""Seeded random sequences of all that may happen to a run, against torch's optimizers written by hand."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn, optim

from paramgroups import OptimizerFactory, load_state, save_state

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The checkpoint differs")]
STEPS, THAW, MAX_NORM = 40, 4, 3.0
CLASSES = [
    (optim.AdamW, {}),
    (optim.Adam, {"amsgrad": True, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
    (optim.SGD, {"momentum": 0.8, "nesterov": True}),
    (optim.SGD, {}),
    (optim.Adagrad, {"initial_accumulator_value": 0.5}),
    (optim.RMSprop, {"momentum": 0.5}),
    (optim.NAdam, {}),
]
SHAPES = {"a": (2, 3, 2, 2), "b": (5,), "c": (3, 3), "d": (3, 3), "e": (2, 2, 3, 3), "f": (1,)}
GROUPS = {"a": "default", "b": "default", "c": "fast", "d": "fast", "e": "late", "f": "late", "extra": "added"}
RATES = {"default": 0.01, "fast": 0.03, "late": 0.02, "added": 0.05}


def tensors():
    torch.manual_seed(0)
    return {name: nn.Parameter(torch.randn(shape, dtype=torch.float64)) for name, shape in SHAPES.items()}


class ByHand:
    """One optimizer on torch's plainest kernel for each tensor, so that nothing is shared and nothing is matched."""

    def __init__(self, classes):
        self.classes, self.tensors, self.optimizers, self.steps = classes, tensors(), {}, 0
        self.rates = dict(RATES)

    def step(self):
        active = {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.grad is not None and (GROUPS[name] != "late" or self.steps >= THAW)
        }
        nn.utils.clip_grad_norm_(list(active.values()), MAX_NORM)
        for name, tensor in active.items():
            cls, options = self.classes[GROUPS[name] == "fast"]
            if name not in self.optimizers:
                self.optimizers[name] = cls([tensor], weight_decay=0.1, foreach=False, **options)
            self.optimizers[name].param_groups[0]["lr"] = self.rates[GROUPS[name]] * (1 - self.steps / STEPS)
            self.optimizers[name].step()
        self.steps += 1


class Runs:
    """Each method does one thing to both runs."""

    def __init__(self, rng, directory):
        self.rng, self.directory = rng, directory
        first = rng.choice(CLASSES)
        classes = [
            first,
            rng.choice([first, *(entry for entry in CLASSES if entry[0] is not first[0])][: rng.choice([1, 9])]),
        ]
        blocks = [{"type": cls.__name__, **options} for cls, options in classes]
        self.factory = OptimizerFactory(
            optimizer=blocks[0],
            lr=RATES["default"],
            weight_decay=0.1,
            schedule="linear",
            total_steps=STEPS,
            max_grad_norm=MAX_NORM,
            groups={
                "fast": {"match": ["c", "d"], "lr": RATES["fast"], "optimizer": blocks[1]},
                "late": {"match": ["e", "f"], "lr": RATES["late"], "frozen_until": THAW},
            },
        )
        self.hand, self.tensors = ByHand(classes), tensors()
        self.pair = self.factory(self.model)

    @property
    def model(self):
        return {name: tensor for name, tensor in self.tensors.items() if name != "extra"}

    def both(self, name):
        return self.tensors[name], self.hand.tensors[name]

    def step(self):
        for name, tensor in self.tensors.items():
            grad = torch.randn(tensor.shape, dtype=tensor.dtype)
            idle = not tensor.requires_grad or self.rng.random() < 0.25
            for own in self.both(name):
                own.grad = None if idle else self.laid_out(grad, own)
        for stepper in (*self.pair, self.hand):
            stepper.step()

    def laid_out(self, grad, tensor):
        """Now and then in another layout than the parameter's."""
        return (
            grad.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
            if self.rng.random() < 0.1
            else torch.empty_like(tensor).copy_(grad)
        )

    def change_a_layout(self):
        layout = self.rng.choice([torch.channels_last, torch.contiguous_format])
        for tensor in self.both(self.rng.choice("ae")):
            tensor.data = tensor.data.clone(memory_format=layout)

    def edit_the_state(self):
        name = self.rng.choice([name for name, tensor in self.tensors.items() if tensor.requires_grad])
        ours, theirs = self.both(name)
        entry = self.pair[0].state[ours]  # merely reading it leaves an empty entry
        if self.rng.random() < 0.5:
            del self.pair[0].state[ours]
            self.hand.optimizers.pop(name, None)
        elif name in self.hand.optimizers:
            for own in (entry, self.hand.optimizers[name].state[theirs]):
                own.update({key: (value / 2).contiguous() for key, value in own.items() if value.ndim})

    def rename_a_group(self):
        self.rng.choice(self.pair[0].param_groups)["name"] = f"renamed {self.rng.random()}"

    def replace_the_dicts(self):
        self.pair[0].param_groups = [dict(group) for group in self.pair[0].param_groups]

    def scale(self):
        group = self.rng.choice([None, "fast", "late"])
        self.pair[1].scale(0.8, group)
        self.hand.rates.update({name: 0.8 * lr for name, lr in self.hand.rates.items() if group in (None, name)})

    def rebuild(self):
        self.tensors = dict(self.rng.sample(list(self.tensors.items()), len(self.tensors)))
        self.pair = self.factory(self.model)
        if "extra" in self.tensors:
            self.pair[0].add_param_group(
                {"params": [self.tensors["extra"]], "initial_lr": RATES["added"], "lr": RATES["added"]}
            )

    def resume_from_state_dicts(self):
        torch.save([item.state_dict() for item in self.pair], file := io.BytesIO())
        self.rebuild()
        for item, state in self.rng.sample(list(zip(self.pair, torch.load(io.BytesIO(file.getvalue())))), 2):
            item.load_state_dict(state)

    def resume_from_files(self):
        save_state(self.directory, *self.pair)
        self.rebuild()
        load_state(self.directory, *self.pair, strict=True)

    def load_own_state(self):
        self.pair[0].load_state_dict(self.pair[0].state_dict())

    def copy(self):
        clone = self.rng.choice([copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
        self.tensors, self.pair = clone((self.tensors, self.pair))

    def add_group(self):
        if "extra" not in self.tensors:
            for run in (self, self.hand):
                run.tensors["extra"] = nn.Parameter(torch.ones(4, dtype=torch.float64))
            self.pair[0].add_param_group(
                {"params": [self.tensors["extra"]], "initial_lr": RATES["added"], "lr": RATES["added"]}
            )

    def freeze_or_unfreeze(self):
        name = self.rng.choice("bdf")
        self.tensors[name].requires_grad_(not self.tensors[name].requires_grad)
        self.hand.optimizers.pop(name, None)
        self.factory.refresh(self.model, *self.pair)

    def replace_a_tensor(self):
        old = self.tensors[name := self.rng.choice(list(SHAPES))]
        self.tensors[name] = nn.Parameter(old.detach().clone(), old.requires_grad)
        self.factory.refresh(self.model, *self.pair)


EVENTS = [name for name in vars(Runs) if name[0] != "_" and name not in ("model", "both", "rebuild", "laid_out")]


@pytest.mark.parametrize("seed", range(100))
def test_any_sequence_ends_as_by_hand(tmp_path, seed):
    rng = random.Random(seed)
    runs, history = Runs(rng, tmp_path), []
    for _ in range(STEPS):
        history.append("step" if rng.random() < 0.5 else rng.choice(EVENTS))
        getattr(runs, history[-1])()
        torch.testing.assert_close(
            runs.tensors, runs.hand.tensors, rtol=0, atol=1e-9, msg=lambda text: f"{history}: {text}"
        )
