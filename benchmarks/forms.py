"""Trains every optimizer class under `precision`, `in_backward`, `rows` and `split`, and compares with the run by hand.

scripts/sweep forms [--only master,rows] [GLOB ...]

By hand, the class gets float32 copies, rows or pieces as parameters of their own.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from optimizer_classes import LIBRARIES, Model, by_hand, classes_of
from optimizers import DIFFERENT, EQUAL, SOUND, Case, Run, outcomes
from peers import let_torchvision_import
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from paramgroups import ConfigError, OptimizerFactory
from paramgroups._planning.limits import rounds_by_default

CHECKS = (
    "trains",
    "resumes_by_state_dict",
    "resumes_by_save_state",
    "survives_a_copy",
    "survives_a_refresh",
    "combines",
)


@dataclasses.dataclass(frozen=True)
class Mode:
    config: dict[str, Any]
    dtype: torch.dtype = torch.float32
    cut: Callable[[Tensor], Iterable[Tensor]] = lambda tensor: [tensor]  # for the tensors of the first group


MODES = {
    "master": Mode({"precision": "master"}, torch.bfloat16),
    "stochastic": Mode({"precision": "stochastic"}, torch.bfloat16),
    "bfloat16": Mode({}, torch.bfloat16),
    "in_backward": Mode({"in_backward": True}),
    "rows": Mode({"rules": {"some": {"match": "body", "rows": "1::2"}}}, cut=lambda tensor: [tensor[1::2]]),
    "split": Mode({"rules": {"halves": {"match": "body", "split": 2}}}, cut=lambda tensor: tensor.chunk(2)),
}


class Copies(nn.Module):
    """Has the parameters that the class gets by hand. Its loss is that of the model with their values."""

    def __init__(self, model: Model, mode: Mode) -> None:
        super().__init__()
        self._model, self._mode = [model], mode  # in a list, so that its parameters are not ours
        self.body, self.head = (
            nn.ParameterList(view.detach().float().clone().contiguous() for view in self._views(part, lambda p: p))
            for part in ("body", "head")
        )

    def _views(self, part: str, of: Callable[[Any], Any]) -> list[Tensor]:
        cut = self._mode.cut if part == "body" else lambda tensor: [tensor]
        return [view for param in getattr(self._model[0], part).parameters() for view in cut(of(param))]

    def filled(self) -> Model:
        for view, own in zip(
            [*self._views("body", Tensor.detach), *self._views("head", Tensor.detach)], self.parameters()
        ):
            view.copy_(own.detach())
        return self._model[0]

    def loss(self, step: int) -> Tensor:
        (model := self.filled()).zero_grad()
        (loss := model.loss(step)).backward()
        grads = [view for part in ("body", "head") for view in self._views(part, lambda p: p.grad.to_dense())]
        return _WithGradients.apply(loss.detach(), [grad.float() for grad in grads], model.sparse, *self.parameters())


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, grads: list[Tensor], is_sparse: bool, *params: Tensor) -> Tensor:
        context.grads = [grad.to_sparse(1) if is_sparse else grad.contiguous().clone() for grad in grads]
        return loss.clone()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return None, None, None, *context.grads


class FormCase(Case):
    def __init__(self, path: str, cls: type, name: str) -> None:
        super().__init__(path, cls)
        self._name, self._mode = name, MODES[name]
        self._config = {**self._config, **self._mode.config}

    def _model(self) -> Model:
        return Model(self._recipe).to(self._mode.dtype)

    def _rounds_by_itself(self) -> bool:
        with contextlib.suppress(ConfigError):
            return not rounds_by_default(OptimizerFactory(**self._config)._settings.top)
        return False

    def _theirs(self) -> Run:
        if self._name == "in_backward" or (self._name == "bfloat16" and self._rounds_by_itself()):
            return super()._theirs()
        copies: Any = Copies(self._model(), self._mode)
        optimizer = by_hand(self._cls, self._recipe, copies)
        inner = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer.base
        scheduler = LambdaLR(inner, lambda step: 1 - step / 16) if self._recipe.rates else None
        return Run(copies, optimizer, scheduler, self._recipe.calls)

    def _compare(self, ours: Run, theirs: Run, tolerance: float = 0.0) -> str:
        if (
            self._name in ("stochastic", "bfloat16")
            and isinstance(theirs.model, Copies)
            and not isinstance(ours.model, Copies)
        ):
            return self._compare_means(ours.model, theirs.model)
        runs = [
            Run(run.model.filled(), None, None, "") if isinstance(run.model, Copies) else run for run in (ours, theirs)
        ]
        if tolerance and self._mode.dtype == torch.bfloat16:  # another kernel may tip a weight into its neighbour
            tolerance = 2e-3
        if tolerance and self._cls is torch.optim.Muon:  # its batches round in bfloat16 in another order
            tolerance = 2e-3
        return super()._compare(runs[0], runs[1], tolerance)

    def _compare_means(self, ours: Model, theirs: Copies) -> str:
        """Our change, projected onto theirs, must be as long as that, within a tenth and the rounding's noise."""
        start, mine, expected = (
            torch.cat(
                [param.detach().double().flatten() for part in (model.body, model.head) for param in part.parameters()]
            )
            for model in (self._model(), ours, theirs)
        )
        change, error = expected - start, mine - expected
        noise = error.norm() / change.norm() / len(change) ** 0.5
        return EQUAL if abs(error @ change / (change @ change)) < 0.1 + 4 * noise else DIFFERENT


def form_outcomes(path: str, cls: type, mode: str) -> dict[str, str]:
    return outcomes(path, cls, FormCase(path, cls, mode), CHECKS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", default=["*"], help="of dotted paths, such as 'timm.*'")
    parser.add_argument("--only", default=",".join(MODES), help="some of: %(default)s")
    args = parser.parse_args()
    torch.set_num_threads(1)
    let_torchvision_import()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    classes = {path: cls for library in LIBRARIES for path, cls in classes_of(library).items()}
    counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for mode in args.only.split(","):
        for path in [path for path in classes if any(fnmatchcase(path, glob) for glob in args.globs)]:
            for check, outcome in form_outcomes(path, classes[path], mode).items():
                counts[mode, check][outcome if outcome in SOUND else "FAULT"] += 1
                if outcome != EQUAL:
                    print(f"{mode} {path} {check}: {outcome}", flush=True)
    print("\n| under | check | outcomes |\n|---|---|---|")
    for (mode, check), counted in counts.items():
        print(
            f"| {mode} | {check.replace('_', ' ')} | {', '.join(f'{n} {text}' for text, n in counted.most_common())} |"
        )
    sys.exit(any(counted["FAULT"] for counted in counts.values()))


if __name__ == "__main__":
    main()
