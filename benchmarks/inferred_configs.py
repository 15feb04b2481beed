"""Infers configs from the optimizers that timm, the Hugging Face Trainer, MMEngine and PEFT build.

Each is inferred on a model of 4 blocks, and then held against the same code's optimizer for one of 24.
Run it in the environment of scripts/benchmark.
"""

from __future__ import annotations

import argparse
import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import peers
import torch

from paramgroups import OptimizerFactory, compare, infer_config, lint

STEPS = 200
Setup = Callable[[int], tuple[Any, ...]]  # from the depth to the model, the optimizer and perhaps the scheduler


def with_timm(
    name: str, optimizer: str, layer_decay: float | None, schedule: str | None, depth: int
) -> tuple[Any, ...]:
    import timm.optim
    import timm.scheduler

    with torch.device("meta"):
        model = timm.create_model(name, depth=depth)
    built = timm.optim.create_optimizer_v2(model, optimizer, lr=1e-3, weight_decay=0.05, layer_decay=layer_decay)
    options = {"num_epochs": STEPS, "warmup_epochs": 10, "warmup_lr": 1e-6, "min_lr": 1e-5, "decay_epochs": 30}
    return model, built, schedule and timm.scheduler.create_scheduler_v2(built, schedule, **options)[0]


def language_model(kind: str, depth: int) -> Any:
    import transformers

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": depth, "vocab_size": 64}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def with_trainer(kind: str, schedule: str, depth: int) -> tuple[Any, ...]:
    import transformers

    model = language_model(kind, depth)
    options = {"weight_decay": 0.01, "lr_scheduler_type": schedule, "warmup_steps": 20, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options))
        trainer.create_optimizer_and_scheduler(STEPS)
    return model, trainer.optimizer, trainer.lr_scheduler


def with_mmengine(paramwise: dict[str, Any], depth: int) -> tuple[Any, ...]:
    import timm
    from mmengine.optim import build_optim_wrapper

    with torch.device("meta"):
        model = torch.nn.ModuleDict({"backbone": timm.create_model("vit_tiny_patch16_224", depth=depth, num_classes=0)})
        model["head"] = torch.nn.Linear(192, 10)
    optimizer = {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.05}
    return model, build_optim_wrapper(model, {"optimizer": optimizer, "paramwise_cfg": paramwise})


def with_lora_plus(targets: list[str], depth: int) -> tuple[Any, ...]:
    import peft
    from peft.optimizers import create_loraplus_optimizer

    model = peft.get_peft_model(language_model("llama", depth), peft.LoraConfig(r=2, target_modules=targets))
    return model, create_loraplus_optimizer(model, torch.optim.AdamW, lr=5e-5, loraplus_lr_ratio=16)


def setups() -> Iterator[tuple[str, Setup]]:
    listed: list[tuple[Any, ...]] = [
        *((with_timm, name, "adamw", 0.75, "cosine") for name in ("vit_tiny_patch16_224", "beit_base_patch16_224")),
        *((with_timm, "deit_tiny_distilled_patch16_224", name, 0.65, "poly") for name in ("lamb", "adamw", "adan")),
        *((with_timm, "eva02_tiny_patch14_224", name, None, "step") for name in ("sgd", "lion", "adafactorbv", "lars")),
        *((with_timm, "vit_tiny_patch16_224", name, None, None) for name in ("muon", "lookahead_adam", "madgrad")),
        *((with_trainer, "llama", name) for name in ("linear", "cosine", "polynomial", "inverse_sqrt", "constant")),
        *((with_trainer, kind, "constant_with_warmup") for kind in ("gpt2", "gpt_neox", "opt", "mamba")),
        (with_mmengine, {"norm_decay_mult": 0, "bias_decay_mult": 0}),
        (with_mmengine, {"custom_keys": {"backbone": {"lr_mult": 0.1}}, "norm_decay_mult": 0}),
        (with_mmengine, {"custom_keys": {"pos_embed": {"decay_mult": 0}, "attn": {"lr_mult": 0.5}}, "bias_lr_mult": 2}),
        (with_lora_plus, ["q_proj", "v_proj"]),
        (with_lora_plus, ["q_proj", "up_proj", "embed_tokens"]),
    ]
    for function, *arguments in listed:
        yield f"{function.__name__}{tuple(arguments)}", functools.partial(function, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--verbose", action="store_true", help="print each config")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    peers.let_torchvision_import()
    held, entries = [], []
    for name, setup in setups():
        config = infer_config(*(small := setup(4)), total_steps=STEPS)
        model, optimizer, *_ = setup(24)
        held.append(not (found := compare(model, optimizer, OptimizerFactory.from_config(config))))
        entries.append(len(config.get("groups", ())) + len(config.get("rules", ())))
        if found or args.verbose:
            print(f"{name}: {config}\n  differences: {found[:2]}; lint: {sorted({f.kind for f in lint(*small[:2])})}")
    print(f"{len(held)} set-ups, of which {sum(held)} hold for 24 blocks, in at most {max(entries)} groups and rules")
    model, optimizer, scheduler = with_timm("vit_tiny_patch16_224", "adamw", 0.9, "cosine", 83)
    start = time.perf_counter()
    infer_config(model, optimizer, scheduler, total_steps=STEPS)
    print(f"{len(list(model.parameters())):,} tensors on the meta device: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
