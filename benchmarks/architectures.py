"""Builds every transformers architecture on the meta device, and checks grouping, no-decay and lint.

python benchmarks/architectures.py [--every N] [--verbose]
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from paramgroups import OptimizerFactory, lint

NO_DECAY = OptimizerFactory(
    optimizer="AdamW", lr=1, weight_decay=1, rules={"no_decay": {"match": {"role": "no_decay"}, "weight_decay_mult": 0}}
)
WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, transformers.pytorch_utils.Conv1D)


@dataclass
class Result:
    name: str
    faults: dict[str, list[str]] = field(default_factory=dict)  # ours, by kind
    trainer_decays: list[str] = field(default_factory=list)  # norm weights that the Hugging Face Trainer decays
    linted: list[str] = field(default_factory=list)  # what `lint` finds in the Trainer's groups


def models(names: list[str]) -> Iterator[tuple[str, nn.Module]]:
    """Those that build from their default config."""
    for name in names:
        try:
            # Offline, because some default configs would fetch a backbone or a kernel.
            offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            with offline, torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
        except Exception:
            continue
        if any(parameter.requires_grad for parameter in model.parameters()):
            yield name, model


def is_norm(module: nn.Module) -> bool:
    """Deliberately not the library's test, and wider: "norm" or GRN in the name of a class without Linears."""
    named = any(
        re.search(r"norm(?!al(?!i[sz]ation))|grn$", cls.__name__, re.IGNORECASE) for cls in type(module).__mro__
    )
    return named and not isinstance(module, (*WEIGHTED, nn.Embedding))


def declared(model: Any, name: str) -> bool:
    names = [name for module in model.modules() for name in getattr(module, "no_weight_decay", tuple)()]
    return any(part in name for part in names) or getattr(model.get_parameter(name), "_no_weight_decay", False)


def examine(name: str, model: nn.Module) -> Result:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model has tensors on the meta device")
        optimizer, _ = NO_DECAY(model)
    held = Counter(id(tensor) for group in optimizer.param_groups for tensor in group["params"])
    decay = {id(tensor): group["weight_decay"] for group in optimizer.param_groups for tensor in group["params"]}
    trainable = {key: tensor for key, tensor in model.named_parameters() if tensor.requires_grad}
    owners = {key: model.get_submodule(re.sub(r"(^|\.)(parametrizations\.\w+\.)?[^.]*$", "", key)) for key in trainable}
    norms = [key for key in trainable if is_norm(owners[key])]
    weights = [key for key in trainable if isinstance(owners[key], WEIGHTED) and "weight" in key.split(".")[-2:]]
    faults = {
        "not in exactly one group": [key for key, tensor in trainable.items() if held[id(tensor)] != 1],
        "norm decayed": [key for key in norms if decay.get(id(trainable[key]))],
        "weight spared": [key for key in weights if not decay.get(id(trainable[key])) and not declared(model, key)],
    }
    by_trainer = set(transformers.Trainer.get_decay_parameter_names(None, model))
    sides = [[tensor for key, tensor in trainable.items() if (key in by_trainer) == side] for side in (True, False)]
    groups: list[dict[str, Any]] = [{"params": sides[0]}, {"params": sides[1], "weight_decay": 0}]
    findings = lint(model, torch.optim.AdamW(groups))
    stored = {re.sub(r"parametrizations\.|\.original\d?$", "", key): key for key in trainable}
    linted = [stored[finding.name.partition(":")[0]] for finding in findings]
    faults["false finding"] = [
        key for key in linted if key not in by_trainer or not (key in norms or "bias" in key or declared(model, key))
    ]
    result = Result(name, {kind: keys for kind, keys in faults.items() if keys}, [k for k in norms if k in by_trainer])
    result.linted = linted
    return result


def sweep(every: int) -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    return (examine(name, model) for name, model in models(sorted(MODEL_MAPPING_NAMES)[::every]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one architecture in N")
    parser.add_argument("--verbose", action="store_true", help="print each one's findings")
    args = parser.parse_args()
    results = []
    for result in sweep(args.every):
        results.append(result)
        if args.verbose:
            print(f"{result.name}: lint: {result.linted[:3]}; the Trainer decays: {result.trainer_decays[:3]}")
        for kind, keys in result.faults.items():
            print(f"FAULT {result.name}: {kind}: {', '.join(keys[:3])}")
    print(f"transformers {transformers.__version__}: {len(results)} architectures build from a default config")
    for kind in ("not in exactly one group", "norm decayed", "weight spared", "false finding"):
        print(f"  {kind}: {sum(kind in result.faults for result in results)}")
    print(f"  norm decayed by the Hugging Face Trainer: {sum(bool(result.trainer_decays) for result in results)}")
    decaying = [result for result in results if result.trainer_decays]
    print(f"  of those, found by lint: {sum(not set(r.linted).isdisjoint(r.trainer_decays) for r in decaying)}")
    print(f"  other architectures with findings: {sum(bool(r.linted) for r in results if not r.trainer_decays)}")
    return int(any(result.faults for result in results))


if __name__ == "__main__":
    sys.exit(main())
