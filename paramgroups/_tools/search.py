"""The search of `tune`: which rates to try next, and the short runs that try them.

1. All rates move together by factors of 4, for as long as the score falls. If none does better than no training, the
   trials are too short, and the search starts again with a few long ones.
2. Each group's rate moves alone, by factors of 4 and then of 2.
3. The result is lowered for the real run's length, since short runs favour high rates.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._engines.fsdp import tree_to_train
from .._errors import config_error
from .._plan import build_pair
from .._planning.data import PlanData
from .._roles.keeping import Snapshot, holding_off_ctrl_c
from .._runtime.backward import has_other_processes, put_back_hooks, take_off_hooks
from .._runtime.runtime import has_modes
from .._runtime.scheduler import scheduling_of
from .._torch import is_dtensor, local_shard, summed_over
from .._traverser import Model, Tree

# Which rates to try next. It knows nothing of models: a point is a power of 2 for each group's configured rate.


Point = tuple[int, ...]
COARSE, FINE = 2, 1  # factors of 4 and of 2
_FARTHEST = 20  # a factor of a million from the configured rate
_FLAT = 0.005  # scores that differ by a smaller share give no direction
# One group's rate leaves the others' only for a gain of this share. Smaller gains are noise, or do not last.
_WORTHWHILE = 0.015


class Stop(Exception):
    """No further trial may run."""


def trials_needed(groups: int) -> int:
    """Return how many trials a search usually takes."""
    return 7 if groups == 1 else 5 + 5 * groups


class Search:
    """Moves all rates together, and then each by itself, for as long as the score falls."""

    def __init__(self, groups: int, run: Callable[[Point], float]) -> None:
        """Start at the configured rates. `run` returns a trial's score, inf if it diverged, or raises `Stop`."""
        self._run, self._everyone = run, range(groups)
        self.best: Point = (0,) * groups
        self.scores: dict[Point, float] = {}
        self._untrained = math.inf

    def move_together(self, untrained: Callable[[], float]) -> None:
        """Find the best common factor. `untrained` gives the score before any step, once a trial has run."""
        self._try(self.best)
        self._walk(self._everyone, COARSE)
        self._untrained = untrained()
        if self._is_lost():
            self._look_further()

    @property
    def has_learnt(self) -> bool:
        """Whether the best trial is clearly better than no training. If not, low rates win by doing nothing."""
        return self.scores[self.best] < self._untrained - _FLAT * abs(self._untrained) or self._untrained == math.inf

    def move_apart(self) -> None:
        """Move each group's rate by itself, until nothing improves."""
        for stride in (COARSE, FINE):
            for group in self._everyone:
                self._walk([group], stride)
        before = None
        while before != self.best:
            before = self.best
            for groups in (self._everyone, *([group] for group in self._everyone)):
                self._walk(groups, FINE)

    def for_the_whole_run(self, times_longer: float) -> Point:
        """Return the best point, lowered for a run that is so many times longer than a trial.

        Short runs favour high rates. The rate is halved for 8 times the steps, which suited three small tasks.
        A rate stays if no higher one was tried, as it may still be too low.
        """
        halvings = round(math.log2(times_longer) / 3)
        highest = map(max, zip(*self.scores))
        return tuple(power - halvings if power < most else power for power, most in zip(self.best, highest))

    def line_of(self, group: int) -> dict[int, float]:
        """Return scores by this group's power, from trials that differ in nothing else.

        Of several such lines it takes the one that shows most around the best power, and then the latest.
        """
        lines: dict[Point, dict[int, float]] = {}
        for point, score in self.scores.items():
            lines.setdefault(point[:group] + point[group + 1 :], {})[point[group]] = score
        best = self.best[group]

        def sides_shown(line: dict[int, float]) -> tuple[bool, int]:
            return best in line, (min(line) < best) + (max(line) > best)

        return max(reversed(lines.values()), key=sides_shown)

    def _try(self, point: Point, margin: float = 0) -> bool:
        """Return whether the point beats the best so far by more than `margin`, which it then becomes."""
        if max(map(abs, point)) > _FARTHEST:
            return False
        if point not in self.scores:
            self.scores[point] = self._run(point)
        if self.scores[point] + margin < self.scores[self.best]:
            self.best = point
            return True
        return False

    def _walk(self, groups: Sequence[int], stride: int) -> None:
        for signed in (stride, -stride) if self._is_up_likelier(groups) else (-stride, stride):
            start = self.best
            scores = [self.scores[start]]
            while self._try(_moved(self.best, groups, signed), self._margin(groups)):
                scores.append(self.scores[self.best])
                if signed < 0 and len(scores) > 2 and scores[-3] - scores[-1] < _FLAT * abs(scores[-1]):
                    break  # ever lower rates only come ever closer to no training
            if self.best != start:
                return

    def _margin(self, groups: Sequence[int]) -> float:
        best = self.scores[self.best]
        if len(groups) == len(self._everyone) or not math.isfinite(best):
            return 0
        # A score may hold a large constant, so what has been learnt is a limit too.
        return _WORTHWHILE * min(abs(best), abs(self._untrained - best))

    def _is_up_likelier(self, groups: Sequence[int]) -> bool:
        if len(groups) > 1:
            return math.isfinite(self.scores[self.best])
        line, power = self.line_of(groups[0]), self.best[groups[0]]
        return line.get(power + COARSE, -math.inf) <= line.get(power - COARSE, math.inf)

    def _is_lost(self) -> bool:
        """Return whether all trials did harm, or all did the same, as when the rates are far too high or too low."""
        best, worst = min(self.scores.values()), max(self.scores.values())
        return best >= self._untrained + _FLAT * abs(self._untrained) or worst - best <= _FLAT * abs(best)

    def _look_further(self) -> None:
        start = self.best
        for distance in range(2 * COARSE, _FARTHEST + 1, 2 * COARSE):
            for signed in (-distance, distance):
                self._try(_moved(start, self._everyone, signed))
            if self.has_learnt:
                break
        self._walk(self._everyone, COARSE)


def _moved(point: Point, groups: Sequence[int], stride: int) -> Point:
    return tuple(power + stride if group in groups else power for group, power in enumerate(point))


# One short run.


_PATIENCE = 3  # bad losses in a row, after which a trial has diverged
_TOO_HIGH = 5  # times the highest loss of the calmest trial so far


def spread_over(total_steps: int, count: int) -> list[int]:
    """Return the step of the whole run that each of a short run's steps stands for."""
    return [(2 * index + 1) * total_steps // (2 * count) for index in range(count)]


class Runner:
    """Trains the model from the same start and on the same batches, under one plan after another."""

    def __init__(
        self, model: Model, tree: Tree, loss: Callable[[int], Tensor], score: Callable[[], Any] | None, most_calls: int
    ) -> None:
        self._model, self._tree, self._loss, self._score = model, tree, loss, score
        self._is_shared = has_other_processes() and (bool(tree.distributed) or any(map(is_dtensor, tree.tensors)))
        modules = {inner for module in tree.modules for inner in module.modules()}
        self._start = Snapshot(modules, tree.tensors, with_weights=True)
        self._hooks = take_off_hooks(tree.tensors)  # of an optimizer that the user has built already
        self._ceiling = math.inf
        self._untrained: float | None = None
        self.calls_left = most_calls
        self.is_interrupted = False
        self.on_call: Callable[[], None] = lambda: None

    def restore(self) -> None:
        with holding_off_ctrl_c():
            self._go_back()
            put_back_hooks(self._hooks)

    def untrained_score(self) -> float:
        """Return the score before any step. Without `score` it is the first loss, so a trial must have run."""
        if self._untrained is None:
            self._go_to_start()
            self._untrained = self._scored([])
        return self._untrained

    def run(self, data: PlanData, steps: Sequence[int]) -> tuple[float, int]:
        """Return the score, which is inf if the run diverged, and the number of steps that it took."""
        if self.calls_left < len(steps):
            raise Stop
        self._go_to_start()
        optimizer, scheduler = build_pair(data, self._tree, range(len(self._tree)), start_step=0)
        needs_closure = any(link.traits.needs_closure for group in data.groups for link in group.optimizer.chain)
        losses: list[float] = []
        _set_mode(optimizer, "train")
        for index, step in enumerate(steps):
            scheduling_of(scheduler).take_turn(step)
            try:
                losses.append(self._step(optimizer, index, needs_closure))
            except (ValueError, RuntimeError):  # such as a distribution that checks its arguments
                if not index or all(map(_is_finite, self._tree.tensors)):
                    raise
                return math.inf, index + 1
            if len(losses) >= _PATIENCE and not any(loss <= self._ceiling for loss in losses[-_PATIENCE:]):
                return math.inf, index + 1
        _set_mode(optimizer, "eval")
        if math.isfinite(score := self._scored(losses)):
            highest = max((abs(loss) for loss in losses if math.isfinite(loss)), default=0)
            self._ceiling = min(self._ceiling, _TOO_HIGH * highest or math.inf)
        return score, len(steps)

    def _go_to_start(self) -> None:
        self._go_back()
        self._start.clear_gradients()

    def _go_back(self) -> None:
        tree_to_train(self._model)  # fully_shard may have kept gathered weights
        take_off_hooks(self._tree.tensors)
        self._start.restore()

    def _step(self, optimizer: torch.optim.Optimizer, index: int, needs_closure: bool) -> float:
        found: list[float] = []

        def closure() -> Any:
            if not self.calls_left:
                raise Stop
            self.calls_left -= 1
            optimizer.zero_grad()
            with torch.enable_grad():
                loss = _checked(self._loss(index))
                loss.backward()  # also of NaN, or DDP would wait for it
            found.append(self._agreed(loss))
            self.on_call()
            return loss

        if needs_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        if self._untrained is None and not self._score:
            self._untrained = found[0]
        return found[0] if math.isfinite(found[0]) else math.nan

    def _scored(self, losses: list[float]) -> float:
        if self._score:
            with torch.no_grad():
                score = self._agreed(_as_number(self._score()))
        else:
            late = [loss for loss in losses[len(losses) * 3 // 4 :] if math.isfinite(loss)]
            score = statistics.fmean(late) if late else math.inf
        return score if math.isfinite(score) else math.inf

    def _agreed(self, value: Tensor | float) -> float:
        """Return the mean over all processes, and stop all if one was interrupted. So they all decide alike."""
        if isinstance(value, Tensor):
            value = float(value.detach().full_tensor() if is_dtensor(value) else value.detach())  # type: ignore[attr-defined]
        stops = self.is_interrupted
        if self._is_shared:
            both = torch.tensor([value, float(stops)], dtype=torch.float64, device=self._tree.tensors[0].device)
            both = summed_over(both)
            value, stops = float(both[0]) / torch.distributed.get_world_size(), bool(both[1])
        if stops:
            raise KeyboardInterrupt
        return value


def _set_mode(optimizer: Optimizer, mode: str) -> None:
    if has_modes(optimizer):
        getattr(optimizer, mode)()


def _is_finite(tensor: Tensor) -> bool:
    return bool((local_shard(tensor) if is_dtensor(tensor) else tensor).isfinite().all())


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        remedy = "Return one number as a tensor that requires grad, and leave backward to tune."
        raise config_error([("loss", f"returned {found}. {remedy}")])
    return loss


def _as_number(score: Any) -> Tensor | float:
    if isinstance(score, Tensor) and score.numel() == 1:
        return score
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        text = f"returned a {type(score).__name__}. Return one number, which is lower for a better model."
        raise config_error([("score", text)]) from None
