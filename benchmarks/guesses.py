"""Holds the inferred head, hidden matrices and depth against real forward passes of other people's models.

scripts/guesses [--every N] [--verbose] [--example] [LIBRARY ...]
"""

from __future__ import annotations

import argparse
import functools
import operator
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
import yaml
from flow import Flow, WithoutValues, trace
from model_zoo import LIBRARIES, Run, Subject
from other_models import KNOWN, Known, developed_on, held_out
from torch import nn

from paramgroups import ConfigError, OptimizerFactory

OUTCOMES = ("right", "right, but warned", "warned or refused", "silently wrong")
SETS = {**LIBRARIES, "small-libraries": developed_on, "held-out": held_out}
_NOTHING_KNOWN = Known(set(), None)


@dataclass
class Verdict:
    faults: list[str]
    said: list[str]  # warnings, or the error
    needed_rules: bool = False

    @property
    def outcome(self) -> str:
        return OUTCOMES[(2 if self.said else 3) if self.faults else bool(self.said)]


def _plan(model: nn.Module, example: Run | None = None, **config: Any) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return OptimizerFactory(lr=1, **config).plan(model, example=example).to_dict()


def _by_torch_name(model: nn.Module, plan: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A plan leaves the parts of wrappers, such as weight norm's, out of its names."""
    names = [name for name, _ in model.named_parameters()]
    plain = {name: re.sub(r"parametrizations\.|\.original\d?$|(?<=weight)_(g|v|orig)$", "", name) for name in names}
    tensors = {name.partition(":")[0]: tensor for name, tensor in plan["tensors"].items()}
    return {name: tensors.get(name) or tensors[plain[name]] for name in names}


def true_head(flow: Flow) -> set[str]:
    """The weights that reach an output and feed no other. The last of a series that adds to one stream is none."""
    repeated = {re.sub(r"\d+", "", name) for name in flow.named(flow.last & flow.feeding)}
    return {name for name in flow.named(flow.last & ~flow.feeding) if re.sub(r"\d+", "", name) not in repeated}


def judge_role(model: nn.Module, flow: Flow, role: str, known: Known, example: Run | None) -> Verdict:
    """Tensors that the forward pass did not use are not judged, except in a frozen copy or under a user's own head."""
    groups = {
        "chosen": {"match": {"role": role}, "optional": True},
        "moe": {"match": {"role": "expert"}, "optional": True},
    }
    plan = _plan(model, example, groups=groups)
    tensors, head = dict(model.named_parameters()), known.head or true_head(flow)
    chosen = {name for name, tensor in _by_torch_name(model, plan).items() if tensor["group"] == "chosen"}
    judged = {name for name in flow.named(flow.used) if tensors[name].ndim > 1}
    if role == "head":
        truth = head
        judged |= {name for name in tensors if tensors[name].ndim > 1 and type(model).__name__ == "Assembled"}
    else:
        tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        # Some tables of relative positions multiply the queries, and are tables all the same.
        truth = {name for name in flow.named(flow.weights) - head if tensors[name].ndim == 2}
        # The autograd graph has a whole recurrent layer as one operator, whose matrices are linear maps too.
        recurrent = {id(p) for module in model.modules() if isinstance(module, nn.RNNBase) for p in module.parameters()}
        truth |= {name for name in judged - head if id(tensors[name]) in recurrent}
        truth = {name for name in truth if id(tensors[name]) not in tables and ".pos_embed." not in name}
    faults = [f"{'+' if name in chosen else '-'}{name}" for name in tensors if name in (chosen ^ truth) & judged]
    return Verdict(faults, plan["warnings"])


def printed_rules(error: ConfigError) -> Any:
    """The config that the error offers to paste, or None."""
    found = re.search(r"^rules:\n.*", str(error), re.MULTILINE | re.DOTALL)
    return found and yaml.safe_load(found[0])


def judge_depth(model: nn.Module, flow: Flow, known: Known) -> Verdict:
    """With the rules that the error prints, where there is one."""
    printed, caveats = None, []
    try:
        plan = _plan(model, rules={"depth": {"layer_decay": 0.5}})
    except ConfigError as error:
        if not (printed := printed_rules(error)):
            return Verdict(["refused"], [str(error)])
        plan, caveats = _plan(model, **printed), re.findall("# It is a guess.*", str(error))
    tensors = _by_torch_name(model, plan)
    faults, inside = list[str](), 0
    for rule, blocks in plan["layer_decay"].items():
        members = [_bits(flow, f"{block}.") & flow.used for block in blocks]
        factors = {name: tensor["lr"] for name, tensor in tensors.items() if rule in tensor["rules"]}
        faults += _depth_faults(flow, dict(zip(blocks, members)), factors)
        inside |= sum(members)
    ruled = sum(1 << position for position, name in enumerate(flow.names) if tensors[name]["rules"])
    feeding = functools.reduce(operator.or_, (used for at, used in flow.upstream.items() if inside >> at & 1), 0)
    for position, used in flow.upstream.items():
        if (feeding & ~ruled) >> position & 1 and not used & inside:
            faults.append(f"{flow.names[position]} comes before all blocks, and is in no rule")
    if 2 * (flow.weights & inside).bit_count() < (flow.weights & flow.used).bit_count():
        faults.append("most layers lie outside the blocks")
    if known.blocks and known.blocks not in (counts := list(map(len, plan["layer_decay"].values()))):
        faults.append(f"{counts} blocks, for a depth of {known.blocks}")
    return Verdict(faults, [*plan["warnings"], *caveats], needed_rules=bool(printed))


def judge_observed_depth(model: nn.Module, flow: Flow, known: Known, example: Run) -> Verdict:
    """One rule covers all towers here. Its factors may only rise along the data, from below the blocks' up to 1."""
    try:
        plan = _plan(model, example, rules={"depth": {"layer_decay": 0.5}})
    except ConfigError as error:
        return Verdict(["refused"], [str(error)])
    factors = [tensor["lr"] for tensor in _by_torch_name(model, plan).values()]
    names = [name.split(" + ") for name in plan["layer_decay"]["depth"]]
    blocks = [sum(_bits(flow, f"{part}.") for part in parts) & flow.weights for parts in names]
    inside, faults = functools.reduce(operator.or_, blocks, 0), list[str]()
    weights = {at: used & flow.weights & ~(1 << at) for at, used in flow.upstream.items() if flow.weights >> at & 1}
    feeding = functools.reduce(operator.or_, (used for at, used in weights.items() if inside >> at & 1), 0)
    with_factor: dict[float, int] = {}
    for at in weights:
        with_factor[factors[at]] = with_factor.get(factors[at], 0) | 1 << at
    for at, used in weights.items():
        if any(used & bits for factor, bits in with_factor.items() if factor > factors[at]):
            faults.append(f"{flow.names[at]} has a smaller factor than a layer that feeds it")
        if used & inside and not (inside | feeding) >> at & 1 and factors[at] != 1:
            faults.append(f"{flow.names[at]} comes after the blocks")
    for name, bits in zip(names, blocks):
        own = [at for at in weights if bits >> at & 1]
        earlier = functools.reduce(operator.or_, (weights[at] for at in own), 0) & inside & ~bits
        if own and earlier & with_factor[factors[own[-1]]]:
            faults.append(f"{name[0]} has the factor of a block that feeds it")
    if 2 * inside.bit_count() < (flow.weights & flow.used).bit_count():
        faults.append("most layers lie outside the blocks")
    if known.blocks and len(levels := set(with_factor) - {1, min(with_factor)}) != known.blocks != len(blocks):
        faults.append(f"{len(levels)} blocks, for a depth of {known.blocks}")
    return Verdict(faults, plan["warnings"])


def _bits(flow: Flow, prefix: str) -> int:
    return sum(1 << position for position, name in enumerate(flow.names) if name.startswith(prefix))


def _depth_faults(flow: Flow, blocks: dict[str, int], factors: dict[str, float]) -> Iterator[str]:
    """The blocks run in the plan's order. What feeds the first has the smallest factor, and what follows the last 1.

    A class token may have the smallest factor wherever it joins, as in the published recipes.
    """

    def inputs(bits: int) -> list[int]:
        return [used for position, used in flow.upstream.items() if bits >> position & 1]

    running = {name: bits for name, bits in blocks.items() if inputs(bits)}
    for (_, earlier), (name, later) in pairwise(running.items()):
        if not any(used & earlier for used in inputs(later)):
            yield f"{name} does not follow the block before it"
    if not running:
        return
    first, last, inside = next(iter(running.values())), list(running.values())[-1], sum(blocks.values())
    feeds_first = 0
    for used in inputs(first):
        feeds_first |= used
    for position, used in flow.upstream.items():
        name = flow.names[position]
        if name in factors and not inside >> position & 1:
            if feeds_first >> position & 1 and factors[name] > 0.5 ** (len(blocks) + 1):
                yield f"{name} comes before the blocks"
            elif factors[name] == 0.5 and f".{len(blocks) - 1}." in name:
                continue  # a part of the last layer, where each part has a list of its own
            elif used & last and not feeds_first >> position & 1 and factors[name] != 1 and not name.endswith("token"):
                yield f"{name} comes after the blocks"


def judge(
    model: nn.Module, flow: Flow, known: Known = _NOTHING_KNOWN, example: Run | None = None
) -> dict[str, Verdict]:
    verdicts = {role: judge_role(model, flow, role, known, example) for role in ("head", "hidden")}
    if flow.weights.bit_count() > 4:  # else all but a head is frozen
        verdicts["depth"] = (
            judge_observed_depth(model, flow, known, example) if example else judge_depth(model, flow, known)
        )
    return verdicts


def traced(subjects: Iterable[Subject], is_verbose: bool = False) -> Iterator[tuple[str, nn.Module, Flow, Run]]:
    """Yield those that build and run without weights or data, each with its forward pass."""
    for name, build in subjects:
        try:
            with torch.device("meta"), WithoutValues(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model, run = build()
                flow = trace(model, run())
        except Exception as error:
            if is_verbose:
                print(f"{name}: does not run: {error!r:.150}")
            continue
        if flow.weights:
            yield name, model, flow, functools.partial(_without_values, run)


def _without_values(run: Run) -> Any:
    with torch.device("meta"), WithoutValues():
        return run()


def print_table(results: dict[str, dict[str, Verdict]]) -> None:
    print(f"| | models | {' | '.join(OUTCOMES)} |\n|{'---|' * (len(OUTCOMES) + 2)}")
    for what in ("head", "hidden", "depth"):
        counts = Counter(verdicts[what].outcome for verdicts in results.values() if what in verdicts)
        cells = [f"{counts[outcome]} ({counts[outcome] / counts.total():.1%})" for outcome in OUTCOMES]
        print(f"| {what} | {counts.total()} | {' | '.join(cells)} |")
    depths = [verdicts["depth"] for verdicts in results.values() if "depth" in verdicts]
    found = Counter(verdict.needed_rules for verdict in depths if "refused" not in verdict.faults)
    print(f"Blocks found: {found[False]} unaided and {found[True]} by the printed rules, of {len(depths)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=f"some of: {', '.join(SETS)}")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one model in N")
    parser.add_argument("--verbose", action="store_true", help="print each guess that is wrong or warned of")
    parser.add_argument("--example", action="store_true", help="judge the plans with example= too")
    args = parser.parse_args()
    # Some default configs would fetch a backbone, and some models check values that the meta device does not have.
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_DISABLE_TORCH_CHECK="1")
    import peers

    peers.let_torchvision_import()
    results: dict[str, dict[str, dict[str, Verdict]]] = {"guessed": {}, **({"observed": {}} if args.example else {})}
    for library in args.libraries or ["timm", "torchvision", "diffusers", "transformers"]:
        before = len(results["guessed"])
        for name, model, flow, example in traced(islice(SETS[library](), 0, None, args.every), args.verbose):
            known = KNOWN.get(name, _NOTHING_KNOWN)
            for way, own in results.items():
                own[name] = judge(model, flow, known, example if way == "observed" else None)
                for what, verdict in own[name].items():
                    if args.verbose and verdict.outcome != "right":
                        print(f"{name}: {way} {what}: {verdict.outcome}: {', '.join(verdict.faults[:4])}", flush=True)
        print(f"{library}: {len(results['guessed']) - before} models ran", flush=True)
    for way, own in results.items():
        print(f"\n{way}:")
        print_table(own)
    known_ones = [KNOWN[name] for name in results["guessed"] if name in KNOWN]
    heads, depths = sum(bool(known.head) for known in known_ones), sum(bool(known.blocks) for known in known_ones)
    print(f"Known without any forward pass: {heads} heads and {depths} depths")


if __name__ == "__main__":
    main()
