"""A runtime as plain data, and back."""

from __future__ import annotations

from typing import Any

from .._pickles import pack, unpack, versioned
from .children import Child
from .group_info import configured_as
from .peers import LostPeers
from .runtime import ModelFacts, Runtime
from .table import GroupTable
from .values import TorchGroup


def pack_runtime(runtime: Runtime) -> dict[str, Any]:
    children = runtime.children.items()
    return versioned(
        groups=pack(runtime.table.infos),
        classes={label: (child.cls, child.instance, pack(child.settings)) for label, child in children},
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
    infos = unpack(data["groups"])
    for info, group in zip(infos, groups):
        info.group, info.configured = group, info.configured or configured_as(group)
    classes = data["classes"].items()
    return Runtime(
        table=GroupTable(infos),
        children={label: Child(cls, instance, unpack(settings)) for label, (cls, instance, settings) in classes},
        model=ModelFacts(
            order=data["order"],
            other_names=data["other_names"],
            cuts=unpack(data.get("cuts", {})),
            rows_in_columns=data.get("rows_in_columns", frozenset()),
            frozen_at_times=data.get("frozen_at_times", frozenset()),
            frozen_stats=data.get("frozen_stats", frozenset()),
            in_several_parts=data.get("in_several_parts", frozenset()),
            observation=unpack(data.get("observation")),
        ),
        defaults=unpack(data["defaults"]),
        options=unpack(data["options"]),
        clock=unpack(data["clock"]),
        peers=LostPeers(data.get("keys_of_peers", ())),
        stepping=data.get("stepping", {}),
        resident=data.get("resident", {}),
    )
