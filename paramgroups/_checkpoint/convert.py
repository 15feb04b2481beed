"""Makes saved state and saved values fit the live tensors and groups."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Container, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.keys import CONTROLS, FREEZE_TIMES
from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import IMPLEMENTATION, LABELS
from .._config.traits import Traits
from .._config.typed import signature_of
from .._helpers import by_class, is_wrapper, map_inside, map_tensors, plain_tensors
from .._planning.limits import is_narrow_moment
from .._runtime.backward import STEP_HOOK
from .._runtime.groups import LiveGroup, entry_key, is_builtin, is_stage_key, key_of, plain
from .._runtime.runtime import Runtime
from .._schedules.descriptions import same_description
from .._torch import State, TensorState, TorchGroup, is_dtensor, local_shard, shares_storage
from .._views import precision
from .._views.precision import Scratch
from .._views.tensors import sharded_like
from .._views.view import CUT, View, join_entries, split_entry
from .match import Match
from .saved import SavedGroup

Taken = Callable[[Tensor], Tensor]


class StateConverter:
    """Converts saved state to each parameter's device, dtype and layout. A tensor in several entries stays one."""

    def __init__(self, borrower: Borrower | None = None, present: State | None = None) -> None:
        """Prepare for one load. `borrower` takes the tensors that need no conversion, unless `present` has them."""
        self._borrower, self._present = borrower, present or {}
        self._done: dict[tuple[int, Any], tuple[Tensor, Tensor]] = {}
        self._last: tuple[Tensor | None, set[int]] = None, set()

    def forget(self) -> None:
        """Let go of the tensors so far, where they were only a step on the way."""
        self._done.clear()

    def _ids_in_live_state(self, param: Tensor) -> set[int]:
        if self._last[0] is not param:  # the pieces of one tensor come one after the other
            self._last = param, set(map(id, plain_tensors(self._present.get(param))))
        return self._last[1]

    def entry(
        self,
        entry: TensorState,
        param: Tensor,
        group: TorchGroup,
        traits: Traits,
        old_dtype: str | None,
        owner: Tensor | None = None,
    ) -> dict[Any, Any]:
        """Move one tensor's state to its device. Cast torch's moments, and state that had `old_dtype`, to its dtype.

        `owner` is the parameter, where `param` only stands for one of its targets.
        """
        moments = (*traits.moments, *traits.optional_moments.values(), *traits.factored)
        if not self._borrower and old_dtype == str(param.dtype) and _is_in_place(entry, param):
            return entry
        live_ids = self._ids_in_live_state(param if owner is None else owner)

        def taken(tensor: Tensor) -> Tensor:
            return self._borrower.take(tensor) if self._borrower and id(tensor) not in live_ids else tensor

        def carry(value: Tensor, key: object) -> Tensor:
            memo = (id(value), param.device)
            if memo not in self._done:
                if key in moments and (traits.is_torch or old_dtype is None):
                    # SGD's momentum has the dtype of the gradient, which need not be the parameter's.
                    takes_dtype = old_dtype is None or value.dtype != getattr(param, "grad_dtype", param.dtype)
                    if old_dtype == str(param.dtype) and group.get("fused") and is_narrow_moment(traits, param, value):
                        takes_dtype = False
                else:  # only if it has the parameter's shape and old dtype, and that dtype has changed
                    takes_dtype = old_dtype == str(value.dtype) != str(param.dtype) and value.shape == param.shape
                is_float = value.is_floating_point() and param.is_floating_point()
                dtype = param.dtype if takes_dtype and is_float else value.dtype
                self._done[memo] = value, _converted(value, key, dtype, param, group, key in moments, taken)
            return self._done[memo][1]

        if not self._borrower and all(isinstance(value, Tensor) for value in entry.values()):
            return {key: carry(value, key) for key, value in entry.items()}
        carried: dict[Any, Any] = map_tensors(entry, carry)
        return carried


def _converted(
    value: Tensor, key: object, dtype: torch.dtype, param: Tensor, group: TorchGroup, is_moment: bool, taken: Taken
) -> Tensor:
    """Return the tensor as the parameter needs it. `taken` is applied where it needs no change."""
    device = param.device
    if key == "step" and not is_wrapper(value):
        on_device = group.get("fused") or group.get("capturable")
        device, dtype = (device, torch.float32) if on_device else (torch.device("cpu"), value.dtype)
    elif is_wrapper(value.to_local() if is_dtensor(value) else value):  # a copy into a plain one would unpack it
        return map_inside(value, lambda inner: taken(inner) if inner.device == device else inner.detach().to(device))
    elif value.shape == param.shape and value.layout == torch.strided:
        if is_dtensor(param) and not is_dtensor(value):
            from torch.distributed.tensor import distribute_tensor

            value = distribute_tensor(value.to(device), param.device_mesh, param.placements, src_data_rank=None)
        # The fused kernels pair elements by their place in memory.
        if (is_moment or group.get("fused")) and _layout_of(value) != _layout_of(param):
            return torch.empty_like(param, dtype=dtype).copy_(value.detach())
    if (value.device, value.dtype) != (device, dtype):
        return value.detach().to(device, dtype)
    if value.layout != torch.strided:
        return value.detach().clone()
    return map_inside(value, taken)


def _layout_of(tensor: Tensor) -> Hashable:
    if is_dtensor(tensor):
        return tensor.device_mesh, tensor.placements, local_shard(tensor).stride()
    return tensor.stride()


def _is_in_place(entry: TensorState, param: Tensor) -> bool:
    """Return whether all state is on the CPU, contiguous and of the parameter's dtype, which is the common case."""
    if not (type(param) is torch.nn.Parameter and param.is_cpu and param.is_contiguous()):
        return False
    for key, value in entry.items():
        dtype = torch.float32 if key == "step" else param.dtype
        if type(value) is not Tensor or value.dtype is not dtype or not value.is_cpu or value.is_sparse:
            return False
        if not value.is_contiguous():
            return False
    return True


def without_torchs_cast(given: Any, loaded: Any, param: Tensor) -> Any:
    """Undo the casts of `Optimizer.load_state_dict` in what a class's own load has stored.

    That casts every tensor to the parameter's dtype, and rebuilds strings and deques wrongly.
    """
    if isinstance(given, Tensor) and isinstance(loaded, Tensor):
        if is_wrapper(given) or given.layout != torch.strided or not given.dtype != loaded.dtype == param.dtype:
            return loaded
        was_only_cast = given.shape == loaded.shape and torch.equal(given.to(loaded), loaded)
        return given if was_only_cast else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        loaded.update({key: without_torchs_cast(given[key], loaded[key], param) for key in given if key in loaded})
    elif type(given) is type(loaded) and type(given) in (list, tuple, deque) and len(given) == len(loaded):
        items = [without_torchs_cast(old, new, param) for old, new in zip(given, loaded)]
        return deque(items, given.maxlen) if type(given) is deque else type(given)(items)
    return given if isinstance(given, str) and str(loaded).startswith("<generator") else loaded


# Converts the state of a tensor that its class sees in another view, one target at a time.


def converted_entry(
    converter: StateConverter,
    live: LiveGroup,
    view: View | None,
    param: Tensor,
    entry: TensorState,
    traits: Traits,
    dtype: str | None,
) -> TensorState:
    """Convert one tensor's saved state for its present view. `dtype` is what the class saw when it was saved."""
    group = live.with_kernel()
    if view and view.is_default and traits.is_elementwise and not view.cut:
        view = None  # its state is that of a plain bfloat16 tensor, and needs no copy
    if view is None and not any(map(is_stage_key, entry)):
        return converter.entry(entry, param, group, traits, dtype)
    view = view or View()
    stage_state, pieces = split_entry(entry, view.target_count)
    for index, piece in enumerate(pieces):
        like = _like_target(view, param, index)
        if precision.NARROW in stage_state or (
            view.precision == "master" and stage_state.keys().isdisjoint(precision.KEYS)
        ):
            precision.widen_moments(piece := _with_own_dicts(piece), stage_state, Scratch())
        pieces[index] = converter.entry(piece, like, group, traits, dtype, owner=param)
        if view.precision == "stochastic":
            for holder, key in precision.averages_in(pieces[index], like.shape, traits):
                holder[key] = holder[key].bfloat16()
                if view.stores_draws:
                    precision.note_narrow(stage_state, key)
    if view.precision == "stochastic":
        converter.forget()  # its float32 moments
    stage_state = {key: value for key, value in stage_state.items() if is_wanted(key, live, view, param)}
    has_rows = view.cut and view.cut.rows is not None
    like = torch.empty(0, device=param.device) if has_rows else param
    return join_entries(view, converter.entry(stage_state, like, {}, Traits(), None, owner=param), pieces)


def is_wanted(key: str, live: LiveGroup, view: View, param: Tensor) -> bool:
    """Return whether today's config still has a use for one of the stages' keys."""
    if key == precision.NARROW:
        return view.stores_draws
    if key in precision.KEYS:
        return key == precision.key_for(view, param.dtype)
    return key == CUT or any(value and key.startswith(entry_key(name, "")) for name, value in live.configured.items())


def _with_own_dicts(entry: TensorState) -> TensorState:
    return {key: _with_own_dicts(value) if type(value) is dict else value for key, value in entry.items()}


def _like_target(view: View, param: Tensor, index: int) -> Tensor:
    """Return a tensor with a target's shape, dtype and layout, and without values."""
    dtype = torch.float32 if view.precision else param.dtype
    if not view.cut:
        return torch.empty_like(param, dtype=dtype) if view.precision else param
    piece = torch.empty(view.cut.piece_shapes[index], dtype=dtype, device=param.device)
    return sharded_like(piece, param) if view.cut.rows is None else piece


# Takes tensors over from a state dict without a second copy, and yet never writes into memory that its owner sees.
#
# torch's own load shares the tensors, so a step changes the state dict too. A copy would double the state's memory
# during the load. So we share at first, and copy only if the other tensor still exists at the next step.
# torch's own copy on write cannot serve: CUDA's kernels pass it by, and it crashes on tensors from `torch.load`.


_SMALL = 4096  # bytes up to which a copy costs less than keeping track of the tensor


class Borrower:
    """Serves one load."""

    def __init__(self) -> None:
        self._shared: list[weakref.ref[Tensor]] = []

    def take(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the same values, dtype, device and layout."""
        tensor = tensor.detach()
        is_small = not tensor.ndim or (tensor.is_cpu and tensor.nbytes <= _SMALL)
        if is_small or tensor.is_inference() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            return tensor.clone()
        self._shared.append(weakref.ref(tensor))
        return tensor

    def separate_before_next_step(self, runtime: Runtime) -> None:
        """Copy the shared tensors before any optimizer's next step, since the one that was saved may go on training."""
        if not self._shared:
            return
        STEP_HOOK.listen(self)
        runtime.defer(self._separate)

    def before_any_step(self, optimizer: Optimizer) -> None:
        self._separate()

    def _separate(self) -> None:
        for reference in self._shared:
            if (tensor := reference()) is not None and _may_have_another_owner(tensor):
                tensor.data = tensor.clone()
        self._shared = []
        STEP_HOOK.stop(self)


def _may_have_another_owner(tensor: Tensor) -> bool:
    """Return whether other code may write to this memory: another tensor, numpy, or a file that is mapped."""
    return shares_storage(tensor) or (tensor.is_cpu and not tensor.untyped_storage().resizable())


# Carries a group's values over from the groups that its tensors were in. Where the config has changed, it wins.


# Only in a state dict.
ONLY_STORED = ("param_shapes", "param_dtypes", "scheduler_step", "scheduler_tokens", "has_no_state")
# What torch's schedulers keep in a group in proportion to its base rate.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def converted_values(match: Match, live: LiveGroup, cls: type) -> dict[str, Any]:
    """Return the saved values that a group takes, and note in the report those that it does not."""
    sources, options = match.sources[live], _options_of(cls)
    offers = [_values_from(match, live, source, options) for source in sources]
    values = dict(offers[0]) if offers else {}
    # Where groups were merged, an edit of one of them must not spread to the tensors of the others.
    if len(offers) > 1:
        for key, ours in live.configured["values"].items():
            found = [plain(offer.get(key, ours)) for offer in offers]
            if not all(map(is_builtin, found)) or all(_are_close(value, found[0]) for value in found):
                continue
            what = "momentum" if key == key_of(live.group, "momentum") else key
            # A refresh keeps what the user has set in a group that remains. A running value, such as a count,
            # has no other source.
            remains = sources[0].name == live.name and sources[0].tensors[0].tensor is not None
            if not remains and (key in ("lr", "weight_decay") or ours in found):
                values.pop(key, None)
            if not live.configured.get(SCHEDULE_KEYS.get(what, "")) and not (key == "lr" and live.frozen_until):
                listed = ", ".join(f"{value} in {source.name}" for value, source in zip(found, sources))
                match.note_change(f"{live.name}: {key} {listed} -> {plain(values.get(key, ours))}")
    return values


@by_class
def _options_of(cls: type) -> set[str]:
    return {"lr", "weight_decay", "betas", "momentum", *signature_of(cls).defaults}


def _are_close(a: object, b: object, tolerance: float = 1e-6) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return all(_are_close(x, y, tolerance) for x, y in zip(a, b))
    return math.isclose(a, b, rel_tol=tolerance) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def _values_from(match: Match, live: LiveGroup, source: SavedGroup, options: Container[str]) -> dict[str, Any]:
    group, stored, now = live.group, source.values, live.configured
    then = stored.get("configured") or _guess_configured(stored, live, options)
    before, after = then["values"], now["values"]
    if base := stored_base(live, source):
        after = {**after, "lr": base}
    differing = [key for key in after if key in before and not _are_close(plain(before[key]), after[key], 1e-10)]
    removed = [key for key in before if key not in after and key not in (*_RATES, *LABELS)] if source.optimizer else []
    if "param_shapes" in stored or source.scaled_by is not None:  # else they may have been left out
        then, now = ({**dict.fromkeys(CONTROLS), **configured} for configured in (then, now))
    changed_settings = [key for key in CONTROLS if key in now and _has_changed(key, then, now, live)]
    for key in (*differing, *removed):
        match.note_change(f"{live.name}: {key} {plain(before[key])} -> {after.get(key)}")
    for key in changed_settings:
        match.note_change(f"{live.name}: {key} {then[key]} -> {now[key]}")

    # A changed lr is loaded and rescaled below, unless its schedule or its freezing has changed too.
    not_loaded = {"params", *LABELS, *ONLY_STORED, *IMPLEMENTATION, *differing, *removed} - {"lr"}
    for what, key in SCHEDULE_KEYS.items():
        if key in changed_settings or (what == "lr" and not set(FREEZE_TIMES).isdisjoint(changed_settings)):
            not_loaded.add(key_of(group, what))
            if what == "lr" and key in changed_settings:
                match.rescheduled.append(live.name)
    if "option_schedules" in changed_settings:
        not_loaded.update(key_of(group, what) for what, _ in then["option_schedules"] or ())
    if "schedule" in changed_settings:  # it may have cycled the momentum
        not_loaded.add(key_of(group, "momentum"))
    values = {key: value for key, value in stored.items() if key not in not_loaded}
    for key in values.keys() & after.keys():
        if isinstance(after[key], float) and not isinstance(plain(values[key]), (int, float, type(None))):
            raise ValueError(f"The checkpoint is damaged: {key} of {live.name} is {values[key]!r}.")
    if "lr" in differing:
        for key in values.keys() & set(_RATES):
            if before["lr"] and after["lr"] is not None:
                values[key] = plain(values[key]) / before["lr"] * after["lr"]
            else:
                del values[key]
    return values


def stored_base(live: LiveGroup, source: SavedGroup) -> float | None:
    """Return the base value that an added group takes from a checkpoint, or None if it keeps its own."""
    base: float | None = plain(source.values.get("initial_lr")) if live.takes_stored_lr else None
    return base


def _has_changed(key: str, then: dict[str, Any], now: dict[str, Any], live: LiveGroup) -> bool:
    """Return whether a setting has changed since the save. Another batch size is no change if tokens were counted."""
    before = then.get(key, now[key])
    return not any(
        same_description(before, value, live.defaults) for value in (now[key], live.in_tokens.get(key, now[key]))
    )


def _guess_configured(stored: TorchGroup, live: LiveGroup, options: Container[str]) -> dict[str, Any]:
    """Guess which values a plain torch checkpoint was configured with. It holds only those in force."""
    values = {**stored, "lr": plain(stored.get("initial_lr", stored.get("lr")))}
    is_cut = "initial_lr" not in stored and live.follows_metric
    if "max_lr" in stored or "lr" not in stored or is_cut:
        values.pop("lr")
    if "max_momentum" in stored or live.configured["momentum_schedule"]:
        values.pop(key_of(live.group, "momentum"), None)
    if live.configured["weight_decay_schedule"]:
        values.pop("weight_decay", None)
    # What a class counts in its groups, such as Prodigy's `d`, is no option and has not been changed by the config.
    return {"values": {key: value for key, value in values.items() if key in options}}


def is_driven_by_position(sources: list[SavedGroup]) -> bool:
    """Return whether a scheduler that is not ours has left its base rates in these groups."""
    for source in sources:
        ours = source.values.get("configured", {"values": {}})
        if "initial_lr" in source.values and not (ours.get("schedule") or ours.get("frozen_until")):
            return "initial_lr" not in ours["values"] and source.optimizer is not None
    return False
