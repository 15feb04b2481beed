"""Makes `torch.distributed.checkpoint` work for tensors that have no state yet.

That package loads into the state dict of a fresh optimizer, which it first makes take a priming step, and each key of
that dict must be in the checkpoint. But a tensor that is frozen until later, or has had no gradient, has no state to
save. So for that package, and for no other caller, such a tensor has blank state, which a load drops again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from .._checkpoint.blanks import is_blank_value, without_blank
from .._checkpoint.state_dicts import state_dict_of
from .._runtime.runtime import Runtime
from .._runtime.table import GroupTable
from .blank_state import Blanks, make_blanks

_PACKAGES = (
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",  # FullyShardedDataParallel's functions also fail on a trainable tensor without state
    # torchtitan's copy of the package's functions, in the two places that it has had. Its training steps pass neither.
    *("torchtitan.components.checkpoint_utils", "torchtitan.components.optimizer.utils"),
    "torchtune.training.checkpointing",  # it hands that package the optimizer's own state dict
)


def is_the_caller() -> bool:
    """Return whether distributed checkpointing has called us. It does not announce itself, so this reads the stack."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            return True
        frame = frame.f_back
    return False


def take_priming_step(optimizer: Optimizer, runtime: Runtime) -> None:
    """Give every tensor blank state until the next step or load, and change nothing else."""
    runtime.do_deferred()
    blanks = make_blanks(optimizer, runtime, all_processes=True)
    runtime.defer(_put_in(blanks, optimizer.state, runtime.table))


def state_dict_with_blanks(optimizer: Optimizer, runtime: Runtime) -> dict[str, Any]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    is_unused = not (runtime.clock.updates or optimizer.state or any(param.grad is not None for param in params))
    # An optimizer that is saved as it is, and not through `get_state_dict`, has always had no state at step 0.
    # FullyShardedDataParallel's function takes no priming step, and would load no moments at all without blanks.
    needs_none = is_unused and runtime.engine.shows_shapes
    blanks = Blanks() if needs_none else make_blanks(optimizer, runtime, all_processes=False)
    take_out = _put_in(blanks, optimizer.state, runtime.table)
    try:
        return state_dict_of(optimizer, runtime, is_distributed=True)
    finally:
        if runtime.clock.is_fresh:  # a load may follow, and a flattened one reads only the keys that the state has
            runtime.defer(take_out)
        else:
            take_out()


def _put_in(blanks: Blanks, state: dict[Any, Any], table: GroupTable) -> Callable[[], None]:
    """Put the blanks into the optimizer, and return the function that takes out those that nobody has filled."""
    state.update({param: {**entry, **state.get(param, {})} for param, entry in blanks.entries.items()})
    for info, values in blanks.values.items():
        table.add_keys(info, values)
    params, added = list(blanks.entries), {info: list(values) for info, values in blanks.values.items()}

    def take_out() -> None:
        for param in params:
            if real := without_blank(state.pop(param, {})):
                state[param] = real
        for info, keys in added.items():
            table.remove_keys(info, [key for key in keys if is_blank_value(info.group.get(key))])

    return take_out
