"""`OptimizerFactory`: the way in. It reads the config once, and each call takes a model through the other six files.

tree = Tree(model)                      # `_traverser`, through `_wrappers`
data = make_plan(settings, tree, ...)   # in `plan_for` below: `_planner` asks `_grouping`, which asks `_annotations`
build_pair(data, tree, ...)             # `_plan`
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch.optim import Optimizer
from typing_extensions import Unpack

from ._checkpoint.match import LoadReport
from ._config.keys import TOP_KEYS, Keywords
from ._config.read import read_settings, with_dotted_names
from ._config.settings import Settings
from ._config.typed import HYDRA_KEYS
from ._config.values import SIZES, is_config, to_plain
from ._engines.choice import peers_for
from ._engines.fsdp import tree_to_train
from ._errors import Problems, suggest, warn
from ._parts import GroupOptimizers, pairs_of
from ._plan import Plan, build_pair, build_parts, log_plan, refuse_cut_groups
from ._planner import make_plan
from ._planning.data import PlanData
from ._refresh import refresh_pair, refresh_parts, scheduling_to_refresh, with_earlier_example
from ._roles.example import Example, with_example
from ._roles.scaling import with_plain_shapes
from ._runtime.scheduler import GroupScheduler
from ._stored.old_pickles import factory_state
from ._stored.records import pack, unpack, versioned
from ._traverser import Model, Tree
from ._wrappers import innermost

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Run(TypedDict, total=False):
    """What a caller may know of the run. `OptimizerFactory.__call__` explains each."""

    total_steps: int | str | None
    steps_per_epoch: int | None
    tokens_per_step: int | None
    example: Example | None


_NOT_PICKLED = ("_config", "_settings", "__module__", "__qualname__")


class OptimizerFactory:
    """Turns a model into an optimizer and a scheduler, as its settings say. All that needs no model is checked here.

    Args:
        **settings: the top-level keys of the config, such as `optimizer`, `lr`, `schedule`, `groups` and `rules`.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> factory = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"biases": {"match": "*.bias", "lr": 1e-2}})
    >>> optimizer, scheduler = factory(torch.nn.Linear(2, 2))
    >>> [(group["name"], group["lr"]) for group in optimizer.param_groups]
    [('default', 0.001), ('biases', 0.01)]
    """

    def __init__(self, /, **settings: Unpack[Keywords]) -> None:
        self._read(settings)

    # For tools that read signatures, as hydra-zen does. A call takes any keyword, so that a typo gets our error.
    __init__.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("self", Parameter.POSITIONAL_ONLY)]
        + [Parameter(key, Parameter.KEYWORD_ONLY, default=None) for key in TOP_KEYS]
    )

    @classmethod
    def from_config(cls, mapping: Mapping[str, Any]) -> OptimizerFactory:
        """Make a factory from a config.

        Args:
            mapping: a dict, a DictConfig or a dataclass, which is left as it is. It may hold keys such as `_target_`.
        """
        factory = cls.__new__(cls)
        factory._read(mapping)  # noqa: SLF001
        return factory

    def to_config(self) -> dict[str, Any]:
        """Return the settings as a plain dict, which `from_config` takes. Classes are given by their dotted paths.

        >>> import torch
        >>> from paramgroups import OptimizerFactory
        >>> OptimizerFactory(optimizer=torch.optim.SGD, lr=0.1).to_config()
        {'optimizer': 'torch.optim.sgd.SGD', 'lr': 0.1}
        """
        if "_config" not in vars(self):
            raise ValueError("Release 0.1 pickled this factory without its config. Make a new one from the config.")
        return with_dotted_names({key: value for key, value in self._config.items() if key not in HYDRA_KEYS})

    def __repr__(self) -> str:
        if "_config" not in vars(self):
            return f"{type(self).__name__}(...)"
        settings = ", ".join(f"{key}={value!r}" for key, value in self.to_config().items() if value is not None)
        return f"{type(self).__name__}({settings})"

    def _read(self, config: Mapping[str, Any]) -> None:
        if type(self) is OptimizerFactory:  # Hydra's allow-list asks a callable result for its name
            vars(self).update(__module__="paramgroups", __qualname__="OptimizerFactory")
        problems = Problems()
        self._config = with_plain_shapes(to_plain(config, problems)) if is_config(config) else config
        self._settings = read_settings(self._config, problems)

    @functools.cached_property
    def _settings(self) -> Settings:
        """The settings of an unpickled factory. Reading them imports classes, which a load must not do."""
        return read_settings(self._config)

    def __call__(
        self,
        model: Model,
        *,
        total_steps: int | str | None = None,
        steps_per_epoch: int | None = None,
        tokens_per_step: int | None = None,
        example: Example | None = None,
        only: str | Sequence[str] | None = None,
        start_step: int | None = None,
        zero_redundancy: bool = False,
        norm_group: ProcessGroup | None = None,
    ) -> tuple[Optimizer, GroupScheduler]:
        """Return the model's optimizer and its scheduler, and apply the `frozen` keys.

        Args:
            model: a module, or a mapping from names to modules, parameters or lists of parameters.
            total_steps: how many times the scheduler will be stepped, or a duration such as "90 epochs".
            steps_per_epoch: the updates in an epoch, so after gradient accumulation, for durations in epochs.
            tokens_per_step: the tokens in an update, over all processes, for durations in tokens.
            example: a function that runs one forward pass and returns its outputs. It decides roles and depths.
            only: the name of a group, or several. The pair then covers just those.
            start_step: the step at which the schedule starts. Left out, 0, or that of the optimizer's loaded state.
            zero_redundancy: give a ZeroRedundancyOptimizer, in which each process keeps a part of the state.
            norm_group: the process group of a pipeline's stages, which then clip and check for NaN as one.
        """
        run = Run(
            total_steps=total_steps, steps_per_epoch=steps_per_epoch, tokens_per_step=tokens_per_step, example=example
        )
        tree = tree_to_train(model)  # `Tree(model)`, once FSDP has put back any shards that it had gathered
        tree, data = plan_for(self, tree, **run)
        if only is not None:
            refuse_cut_groups(data, only)
        peers = peers_for(norm_group, data)
        pair = build_pair(
            data,
            tree,
            range(len(tree)),
            only=only,
            start_step=start_step,
            zero_redundancy=zero_redundancy,
            peers=peers,
        )
        log_plan(data)
        return pair

    def plan(self, model: Model, **run: Unpack[Run]) -> Plan:
        """Work out what each tensor gets. It changes nothing, and works on the meta device.

        Args:
            model: as for calling the factory.
            **run: `total_steps`, `steps_per_epoch`, `tokens_per_step` and `example`, as for calling the factory.
        """
        return Plan(plan_for(self, Tree(model), **run)[1])

    def per_group(self, model: Model, **run: Unpack[Run]) -> GroupOptimizers:
        """Build an independent optimizer and scheduler for each group that has something to train.

        Args:
            model: as for calling the factory.
            **run: `total_steps`, `steps_per_epoch`, `tokens_per_step` and `example`, as for calling the factory.
        """
        tree, data = plan_for(self, tree_to_train(model), **run)
        return build_parts(data, tree, range(len(tree)), by_part=False)

    def per_part(self, model: Model, **run: Unpack[Run]) -> GroupOptimizers:
        """Build an independent optimizer and scheduler for each of the config's `parts`, with its groups and rules.

        Args:
            model: as for calling the factory.
            **run: `total_steps`, `steps_per_epoch`, `tokens_per_step` and `example`, as for calling the factory.

        >>> import torch
        >>> from paramgroups import OptimizerFactory
        >>> model = {name: torch.nn.Linear(2, 2) for name in ("encoder", "actor", "critic")}
        >>> parts = {"policy": ["encoder", "actor"], "value": ["encoder", "critic"]}
        >>> OptimizerFactory(lr=1e-3, parts=parts).per_part(model)
        GroupOptimizers(policy: Adam, value: Adam)
        """
        tree, data = plan_for(self, tree_to_train(model), **run)
        return build_parts(data, tree, range(len(tree)), by_part=True)

    def refresh(
        self,
        model: Model,
        optimizer: Optimizer | GroupOptimizers,
        scheduler: GroupScheduler | None = None,
        *,
        rows: Mapping[str, Any] | None = None,
        example: Example | None = None,
    ) -> LoadReport:
        """Update an optimizer in place after parameters were unfrozen, added, removed, replaced, cast or moved.

        A tensor whose name and shape remain keeps its state, and the report lists the state that was dropped.
        `requires_grad` is left alone, and says what is trained.

        Args:
            model: the model as it is now.
            optimizer: what the factory returned, or what `per_group` or `per_part` did.
            scheduler: the one that came with the optimizer. `GroupOptimizers` has its own.
            rows: for tensors whose rows were moved, copied or added: by name, the old index of each row, or -1.
            example: as for calling the factory. Left out, the tensors keep the roles and depths that the build saw.
        """
        inner, ours = innermost(optimizer), innermost(scheduler)
        scheduling = scheduling_to_refresh(inner, ours)
        tree, sizes = tree_to_train(model), scheduling.schedules.sizes
        earlier = None if example else scheduling.runtime.model.observation
        if earlier:
            tree = with_earlier_example(tree, earlier)
        known: dict[str, Any] = sizes.named
        if sizes.total_tokens:
            known["total_steps"] = f"{sizes.total_tokens} tokens"
        not_in_config = {key: size for key, size in known.items() if not getattr(self._settings, key)}
        tree, data = plan_for(self, tree, freezes=False, example=example, **not_in_config)
        data = dataclasses.replace(data, sizes=data.sizes.counting_as(sizes))
        if earlier and data.observation:
            data = dataclasses.replace(data, observation=earlier)
        if isinstance(inner, GroupOptimizers):
            return refresh_parts(data, tree, pairs_of(inner), rows or {})
        return refresh_pair(data, tree, (inner, ours), rows or {})

    def __getstate__(self) -> dict[str, Any]:
        attributes = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        if "_config" in vars(self):
            return versioned(config=with_dotted_names(self._config), attributes=attributes)
        return versioned(settings=pack(self._settings), attributes=attributes)  # a pickle of release 0.1 has no config

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = factory_state(state)
        vars(self).update(state["attributes"])
        if "config" in state:
            self._config = state["config"]
        else:
            self._settings = unpack(state["settings"])


def plan_for(
    factory: OptimizerFactory, tree: Tree, *, freezes: bool = True, **run: Unpack[Run]
) -> tuple[Tree, PlanData]:
    """Run any example, plan the model, and give the plan's warnings. Return the tree as the example has seen it."""
    for key in run.keys() - Run.__annotations__.keys():
        raise TypeError(f'There is no argument "{key}". {suggest(key, Run.__annotations__)}')
    tree = with_example(tree, run.get("example"))
    data = make_plan(settings_of(factory), tree, {key: run.get(key) for key in SIZES}, freezes=freezes)
    for message in data.warnings:
        warn(message, callers=1)
    return tree, dataclasses.replace(data, to_config=factory.to_config if "_config" in vars(factory) else None)


def settings_of(factory: OptimizerFactory) -> Settings:
    return factory._settings  # noqa: SLF001


torch.serialization.add_safe_globals([OptimizerFactory, (OptimizerFactory, "paramgroups.OptimizerFactory")])
