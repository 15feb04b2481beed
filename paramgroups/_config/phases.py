"""The `phases` of a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import values as parse
from .schedules import BUILT_IN
from .values import Block, Duration, Invalid, Key

_PHASE_TYPES = (*(name for name, keys in BUILT_IN.items() if "decay" in keys), "constant")
_ENDS = ("to", "to_value")
PHASE_KEYS = {
    "type": Key(parse.OneOf(*_PHASE_TYPES), "The curve from the phase's start to its end. `constant` keeps the start."),
    "until": Key(
        parse.duration,
        "The phase's end, counted from step 0. That step belongs to the next phase. The last phase may go without.",
    ),
    "from": Key(parse.number, "The start, as a factor of the base value. Left out, the end of the phase before, or 1."),
    "from_value": Key(parse.number, "The start, as an absolute value."),
    "to": Key(parse.number, "The end, as a factor of the base value."),
    "to_value": Key(parse.number, "The end, as an absolute value."),
    "power": Key(parse.positive, "The exponent of `poly`.", 1.0),
}


def read_phases(schedule: Block, until: Callable[[Any], Duration], value: Any) -> dict[str, dict[str, Any]]:
    """Return each phase's keys, by its name. One that is null is left out."""
    if not isinstance(value, dict) or not any(value.values()):
        raise Invalid(f"found {parse.show(value)}. Write a mapping from names to phases, such as {{rise: {{...}}}}.")
    path, problems = schedule.path_of("phases"), schedule.problems
    blocks = {str(name): Block(item, f"{path}.{name}", problems) for name, item in value.items() if item is not None}
    if len(open_ended := [name for name, block in blocks.items() if not block.has("until")]) > 1:
        problems.add(path, f"{' and '.join(open_ended)} have no until, and only the last phase may go without. Add it.")
    return {name: phase for name, block in blocks.items() if (phase := _read_phase(block, until))}


def _read_phase(block: Block, until: Callable[[Any], Duration]) -> dict[str, Any] | None:
    def fault(key: str, text: str) -> None:
        block.problems.add(block.path_of(key), text)

    if not block.has("type"):
        fault("type", f"is missing. Write one of: {', '.join(_PHASE_TYPES)}.")
    if (kind := block.get("type", PHASE_KEYS["type"])) is None:
        return None
    keys: dict[str, Callable[[Any], Any]] = {**PHASE_KEYS, "until": until}
    if kind == "constant":
        del keys["to"], keys["to_value"]
    if kind != "poly":
        del keys["power"]
    hints = {"power": "It belongs to poly. Remove it.", **dict.fromkeys(_ENDS, "It keeps its start. Write from.")}
    block.allow(keys, f"key of a {kind} phase", hints)
    for key in ("from", "to"):
        if block.has(key) and block.has(f"{key}_value"):
            fault(f"{key}_value", f"{block.path_of(key)} is set too. Keep one of the two.")
    if kind != "constant" and not any(map(block.has, _ENDS)):
        fault("to", f"a {kind} phase needs an end. Set to, a factor of the base value, or to_value.")
    return {key: value for key in keys if (value := block.get(key, keys[key])) is not None}
