"""Builds the JSON Schema of a config from the parser's tables of keys.

An editor sees one file before Hydra has composed it. So no key is required, and any value may be null, `???`, an
interpolation or a block that Hydra instantiates. What only the whole config or the model can show is left to the
parser.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import keys, laws, selectors
from . import keys as cuts
from . import values as parse
from .read_schedule import LIGHTNING_KEYS, PHASE_KEYS
from .schedules import BUILT_IN, COMMON_KEYS, THAW, interval, start
from .traits import TORCH_OPTIMIZERS
from .typed import HYDRA_KEYS
from .values import Key

Schema = dict[str, Any]

_NUMBER = r"\s*\+?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
_UNIT = r"(%|[sS][tT][eE][pP]|[eE][pP][oO][cC][hH]|[tT][oO][kK][eE][nN])[sS]?\s*"
_OPEN = r"\$\{|^\?\?\?$"
_INSTANTIATED: Schema = {"type": "object", "required": ["_target_"]}
_HYDRA: dict[str, Schema] = {
    **{key: {"description": "A key of Hydra's `instantiate`."} for key in HYDRA_KEYS},
    "defaults": {"description": "Hydra's list of the files that this one builds on.", "type": "array"},
}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": _or_open(item)}


def _or_open(schema: Schema) -> Schema:
    alternatives = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return _any(*alternatives, _ref("open"))


def _words(words: Iterable[str]) -> Schema:
    """Offer `words` for completion, and accept them in any letter case."""
    words = list(words)
    patterns = ("".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return _any({"enum": words}, _text("|".join(patterns)))


def _number(kind: str = "number", **limits: float) -> Schema:
    """Accept a number, also as text, because a YAML 1.1 reader delivers 1e-4 as text."""
    return _any({"type": kind, **limits}, _text(_NUMBER if limits else f"\\s*-?{_NUMBER}"))


_NAME: Schema = {"type": ["string", "integer"]}
_FALSE = _any({"const": False}, _text("[fF][aA][lL][sS][eE]"))
_DURATION = _any({"type": "number", "minimum": 0}, _text(f"{_NUMBER}({_UNIT})?"))
_LIMIT = _any(_ref("positive"), _FALSE)
_SHARED = {
    "number": _number(minimum=0),
    "positive": _number(exclusiveMinimum=0),
    "whole": _number("integer", minimum=0),
    "count": _number("integer", minimum=1),
    "duration": _DURATION,
    "boolean": _any({"type": "boolean"}, _text("[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]")),
}


def _only(key: str, value: Schema) -> Schema:
    return {"type": "object", "properties": {key: _or_open(value)}, "required": [key], "additionalProperties": False}


# What each parser of single values accepts.
_VALUES: dict[Callable[[Any], Any], Schema] = {
    parse.number: _ref("number"),
    parse.signed: _number(),
    parse.positive: _ref("positive"),
    parse.whole: _ref("whole"),
    parse.count: _ref("count"),
    parse.boolean: _ref("boolean"),
    parse.text: _NAME,
    parse.duration: _ref("duration"),
    parse.length: _ref("duration"),
    parse.run_length: _ref("duration"),
    interval: _any(*_words(["step", "epoch", "steps", "epochs"])["anyOf"], _ref("duration")),
    start: _any(*_words([THAW])["anyOf"], _ref("duration")),
    keys.max_grad_norm: _any(*_LIMIT["anyOf"], _only("each", _LIMIT)),
    keys.window: _ref("count"),
    keys.block: _any(_NAME, _list(_NAME)),
    keys.on_nonfinite: _any(*_words(["skip", "error"])["anyOf"], _FALSE),
    keys.precision: _any(*_words(["master", "stochastic"])["anyOf"], _FALSE),
    cuts.rows: _any(_text(r"[-\d\s]*:[-\d\s:]*"), _list(_number("integer"))),
    cuts.split: _any(_ref("count"), _list(_ref("count")), _only("size", _ref("count"))),
    cuts.split_dim: {"enum": [0, 1, "0", "1"]},
    laws.fan_or_number: _any(*_words(laws.FANS)["anyOf"], _ref("positive")),
    laws.base_or_number: _any(*_words([laws.BASE_SHAPES])["anyOf"], _ref("positive")),
    selectors.regex: _NAME,
    selectors.module_type: {"type": "string"},
}


def _value(kind: Callable[[Any], Any] | str) -> Schema:
    if isinstance(kind, str):
        return _ref(kind)
    if isinstance(kind, parse.OneOf):
        return _words(kind.choices)
    if isinstance(kind, parse.Each):
        return _any(_value(kind.parse), _list(_value(kind.parse)))
    if isinstance(kind, keys.Switch):
        return _any(_ref("boolean"), _block(kind.keys))
    return _VALUES[kind]


def _properties(table: Mapping[str, Key]) -> dict[str, Schema]:
    properties = {}
    for name, key in table.items():
        properties[name] = {"description": key.about, **_or_open(_value(key.kind))}
        if key.default is not None:
            properties[name]["default"] = key.default
    return properties


def _block(table: Mapping[str, Key], **more: Schema) -> Schema:
    return {"type": "object", "properties": {**_properties(table), **more}, "additionalProperties": False}


def _by_name(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": _or_open(value)}


def _type(names: Iterable[str], about: str) -> Schema:
    """Accept any text, since it may be a dotted path, and offer `names` for completion."""
    return {"description": about, **_any({"enum": list(names)}, {"type": ["string", "null"]})}


def _optimizer() -> Schema:
    name = _type(TORCH_OPTIMIZERS, "A class of `torch.optim`, or a dotted import path.")
    options = {
        "betas": "The decay rates of Adam's two moments, such as `[0.9, 0.95]`.",
        "eps": "The small number that is added to a denominator.",
        "momentum": "The momentum of SGD, RMSprop or Muon.",
        "nesterov": "`true` uses Nesterov's momentum.",
        "fused": "`true` or `false` chooses the kernel. Left out, the fastest one that gives the same result is used.",
    }
    properties = {"type": name, **{key: {"description": about} for key, about in options.items()}}
    return _any(name, {"type": "object", "properties": {**properties, **_HYDRA}})


def _schedule() -> Schema:
    name = _type(BUILT_IN, "A built-in curve, a scheduler of `torch.optim.lr_scheduler`, or a dotted import path.")
    built_in = {key: value for table in BUILT_IN.values() for key, value in table.items()}
    # Another library's scheduler may take one of these names with a meaning of its own, so only our types check them.
    described = {key: {"description": value.about} for key, value in {**COMMON_KEYS, **built_in}.items()}
    checks = [
        {
            "if": {"properties": {"type": _words([kind])}, "required": ["type"]},
            # After a change of `type`, the old type's keys are set to null.
            "then": _block({**COMMON_KEYS, **table}, type={}, **_HYDRA) | {"additionalProperties": _ref("open")},
        }
        for kind, table in BUILT_IN.items()
    ]
    has_scheduler = {"properties": {"scheduler": {"type": ["object", "string"]}}, "required": ["scheduler"]}
    has_type = _any({"required": ["type"]}, {"required": ["_target_"]})
    checks.append({"if": {**has_scheduler, "not": has_type}, "then": _block(LIGHTNING_KEYS, **_HYDRA)})
    return _any(name, {"type": "object", "properties": {"type": name, **described, **_HYDRA}, "allOf": checks})


def config_schema() -> Schema:
    """Return the schema of the factory's settings."""
    roles = {role: Key("selector", about) for role, about in selectors.ROLES.items()}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "paramgroups",
        "description": "The settings of an OptimizerFactory.",
        **_block(keys.TOP_KEYS, **_HYDRA),
        "definitions": {
            "open": _any({"type": "null"}, {"type": "string", "pattern": _OPEN}, _INSTANTIATED),
            **_SHARED,
            "mapping": {"type": "object"},
            "groups": _by_name(_block(keys.GROUP_KEYS)),
            "rules": _by_name(_block(keys.RULE_KEYS)),
            "parts": _by_name(_ref("selector")),
            "roles": _block(roles),
            "layers": _any(_value(keys.LAYERS_KEYS["blocks"].kind), _block(keys.LAYERS_KEYS)),
            "base_shapes": {"type": "object"},
            "selector": _any(_NAME, _block(selectors.SELECTOR_KEYS), _list(_ref("selector"))),
            "multiplier": _any(_ref("number"), _block(laws.LAW_KEYS), _list(_ref("multiplier"))),
            "optimizer": _optimizer(),
            "schedule": _schedule(),
            "option_schedules": _by_name(_ref("schedule")),
            "phases": _by_name(_block(PHASE_KEYS)),
        },
    }


def schema_text() -> str:
    """Return the schema as it stands in `schema.json`."""
    return json.dumps(config_schema(), indent=1) + "\n"
