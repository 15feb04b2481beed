"""The keys that change a tensor's update and that only our optimizers have, for `compare` and `infer_config`."""

from __future__ import annotations

import glob
from typing import Any

from .._planning.cut import Cut
from .._planning.layout import Layout
from .._runtime.forms.form import precision_of
from .held import Held
from .reading import Reading


def features_of(reading: Reading, held: Held, row: int) -> dict[str, Any]:
    """Return what is set for one tensor. A hand-built optimizer has none of it."""
    if not held.info or not held.runtime:
        return {}
    cut = held.runtime.model.cuts.get(reading.tree.stored_names[row])
    features = {
        "precision": precision_of(held.info.configured.get("precision"), reading.tree.tensors[row].dtype),
        "rows and pieces": cut and cut.text,
        "update_every": held.info.configured.get("update_every"),
    }
    return {key: value for key, value in features.items() if value}


def keys_of_groups(reading: Reading, held: Held, row: int) -> dict[str, Any]:
    """Return the features that a group of the config sets."""
    return {key: value for key, value in features_of(reading, held, row).items() if key != "rows and pieces"}


def with_keys_of_groups(
    config: dict[str, Any], layout: Layout, keys_by_row: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    """Return the config with the keys that each group's tensors need. `layout` is that of the config without them."""
    groups = dict(config.get("groups", {}))
    for subgroup in layout.subgroups:
        for row in subgroup.rows.tolist():
            if keys := keys_by_row.get(row):
                groups[subgroup.group.name] = {**groups.get(subgroup.group.name, {}), **keys}
    return {**config, "groups": groups} if groups else config


def with_features(config: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """Return the config with `in_backward`, and with a rule for each kind of cut."""
    ours = [held for held in reading.groups if held.runtime and held.info]
    top: dict[str, Any] = {}
    if any(held.runtime and held.runtime.options.get("in_backward") for held in ours):
        top["in_backward"] = True
    alike: dict[str, tuple[dict[str, Any], list[str]]] = {}
    for held in ours:
        assert held.runtime and held.info
        for name in held.info.names:
            if cut := held.runtime.model.cuts.get(name):
                keys = _keys_for(cut)
                alike.setdefault(repr(keys), (keys, []))[1].append(glob.escape(name))
    rules = {f"cut_{number}": {"match": names, **keys} for number, (keys, names) in enumerate(alike.values(), 1)}
    return {**top, **config, **({"rules": {**config.get("rules", {}), **rules}} if rules else {})}


def _keys_for(cut: Cut) -> dict[str, Any]:
    keys: dict[str, Any] = {"as_matrices": True} if cut.matrices else {}
    if isinstance(cut.rows, range):
        keys["rows"] = f"{cut.rows.start}:{cut.rows[-1] + 1}:{cut.rows.step}".removesuffix(":1")
    elif cut.rows:
        keys["rows"] = list(cut.rows)
    if cut.sizes:
        keys["split"] = len(cut.sizes) if len(set(cut.sizes)) == 1 else list(cut.sizes)
        if cut.split_dim:
            keys["split_dim"] = cut.split_dim % 2
    return keys
