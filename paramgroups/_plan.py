"""`Plan`: what the planner has decided, for a user to read, and the way from there to an optimizer.

`build_optimizer` does what hand-written code would: it makes a dict for each planned group, and calls the optimizer
class with those. `build_pair` has the checks around that, and adds the scheduler.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.optim import Optimizer

from ._config import values as parse
from ._engines.choice import engine_for, peers_for, refuse_replicas, zero_redundancy_for
from ._engines.fsdp import leave_frozen_out_of_clipping, tree_to_train
from ._errors import LOGGER, Problems, config_error, is_logging, some, warn
from ._freezing import bind, freeze, indices_to_toggle, reset_with_frozen_stats, train_with_frozen_stats
from ._optimizer import assemble, with_our_methods
from ._parts import GroupOptimizers
from ._peft import save_with_trained
from ._planner import torch_group
from ._planning.data import PlanData
from ._planning.parts import on_no_stage, part_for_stage
from ._report.data import to_dict
from ._report.page import notebook_table
from ._report.table import table, why
from ._runtime.build import Builder, Built
from ._runtime.engine import Peers
from ._runtime.scheduler import GroupScheduler, scheduling_of
from ._stored.old_pickles import plan_state
from ._stored.records import pack, unpack, versioned
from ._traverser import Model, Tree

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Plan:
    """What each tensor of a model will get. It never changes, and holds no tensors. `factory.plan` makes one.

    `print(plan)` shows it as text, and a notebook shows a table.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> plan = OptimizerFactory(optimizer="SGD", lr=1.0, schedule="linear").plan(torch.nn.Linear(2, 2), total_steps=4)
    >>> plan.values_at(1)
    {'default': {'lr': 0.75, 'weight_decay': 0.0, 'momentum': 0.0}}
    """

    __slots__ = ("_data",)
    train_with_frozen_stats = staticmethod(train_with_frozen_stats)
    reset_with_frozen_stats = staticmethod(reset_with_frozen_stats)
    save_with_trained = staticmethod(save_with_trained)

    def __init__(self, data: PlanData) -> None:
        self._data = data

    def __repr__(self) -> str:
        return table(self._data)

    def _repr_html_(self) -> str:
        return notebook_table(self._data)

    def why(self, name: str) -> str:
        """Say which annotation or key decided each value of one parameter.

        Args:
            name: the parameter's, as in `named_parameters()` of the model without its wrappers.
        """
        return why(self._data, name)

    def values_at(self, step: int) -> dict[str, dict[str, float]]:
        """Return the `lr`, the `weight_decay` and any `momentum` that are in force in each torch group.

        Args:
            step: the scheduler's. The values at step 0 serve the first update.
        """
        problems = Problems()
        step = parse.Block({"step": step}, "", problems).get("step", parse.whole) or 0
        problems.raise_any()
        return next(self._data.values_over([step]))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole plan, with every tensor by its full name, in types that JSON can hold."""
        return to_dict(self._data)

    def freeze(self, model: Model) -> None:
        """Apply the `frozen` and `frozen_stats` keys. Call it before DDP or FSDP wraps the model.

        Args:
            model: the model that was planned.
        """
        tree = Tree(model)
        freeze(self._data, tree, indices_to_toggle(self._data, tree, bind(self._data, tree)))

    def build(
        self,
        model: Model,
        *,
        only: str | Sequence[str] | None = None,
        start_step: int | None = None,
        zero_redundancy: bool = False,
        norm_group: ProcessGroup | None = None,
    ) -> tuple[Optimizer, GroupScheduler]:
        """Build the optimizer and its scheduler, and apply the `frozen` keys.

        Args:
            model: the model that was planned. Tensors are found by name, so it may be wrapped by now.
            only: the name of a group, or several. The pair then covers just those.
            start_step: the step at which the schedule starts. Left out, 0, or that of the optimizer's loaded state.
            zero_redundancy: give a ZeroRedundancyOptimizer, in which each process keeps a part of the state.
            norm_group: the process group of the pipeline's stages. `model` may then be one stage of the planned model.
        """
        data, tree, peers = self._data, tree_to_train(model), peers_for(norm_group, self._data)
        if only is not None:
            refuse_cut_groups(data, only)
        if norm_group is not None:
            if lost := on_no_stage(data, set(peers.join_names(tree.stored_names))):
                text = f"no stage has {some(lost)}. Keep the tensors' names when you split the model."
                raise config_error([("model", text)])
            data = part_for_stage(data, tree)
        pair = build_pair(
            data,
            tree,
            bind(data, tree),
            only=only,
            start_step=start_step,
            zero_redundancy=zero_redundancy,
            peers=peers,
        )
        log_plan(self._data)
        return pair

    def __getstate__(self) -> dict[str, Any]:
        return versioned(layout=pack(self._data))

    def __setstate__(self, state: Any) -> None:
        self._data = unpack(plan_state(state)["layout"])


def data_of(plan: Plan) -> PlanData:
    return plan._data  # noqa: SLF001


class Takeover(NamedTuple):
    """What a trainer does itself with the optimizer that it is given."""

    unscales: bool = False  # for its GradScaler, because it clips the gradients or must know of a skipped step
    swaps_tensors: bool = False  # for their shards, so they may be on the meta device until then
    keeps_masters: bool = False  # float32 copies of half-precision weights


NO_TAKEOVER = Takeover()


def build_optimizer(builder: Builder, only: str | Sequence[str] | None = None, part: str | None = None) -> Built:
    """Construct the optimizer classes: for all groups, for those in `only`, or for one of the config's parts."""
    job = builder.choose(only, part)
    instances: dict[type, Optimizer] = {}
    for cls, planned_groups in job.by_class.items():  # the plan's groups in their order, by optimizer class
        groups = [
            torch_group(planned.group, builder.tensors_of(planned), planned.multipliers) for planned in planned_groups
        ]
        # This is `cls(groups, ...)` with the config's options, but of a subclass whose step also clips and the like.
        instances[cls] = builder.construct(job, with_our_methods(cls), planned_groups, groups)
        for planned, group in zip(planned_groups, instances[cls].param_groups):
            # The class has filled in its defaults. If the config has no weight decay, the rules multiply the class's.
            if planned.group.weight_decay is None and group.get("weight_decay"):
                group["weight_decay"] *= planned.multipliers["weight_decay"]
            # The names come only now, since some classes refuse keys that they do not know.
            group["name"], group["param_names"] = planned.name, builder.names_in(planned, group)
    # This adds the last keys: `group`, `optimizer`, and `configured`, by which a resume tells what has changed.
    return builder.finish(job, instances)


def build_pair(
    data: PlanData,
    tree: Tree,
    indices: Sequence[int],
    *,
    only: str | Sequence[str] | None = None,
    start_step: int | None = None,
    zero_redundancy: bool = False,
    peers: Peers | None = None,
    trainer: Takeover = NO_TAKEOVER,
) -> tuple[Optimizer, GroupScheduler]:
    """Build one optimizer and its scheduler, and freeze. `indices` says where each tensor of the plan is in `tree`."""
    problems = Problems()
    start = parse.Block({"start_step": start_step}, "", problems).get("start_step", parse.whole)
    if shared := data.in_several_parts:
        text = f"{some(shared, 4)} are in several, each with its own state, which one optimizer cannot have."
        problems.add("parts", f"{text} Call factory.per_part, or in Lightning use manual optimization.")
    problems.raise_any()
    toggled = indices_to_toggle(data, tree, indices)
    if data.settings.in_backward and not trainer.swaps_tensors:
        refuse_replicas(tree)
    # The engine stands for the way in which the run is distributed, if it is.
    engine, wrap = zero_redundancy_for(tree) if zero_redundancy else (engine_for(tree), None)
    builder = Builder(data, tree, indices, engine, gets_masters=trainer.keeps_masters)
    if not trainer.swaps_tensors:  # which may cast the tensors
        builder.require_precision()
    built = build_optimizer(builder, only)
    # With one class, this is the instance that was just made. With several it is a `CombinedOptimizer`, whose
    # `param_groups` are the very same dicts. The scheduler changes only the values that have a schedule.
    optimizer, scheduler = assemble(built, start, trainer_unscales=trainer.unscales)
    built.runtime.peers = peers or Peers()
    engine.warn_of(built.runtime.table.live_groups, built.runtime.inner_optimizers)
    if not trainer.swaps_tensors:
        _warn_of_meta_tensors([scheduler])
    if wrap:
        optimizer = scheduler.optimizer = wrap(optimizer)
    leave_frozen_out_of_clipping(data, tree)
    freeze(data, tree, toggled)  # last, so that an error leaves the model as it was
    return optimizer, scheduler


def build_parts(
    data: PlanData, tree: Tree, indices: Sequence[int], *, by_part: bool, trainer: Takeover = NO_TAKEOVER
) -> GroupOptimizers:
    """Build a pair for each of the config's parts, or else for each group."""
    if by_part and not data.parts:
        raise config_error([("parts", "is missing. Name what steps together, or call per_group.")])
    toggled, builder = indices_to_toggle(data, tree, indices), Builder(data, tree, indices, engine_for(tree))
    builder.require_precision()
    if by_part:
        built = {name: build_optimizer(builder, part=name) for name in builder.parts}
    else:
        refuse_cut_groups(data, None)
        built = {name: build_optimizer(builder, only=name) for name in builder.planned_groups}
    pairs = {name: assemble(built[name], trainer_unscales=trainer.unscales) for name in built}
    _warn_of_meta_tensors([scheduler for _, scheduler in pairs.values()])
    leave_frozen_out_of_clipping(data, tree)
    freeze(data, tree, toggled)
    log_plan(data)
    return GroupOptimizers(pairs)


def refuse_cut_groups(data: PlanData, only: str | Sequence[str] | None) -> None:
    """Raise if a loop that steps a group would miss tensors which a `match` has taken from it. None is `per_group`."""
    names = [only] if isinstance(only, str) else only
    problems = Problems()
    for taker, loser in data.cut_out:
        if names is None or (loser in names and taker not in names):
            problems.add(
                data.settings.groups[taker].path_of("match"),
                f'takes tensors from the group "{loser}", so a loop that steps that would leave them out. Say what '
                f"steps together in parts, and call per_part. If they are to step apart, add them to the exclude of "
                f'"{loser}".',
            )
    problems.raise_any()


def _warn_of_meta_tensors(schedulers: list[GroupScheduler]) -> None:
    if any(scheduling_of(scheduler).runtime.table.has_meta_tensors for scheduler in schedulers):
        warn(
            "The model has tensors on the meta device, so this optimizer cannot step. "
            "Give the model real tensors, and then call plan.build(model)."
        )


def log_plan(data: PlanData) -> None:
    if is_logging():
        LOGGER.info("%s", table(data))
