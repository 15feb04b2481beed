"""Text that every Python has: the reference manual behind help()."""

from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn import functional as F


def load_tokens(tokenizer: str | None = None, capitals: bool = False) -> tuple[Tensor, Tensor]:
    """Tokens to train on, and tokens held out. Without a tokenizer's name they are bytes."""
    # Topics repeat each other's paragraphs, which would leak into the held-out text.
    paragraphs = list(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    texts = ["\n\n".join(p for i, p in enumerate(paragraphs) if (i // 20 % 10 == 0) == held) for held in (False, True)]
    texts = [text.upper() if capitals else text for text in texts]
    if tokenizer is None:
        train, held_out = (list(text.encode()) for text in texts)
    else:
        from transformers import AutoTokenizer

        train, held_out = AutoTokenizer.from_pretrained(tokenizer)(texts, verbose=False)["input_ids"]
    return torch.tensor(train), torch.tensor(held_out)


def windows(tokens: Tensor, count: int, context: int, seed: int) -> Tensor:
    """Random windows, each one token longer than the context. They depend on the seed alone."""
    starts = torch.randint(len(tokens) - context, (count,), generator=torch.Generator().manual_seed(seed))
    return tokens.unfold(0, context + 1, 1)[starts]


def loss_of(model: torch.nn.Module, batch: Tensor) -> Tensor:
    output = model(batch[:, :-1])
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
