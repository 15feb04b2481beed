"""Holds the head, the hidden matrices and the depths of plans against the autograd graphs of other people's models.

scripts/roles [--every N] [--start N] [--verbose] [SET ...]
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
from itertools import islice
from typing import Any, NamedTuple

import torch
from flow import Flow, WithoutValues, trace
from held_out import held_out
from model_zoo import KNOWN, LIBRARIES, Known, Run, Subject
from omegaconf import OmegaConf
from other_models import developed_on
from torch import nn

from paramgroups import ConfigError, OptimizerFactory

OUTCOMES = ("right", "refused", "wrong")
SETS = {**LIBRARIES, "small-libraries": developed_on, "held-out": held_out}
NOTHING_KNOWN = Known(set(), None)
QUESTIONS: dict[str, dict[str, Any]] = {
    "head": {"head": {"match": {"role": "head"}, "lr_mult": 1, "optional": True}},
    "hidden": {"hidden": {"match": {"role": "hidden"}, "lr_mult": 1, "optional": True}},
    "depth": {"depth": {"layer_decay": 0.5}},
}
Plan = dict[str, Any]


class Verdict(NamedTuple):
    outcome: str
    details: list[str]


def _plan(model: nn.Module, config: Any, example: Run | None = None) -> Plan | ConfigError:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return OptimizerFactory.from_config(config).plan(model, example=example).to_dict()
        except ConfigError as error:
            return error


def _config(*questions: str) -> dict[str, Any]:
    return {"lr": 1, "rules": {name: rule for question in questions for name, rule in QUESTIONS[question].items()}}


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


def role_faults(model: nn.Module, flow: Flow, role: str, known: Known, plan: Plan) -> list[str]:
    """Tensors that the forward pass did not use are not judged, except in a frozen copy or under a user's own head."""
    tensors, head = dict(model.named_parameters()), known.head or true_head(flow)
    chosen = {name for name, tensor in _by_torch_name(model, plan).items() if role in tensor["rules"]}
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
        truth = {name for name in truth if id(tensors[name]) not in tables and ".pos_emb" not in name}
    return [f"{'+' if name in chosen else '-'}{name}" for name in tensors if name in (chosen ^ truth) & judged]


def depth_faults(model: nn.Module, flow: Flow, known: Known, plan: Plan) -> list[str]:
    """One rule covers all towers. Its factors may only rise along the data, from below the blocks' up to 1."""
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
    if 2 * inside.bit_count() < (flow.weights & flow.used & flow.feeding).bit_count():  # heads lie in no block
        faults.append("most layers lie outside the blocks")
    levels = len(set(plan["layer_decay"]["depth"].values()))
    if known.blocks and levels != known.blocks:
        faults.append(f"{levels} levels, for a depth of {known.blocks}")
    return faults


def _bits(flow: Flow, prefix: str) -> int:
    return sum(1 << position for position, name in enumerate(flow.names) if name.startswith(prefix))


def judge(model: nn.Module, flow: Flow, known: Known = NOTHING_KNOWN, example: Run | None = None) -> dict[str, Verdict]:
    # With fewer weights than that, all but a head is frozen.
    questions = [question for question in QUESTIONS if question != "depth" or flow.weights.bit_count() > 4]
    whole, verdicts = _plan(model, _config(*questions), example), {}
    for question in questions:
        plan = _plan(model, _config(question), example) if isinstance(whole, ConfigError) else whole
        if isinstance(plan, ConfigError):
            verdicts[question] = Verdict("refused", [" ".join(str(plan).split()[2:])[:300]])
            continue
        is_depth = question == "depth"
        faults = depth_faults(model, flow, known, plan) if is_depth else role_faults(model, flow, question, known, plan)
        verdicts[question] = Verdict("wrong" if faults else "right", faults)
    if example and not isinstance(whole, ConfigError):
        verdicts["printed keys"] = judge_printed_keys(model, _config(*questions), whole)
    return verdicts


def judge_printed_keys(model: nn.Module, config: dict[str, Any], plan: Plan) -> Verdict:
    """Pasted into the config, they must give the same plan without the example."""
    (note,) = [note.partition("write ")[2] for note in plan["notes"] if note.startswith("to do without the example")]
    overrides = [key.replace(": ", "=", 1) for key in note.split("; ")]
    pasted = _plan(model, OmegaConf.merge(config, OmegaConf.from_dotlist(overrides)))
    if isinstance(pasted, ConfigError):
        return Verdict("wrong", [str(pasted)[:300]])
    faults = [name for name, tensor in plan["tensors"].items() if pasted["tensors"][name] != tensor]
    return Verdict("wrong" if faults else "right", faults)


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


def print_table(counts: dict[tuple[str, str], Counter[str]]) -> None:
    print(f"| | models | {' | '.join(OUTCOMES)} |\n|{'---|' * (len(OUTCOMES) + 2)}")
    for (way, what), count in sorted(counts.items(), key=lambda item: item[0][0]):
        cells = [f"{count[outcome]} ({count[outcome] / count.total():.0%})" for outcome in OUTCOMES]
        print(f"| {what}, {way} | {count.total()} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"some of: {', '.join(SETS)}")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take one model in N")
    parser.add_argument("--start", type=int, default=0, metavar="N", help="begin with the model of this index")
    parser.add_argument("--verbose", action="store_true", help="print each verdict that is not right")
    args = parser.parse_args()
    # Some default configs would fetch a backbone, and some models check values that the meta device does not have.
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_DISABLE_TORCH_CHECK="1")
    import peers

    peers.let_torchvision_import()
    counts: dict[tuple[str, str], Counter[str]] = {}
    knowns = []
    for subjects in args.sets or ["timm", "torchvision", "transformers"]:
        for name, model, flow, example in traced(islice(SETS[subjects](), args.start, None, args.every), args.verbose):
            knowns.append(known := KNOWN.get(name, NOTHING_KNOWN))
            for way, given in (("unaided", None), ("with an example", example)):
                for what, verdict in judge(model, flow, known, given).items():
                    counts.setdefault((way, what), Counter())[verdict.outcome] += 1
                    if args.verbose and verdict.outcome != "right":
                        print(f"{name}: {what}, {way}: {verdict.outcome}: {', '.join(verdict.details[:4])}", flush=True)
    print_table(counts)
    heads, depths = sum(bool(known.head) for known in knowns), sum(bool(known.blocks) for known in knowns)
    print(f"Known without any forward pass: {heads} heads and {depths} depths")


if __name__ == "__main__":
    main()
