"""What differs between two plans."""

from __future__ import annotations

from typing import Any

from .text import fold, plural, wrap

# The entries of a torch group that say what it holds, or that others say again. All the rest are settings.
_NO_SETTINGS = ("group", "rules", "durations", "dtypes", "bytes", "tensors", "elements")


def _values(plan: dict[str, Any], name: str) -> dict[str, Any]:
    tensor = plan["tensors"][name]
    values = {key: tensor[key] for key in ("shape", "group", "frozen", "cut", "parts")}
    if tensor["torch_group"] is not None:
        group = plan["torch_groups"][tensor["torch_group"]]
        values.update({key: value for key, value in group.items() if key not in _NO_SETTINGS})
    return values


def _show(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else "none" if value is None else str(value)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    lines = []
    for key in (key for key in old if key in new):
        if key == "options":
            lines += _changes(old[key], new[key]) if old["optimizer"] == new["optimizer"] else []
        elif _show(old[key]) != _show(new[key]):
            lines.append(f"{key}: {_show(old[key])} -> {_show(new[key])}")
    if old.get("optimizer") == new.get("optimizer") and "options" in old:
        before, after = old["options"], new["options"]
        lines += [
            f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}"
            for key in sorted(before.keys() ^ after.keys())
        ]
    return lines


def diff(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe what differs between two results of `Plan.to_dict`. Tensors that change alike are listed together."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name in {**old["tensors"], **new["tensors"]}:
        if name in old["tensors"] and name in new["tensors"]:
            changes = _changes(_values(old, name), _values(new, name))
        else:
            changes = ["only in the first model" if name in old["tensors"] else "only in the second model"]
        if changes:
            alike.setdefault(tuple(changes), []).append(name)
    count = sum(map(len, alike.values()))
    sections = [f"{count:,} of {plural(len({**old['tensors'], **new['tensors']}), 'tensor')} changed"]
    sizes = ("total_steps", "steps_per_epoch", "tokens_per_step", "in_backward", "on_nonfinite")
    sections += [f"{key}: {_show(old[key])} -> {_show(new[key])}" for key in sizes if old[key] != new[key]]
    for first, second, change in ((old, new, "True -> False"), (new, old, "False -> True")):
        if layers := sorted({*first["frozen_stats"]} - {*second["frozen_stats"]}):
            alike[f"frozen_stats: {change}",] = layers
    for lines, names in alike.items():
        sections.append("\n".join([*map(wrap, lines), *(wrap(name, 2) for name in fold(names))]))
    return "\n\n".join(sections)
