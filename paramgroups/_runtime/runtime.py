"""`Runtime`: all that an optimizer of ours has beyond what torch's has."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from .._config.settings import Group
from .._planning.pieces import Pieces
from .._schedules.sizes import Sizes
from .._stored.records import pack, unpack, versioned
from .._torch import TorchGroup
from .._traverser import Observation
from .clock import Clock
from .engine import Engine, LostPeers, Peers
from .groups import LiveGroup, configured_as
from .inner import InnerOptimizer
from .table import GroupTable
from .untrained import WatchedModel

if TYPE_CHECKING:
    from .scheduler import Scheduling
    from .update import Stage

ATTRIBUTE = "_paramgroups"  # where an optimizer keeps its Runtime
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What the runtime needs to know of the model. The optimizers of one build share it."""

    order: dict[str, int]  # each name's place in the model
    other_names: dict[str, list[str]]  # of tied tensors
    cuts: dict[str, Pieces] = field(default_factory=dict)
    rows_in_columns: frozenset[str] = frozenset()  # the tensors whose outputs lie along dimension 1
    frozen_at_times: frozenset[str] = frozenset()  # those under `frozen_until` or `frozen_after`
    in_several_parts: frozenset[str] = frozenset()
    observation: Observation | None = None  # as in `PlanData`, for a refresh
    frozen_stats: frozenset[str] = frozenset()  # the names of the layers that keep their statistics
    # For `infer_config`. A pickle loses them.
    to_config: Callable[[], dict[str, Any]] | None = None
    sizes: Sizes = field(default_factory=Sizes)


@dataclass(kw_only=True, eq=False)
class Runtime:
    table: GroupTable
    inner_optimizers: dict[str, InnerOptimizer]  # by the groups' `optimizer`
    model: ModelFacts
    defaults: Group  # for groups that the user adds; without schedules or selectors, so that it pickles
    options: dict[str, Any]  # the stages' keys that hold for the whole optimizer, such as `on_nonfinite`
    clock: Clock = field(default_factory=Clock)
    stepping: dict[str, str] = field(default_factory=dict)  # for some of the inner optimizers; see `_views.showing`
    resident: dict[str, list[Tensor]] = field(default_factory=dict)  # by name, the targets that a class holds on to

    # The rest is not pickled.
    engine: Engine = field(default_factory=Engine)
    peers: Peers = field(default_factory=Peers)
    scheduling: weakref.ref[Scheduling] | None = None  # weak, because it refers to the optimizer
    planned_order: list[str] = field(default_factory=list)  # of the torch groups, once a refresh has kept another
    watched: WatchedModel | None = None
    watchers: list[Stage] = field(default_factory=list)  # stages that the user has attached, such as a monitor
    class_is_stepping: bool = False
    _kept: dict[Any, Any] = field(default_factory=dict)
    _deferred: list[Callable[[], None]] = field(default_factory=list)

    def live_scheduling(self) -> Scheduling | None:
        return self.scheduling() if self.scheduling else None

    def instance_of(self, cls: type[T]) -> T:
        """Return this optimizer's one instance of `cls`, for what a stage or a backend remembers between steps."""
        if cls not in self._kept:
            self._kept[cls] = cls()
        instance: T = self._kept[cls]
        return instance

    def defer(self, work: Callable[[], None]) -> None:
        """Run `work` before the next step, load, copy or change of the groups."""
        self._deferred = [work, *self._deferred]

    def do_deferred(self) -> None:
        pending, self._deferred = self._deferred, []
        for work in pending:
            work()

    def by_inner(self, live_groups: list[LiveGroup]) -> dict[InnerOptimizer, list[LiveGroup]]:
        """Return `live_groups` by the inner optimizer that steps them."""
        if len(self.inner_optimizers) == 1 and (only := next(iter(self.inner_optimizers.values()))).instance is None:
            return {only: live_groups} if live_groups else {}
        found: dict[InnerOptimizer, list[LiveGroup]] = {}
        for live in live_groups:
            if live.optimizer not in self.inner_optimizers:
                raise ValueError(
                    f"Group {live.name!r} has the optimizer {live.optimizer!r}, which is none of "
                    f"{', '.join(self.inner_optimizers)}. Add groups with add_param_group."
                )
            found.setdefault(self.inner_optimizers[live.optimizer], []).append(live)
        return found


def runtime_of(optimizer: Optimizer) -> Runtime | None:
    """Return None for an optimizer that the factory did not build."""
    found: Runtime | None = vars(optimizer).get(ATTRIBUTE)
    return found


@contextmanager
def at_work(inner: InnerOptimizer, optimizer: Optimizer, live_groups: list[LiveGroup]) -> Iterator[Any]:
    """Yield the inner optimizer's instance, ready for a call of one of its class's methods on these groups."""
    try:
        yield inner.hand_over(optimizer, [live.group for live in live_groups])
    finally:
        inner.take_back(optimizer)


def has_modes(optimizer: Optimizer) -> bool:
    """Return whether a class exchanges the weights in `train` and `eval`, as the schedule-free ones do."""
    runtime = runtime_of(optimizer)
    classes = [inner.cls for inner in runtime.inner_optimizers.values()] if runtime else []
    return any(callable(getattr(cls, "train", None)) and callable(getattr(cls, "eval", None)) for cls in classes)


# A runtime as plain data, and back.


def pack_runtime(runtime: Runtime) -> dict[str, Any]:
    inner_optimizers = runtime.inner_optimizers.items()
    return versioned(
        groups=pack(runtime.table.live_groups),
        classes={label: (inner.cls, inner.instance, pack(inner.settings)) for label, inner in inner_optimizers},
        # Not copied, so that the parts of one model go on sharing them in the pickle.
        order=runtime.model.order,
        other_names=runtime.model.other_names,
        defaults=pack(runtime.defaults),
        options=pack(runtime.options),
        clock=pack(runtime.clock),
        cuts=pack(runtime.model.cuts),
        rows_in_columns=runtime.model.rows_in_columns,
        frozen_at_times=runtime.model.frozen_at_times,
        observation=pack(runtime.model.observation),
        keys_of_peers=list(runtime.peers.stage_keys),
        frozen_stats=runtime.model.frozen_stats,
        in_several_parts=runtime.model.in_several_parts,
        stepping=runtime.stepping,
        resident=runtime.resident,
    )


def unpack_runtime(data: dict[str, Any], groups: list[TorchGroup]) -> Runtime:
    live_groups = unpack(data["groups"])
    for live, group in zip(live_groups, groups):
        live.group, live.configured = group, live.configured or configured_as(group)
    classes = data["classes"].items()
    return Runtime(
        table=GroupTable(live_groups),
        inner_optimizers={
            label: InnerOptimizer(cls, instance, unpack(settings)) for label, (cls, instance, settings) in classes
        },
        model=ModelFacts(
            order=data["order"],
            other_names=data["other_names"],
            cuts=unpack(data["cuts"]),
            rows_in_columns=data["rows_in_columns"],
            frozen_at_times=data["frozen_at_times"],
            frozen_stats=data["frozen_stats"],
            in_several_parts=data["in_several_parts"],
            observation=unpack(data["observation"]),
        ),
        defaults=unpack(data["defaults"]),
        options=unpack(data["options"]),
        clock=unpack(data["clock"]),
        peers=LostPeers(data["keys_of_peers"]),
        stepping=data["stepping"],
        resident=data["resident"],
    )
