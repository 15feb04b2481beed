"""`on_nonfinite`: skips an update whose gradients hold inf or NaN, or raises. Clipping checks without the key too."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._errors import some, warn
from ..._torch import is_capturing, is_fake
from ..engine import Need
from ..gradient_norms import measure, norm_of_waiting
from ..norms import NormMeter
from ..slices import joined
from ..update import Stage, Update

_REMEDY = "Set on_nonfinite to skip to pass over such steps, or to false for no check."
_MOST_SKIPS = 100
_SEND_EVERY = 8  # updates after which the flag on an accelerator is copied to the host


class NonFinite(Stage):
    key = "on_nonfinite"
    needs = (Need.ALL_GRADIENTS,)

    def __init__(self) -> None:
        self._has_warned = False
        self._in_a_row = 0

    def before(self, update: Update) -> None:
        # The norms are the same on all ranks, so all decide alike.
        norms = [measured.norm for measured in measure(update)]
        if update.waiting or update.runtime.peers.gathers:
            norms.append(norm_of_waiting(update))
        if all(is_fake(norm) or norm.isfinite() for norm in norms):
            self._in_a_row = 0
            return
        text = _what_is_wrong(update)
        if update.runtime.options[self.key] == "error":
            raise FloatingPointError(f"{text}, and nothing was updated. {_REMEDY}")
        self._in_a_row += 1
        if self._in_a_row >= _MOST_SKIPS:
            raise FloatingPointError(
                f"{text}. That is the {_MOST_SKIPS}th such step in a row, so the run no longer trains. Go back to a "
                "checkpoint, and lower the rate or mend the model there."
            )
        update.skipped = True
        if not self._has_warned:
            self._has_warned = True
            warn(f"{text}, so this step is skipped. Further such steps are skipped without a warning.")


def check_before_clipping(update: Update, norms: list[Tensor]) -> None:
    """Do what `on_nonfinite` does when it is left out. Clipping by a norm of NaN would spoil every gradient."""
    runtime, on_device = update.runtime, []
    if runtime.options.get(NonFinite.key) is not None or "found_inf" in vars(update.optimizer) or update.only:
        return
    for norm in norms:
        if is_fake(norm):
            continue
        if not norm.is_cpu:
            on_device.append(norm)
        elif not math.isfinite(norm.item()):
            raise FloatingPointError(f"{_what_is_wrong(update)}, and nothing was updated. {_REMEDY}")
    if on_device and not is_capturing():
        update.found_inf = runtime.instance_of(LateCheck).note(on_device)


class LateCheck:
    """Checks norms on an accelerator without waiting for it.

    A flag there stays 1 from the first bad norm on, and torch's fused kernels then leave the weights alone. The host
    reads a copy, which arrives when it may.
    """

    def __init__(self) -> None:
        self._flag: Tensor | None = None
        self._copy: Tensor | None = None
        self._unsent = 0

    def note(self, norms: list[Tensor]) -> Tensor:
        """Raise if an earlier update's flag has arrived. Else return the flag with these norms in it."""
        self._raise_if(self._copy)
        flag = torch.zeros((), dtype=torch.float32, device=norms[0].device) if self._flag is None else self._flag
        total = norms[0] if len(norms) == 1 else torch.stack([norm.to(flag.device) for norm in norms]).max()
        self._flag = flag = torch.where((total < math.inf).to(flag.device), flag, 1.0)
        self._unsent += 1
        if self._unsent == _SEND_EVERY:
            if self._copy is None:
                self._copy = torch.zeros((), dtype=torch.float32, device="cpu")
                self._copy = self._copy.pin_memory() if flag.is_cuda else self._copy  # or the copy would wait
            self._copy.copy_(flag, non_blocking=True)
            self._unsent = 0
        return flag

    def wait(self) -> None:
        """Raise if any update so far had a bad norm."""
        self._raise_if(self._flag)

    def _raise_if(self, flag: Tensor | None) -> None:
        if flag is not None and flag.item():
            self._flag = self._copy = None
            raise FloatingPointError(
                "The gradients of one of the last steps held inf or NaN. Since then torch's fused kernels have left "
                f"the weights as they were, and any other update has spoilt them: go back to a checkpoint. {_REMEDY}"
            )


@torch.no_grad()
def _what_is_wrong(update: Update) -> str:
    engine, names = update.runtime.engine, []
    for name, param, grad in zip(
        *(joined([*update.slices, *update.waiting], key) for key in ("names", "params", "grads"))
    ):
        # Times 0, only an inf or a NaN leaves a trace.
        if engine.norm([param], [None if grad is None else grad * 0], NormMeter()).isnan():
            names.append(name)
    # A NaN spreads from where it begins towards the input, so the last tensor that has one is nearest to the cause.
    order, clock = update.runtime.model.order, update.runtime.clock
    names = sorted(update.runtime.peers.join_names(names), key=lambda name: -order.get(name, len(order)))
    when = f"In step {max(update.step, clock.updates - 1)}"  # the scheduler may never be stepped
    if not names:
        return f"{when}, the norm of the gradients overflows"
    hint = " (the first of them is the last in the model)" if len(names) > 1 else ""
    return f"{when}, the gradients of {some(names)} hold inf or NaN{hint}"
