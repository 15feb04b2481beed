"""Builds the optimizers and the table that a layout describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._config.optimizers import OptimizerSettings
from .._config.settings import Group
from .._config.typed import dotted_name
from .._errors import Problems, some, suggest, warn
from .._model.tree import Tree
from .._planning.kernels import are_alike, can_fuse, is_dense, leaves_kernel_to_us, why_not_fused
from .._planning.layout import Layout, Subgroup
from .._schedules.course import describe, spelt_defaults
from .._schedules.timeline import Timeline
from .construct import Request, construct, derived_factor
from .members import Member
from .runtime import ModelFacts, Runtime
from .schedules import Schedules
from .table import GroupTable, Record, new_record
from .values import get_value

# On the CPU foreach saves only Python overhead, and costs temporaries. So it is for a mean tensor up to this size.
_SMALL = 2048


class Built(NamedTuple):
    """The parts of one optimizer and its scheduler. Each member still holds its own instance."""

    runtime: Runtime
    schedules: Schedules


class Builder:
    """Builds any number of optimizers from one layout, and does what they have in common once."""

    def __init__(self, layout: Layout, tree: Tree, rows: Sequence[int], tensors: Sequence[Tensor] = ()) -> None:
        """`rows` has the tree's row for the layout's, and `tensors` replace the tree's. Nothing is changed."""
        self._layout, self._tree = layout, tree
        self._tensors = [(tensors or tree.tensors)[row] for row in rows]
        self._timelines = layout.timelines()
        self._courses = {
            name: (describe(group, self._timelines[name], layout.sizes), spelt_defaults(group))
            for name, group in layout.settings.groups.items()
            if name in self._timelines
        }
        self._facts = ModelFacts(
            order=dict(zip(layout.names, range(len(rows)))),
            other_names={layout.names[row]: layout.other_names(row) for row in layout.ties},
            flattened=bool(tree.fsdp1),
            shard_groups={tree.tensors[row]: group for row in rows if tree.fsdp1 and (group := tree.shard_group(row))},
        )
        self._frozen = {id(self._tensors[row]): (layout.names[row], layout.shapes[row]) for row in layout.frozen_rows}

    @cached_property
    def subgroups(self) -> dict[str, list[Subgroup]]:
        """By the name of their group, for the groups that have something to train."""
        found: dict[str, list[Subgroup]] = {}
        for subgroup in self._layout.subgroups:
            found.setdefault(subgroup.group.name, []).append(subgroup)
        return found

    def build(self, only: str | Sequence[str] | None) -> Built:
        layout, problems = self._layout, Problems()
        names = None if only is None else (only,) if isinstance(only, str) else tuple(only)
        subgroups = self._chosen(names, problems)
        requests = {subgroup: self._request(subgroup, problems) for subgroup in subgroups}
        by_class: dict[type, list[Subgroup]] = {}
        for subgroup in subgroups:
            by_class.setdefault(subgroup.group.optimizer.cls, []).append(subgroup)
        for own in by_class.values():
            self._check_class(own, len(by_class) > 1, problems)
        problems.raise_any()

        # Groups that the user adds take these settings.
        defaults = subgroups[0].group if names and len(names) == 1 else layout.settings.top
        if len(by_class) == 1 and _classes_in(defaults.optimizer) != _classes_in(subgroups[0].group.optimizer):
            defaults = dataclasses.replace(defaults, optimizer=subgroups[0].group.optimizer)
        labels = _labels(list(by_class))
        members, records, timelines = {}, {}, {}
        for cls, own in sorted(by_class.items(), key=lambda item: item[0] is not defaults.optimizer.cls):
            is_default = _classes_in(defaults.optimizer) == _classes_in(own[0].group.optimizer)
            instance = construct(defaults if is_default else own[0].group, [requests[subgroup] for subgroup in own])
            members[labels[cls]] = Member(cls, instance)
            for subgroup, group in zip(own, instance.param_groups):
                timelines[subgroup.name] = self._timeline(subgroup, group)
                records[subgroup] = self._record(subgroup, requests[subgroup], group, labels[cls])

        if any(param.is_meta for request in requests.values() for param in request.params):
            warn(
                "The model has tensors on the meta device, so this optimizer cannot step. "
                "Give the model real tensors, and then call plan.build(model)."
            )
        defaults = dataclasses.replace(defaults, match=None, exclude=None, multipliers={}, frozen_until=0)
        runtime = Runtime(
            table=GroupTable([records[subgroup] for subgroup in subgroups], self._frozen),
            members=members,
            model=self._facts,
            defaults=dataclasses.replace(defaults, schedules={}),
            on_nonfinite=layout.settings.on_nonfinite,
        )
        return Built(runtime, Schedules(timelines, defaults, layout.sizes, names))

    def _chosen(self, names: tuple[str, ...] | None, problems: Problems) -> list[Subgroup]:
        known = self._layout.settings.groups
        for name in names or ():
            if name not in known:
                problems.add("only", f'there is no group "{name}". {suggest(name, known)}')
        chosen = self.subgroups if names is None else names if len(names) == 1 else [n for n in known if n in names]
        subgroups = [subgroup for name in chosen for subgroup in self.subgroups.get(name, ())]
        if not subgroups and not problems.errors:
            text = f"nothing is left to train in {list(names or ())}. Name a group with trainable tensors."
            problems.add("only", text)
        return subgroups

    def _request(self, subgroup: Subgroup, problems: Problems) -> Request:
        settings, rows = subgroup.group.optimizer, subgroup.rows.tolist()
        tensors, sparse = [self._tensors[row] for row in rows], self._layout.sparse[subgroup.rows].tolist()
        if settings.traits.is_torch and settings.options.get("fused"):
            reasons = [why_not_fused(settings.traits, tensor, flag) for tensor, flag in zip(tensors, sparse)]
            if unfit := [f"{self._layout.names[row]} {reason}" for row, reason in zip(rows, reasons) if reason]:
                text = f"the fused kernel would fail or be wrong: {some(unfit, 4)}. Leave fused out."
                problems.add(settings.paths["fused"], text)
        kernel = _kernel(subgroup.group, tensors) if leaves_kernel_to_us(settings) and not any(sparse) else {}
        return Request(subgroup.group, tensors, subgroup.multipliers, kernel)

    def _check_class(self, subgroups: list[Subgroup], combined: bool, problems: Problems) -> None:
        """`subgroups` are all those of one class."""
        settings, path = subgroups[0].group.optimizer, f"{subgroups[0].group.path}.optimizer"
        name, chain = settings.title, [link.traits for link in settings.chain]
        if any(traits.needs_closure for traits in chain):
            if combined:
                remedy = "Step it apart, with only= or factory.per_group."
                problems.add(path, f"{name} runs the closure itself, and cannot be combined with others. {remedy}")
            if self._layout.settings.on_nonfinite == "skip":
                text = f"{name} runs the closure in the middle of its step, when it is too late to skip. Write error."
                problems.add("on_nonfinite", text)
        if any(traits.joint_state for traits in chain) and len(subgroups) > 1 and not combined:
            found = some([subgroup.name for subgroup in subgroups])
            remedy = "Remove groups or rules, or use only=."
            problems.add(path, f"{name} takes one torch group, but would get {found}. {remedy}")
        if self._tree.fsdp1 and any(traits.needs_shapes for traits in chain):
            problems.add(path, f"{name} needs matrices, and FullyShardedDataParallel flattens them. Use fully_shard.")
        for group in (subgroup.group for subgroup in subgroups):
            if _classes_in(group.optimizer) != _classes_in(settings):
                text = f"is {group.optimizer.title}, but another group has {name}. Step them apart, with per_group."
                problems.add(f"{group.path}.optimizer", text)

    def _timeline(self, subgroup: Subgroup, group: dict[str, Any]) -> Timeline:
        """The group's own. A value that the constructor has derived from ours is kept, as a factor."""
        timeline = self._timelines[subgroup.group.name]
        if not timeline.tracks:
            return timeline
        if lacking := [what for what in timeline.tracks if get_value(group, what) is None]:
            name = subgroup.group.optimizer.title
            warn(f"{subgroup.group.path}: {name} keeps no {lacking[0]} in its groups, so no schedule can move it.")
            tracks = {what: track for what, track in timeline.tracks.items() if what not in lacking}
            timeline = dataclasses.replace(timeline, tracks=tracks)
        derived = {what: derived_factor(group, what, subgroup.base(what)) for what in timeline.tracks}
        return timeline.times(subgroup.multipliers).times(derived)

    def _record(self, subgroup: Subgroup, request: Request, group: dict[str, Any], label: str) -> Record:
        layout, settings = self._layout, subgroup.group
        course, defaults = self._courses[settings.name]
        # By id, because some classes sort their tensors.
        name_of = dict(zip(map(id, request.params), map(layout.names.__getitem__, subgroup.rows.tolist())))
        return new_record(
            group,
            name=subgroup.name,
            owner=settings.name,
            optimizer=label,
            names=[name_of[id(param)] for param in group["params"]],
            kernel_is_ours=bool(request.extra),
            controls={"max_grad_norm": settings.max_grad_norm, "clips_alone": settings.clips_alone, **course},
            defaults=defaults,
        )


def _kernel(group: Group, tensors: list[Tensor]) -> dict[str, bool]:
    """The option that chooses the fastest kernel. On an accelerator torch chooses foreach by itself."""
    traits = group.optimizer.traits
    judged = tensors[:1] if are_alike(tensors) else tensors
    if all(can_fuse(traits, tensor) and not tensor.is_meta for tensor in judged):
        return {"fused": True}
    gains = traits.gains_by_foreach and sum(map(Tensor.numel, tensors)) <= _SMALL * len(tensors)
    suits = all(type(tensor) is nn.Parameter and tensor.is_cpu and is_dense(tensor) for tensor in judged)
    return {"foreach": True} if gains and suits and (traits.foreach_takes_tensor_lr or not group.lr_like) else {}


def _classes_in(settings: OptimizerSettings) -> list[type]:
    return [link.cls for link in settings.chain]


def _labels(classes: list[type]) -> dict[type, str]:
    """Each class's name, or its dotted path where two share a name."""
    names = [cls.__name__ for cls in classes]
    return {
        cls: name if names.count(name) == 1 or Member(cls).traits.is_torch else dotted_name(cls)
        for cls, name in zip(classes, names)
    }
