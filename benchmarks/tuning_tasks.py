"""Small real tasks on which to find learning rates. Each seed changes the first weights and the order of the data."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import models
import text


class Task(NamedTuple):
    model: nn.Module
    config: dict[str, Any]  # all groups start at the one rate in it
    steps: int
    loss: Callable[[int], Tensor]
    score: Callable[[], Tensor]  # the loss on data that is not trained on


def _config(lr: float, optimizer: Any = "AdamW", **matches: Any) -> dict[str, Any]:
    groups = {name: {"match": match} for name, match in matches.items()}
    return {"optimizer": optimizer, "lr": lr, "schedule": {"type": "cosine", "warmup": "10%"}, "groups": groups}


def _supervised(
    model: nn.Module, config: dict[str, Any], steps: int, x: Tensor, y: Tensor, size: int, seed: int, run: Any = None
) -> Task:
    """A fifth of the data is held out."""
    order, run = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)), run or model
    held, train = order[: len(x) // 5], order[len(x) // 5 :]
    criterion = F.mse_loss if y.is_floating_point() else F.cross_entropy

    def loss(step: int) -> Tensor:
        rows = train[torch.randint(len(train), (size,), generator=torch.Generator().manual_seed(seed << 20 | step))]
        return criterion(run(x[rows]), y[rows])

    def score() -> Tensor:
        model.eval()
        return criterion(run(x[held]), y[held])

    return Task(model, config, steps, loss, score)


def tiny_lm(seed: int) -> Task:
    """The example's model, narrower, on Python's manual."""
    model, (train, held) = models.TinyLM(width=48, depth=2, context=32), text.load_tokens()
    config = {**_config(1e-3), "groups": {"embedding": {}, "head": {}}, "optional_tags": True, "max_grad_norm": 1.0}

    def loss(step: int) -> Tensor:
        return text.loss_of(model, text.windows(train, 8, 32, seed << 20 | step))

    return Task(model, config, 400, loss, lambda: text.loss_of(model, text.windows(held, 128, 32, 0)))


@functools.cache
def _topics() -> tuple[Tensor, Tensor]:
    """Return what distilgpt2's first four blocks make of pieces of the six longest topics, and each piece's topic."""
    from pydoc_data.topics import topics

    import transformers

    name, pieces, labels = "distilbert/distilgpt2", list[Tensor](), list[int]()
    tokenizer, body = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    for label, topic in enumerate(sorted(topics.values(), key=len, reverse=True)[:6]):
        own = torch.tensor(tokenizer(" ".join(topic.split()), verbose=False)["input_ids"]).unfold(0, 8, 8)[:150]
        pieces.append(own)
        labels += [label] * len(own)
    with torch.no_grad():
        return body(torch.cat(pieces), output_hidden_states=True).hidden_states[5], torch.tensor(labels)


def lora(seed: int) -> Task:
    """LoRA on distilgpt2's last block, and a new head that tells the topic. The frozen blocks below run only once."""
    import peft
    import transformers

    x, y = _topics()
    torch.manual_seed(seed)
    body = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")
    model = nn.ModuleDict({"block": body.h[5], "norm": body.ln_f})
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True), model)
    model["head"] = head = nn.Linear(768, 6)
    nn.init.zeros_(head.weight)

    def run(states: Tensor) -> Tensor:
        return head(model["norm"](model["block"](states)).mean(1))

    return _supervised(model, _config(1e-3, b="*.lora_B", head="head"), 200, x, y, 4, seed, run)


def digits(seed: int) -> Task:
    """A convolutional network under SGD, on scikit-learn's copy of the UCI digits."""
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10))
    config = _config(1e-2, {"type": "SGD", "momentum": 0.9}, head="6", norm="1")
    return _supervised(model, config, 300, x.float().view(-1, 1, 8, 8) / 16, y, 16, seed)


class _Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.grid = nn.Parameter(1e-2 * torch.randn(1, 4, 48, 48))
        self.mlp = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, places: Tensor) -> Tensor:
        return self.mlp(F.grid_sample(self.grid, places[None, None], align_corners=True)[0, :, 0].T)


def image_field(seed: int) -> Task:
    """A grid of features and a small network fit a photograph, as in a neural field."""
    image = torch.tensor(datasets.load_sample_image("china.jpg")[::3, ::3].copy()) / 255
    places = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in image.shape[:2]))
    return _supervised(_Field(), _config(1e-3, "Adam", grid="grid"), 400, places, image.flatten(0, 1), 256, seed)


def autoencoder(seed: int) -> Task:
    """Patches of another photograph go through a narrow layer."""
    image = torch.tensor(datasets.load_sample_image("flower.jpg").copy()) / 255
    x = image.unfold(0, 6, 6).unfold(1, 6, 6).flatten(0, 1).flatten(1)
    encoder = nn.Sequential(nn.Linear(108, 64), nn.GELU(), nn.Linear(64, 12))
    decoder = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 64), nn.GELU(), nn.Linear(64, 108))
    return _supervised(nn.Sequential(encoder, decoder), _config(1e-3, decoder="1"), 500, x, x, 32, seed)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(256, 24), nn.LSTM(24, 64, batch_first=True), nn.Linear(64, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.table(tokens))[0])


def lstm(seed: int) -> Task:
    """A recurrent language model on Python's manual."""
    model, (train, held) = _Recurrent(), text.load_tokens()

    def loss(step: int) -> Tensor:
        return text.loss_of(model, text.windows(train, 12, 16, seed << 20 | step))

    config = _config(1e-3, table="table", head="head")
    return Task(model, config, 400, loss, lambda: text.loss_of(model, text.windows(held, 256, 16, 0)))


TASKS = {task.__name__: task for task in (tiny_lm, digits, image_field, lora, autoencoder, lstm)}
