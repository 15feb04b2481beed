"""The one place where saved state is paired with live tensors: by identity, by name, or else by position."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from .._config.settings import IMPLEMENTATION
from .._config.traits import Traits, traits_of
from .._errors import some, warn
from .._runtime.accumulation import SUM
from .._runtime.groups import LiveGroup, is_only_of_stages
from .._torch import TensorState
from .._views.view import CUT
from .positions import Pairing, by_position, follow_new_names
from .resize import Resizer, differ_in_rows
from .saved import Saved, SavedGroup, SavedState


@dataclass(frozen=True)
class LoadReport:
    """How the state that was loaded, or carried over by `refresh`, differed from the optimizer that took it.

    Args:
        new: the tensors that start afresh. There was no state for them, or it was another optimizer class's.
        dropped: the tensors whose state was not taken.
        changed: one line for each value that differs from the stored one, such as `head: lr 0.1 -> 0.01`.
        step: from `load_state`, the step that was loaded, or None if there was none.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> factory, model = OptimizerFactory(lr=0.1), torch.nn.Linear(2, 2)
    >>> optimizer, scheduler = factory(model)
    >>> model.bias = None
    >>> factory.refresh(model, optimizer, scheduler)
    LoadReport(new=[], dropped=['bias'], changed=[], step=None)
    """

    new: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    step: int | None = None


LoadReport.__module__ = "paramgroups"


def joined_reports(reports: Iterable[LoadReport], dropped: list[str]) -> LoadReport:
    reports = list(reports)
    return LoadReport(
        new=[name for report in reports for name in report.new],
        dropped=dropped,
        changed=[line for report in reports for line in report.changed],
    )


def differing_tensors(report: LoadReport) -> list[str]:
    lines = []
    if report.new:
        lines.append(f"new, starting afresh: {some(report.new, 20)}")
    if report.dropped:
        lines.append(f"dropped, as the optimizer does not hold them: {some(report.dropped, 20)}")
    return lines


def warn_of(report: LoadReport, callers: int = 1) -> None:
    lines = differing_tensors(report)
    if report.changed:
        lines.append(f"changed, and taken from the config: {some(report.changed, 12)}")
    if lines:
        warn("The checkpoint differs from this optimizer.\n  " + "\n  ".join(lines), callers)


@dataclass
class Match:
    saved: dict[LiveGroup, list[Saved | None]] = field(default_factory=dict)  # for each tensor, the state that it takes
    sources: dict[LiveGroup, list[SavedGroup]] = field(default_factory=dict)  # where a group's tensors were
    found: set[int] = field(default_factory=set)  # the ids of the `Saved` that belong to some live tensor
    faults: list[str] = field(default_factory=list)  # a load refuses these, and a refresh drops the state
    has_other_shapes: bool = False  # among those faults
    doubtful: list[str] = field(default_factory=list)  # matched by a position that could be another tensor's
    rescheduled: list[str] = field(default_factory=list)  # the groups whose lr had another schedule
    report: LoadReport = field(default_factory=LoadReport)

    def note_change(self, line: str) -> None:
        if line not in self.report.changed[-16:]:  # one group's lines follow each other
            self.report.changed.append(line)

    def unclaimed(self, state: SavedState, model_names: Container[str] = ()) -> list[str]:
        """Return the saved tensors that nothing took, but no frozen ones that a plain optimizer merely listed."""
        left = [saved for saved in state.tensors if id(saved) not in self.found]
        return [
            str(saved.name) for saved in left if saved.entry or saved.group.optimizer or saved.name not in model_names
        ]


def match_state(
    live_groups: list[LiveGroup],
    classes: Mapping[str, type],
    state: SavedState,
    other_names: Mapping[str, list[str]],
    *,
    all_parts: SavedState | None = None,
    live_ids: set[int] | None = None,
    model_names: Sequence[str] = (),
    resizer: Resizer | None = None,
) -> Match:
    """Pair the tensors of one optimizer with `state`, which is what that optimizer had.

    `classes` go by the groups' `optimizer`. `all_parts` has the state of all optimizers that step apart from each
    other. `live_ids` are those of all tensors that a refresh keeps.
    """
    match = Match()
    candidates: Pairing = {}
    if state.by_name is None and not all_parts:
        candidates, dropped, match.doubtful = by_position(live_groups, state, list(model_names))
        match.report.dropped.extend(dropped)
    for live in live_groups:
        # The names in a group from `add_param_group` are unique only within its own optimizer.
        others = all_parts if all_parts and not live.added else None
        candidates[live] = candidates.get(live) or [
            _find(name, param, state, other_names, live_ids or set())
            or (_find(name, param, others, other_names, live_ids or set()) if others else None)
            for name, param in zip(live.names, live.group["params"])
        ]
    if state.by_name and live_ids is None and (renamed := follow_new_names(candidates, state, set(model_names))):
        match.note_change(f"new names, which take the old ones' state: {some(renamed, 4)}")
    for live in live_groups:
        found = candidates[live]
        match.found.update(id(saved) for saved in found if saved)
        _record_group(match, live, classes[live.optimizer], found, resizer)
        if not match.sources[live] and traits_of(classes[live.optimizer]).one_rate:
            # Its running rate is in every group, and would start again from a new one.
            match.sources[live] = [group for group in state.groups if group.optimizer == live.optimizer][:1]
    return match


def _find(
    name: str, param: Tensor, state: SavedState, other_names: Mapping[str, list[str]], live_ids: set[int]
) -> Saved | None:
    if id(param) in state.by_id:
        return state.by_id[id(param)]
    # Which name of a tied tensor comes first depends on the order of definition.
    for key in (name, *other_names.get(name, ())):
        saved = (state.by_name or {}).get(key)
        # A tensor that lives on under another name keeps its state to itself, unless the two were tied.
        if saved and (id(saved.tensor) not in live_ids or saved.tied):
            return saved
    return None


def _record_group(match: Match, live: LiveGroup, cls: type, found: list[Saved | None], resizer: Resizer | None) -> None:
    """Record which saved state each tensor takes, which saved groups it comes from, and what does not fit."""
    traits = traits_of(cls)
    sources: dict[SavedGroup, None] = {}
    taken: list[Saved | None] = []
    for name, param, saved in zip(live.names, live.group["params"], found):
        if saved and saved.group.optimizer not in (None, live.optimizer):
            match.note_change(f"{live.name}: optimizer {saved.group.optimizer} -> {live.optimizer}")
            _note_loss(match, saved)
            saved = None
        elif saved and resizer and resizer.state_keys.are_of_another_class(live, saved):
            match.note_change(f"{live.name}: optimizer {live.optimizer} -> another class of that name")
            _note_loss(match, saved)
            saved = None
        elif saved:
            sources[saved.group] = None
            fitted = _fitted(match, live, name, param, saved, traits, resizer)
            if fitted is None:
                _note_loss(match, saved)
            saved = fitted
        taken.append(saved)
    if traits.joint_state and any(saved and saved.entry for saved in taken) and not _is_as_saved(live, taken):
        match.faults.append(f"{cls.__name__} keeps one history over all its tensors in order, and those have changed")
        for saved in filter(None, taken):
            _note_loss(match, saved)
        taken = [None] * len(taken)
    for source in [source for source in sources if is_stacked(source, live.group["params"][0].shape)]:
        if not (ordered := restacked(source, taken)):
            text = f"keeps one stack of state for all tensors of {source.name or 'a group'}, and those have changed"
            match.faults.append(f"{cls.__name__} {text}")
            for saved in filter(None, taken):
                _note_loss(match, saved)
        taken = ordered or [None] * len(taken)
    match.report.new.extend(name for name, saved in zip(live.names, taken) if saved is None)
    for source in sources:
        match.faults += _other_class(live, source, cls)
    match.saved[live] = taken
    match.sources[live] = sorted(sources, key=lambda source: source.name not in (live.name, live.group.get("name")))


def _fitted(
    match: Match, live: LiveGroup, name: str, param: Tensor, saved: Saved, traits: Traits, resizer: Resizer | None
) -> Saved | None:
    """Return the state for the tensor's present rows and pieces, or None if the tensor starts afresh."""
    cut = resizer and resizer.model.cuts.get(name)
    if cut or (saved.entry and CUT in saved.entry):
        now = cut.text if cut else "whole"
        # A load into a blank brings no text with what `update_every` has gathered. Then the shape has to tell.
        is_its_sum = cut and is_only_of_stages(saved.entry) and _shape_of_sum(saved) == cut.chosen_shape
        before = (saved.entry or {}).get(CUT, now if is_its_sum else "whole")
        if saved.entry and resizer and name in resizer.rows:
            match.note_change(f"{name}: the state of {now} cannot follow its rows, and starts afresh")
            return None
        if saved.entry and before != now:
            match.note_change(f"{name}: {before} -> {now}")
            return None
        return saved
    shape, is_indexed = other_shape(saved, param, traits), bool(resizer and name in resizer.rows)
    if shape is None and not is_indexed:
        return saved
    shape, on_resize = shape or tuple(param.shape), live.configured.get("on_resize")
    if resizer and (is_indexed or on_resize) and differ_in_rows(shape, param.shape, resizer.dim_of(name)):
        if on_resize == "reset" and not is_indexed:
            return None
        entry = saved.entry and resizer.resized(live, name, param, saved.entry, shape)
        if saved.entry and not entry:
            match.note_change(f"{name}: its state does not go by rows, and starts afresh")
            return None
        return saved._replace(entry=entry, shape=param.shape)
    match.has_other_shapes = True
    match.faults.append(f"{name} has the shape {tuple(param.shape)}, but its state is for {shape}")
    return None


def _shape_of_sum(saved: Saved) -> tuple[int, ...] | None:
    return tuple(saved.entry[SUM].shape) if saved.entry and SUM in saved.entry else None


def _note_loss(match: Match, saved: Saved) -> None:
    if saved.entry and saved.tensor is not None:  # a load lists it as new, and only a refresh as dropped too
        match.report.dropped.append(str(saved.name))


def other_shape(saved: Saved, param: Tensor, traits: Traits) -> tuple[int, ...] | None:
    """Return the shape for which the state was made, if it is another."""
    entry = saved.entry or {}
    if CUT in entry:  # its state has the shapes of its pieces
        return None if saved.shape is None or tuple(saved.shape) == param.shape else tuple(saved.shape)
    # A tensor that was resized in place has its new shape, so only its state may show the old one.
    if (shape := shape_in_state(entry, param, traits)) is not None:
        return shape
    if saved.shape is None:
        is_known = traits.is_torch or not isinstance(saved.group.values["params"][0], (int, Tensor))
        return None if is_known else guess_shape_in_state(entry, param)
    if tuple(saved.shape) == param.shape or was_resized_too(entry, param, saved.shape, traits):
        return None
    return tuple(saved.shape)


def _is_as_saved(live: LiveGroup, taken: list[Saved | None]) -> bool:
    """Return whether the group has the tensors of one saved group, in their order."""
    first = taken[0]
    return first is not None and list(map(id, taken)) == list(map(id, first.group.tensors))


def has_saved_layout(match: Match, live_groups: list[LiveGroup], groups: list[SavedGroup]) -> bool:
    """Return whether `live_groups` are `groups`, tensor for tensor."""
    ours = [list(map(id, match.saved[live])) for live in live_groups]
    return ours == [list(map(id, group.tensors)) for group in groups]


def _other_class(live: LiveGroup, source: SavedGroup, cls: type) -> list[str]:
    """Report a plain checkpoint whose options show that it comes from another class."""
    if source.optimizer or not traits_of(cls).is_torch or source.values.keys() == {"params"}:
        return []
    options = live.configured["values"].keys() - {"maximize", "decoupled_weight_decay", *IMPLEMENTATION}
    missing = sorted(options - source.values.keys())
    if not missing:
        return []
    return [f"group {live.name} is {cls.__name__}, but was saved from a class without {some(missing)}"]


# Whether a tensor's state has been made for a tensor of its shape.


def shape_in_state(entry: TensorState, param: Tensor, traits: Traits) -> tuple[int, ...] | None:
    """Return the shape for which the state of a torch class was made, if it is not the tensor's."""
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            continue
        shape = list(value.shape)
        if key in traits.factored and len(shape) == param.ndim:
            shape[traits.factored[key]] = param.shape[traits.factored[key]]
        is_known = key in traits.moments or key in traits.factored or key in traits.optional_moments.values()
        if is_known and tuple(shape) != param.shape:
            return tuple(shape)
    return None


def guess_shape_in_state(entry: TensorState, param: Tensor) -> tuple[int, ...] | None:
    """Guess the same for any other class, whose state may be factored, projected or sliced.

    Only state that agrees with itself on a shape of the tensor's rank, without any of those signs, counts.
    """
    tensors = [value for value in entry.values() if isinstance(value, Tensor) and value.numel() > 1]
    shapes = {tuple(tensor.shape) for tensor in tensors}
    has_helpers = any(not isinstance(value, (Tensor, int, float, str, tuple, type(None))) for value in entry.values())
    if len(shapes) != 1 or has_helpers:
        return None
    (shape,) = shapes
    is_part = len(shape) != param.ndim or all(size <= whole for size, whole in zip(shape, param.shape))
    return None if is_part else shape


def was_resized_too(entry: TensorState, param: Tensor, old_shape: Sequence[int], traits: Traits) -> bool:
    """Return whether the state was resized with the tensor. `shape_in_state` has had no objection."""
    shapes = [value.shape for value in entry.values() if isinstance(value, Tensor) and value.ndim]
    return (param.shape in shapes or not entry.keys().isdisjoint(traits.factored)) and tuple(old_shape) not in shapes


# State that a class keeps for a whole group, as one stack in the entry of the group's first tensor.


def is_stacked(group: SavedGroup, shape: tuple[int, ...]) -> bool:
    """Return whether the first tensor's entry holds the whole group's state, stacked. Each tensor has `shape`."""
    first, *others = group.tensors
    if not others or not first.entry or any(saved.entry for saved in others):
        return False
    wanted = (len(group.tensors), *shape)
    return any(isinstance(value, Tensor) and value.shape == wanted for value in first.entry.values())


def restacked(group: SavedGroup, taken: list[Saved | None]) -> list[Saved | None] | None:
    """Return the state for the group's tensors in the order of `taken`, or None unless that has just those."""
    places = {id(saved): place for place, saved in enumerate(group.tensors)}
    if set(map(id, taken)) != places.keys():
        return None
    order = [places[id(saved)] for saved in taken]
    if order == sorted(order):
        return taken

    def in_order(value: object) -> object:
        return value[order] if isinstance(value, Tensor) and value.shape[:1] == (len(order),) else value

    entry = {key: in_order(value) for key, value in (group.tensors[0].entry or {}).items()}
    return [group.tensors[place]._replace(entry=None if index else entry) for index, place in enumerate(order)]
