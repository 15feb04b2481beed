"""One short run."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._engines.fsdp import tree_to_train
from .._errors import config_error
from .._model.tree import Model, Tree
from .._plan import build_pair
from .._planning.layout import Layout
from .._roles.keeping import Snapshot, holding_off_ctrl_c
from .._runtime.backward import has_other_processes, put_back_hooks, take_off_hooks
from .._runtime.runtime import has_modes
from .._runtime.scheduler import scheduling_of
from .._torch import is_dtensor, local_shard, summed_over
from .search import Stop

_PATIENCE = 3  # bad losses in a row, after which a trial has diverged
_TOO_HIGH = 5  # times the highest loss of the calmest trial so far


def spread_over(total_steps: int, count: int) -> list[int]:
    """Return the step of the whole run that each of a short run's steps stands for."""
    return [(2 * index + 1) * total_steps // (2 * count) for index in range(count)]


class Runner:
    """Trains the model from the same start and on the same batches, under one layout after another."""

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

    def run(self, layout: Layout, steps: Sequence[int]) -> tuple[float, int]:
        """Return the score, which is inf if the run diverged, and the number of steps that it took."""
        if self.calls_left < len(steps):
            raise Stop
        self._go_to_start()
        optimizer, scheduler = build_pair(layout, self._tree, range(len(self._tree)), start_step=0)
        needs_closure = any(link.traits.needs_closure for group in layout.groups for link in group.optimizer.chain)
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


def _set_mode(optimizer: Any, mode: str) -> None:
    if has_modes(optimizer):
        getattr(optimizer, mode)()


def _is_finite(tensor: Tensor) -> bool:
    return bool((local_shard(tensor) if is_dtensor(tensor) else tensor).isfinite().all())


def _checked(loss: Any) -> Tensor:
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
