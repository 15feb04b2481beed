"""Brings the optimizers and schedulers that 0.1.0 pickled into today's form."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._errors import Problems
from .._schedules.curves import Curve
from .._schedules.envelope import Envelope
from .._schedules.replay import CycledMomentum, Function, Replay
from .._schedules.sizes import Sizes
from .._schedules.sources import make_tracks
from .._schedules.timeline import Timeline
from .members import Member, new_state
from .progress import Progress
from .runtime import ModelFacts, Runtime, runtime_of
from .table import GroupTable, Record, new_record

BLANK = "_blank"  # 0.1.0's mark in each state entry during distributed checkpointing: 1 if the entry was made up


class Attributes:
    """Stands for a class that is gone, and takes the attributes of its instance."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments  # where it was pickled as a call of its constructor


def without_mark(entry: dict[Any, Any]) -> dict[Any, Any] | None:
    """None for an entry that was made up."""
    if BLANK not in entry:
        return entry
    return None if entry[BLANK] else {key: value for key, value in entry.items() if key != BLANK}


def migrate_optimizer(attributes: dict[str, Any]) -> Runtime:
    """Takes what was ours out of `attributes`."""
    book, instances, state = attributes.pop("_book"), attributes.pop("_optimizers", {}), attributes["state"]
    for param in [key for key in state if isinstance(key, Tensor)]:
        if (entry := without_mark(state.pop(param))) is not None:
            state[param] = entry
    for instance in instances.values():
        instance.state = new_state({key: value for key, value in state.items() if not isinstance(key, Tensor)})
    for key in [key for key in state if instances and not isinstance(key, Tensor)]:
        del state[key]
    first = next(iter(book.classes))
    records = [_record(group, index, first, book) for index, group in enumerate(attributes["param_groups"])]
    return Runtime(
        table=GroupTable(records),
        members={label: Member(cls, instances.get(label)) for label, cls in book.classes.items()},
        model=ModelFacts(order=book.order, other_names=book.other_names, flattened=book.flattened),
        defaults=book.home,
        progress=Progress(
            step=book.scheduler_step, updates=book.updates, loaded_step=book.loaded_step, pristine=book.pristine
        ),
    )


def _record(group: dict[str, Any], index: int, label: str, book: Any) -> Record:
    name, names = group.get("name", f"group{index}"), list(group.get("param_names", ()))
    record = new_record(
        group,
        name=name,
        owner=group.get("group", name),
        optimizer=group.get("optimizer", label),
        names=[names[place] if place < len(names) else f"{name}.{place}" for place in range(len(group["params"]))],
        added=name in book.added or "configured" not in group,
        kernel_is_ours=name in book.compiling.fused_by_us or bool(group.get("foreach")),
    )
    record.configured = group.get("configured", record.configured)
    return record


def migrate_scheduler(state: dict[str, Any], make_schedules: Any) -> dict[str, Any]:
    runtime = runtime_of(state["optimizer"])
    assert runtime
    runtime.progress.step, runtime.progress.placed = state.pop("last_epoch"), state.pop("_placed")
    thaws = {record.name: record.frozen_until for record in runtime.table.records}
    timelines = {
        name: Timeline({what: (_source(source), scale) for what, source, scale in tracks}, thaws.get(name, 0))
        for name, tracks in state.pop("_tracks").items()
    }
    schedules = make_schedules(timelines, state.pop("_home"), Sizes(state.pop("_run_length")), state.pop("_only"))
    del state["_sources"]
    return {**state, "_schedules": schedules, "_scales": {}, "_has_warned": False}


def _source(old: Any) -> Envelope:
    if isinstance(old, Function):
        return Envelope(curve=old)
    if isinstance(old, CycledMomentum):
        replay = _source(old.replay).curve
        assert isinstance(replay, Replay)
        return Envelope(curve=CycledMomentum(replay))
    if hasattr(old, "arguments"):  # a Replay
        schedule, defaults, total_steps = old.arguments
        return make_tracks(schedule, "lr", defaults["lr"], defaults, Sizes(total_steps), Problems())["lr"][0]
    fields = dict(vars(old))  # a Curve, which held its own warm-up
    warmup, end, is_multistep = fields.pop("warmup"), fields.pop("steps"), old.type == "multistep"
    return Envelope(
        end=end,
        delay=0 if is_multistep else warmup,
        warmup=warmup,
        warmup_curve=fields.pop("warmup_curve"),
        target=None if is_multistep else 1.0,
        start_factor=fields.pop("warmup_from"),
        curve=Curve(steps=max((end or 0) - warmup, 0), **fields),
    )
