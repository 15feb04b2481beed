"""Trains every optimizer class of ten libraries by hand and through the factory, and compares the weights.

scripts/sweep [GLOB ...]
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from optimizer_classes import LIBRARIES, Model, by_hand, classes_of, config_for, recipe_for
from peers import let_torchvision_import
from torch.optim.lr_scheduler import LambdaLR

from paramgroups import ConfigError, OptimizerFactory, infer_config, load_state, named_state_dict, save_state
from paramgroups._errors import ParamGroupsWarning

STEPS, STOP, THAW = 8, 4, 3
EQUAL, REFUSED, NOT_BY_HAND, NEEDS_PICKLE = "equal", "refused by name", "not by hand", "needs pickle"
AS_BY_HAND = "inexact, as by hand"  # the class keeps state outside its state dict
DIFFERENT = "DIFFERENT"


@dataclasses.dataclass
class Run:
    model: Model
    optimizer: Any
    scheduler: Any
    calls: str
    before_step: Callable[[int], None] = lambda step: None

    def train(self, steps: Iterable[int]) -> Run:
        with contextlib.suppress(AttributeError):  # only the schedule-free ones have modes
            self.optimizer.train()
        for step in steps:
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(step)

            def closure(step: int = step) -> Any:
                self.optimizer.zero_grad()
                with torch.enable_grad():
                    (loss := self.model.loss(step)).backward(create_graph=self.calls == "hessian")
                self.before_step(step)
                return loss

            if self.calls != "closure":
                closure()
            self.optimizer.step(*[closure] * (self.calls in ("closure", "both")))
            if self.scheduler:
                self.scheduler.step()
        return self

    def stored(self) -> list[Any]:
        torch.save([item and item.state_dict() for item in (self.optimizer, self.scheduler)], file := io.BytesIO())
        return list(torch.load(io.BytesIO(file.getvalue()), weights_only=False))

    def resume(self, other: Run) -> Run:
        self.model.load_state_dict(other.model.state_dict())
        for item, state in zip((self.optimizer, self.scheduler), other.stored()):
            if item and state:
                item.load_state_dict(state)
        return self


class Case:
    """One class. Each public method is a check, and gives its outcome."""

    def __init__(self, path: str, cls: type) -> None:
        self._cls, self._recipe = cls, recipe_for(path)
        self._config = config_for(path, self._recipe)
        # We choose the kernel for torch's classes, and kernels round differently.
        self._tolerance = 1e-5 if path.startswith("torch.") else 0.0

    def _model(self) -> Model:
        return Model(self._recipe)

    def _theirs(self) -> Run:
        model = self._model()
        optimizer = by_hand(self._cls, self._recipe, model)
        inner = optimizer if isinstance(optimizer, torch.optim.Optimizer) else optimizer.base
        scheduler = LambdaLR(inner, lambda step: 1 - step / 16) if self._recipe.rates else None
        return Run(model, optimizer, scheduler, self._recipe.calls)

    def _ours(self, **groups: dict[str, Any]) -> Run:
        model, own = self._model(), self._config["groups"]
        if "spare" in groups:
            model.add_module("spare", torch.nn.Linear(1, 1))
        groups = {name: {**own.get(name, {}), **groups.get(name, {})} for name in {**own, **groups}}
        self._factory = OptimizerFactory(**{**self._config, "groups": groups})
        return Run(model, *self._factory(model), self._recipe.calls)

    def _compare(self, ours: Run, theirs: Run, tolerance: float = 0.0) -> str:
        pairs = zip(ours.model.parameters(), theirs.model.parameters())
        return EQUAL if all(torch.allclose(a, b, rtol=0, atol=tolerance) for a, b in pairs) else DIFFERENT

    def _by_hand(self, make: Callable[[], Run]) -> Run | None:
        try:
            run = make()
        except Exception:
            return None
        moved = self._compare(run, Run(self._model(), None, None, "")) == DIFFERENT
        return run if moved and all(param.isfinite().all() for param in run.model.parameters()) else None

    def trains(self) -> str:
        if not (theirs := self._by_hand(lambda: self._theirs().train(range(STEPS)))):
            return NOT_BY_HAND
        try:
            self._unbroken = self._ours().train(range(STEPS))
        except ConfigError as error:
            return REFUSED if self._cls.__name__ in str(error) else f"refused without its name: {error}"
        return self._compare(self._unbroken, theirs, self._tolerance)

    def _continues(self, run: Run) -> str:
        if self._compare(run.train(range(STOP, STEPS)), self._unbroken) == EQUAL:
            return EQUAL
        theirs = self._theirs().resume(self._theirs().train(range(STOP))).train(range(STOP, STEPS))
        return AS_BY_HAND if self._compare(run, theirs) == EQUAL else DIFFERENT

    def resumes_by_state_dict(self) -> str:
        return self._continues(self._ours().resume(self._ours().train(range(STOP))))

    def resumes_by_save_state(self) -> str:
        old, new = self._ours().train(range(STOP)), self._ours()
        new.model.load_state_dict(old.model.state_dict())
        with tempfile.TemporaryDirectory() as directory:
            try:
                save_state(directory, old.optimizer, old.scheduler)
            except TypeError as error:
                return NEEDS_PICKLE if "state_dict" in str(error) else str(error)
            load_state(directory, new.optimizer, new.scheduler, strict=True)
        return self._continues(new)

    def survives_a_copy(self) -> str:
        def copied(run: Run) -> Run:
            run.train(range(STOP)).model.zero_grad()
            return copy.deepcopy(run).train(range(STOP, STEPS))

        theirs = self._by_hand(lambda: copied(self._theirs()))
        try:
            ours = copied(self._ours())
        except Exception:
            if theirs:
                raise
            return NOT_BY_HAND
        if self._compare(ours, self._unbroken) == EQUAL:
            return EQUAL
        return AS_BY_HAND if not theirs or self._compare(theirs, self._unbroken) != EQUAL else DIFFERENT

    def survives_a_refresh(self) -> str:
        run = self._ours().train(range(STOP))
        self._factory.refresh(run.model, run.optimizer, run.scheduler)
        return self._compare(run.train(range(STOP, STEPS)), self._unbroken)

    def thaws(self) -> str:
        """By hand, a frozen group has no gradients and an lr of 0. Ours is stored and resumed on the way."""
        if self._recipe.one_group:
            return NOT_BY_HAND

        def frozen_by_hand() -> Run:
            run = self._theirs()
            if run.scheduler:
                run.scheduler = LambdaLR(run.optimizer, [lambda s: 1 - s / 16, lambda s: (1 - s / 16) * (s >= THAW)])
            run.before_step = lambda step: run.model.head.zero_grad() if step < THAW else None
            return run

        def resumed(make: Callable[[], Run]) -> Run:
            return make().resume(make().train(range(2))).train(range(2, STEPS))

        if not (theirs := self._by_hand(lambda: frozen_by_hand().train(range(STEPS)))):
            return NOT_BY_HAND
        ours = resumed(lambda: self._ours(head={"frozen_until": THAW}))
        if self._compare(ours, theirs, self._tolerance) == EQUAL:
            return EQUAL
        return AS_BY_HAND if self._compare(ours, resumed(frozen_by_hand)) == EQUAL else DIFFERENT

    def combines(self) -> str:
        """Beside SGD, on a tensor that the loss does not use, it must train as it does alone, also across a resume."""
        other = {"match": "spare", "optimizer": "SGD", "lr": 1.0}
        try:
            run = self._ours(spare=other).resume(self._ours(spare=other).train(range(STOP)))
        except ConfigError as error:
            return REFUSED if self._cls.__name__ in str(error) else str(error)
        return self._continues(run)

    def moves_over(self) -> str:
        """A run by hand goes on under the config that is inferred in its middle, from its state by name."""
        old = self._theirs().train(range(STOP))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "In param_groups, the positions")  # this loop reads no group
                config = infer_config(old.model, old.optimizer, old.scheduler, total_steps=16)
            state = named_state_dict(old.model, old.optimizer)
        except ValueError as error:
            return REFUSED if self._cls.__name__ in str(error) or "No config gives" in str(error) else str(error)
        model = Model(self._recipe)
        model.load_state_dict(old.model.state_dict())
        new = Run(model, *OptimizerFactory.from_config(config)(model, start_step=STOP), self._recipe.calls)
        new.optimizer.load_state_dict(state)
        if self._compare(new.train(range(STOP, STEPS)), self._unbroken, self._tolerance) == EQUAL:
            return EQUAL
        theirs = self._theirs().resume(old).train(range(STOP, STEPS))
        return AS_BY_HAND if self._compare(new, theirs, self._tolerance) == EQUAL else DIFFERENT

    def heeds_a_second_rate(self) -> str:
        """Halving the second group's lr must change the weights, or be refused."""
        if not self._recipe.rates or self._recipe.one_group:
            return NOT_BY_HAND
        try:
            run = self._ours(head={"lr": self._recipe.rates[1] / 2})
        except ConfigError as error:
            return REFUSED if self._cls.__name__ in str(error) else str(error)
        return "IGNORED" if self._compare(run.train(range(STEPS)), self._unbroken) == EQUAL else "heeded"


CHECKS = [name for name in vars(Case) if not name.startswith("_")]
SOUND = {EQUAL, REFUSED, NOT_BY_HAND, NEEDS_PICKLE, AS_BY_HAND, "heeded"}


def outcomes(path: str, cls: type, case: Case | None = None, checks: Iterable[str] = CHECKS) -> dict[str, str]:
    case, found = case or Case(path, cls), {}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", category=ParamGroupsWarning)  # ours on a sound set-up is a fault too
        for check in checks:
            try:
                found[check] = getattr(case, check)()
            except Exception as error:
                found[check] = f"{type(error).__name__}: {error}"[:300]
            if found["trains"] != EQUAL:
                break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", default=["*"], help="of dotted paths, such as 'timm.*'")
    globs = parser.parse_args().globs
    torch.set_num_threads(1)
    let_torchvision_import()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    counts: dict[str, collections.Counter[str]] = {check: collections.Counter() for check in CHECKS}
    for library in LIBRARIES:
        for path, cls in classes_of(library).items():
            for check, outcome in outcomes(path, cls).items() if any(fnmatchcase(path, glob) for glob in globs) else ():
                counts[check][outcome if outcome in SOUND else "FAULT"] += 1
                if outcome not in (EQUAL, "heeded"):
                    print(f"{path} {check}: {outcome}", flush=True)
    print("\n| check | outcomes |\n|---|---|")
    for check, counted in counts.items():
        print(f"| {check.replace('_', ' ')} | {', '.join(f'{n} {outcome}' for outcome, n in counted.most_common())} |")
    sys.exit(any(counted["FAULT"] for counted in counts.values()))


if __name__ == "__main__":
    main()
