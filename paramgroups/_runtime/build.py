"""Builds the optimizers and the table that a plan describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._config.optimizers import OptimizerSettings
from .._config.schedules import schedule_key
from .._config.settings import Group
from .._config.traits import traits_of
from .._config.trials import gives_the_same_in_parts
from .._config.typed import dotted_name
from .._errors import Problems, config_error, some, suggest
from .._planning.data import PlanData, PlannedGroup
from .._planning.limits import (
    HALVES,
    are_alike,
    can_fuse,
    is_dense,
    leaves_kernel_to_us,
    require_key,
    rounds_by_default,
    why_not_fused,
)
from .._planning.parts import in_part
from .._schedules.descriptions import describe_in_tokens, describe_schedules, spelt_defaults
from .._schedules.timeline import Timeline
from .._torch import TorchGroup
from .._traverser import Tree
from .._views.showing import APART, RESIDENT, construct_in_views, try_stepping
from .._views.view import View, has_halves, precision_for
from .accumulation import first_group_values
from .engine import Engine, Need
from .groups import LiveGroup, configured_as, get_value
from .inner import InnerOptimizer, Request, construct, derived_factor, maker_for
from .runtime import ModelFacts, Runtime
from .schedules import Schedules
from .stages import STAGES, stages_set_by
from .table import GroupTable, TensorNames, identities_of
from .untrained import WatchedModel
from .update import Stage

# On the CPU foreach saves only Python overhead, and costs temporaries. So it is for a mean tensor up to this size.
_SMALL = 2048


class Built(NamedTuple):
    """The parts of one optimizer and its scheduler. Each inner optimizer still holds its own instance."""

    runtime: Runtime
    schedules: Schedules


class Job(NamedTuple):
    """One optimizer that is to be built, and that can run."""

    planned_groups: list[PlannedGroup]
    by_class: dict[type, list[PlannedGroup]]  # The class of `defaults` comes first.
    labels: dict[type, str]
    defaults: Group  # Groups that the user adds take these settings.
    only: tuple[str, ...] | None
    part: str | None
    views: dict[Tensor, View]
    stepping: dict[type, str]
    resident: dict[str, list[Tensor]]


class Builder:
    """Has the steps of `_plan.build_optimizer`. It serves any number of optimizers from one plan."""

    def __init__(
        self,
        data: PlanData,
        tree: Tree,
        indices: Sequence[int],
        engine: Engine,
        tensors: Sequence[Tensor] = (),
        *,
        gets_masters: bool = False,
    ) -> None:
        """Prepare a build, and change nothing.

        `indices` has the tree's index for the plan's. `tensors` replace the tree's. `gets_masters` says that an
        engine will keep float32 masters of its own.
        """
        self._data, self._engine, self._gets_masters = data, engine, gets_masters
        self._tensors = [(tensors or tree.tensors)[index] for index in indices]
        self._timelines = data.timelines()
        self._descriptions = {
            name: (
                describe_schedules(group, self._timelines[name], data.sizes),
                describe_in_tokens(group, self._timelines[name], data.sizes) if data.sizes.counted == "token" else {},
                spelt_defaults(group),
            )
            for name, group in data.settings.groups.items()
            if name in self._timelines
        }
        waiting = [planned for planned in data.planned_groups if any(planned.group.freeze_times)]
        timed = [data.names[index] for planned in waiting for index in planned.indices.tolist()]
        self._facts = ModelFacts(
            order=dict(zip(data.names, range(len(indices)))),
            other_names={data.names[index]: data.other_names(index) for index in data.ties},
            cuts={data.names[index]: cut for index, cut in data.cuts.items()},
            rows_in_columns=frozenset(map(data.names.__getitem__, data.rows_in_columns)),
            frozen_at_times=frozenset(timed),
            in_several_parts=frozenset(data.in_several_parts),
            observation=data.observation,
            frozen_stats=frozenset(name for name, entry in data.frozen_stats if entry.frozen_stats),
            to_config=data.to_config,
            sizes=data.sizes,
        )
        self._identities = identities_of(self._tensors)
        trainable = tree.nothing()
        trainable[list(indices)] = data.trainable
        frozen = [
            tree.tensors[indices[self._facts.order[name]]]
            for name in data.frozen_by_config
            if name in self._facts.order
        ]
        self._watched = WatchedModel(tree, trainable, frozen)

    @cached_property
    def planned_groups(self) -> dict[str, list[PlannedGroup]]:
        """The planned torch groups of each group that has something to train."""
        found: dict[str, list[PlannedGroup]] = {name: [] for name in self._data.settings.groups}
        for planned_group in self._data.planned_groups:
            found[planned_group.group.steps_with].append(planned_group)
        return {name: planned_groups for name, planned_groups in found.items() if planned_groups}

    @cached_property
    def parts(self) -> dict[str, list[PlannedGroup]]:
        """The planned torch groups of each part that has something to train."""
        found = {name: in_part(self._data.planned_groups, indices) for name, indices in self._data.parts.items()}
        return {name: planned_groups for name, planned_groups in found.items() if planned_groups}

    def tensors_of(self, planned_group: PlannedGroup) -> list[Tensor]:
        return list(map(self._tensors.__getitem__, planned_group.indices.tolist()))

    def names_in(self, planned_group: PlannedGroup, group: TorchGroup) -> list[str]:
        """Return the names of a torch group's tensors. It goes by their ids, because some classes sort them."""
        name_of = {id(self._tensors[index]): self._data.names[index] for index in planned_group.indices.tolist()}
        return [name_of[id(param)] for param in group["params"]]

    def choose(self, only: str | Sequence[str] | None, part: str | None) -> Job:
        """Choose the planned groups of one optimizer, and raise for all that could not run."""
        data, problems = self._data, Problems()
        names = None if only is None else (only,) if isinstance(only, str) else tuple(only)
        planned_groups = self._chosen(names, problems) if part is None else self.parts[part]
        for planned_group in planned_groups:
            self._check_fused(planned_group, problems)
        by_class: dict[type, list[PlannedGroup]] = {}
        for planned_group in planned_groups:
            by_class.setdefault(planned_group.group.optimizer.cls, []).append(planned_group)
        for of_class in by_class.values():
            self._check_class(of_class, len(by_class) > 1, problems)
            check_one_rate(of_class, problems)
        configured = list(dict.fromkeys(planned_group.group for planned_group in planned_groups))
        for settings in configured:
            check_class(self._engine, settings, problems)
        stages = stages_set_by(data.settings, configured)
        check_stages(self._engine, stages, problems)
        views = self._views(planned_groups, problems)
        stepping = {}
        for cls, of_class in by_class.items():
            has_views = views and any(param in views for planned in of_class for param in self.tensors_of(planned))
            if data.settings.in_backward or has_views:
                stepping[cls] = try_stepping(planned_group.group for planned_group in of_class)
        if data.settings.in_backward:
            check_in_backward(stages, configured, stepping, names is not None or bool(data.parts), problems)
        problems.raise_any()

        defaults = data.settings.groups[names[0]] if names and len(names) == 1 else data.settings.top
        if len(by_class) == 1 and _classes_in(defaults.optimizer) != _classes_in(planned_groups[0].group.optimizer):
            defaults = dataclasses.replace(defaults, optimizer=planned_groups[0].group.optimizer)
        in_order = dict(sorted(by_class.items(), key=lambda item: item[0] is not defaults.optimizer.cls))
        return Job(planned_groups, in_order, _labels(list(by_class)), defaults, names, part, views, stepping, {})

    def construct(self, job: Job, cls: type, planned_groups: list[PlannedGroup], groups: list[TorchGroup]) -> Optimizer:
        """Return `cls(groups, ...)`, with the config's options."""
        first = planned_groups[0].group
        defaults = job.defaults if _classes_in(job.defaults.optimizer) == _classes_in(first.optimizer) else first
        requests = [
            Request(planned.group, group, planned.multipliers) for planned, group in zip(planned_groups, groups)
        ]
        if not job.views:
            return construct(cls, defaults, requests)
        kept = job.resident if job.stepping.get(first.optimizer.cls) == RESIDENT else None
        return construct_in_views(cls, defaults, requests, job.views, kept)

    def finish(self, job: Job, instances: dict[type, Optimizer]) -> Built:
        """Return what our step and our scheduler need to know of the classes' instances."""
        inner_optimizers, live_groups, timelines = {}, {}, {}
        for cls, instance in instances.items():
            of_class, label = job.by_class[cls], job.labels[cls]
            settings = dataclasses.replace(of_class[0].group.for_the_run(), schedules={})
            inner_optimizers[label] = InnerOptimizer(cls, instance, settings)
            for planned_group, group in zip(of_class, instance.param_groups):
                timelines[planned_group.name] = self._timeline(planned_group, group)
                live_groups[planned_group] = self._live_group(planned_group, group, label)

        data, defaults = self._data, job.defaults.for_the_run()
        runtime = Runtime(
            table=GroupTable(
                map(live_groups.__getitem__, job.planned_groups), TensorNames(self._identities, data.names)
            ),
            inner_optimizers=inner_optimizers,
            model=self._facts,
            defaults=dataclasses.replace(defaults, schedules={}),
            options=data.settings.options,
            stepping={job.labels[cls]: way for cls, way in job.stepping.items()},
            resident=job.resident,
            engine=self._engine,
            watched=self._watched,
        )
        return Built(runtime, Schedules(timelines, defaults, data.sizes, job.only, job.part))

    def _chosen(self, names: tuple[str, ...] | None, problems: Problems) -> list[PlannedGroup]:
        known = self._data.settings.written_groups
        for name in names or ():
            if name not in known:
                problems.add("only", f'there is no group "{name}". {suggest(name, known)}')
        if names is None:
            return list(self._data.planned_groups)
        chosen = names if len(names) == 1 else [name for name in known if name in names]
        planned_groups = [planned_group for name in chosen for planned_group in self.planned_groups.get(name, ())]
        if not planned_groups and not problems.errors:
            text = f"nothing is left to train in {list(names)}. Name a group with trainable tensors."
            problems.add("only", text)
        return planned_groups

    def _views(self, planned_groups: list[PlannedGroup], problems: Problems) -> dict[Tensor, View]:
        data, views = self._data, {}
        for planned_group in planned_groups:
            group, indices = planned_group.group, planned_group.indices.tolist()
            setting = None if "precision" in self._engine.does_itself else group.precision
            is_default = self._rounds_by_default(group)
            if data.cuts or ((setting or is_default) and has_halves(map(self._tensors.__getitem__, indices))):
                for index in indices:
                    precision = precision_for(setting, is_default, self._tensors[index])
                    view = View(precision, data.cuts.get(index), data.names[index], is_default)
                    if precision and setting and (text := self._engine.refusal("precision", [Need.MODEL_SHAPES])):
                        problems.add(
                            group.sources["precision"], f"{text} Without the key, bfloat16 is rounded at random."
                        )
                    if view.precision or view.cut:
                        views[self._tensors[index]] = view
        return views

    def _rounds_by_default(self, group: Group) -> bool:
        return not self._gets_masters and rounds_by_default(group)

    def require_precision(self) -> None:
        """Raise for the half-precision tensors that need the key."""
        if not has_halves(self._tensors):
            return
        halves, problems = dict[Group, dict[str, torch.dtype]](), Problems()
        for planned_group in [
            planned for planned in self._data.planned_groups if self._rounds_by_default(planned.group)
        ]:
            dtypes = {self._data.names[index]: self._tensors[index].dtype for index in planned_group.indices.tolist()}
            halves.setdefault(planned_group.group, {}).update(
                {name: dtype for name, dtype in dtypes.items() if dtype in HALVES}
            )
        for group, dtypes in halves.items():
            require_key(group.optimizer, dtypes, problems)
        problems.raise_any()

    def _check_fused(self, planned_group: PlannedGroup, problems: Problems) -> None:
        group, settings = planned_group.group, planned_group.group.optimizer
        if not (settings.traits.is_torch and settings.options.get("fused")):
            return
        gets_float32, unfit = group.precision or self._rounds_by_default(group), []
        for index in planned_group.indices.tolist():
            reason = why_not_fused(settings.traits, self._tensors[index], self._data.sparse.item(index))
            if reason and not (gets_float32 and self._tensors[index].dtype in HALVES):
                unfit.append(f"{self._data.names[index]} {reason}")
        if unfit:
            text = f"the fused kernel would fail or be wrong: {some(unfit, 4)}. Leave fused out."
            problems.add(settings.paths["fused"], text)

    def _check_class(self, planned_groups: list[PlannedGroup], combined: bool, problems: Problems) -> None:
        """Report what one class cannot do in this optimizer. `planned_groups` are all those of that class."""
        settings, path = planned_groups[0].group.optimizer, f"{planned_groups[0].group.path}.optimizer"
        name, chain = settings.title, [link.traits for link in settings.chain]
        if any(traits.needs_closure for traits in chain):
            if combined:
                remedy = "Step it apart, with only= or factory.per_group."
                problems.add(path, f"{name} runs the closure itself, and cannot be combined with others. {remedy}")
            options = self._data.settings.options
            for key in [stage.key for stage in STAGES if stage.key in options and stage.may_skip(options[stage.key])]:
                remedy = "Remove this key, or use another class."
                problems.add(
                    key, f"{name} runs the closure in the middle of its step, when it is too late to skip. {remedy}"
                )
        if any(traits.joint_state for traits in chain) and len(planned_groups) > 1 and not combined:
            found = some([planned_group.name for planned_group in planned_groups])
            remedy = "Remove groups or rules, or use only=."
            problems.add(path, f"{name} takes one torch group, but would get {found}. {remedy}")
        for group in (planned_group.group for planned_group in planned_groups):
            if _classes_in(group.optimizer) != _classes_in(settings):
                text = f"is {group.optimizer.title}, but another group has {name}. Step them apart, with per_group."
                problems.add(f"{group.path}.optimizer", text)

    def _timeline(self, planned_group: PlannedGroup, group: TorchGroup) -> Timeline:
        """Return the torch group's schedules. What the constructor has multiplied a value by is kept."""
        timeline = self._timelines[planned_group.group.name]
        if not timeline.tracks:
            return timeline
        for what in [what for what in timeline.tracks if get_value(group, what) is None]:
            self._require_another_follower(planned_group.group, what)
            tracks = {key: track for key, track in timeline.tracks.items() if key != what}
            timeline = dataclasses.replace(timeline, tracks=tracks)
        derived = {what: derived_factor(group, what, planned_group.base(what)) for what in timeline.tracks}
        return timeline.times(planned_group.multipliers).times(derived)

    def _require_another_follower(self, group: Group, what: str) -> None:
        """Raise unless the schedule, which this group's class cannot follow, is also that of another class."""
        path = group.sources.get(schedule_key(what)) or group.schedules["lr"].path
        others = [other for other in self._data.groups if other.optimizer.cls is not group.optimizer.cls]
        heirs = [other for other in others if other.sources.get(schedule_key(what)) == path]
        if not any(what in self._timelines[heir.name].tracks for heir in heirs):
            text = f"{group.optimizer.title} keeps no {what} in its groups, so no schedule can move it. Remove this."
            raise config_error([(path, text)])

    def _live_group(self, planned_group: PlannedGroup, group: TorchGroup, label: str) -> LiveGroup:
        data, settings = self._data, planned_group.group
        described, in_tokens, defaults = self._descriptions[settings.name]
        we_choose = leaves_kernel_to_us(settings.optimizer) and not data.sparse[planned_group.indices].any()
        configured = configured_as(group, {**settings.controls, **described})
        group.update(first_group_values(settings))
        return LiveGroup(
            group=group,
            name=group["name"],
            owner=settings.label,
            other_owners=tuple(group.name for group in (*settings.made_of, settings) if group.name != settings.label),
            clipped_with=settings.origin_of("max_grad_norm").name if settings.made_of else None,
            optimizer=label,
            names=list(group["param_names"]),
            configured=configured,
            defaults=defaults,
            in_tokens=in_tokens,
            follows_metric=bool(self._timelines[settings.name].plateau_schedulers),
            rounds_by_default=(is_default := self._rounds_by_default(settings)),
            kernel=_kernel(settings, group["params"], is_default) if we_choose else None,
        )


def _kernel(group: Group, tensors: list[Tensor], is_default: bool) -> str | None:
    """Return the fastest kernel, or None for torch's own choice. On an accelerator that is foreach."""
    traits = group.optimizer.traits
    judged = tensors[:1] if are_alike(tensors) else tensors
    if group.precision or is_default:
        judged = [torch.empty(0, device=t.device) if t.dtype in HALVES else t for t in judged]
    if all(can_fuse(traits, tensor) for tensor in judged):
        return "fused"
    gains = traits.gains_by_foreach and sum(map(Tensor.numel, tensors)) <= _SMALL * len(tensors)
    suits = all(type(tensor) is nn.Parameter and tensor.is_cpu and is_dense(tensor) for tensor in judged)
    return "foreach" if gains and suits and (traits.foreach_takes_tensor_lr or not group.lr_like) else None


def _classes_in(settings: OptimizerSettings) -> list[type]:
    return [link.cls for link in settings.chain]


def _labels(classes: list[type]) -> dict[type, str]:
    """Return each class's name, or its dotted path where two share a name."""
    names = [cls.__name__ for cls in classes]
    return {
        cls: name if names.count(name) == 1 or traits_of(cls).is_torch else dotted_name(cls)
        for cls, name in zip(classes, names)
    }


# Works out what cannot run: what each stage and each optimizer class needs, against what the engine lacks.


def check_stages(engine: Engine, stages: Iterable[type[Stage]], problems: Problems) -> None:
    for stage in stages:
        if stage.key not in engine.does_itself and (text := engine.refusal(stage.key, stage.needs)):
            problems.add(stage.key, text)


def check_in_backward(
    stages: Iterable[type[Stage]],
    groups: Iterable[Group],
    stepping: Mapping[type, str],
    is_part: bool,
    problems: Problems,
) -> None:
    """Refuse all that needs more than one tensor's gradient. `stepping` has each class's way."""
    for stage in stages:
        if Need.ALL_GRADIENTS in stage.needs or Need.LATER_UPDATE in stage.needs:
            text = f"updates each tensor at once, and {stage.key} needs to wait for other gradients. Remove one."
            problems.add("in_backward", text)
    for group in groups:
        if stepping[group.optimizer.cls] != APART:
            problems.add(
                "in_backward",
                f"updates one tensor at a time, and {group.optimizer.title} then trains otherwise: it needs a closure, "
                "counts its calls, or looks at all tensors together. Use another class, or remove in_backward.",
            )
    if is_part:
        problems.add("in_backward", "would update a part in every backward pass, also in those of others. Remove it.")


def check_one_rate(planned_groups: list[PlannedGroup], problems: Problems) -> None:
    """Refuse different rates under a class that reads only one. `planned_groups` are all those of that class."""
    first = planned_groups[0].group
    chain = [link.traits for link in first.optimizer.chain]
    if not any(traits.one_rate for traits in chain):
        return
    moving = [
        planned
        for planned in planned_groups
        if planned.base("lr") != 0 or not any(traits.rests_at_zero for traits in chain)
    ]
    rates = {(planned.base("lr"), str(planned.group.schedules.get("lr"))): planned for planned in moving}
    if len(rates) > 1:
        listed = some([f"{planned_group.name} ({lr})" for (lr, _), planned_group in rates.items()], 4)
        problems.add(
            f"{first.path}.optimizer",
            f"{first.optimizer.title} steps all its groups at one rate, but these differ in lr or schedule: {listed}. "
            "Give them the same, or step them apart with factory.per_group.",
        )


def check_class(engine: Engine, group: Group, problems: Problems) -> None:
    if engine.lacks and (text := engine.refusal(group.optimizer.title, _needs_of_class(group, engine))):
        problems.add(f"{group.path}.optimizer".lstrip("."), text)


def _needs_of_class(group: Group, engine: Engine) -> list[Need]:
    """Return what the table says of the class, or else what a trial shows of the parts that this engine makes."""
    chain, needs = [link.traits for link in group.optimizer.chain], []
    if any(traits.needs_closure or traits.joint_state or traits.one_rate for traits in chain):
        needs.append(Need.ALL_TENSORS)
    if any(traits.needs_shapes or traits.sparse == "only" for traits in chain):
        needs.append(Need.WHOLE_TENSORS)
    is_known = len(chain) == 1 and chain[0].is_torch
    if is_known or not engine.divides or engine.refusal("", needs):
        return needs

    make = maker_for(group, {"lr": max(0.01 / (group.lr or 1), 1.0)})  # far more than the rounding of the weights
    flat = engine.divides == "elements"
    if not gives_the_same_in_parts(make, flat=flat):
        needs.append(Need.WHOLE_TENSORS if flat else Need.ALL_TENSORS)
    return needs
