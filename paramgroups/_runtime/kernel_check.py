"""Checks, on every step, that each parameter, its gradient and its state suit the kernel of their group.

The fused kernels pair elements by their place in memory and check nothing, so a mismatch gives wrong updates or kills
the process. A verdict depends only on the tensors' types, dtypes, devices, shapes and strides. So each step fetches
all tensors afresh, and reuses the last verdicts only if all of those are as they were.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, eq, is_not, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._config.traits import Traits
from .._planning.limits import PLAIN_TYPES, can_fuse, is_narrow_moment, why_not_fused
from .._torch import State, has_layout_test, is_dtensor, layout_test, local_shard
from .engine import Slice, joined
from .groups import LiveGroup

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Column = Sequence[Any]


class Verdict(NamedTuple):
    """Tensors of one group with equal verdicts can go to a kernel together."""

    fault: str | None = None  # no kernel can take it
    fused: bool = False  # it suits the fused kernel
    foreach: bool = False
    has_state: bool = False
    device: torch.device = torch.device("meta")
    dtype: torch.dtype | None = None
    mesh: DeviceMesh | None = None  # of a DTensor
    by_class: bool = False  # only the class's own step may call the fused kernel on it
    counts_on_device: bool = False  # its `step` is on an accelerator, or should be

    @property
    def is_ready(self) -> bool:
        """Whether we may call the fused kernel directly."""
        return self.fused and self.has_state and self.mesh is None and not self.by_class


class Batch(NamedTuple):
    """Tensors of one group that have the same verdict."""

    live: LiveGroup
    verdict: Verdict
    where: slice | list[int]  # in the columns


class Checked(NamedTuple):
    columns: list[Column]  # the parameters, the gradients, and the state under each key
    has_grad: list[bool] | None  # which tensors have a gradient; None if all have
    verdicts: Verdicts

    def take(self, batch: Batch, columns: Iterable[Column]) -> list[Column]:
        """Return, from each of `columns`, the entries of the batch's tensors that have a gradient."""
        where, has_grad = batch.where, self.has_grad
        if isinstance(where, list):
            positions = [position for position in where if not has_grad or has_grad[position]]
            return [list(map(column.__getitem__, positions)) for column in columns]
        if has_grad and not all(chosen := has_grad[where]):
            return [list(compress(column[where], chosen)) for column in columns]
        return [column[where] for column in columns]


class Verdicts:
    """The verdicts on the tensors of some groups, with tests of whether they still apply. It holds no tensor."""

    def __init__(self, verdicts: list[Verdict], slices: list[Slice], columns: list[Column], has_counts: bool) -> None:
        """Remember the verdicts on these tensors.

        With `has_counts`, the last column has step counts that we advance.
        """
        self.batches = _partition(verdicts, slices)
        self.faulty = [batch for batch in self.batches if batch.verdict.fault]
        self.ready = [batch for batch in self.batches if batch.verdict.is_ready]
        self.unready = [batch for batch in self.batches if not batch.verdict.is_ready]
        devices = {verdict.device for verdict in verdicts}
        self.device = devices.pop() if len(devices) == 1 else None  # if all are on one
        self.counters: Counters | None = None
        ready = [verdict.is_ready for verdict in verdicts]
        if has_counts and any(ready) and Counters.can_take(columns[-1], ready):
            self.counters = Counters(columns[-1], ready)
        self._tests: list[Callable[..., bool]] = []
        for column in columns[:-1] if self.counters else columns:
            # Gradients and moments mostly lie alike, and a test that they share stays in the processor's cache.
            is_alike = self._tests and self._tests[-1](*column)
            self._tests.append(self._tests[-1] if is_alike else _test_of_layouts(column))

    def hold_for(self, columns: list[Column]) -> bool:
        if self.counters and not self.counters.still_share_storage(columns[-1]):
            return False
        return all(test(*column) for test, column in zip(self._tests, columns))


def _test_of_layouts(column: Column) -> Callable[..., bool]:
    """Return a test of whether other tensors are laid out as these are."""
    is_plain = set(map(type, column)) <= PLAIN_TYPES and all(tensor.layout == torch.strided for tensor in column)
    if is_plain and has_layout_test() and len(set(map(id, column))) == len(column):
        return layout_test(column)
    layouts = list(map(_layout_of, column))
    return lambda *others: all(map(eq, map(_layout_of, others), layouts))


def _layout_of(value: Any) -> object:
    if type(value) not in PLAIN_TYPES:
        if is_dtensor(value):
            return value.shape, value.placements, id(value.device_mesh), _layout_of(local_shard(value))
        if not isinstance(value, Tensor):
            return type(value)
    return type(value), value.shape, value.dtype, value.device, value.layout == torch.strided and value.stride()


class KernelCheck:
    """Checks those of an inner optimizer's groups that have one kernel, and keep state under the same keys."""

    def __init__(self, traits: Traits, keys: tuple[str, ...], calls_directly: bool, is_asked_for: bool) -> None:
        """Prepare to check one class's tensors. `is_asked_for` says that the user has set `fused`, and not we."""
        self._traits, self._keys, self._has_counts = traits, keys, calls_directly and "step" in keys
        self._is_asked_for = is_asked_for
        self._tensors: object = None  # which groups and which of their tensors took part last
        self._verdicts: Verdicts | None = None
        self._state_ids: list[int] | None = None
        self._places: list[int] = []  # of each parameter's entry among the state's values
        # What stands in the place of state that a tensor lacks. The quick test fails where it meets one object twice.
        self._absent: dict[str, dict[int, Tensor]] = {}

    def check(self, slices: list[Slice], state: State) -> Checked:
        """Raise, by name, for a tensor that has a gradient and cannot be updated."""
        params, grads = joined(slices, "params"), joined(slices, "grads")
        lengths = list(map(len, map(attrgetter("params"), slices)))
        tensors = list(map(attrgetter("live"), slices)), lengths, list(map(id, params))
        if self._tensors != tensors:
            self._tensors, self._verdicts, self._state_ids = tensors, None, None
        has_grad = None if all(flags := list(map(is_not, grads, repeat(None)))) else flags
        if has_grad:
            # An idle tensor stands in for its own gradient, so that the verdicts hold whichever tensors are idle.
            grads = [param.detach() if grad is None else grad for param, grad in zip(params, grads)]
        entries = self._entries(params, state)
        columns: list[Column] = [params, grads, *[self._column(entries, key) for key in self._keys]]
        if not (self._verdicts and self._verdicts.hold_for(columns)):
            verdicts = [judge(self._traits, self._keys, self._is_asked_for, *row) for row in zip(*columns)]
            self._verdicts = Verdicts(verdicts, slices, columns, self._has_counts)
        checked = Checked(columns, has_grad, self._verdicts)
        for batch in self._verdicts.faulty:
            if names := checked.take(batch, [joined(slices, "names")])[0]:
                raise RuntimeError(f"{names[0]} {batch.verdict.fault} Nothing was updated.")
        return checked

    def _entries(self, params: list[Tensor], state: State) -> list[Any]:
        """Return each tensor's state. It is not looked up by key, because a tensor's hash is a Python function."""
        if (ids := list(map(id, state))) != self._state_ids:
            place_of = {key: place for place, key in enumerate(ids)}
            self._state_ids, self._places = ids, [place_of.get(id(param), -1) for param in params]
        return list(map([*state.values(), {}].__getitem__, self._places))

    def _column(self, entries: list[dict[str, Tensor]], key: str) -> Column:
        try:
            return tuple(map(itemgetter(key), entries))
        except KeyError:
            absent = self._absent.setdefault(key, defaultdict(_absent))
            return [entry[key] if key in entry else absent[place] for place, entry in enumerate(entries)]


def _absent() -> Tensor:
    return torch.empty(0, dtype=torch.bool, device="cpu")


def _is_absent(value: object) -> bool:
    return value is None or (type(value) is Tensor and value.dtype == torch.bool and not value.numel())


def _partition(verdicts: list[Verdict], slices: list[Slice]) -> list[Batch]:
    batches, start = [], 0
    for group_slice in slices:
        alike: dict[Verdict, list[int]] = {}
        stop = start + len(group_slice.params)
        for position in range(start, stop):
            alike.setdefault(verdicts[position], []).append(position)
        batches += [
            Batch(group_slice.live, verdict, slice(start, stop) if len(alike) == 1 else positions)
            for verdict, positions in alike.items()
        ]
        start = stop
    return batches


def judge(traits: Traits, keys: tuple[str, ...], is_asked_for: bool, param: Tensor, grad: Any, *state: Any) -> Verdict:
    present = {key: value for key, value in zip(keys, state) if not _is_absent(value)}
    if not all(isinstance(value, Tensor) for value in present.values()):
        return Verdict()
    is_whole = len(present) in (0, len(keys))
    step = present.pop("step", None)
    moments = list(present.values())
    is_narrow = is_asked_for and bool(moments) and all(is_narrow_moment(traits, param, moment) for moment in moments)
    if fault := _fault(traits, param, grad, moments, is_narrow):
        return Verdict(fault)
    others = [grad, *moments]
    is_sound = is_whole and (step is None or step.dtype in (torch.float32, torch.float64))
    is_sound = is_sound and grad.dtype == param.dtype and all(t.layout == torch.strided for t in others)
    foreach = is_sound and all(moment.dtype == param.dtype for moment in moments)
    fused = is_sound and (foreach or is_narrow) and not param.is_meta and is_counter(step, param)
    mesh, local = None, param
    if is_dtensor(param):
        fused = fused and all(is_dtensor(t) and t.placements == param.placements for t in others)
        mesh, local, others = param.device_mesh, local_shard(param), [local_shard(t) for t in others if is_dtensor(t)]
    fused = fused and all(lie_alike(local, other) for other in others)
    is_tried = can_fuse(traits, param) and can_fuse(traits, local) and set(map(type, others)) <= PLAIN_TYPES
    # Where the user has asked for the kernel, torch decides about other devices and subclasses, as by hand.
    is_left_to_torch = is_asked_for and not why_not_fused(traits, param) and not why_not_fused(traits, local)
    return Verdict(
        fused=fused and (is_tried or is_left_to_torch),
        foreach=foreach,
        has_state=bool(present) or not keys,
        device=param.device,
        dtype=param.dtype,
        mesh=mesh,
        by_class=is_narrow or not is_tried,
        counts_on_device="step" in keys and not (param if step is None else step).is_cpu,
    )


def _fault(traits: Traits, param: Tensor, grad: Tensor, moments: list[Tensor], is_narrow: bool) -> str | None:
    remedy = "After such a change of the model, call factory.refresh."
    for moment in moments:
        if moment.shape != param.shape:
            return f"has the shape {tuple(param.shape)}, but its state is for {tuple(moment.shape)}. {remedy}"
        if moment.device != param.device:
            return f"is on {param.device}, but its state is on {moment.device}. {remedy}"
        if traits.needs_gradients_dtype and moment.dtype != grad.dtype and param.ndim and not is_narrow:
            remedy = remedy if grad.dtype == param.dtype else "Leave its grad_dtype at its own dtype."
            return f"has a gradient of {grad.dtype}, but state of {moment.dtype}. {remedy}"
    if grad.shape != param.shape:
        return f"has the shape {tuple(param.shape)}, but its gradient has {tuple(grad.shape)}. Clear the old gradient."
    return None


def is_counter(step: Tensor | None, param: Tensor) -> bool:
    if step is None:
        return True
    return type(step) is Tensor and (step.dtype, step.device, step.numel()) == (torch.float32, param.device, 1)


def lie_alike(param: Tensor, other: Tensor) -> bool:
    """Return whether equal places in memory hold elements of equal index."""
    if other.device != param.device or other.shape != param.shape:
        return False
    ours, theirs = param.stride(), other.stride()
    return ours == theirs or all(size == 1 or a == b for size, a, b in zip(param.shape, ours, theirs))


# Adam's step counts on the CPU, where adding 1 to each of them takes half as long as the update of a small tensor.


class Counters:
    """Moves the `step` tensors into the elements of one array, so that one addition advances them all.

    Each stays the object that it was, with a storage of its own, and can be read, written, saved or replaced.
    """

    def __init__(self, steps: Sequence[Tensor], used: list[bool]) -> None:
        """Make the step counts views of one array. `used` says which of `steps` to take in."""
        self._used = np.array(used)
        self._counts = np.array([float(step) if is_used else 0 for step, is_used in zip(steps, used)], np.float32)
        for place in np.flatnonzero(self._used).tolist():
            steps[place].data = torch.from_numpy(self._counts[place : place + 1].reshape(steps[place].shape))
        self._addresses = list(map(Tensor.data_ptr, steps))

    @staticmethod
    def can_take(all_steps: Sequence[Tensor], used: list[bool]) -> bool:
        """Return False where somebody else relies on the memory that they are in."""
        steps = list(compress(all_steps, used))
        if (
            set(map(type, all_steps)) != {Tensor}
            or torch.is_inference_mode_enabled()
            or any(map(Tensor.is_inference, steps))
        ):
            return False
        is_own = (step.is_cpu and not step.is_shared() and step.untyped_storage().nbytes() == 4 for step in steps)
        return all(is_own) and len(set(map(Tensor.data_ptr, steps))) == len(steps)

    def still_share_storage(self, steps: Sequence[Tensor]) -> bool:
        """Return whether `steps` are still the elements of the array."""
        try:
            return list(map(Tensor.data_ptr, steps)) == self._addresses
        except (TypeError, RuntimeError):  # no tensor, or one without a storage
            return False

    def advance(self, steps: Sequence[Tensor], has_grad: list[bool] | None) -> Sequence[Tensor]:
        """Add 1, and return the counts for the kernel. If they are equal, that is one tensor, which stays cached."""
        moving = self._used & np.array(has_grad) if has_grad else self._used
        self._counts += moving
        counts = self._counts[moving]
        return [steps[int(moving.argmax())]] * len(steps) if len(counts) and counts.min() == counts.max() else steps
