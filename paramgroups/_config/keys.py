"""The keys of the top level, of a group and of a rule. Each is described once, here.

The parser, the JSON Schema, the docs, the checkpoints and the reports read these tables.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from .._errors import suggest
from . import values as parse
from .values import SIZES, Invalid, Key, Stored, show

_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?(?::([1-9]\d*))?")


def slice_of(text: str) -> slice:
    found = _SLICE.fullmatch(text)
    assert found
    return slice(*(None if bound is None else int(bound) for bound in found.groups()))


def rows(value: object) -> str | tuple[int, ...]:
    """Return a slice as text, or indices."""
    if isinstance(value, list):
        return tuple(parse.whole(item, signed=True) for item in value)
    if isinstance(value, str) and _SLICE.fullmatch(text := value.replace(" ", "")):
        return text
    is_number = parse.as_float(value) is not None
    cause = " YAML reads an unquoted 10:20 as the number 620." if is_number else ""
    raise Invalid(f'found {show(value)}.{cause} Write a slice in quotes, such as "32000:", or a list such as [5, 9].')


def split(value: object) -> tuple[str, Any]:
    """Return how the pieces are given, which is "count", "shares" or "size", and the value."""
    if isinstance(value, dict) and value.keys() == {"size"}:
        return "size", parse.count(value["size"])
    if isinstance(value, list) and value:
        return "shares", tuple(map(parse.count, value))
    if parse.as_float(value) is not None:
        return "count", parse.count(value)
    raise Invalid(f"found {show(value)}. Write a number of pieces, proportions such as [4, 1, 1], or {{size: 64}}.")


def split_dim(value: object) -> int:
    if parse.as_float(value) not in (0, 1):
        raise Invalid(f"found {show(value)}. Write 0 to split each matrix between its rows, or 1 for its columns.")
    return parse.whole(value)


CUT_KEYS = {
    "rows": Key(rows, 'Only these rows train: a slice in quotes, such as `"32000:"` or `"-8:"`, or a list of indices.'),
    "split": Key(
        split,
        "The optimizer sees pieces of each tensor as tensors of their own: `3` equal ones, in the proportions "
        "`[4, 1, 1]`, or of `{size: 64}`.",
    ),
    "split_dim": Key(split_dim, "The dimension of each matrix that `split` cuts, where the model does not tell."),
    "as_matrices": Key(
        parse.boolean, "`true` shows the optimizer a convolution's kernel as one matrix, and each expert as a matrix."
    ),
}


def max_grad_norm(value: object) -> tuple[float | None, float | None]:
    """Return the limit of the shared norm, and that of each tensor's."""
    if isinstance(value, dict):
        if value.keys() != {"each"}:
            raise Invalid(f"found {parse.show(value)}. Write a number, false, or {{each: 3.0}} for each tensor's norm.")
        return None, _limit(value["each"])
    return _limit(value), None


def _limit(value: object) -> float | None:
    if value is False or str(value).lower() == "false":
        return None
    if parse.number(value) == 0:
        raise Invalid("found 0, which would erase every gradient. Write false for no clipping.")
    return parse.number(value)


def block(value: object) -> str | tuple[str, ...]:
    return tuple(map(parse.text, value)) if isinstance(value, list) else parse.text(value)


def on_nonfinite(value: object) -> str | bool:
    return False if str(value).lower() == "false" else parse.OneOf("skip", "error")(value)


def precision(value: object) -> str | bool:
    if value is False or str(value).lower() == "false":
        return False
    if not isinstance(value, str) or re.search(r"\d", value):
        remedy = "Write master, stochastic or false. It says how half-precision weights are updated, and casts nothing."
        raise Invalid(f"found {parse.show(value)}. {remedy}")
    return parse.OneOf("master", "stochastic")(value)


class Switch:
    """Parses `true`, `false`, or a mapping with some of `keys`, into each key's value. `false` gives None."""

    def __init__(self, **keys: Key) -> None:
        self.keys = keys

    def __call__(self, value: object) -> dict[str, Any] | None:
        if not isinstance(value, dict):
            return self({}) if parse.boolean(value) else None
        for name in value.keys() - self.keys.keys():
            raise Invalid(f'has the unknown key "{name}". {suggest(name, self.keys)}')
        return {name: self._value(name, value.get(name)) for name in self.keys}

    def _value(self, name: str, given: object) -> object:
        try:
            return self.keys[name].default if given is None else self.keys[name](given)
        except Invalid as error:
            raise Invalid(f"for {name}, {error}") from None


def window(value: object) -> int:
    if not 4 <= parse.count(value) <= 10_000:
        raise Invalid(f"found {parse.show(value)}. Write a number of steps from 4 to 10000.")
    return parse.count(value)


# At the top level and in a group, which takes the top level's value where it has none.
INHERITED_KEYS = {
    "lr": Key(
        parse.number,
        "The base learning rate. Every group needs one, its own or the top level's, unless its optimizer class takes "
        "none or has `None` as its default.",
    ),
    "weight_decay": Key(parse.number, "The base weight decay. Left out, it is the class's default: 0.01 for AdamW."),
    "optimizer": Key("optimizer", "The optimizer class and its options: `{type: AdamW, eps: 1e-6}`. Left out, Adam."),
    "schedule": Key("schedule", "How `lr` changes over the run: `{type: cosine, warmup: 5%}`.", stored=Stored.ALWAYS),
    "weight_decay_schedule": Key("schedule", "How `weight_decay` changes over the run.", stored=Stored.ALWAYS),
    "momentum_schedule": Key("schedule", "How `momentum`, or `betas[0]`, changes over the run.", stored=Stored.ALWAYS),
    "option_schedules": Key(
        "option_schedules",
        "A schedule for any numeric option, by its name. `beta1` and `beta2` are those in `betas`.",
        stored=Stored.UNLESS_DISTRIBUTED,
    ),
    "max_grad_norm": Key(
        max_grad_norm,
        "Clips gradients to this norm: at the top level all together, and in a group that group by itself. "
        "`{each: 3.0}` clips each tensor by itself, and `false` turns clipping off.",
        stored=Stored.ALWAYS,
    ),
    "group_options": Key(
        "mapping",
        "Keys that go into the torch group as they are, for classes that read them there. A group's are added to the "
        "top level's.",
    ),
    "precision": Key(
        precision,
        "How half-precision weights are updated: `master` keeps a float32 value of each, `stochastic` rounds bfloat16 "
        "without bias, and `false` does neither. Left out, bfloat16 is rounded so, and float16 is an error.",
        stored=Stored.UNLESS_DISTRIBUTED,
        changes_update=True,
    ),
    "on_resize": Key(
        parse.OneOf("keep_rows", "reset"),
        "What a load or a `refresh` does with the state of a tensor whose number of rows has changed: `keep_rows` "
        "keeps that of the leading rows, and `reset` starts afresh.",
        stored=Stored.UNLESS_DISTRIBUTED,
    ),
}
# In a group and in a rule.
ENTRY_KEYS = {
    "match": Key("selector", "The tensors to select: a glob on their names, a mapping of conditions, or a list."),
    "exclude": Key("selector", "The tensors to leave out, whether `match` or an annotation selected them."),
    "optional": Key(parse.boolean, "`true` allows it to select nothing."),
    "lr_mult": Key("multiplier", "Multiplies `lr` by a number, a scaling law, or a list of them."),
    "weight_decay_mult": Key("multiplier", "Multiplies `weight_decay` by a number, a scaling law, or a list of them."),
    "eps_mult": Key("multiplier", "Multiplies `eps` by a number, a scaling law, or a list of them."),
    "frozen": Key(parse.boolean, "`true` clears `requires_grad`, and `false` sets it. Any `true` wins."),
    "frozen_stats": Key(parse.boolean, "`true` keeps the running statistics of the selected norm layers as they are."),
    **CUT_KEYS,
}
# These act in the step of the whole optimizer.
OPTIMIZER_KEYS = {
    "on_nonfinite": Key(
        on_nonfinite,
        "What a step does when a gradient holds inf or NaN: `skip`, `error`, or `false` for no check. Left out, it is "
        "`error` where the config clips.",
    ),
    "skip_spikes": Key(
        Switch(
            sigmas=Key(parse.positive, "How many standard deviations above the mean a norm may lie.", 6.0),
            window=Key(window, "The number of earlier norms that count.", 128),
        ),
        "`true` skips a step whose gradient norm lies far above the last ones. In full: `{sigmas: 6, window: 128}`.",
    ),
    "monitor": Key(
        Switch(every=Key(parse.count, "The steps from one sample to the next.", 100)),
        "`true` logs each torch group's rate, norms and size of update. In full: `{every: 100}`.",
    ),
    "in_backward": Key(
        parse.boolean,
        "`true` updates each tensor during `backward()`, and frees its gradient.",
        default=False,
        shown="in_backward: each tensor is updated as soon as its gradient is whole",
    ),
}
TOP_KEYS = {
    **INHERITED_KEYS,
    "groups": Key("groups", "Groups by name. Each tensor is in exactly one group, which sets its values."),
    "rules": Key("rules", "Rules by name. Any number apply to a tensor, and each multiplies or freezes."),
    "parts": Key("parts", "Selectors by name. Each part steps by itself, with an optimizer from `per_part`."),
    "roles": Key("roles", "For any role, a selector to use in place of the inferred tensors."),
    "base_shapes": Key("base_shapes", "A narrower model, or its shapes by name, for muP's scaling laws."),
    **SIZES,
    **OPTIMIZER_KEYS,
    "optional_tags": Key(
        parse.boolean,
        "`true` passes over a tag that the config does not name, and the next one outward holds. Left out, such a tag "
        "is an error.",
    ),
    "strict": Key(parse.boolean, "`false` makes it a warning, and no error, when a name or selector finds nothing."),
}
GROUP_KEYS = {
    **INHERITED_KEYS,
    **ENTRY_KEYS,
    "keep_tags": Key(
        parse.boolean,
        "What happens to a tagged tensor that the group takes. `true`: the tag's settings amend the group's. `false`: "
        "they are dropped.",
    ),
    "frozen_until": Key(
        parse.duration,
        "The group starts to train after this duration.",
        default=0,
        stored=Stored.ALWAYS,
        shown="frozen until {value}",
    ),
    "frozen_after": Key(
        parse.length,
        "The group stops training after this duration.",
        stored=Stored.UNLESS_DISTRIBUTED,
        shown="frozen after {value}",
    ),
    "update_every": Key(
        parse.count,
        "The group is updated in every n-th step, on the mean of those n gradients.",
        default=1,
        stored=Stored.IF_SET,
        shown="updated once in {value} steps, on the mean gradient",
        changes_update=True,
    ),
    "group_by": Key(
        parse.OneOf("shape"), "`shape` makes one torch group for each shape, for classes that stack a group's tensors."
    ),
}
# The settings of a group that act during the run. Each torch group keeps their values under its key `configured`.
CONTROLS = {
    **{name: key for name, key in GROUP_KEYS.items() if key.stored},
    "clips_alone": Key(parse.boolean, "The group has a `max_grad_norm` of its own.", False, Stored.ALWAYS),
    "max_grad_norm_each": Key(_limit, "The number in `max_grad_norm: {each: ...}`.", stored=Stored.UNLESS_DISTRIBUTED),
}
# Those whose one value is a field of `Group` as it is.
PLAIN_CONTROLS = {
    name: key for name, key in GROUP_KEYS.items() if key.stored and callable(key.kind) and name != "max_grad_norm"
}
FREEZE_TIMES = ("frozen_until", "frozen_after")
# These say which tensors a group has. All its other keys say what they get.
SELECTING_KEYS = {"match", "exclude", "optional", "keep_tags"}
RULE_KEYS = {
    **ENTRY_KEYS,
    "layer_decay": Key(parse.positive, "Each block gets this share of the next block's learning rate."),
    "layers": Key(
        "layers", "Globs for the blocks of `layer_decay`, from input to output. Or `{before, blocks, after}`."
    ),
}
LAYERS_KEYS = {
    "before": Key(parse.Each(parse.text), "Globs for what runs before the first block."),
    "blocks": Key(parse.Each(block), "Globs for the blocks, from input to output. All in an inner list are one block."),
    "after": Key(parse.Each(parse.text), "Globs for what runs after the last block."),
}


# The factory's keywords, for type checkers. A test holds them against `TOP_KEYS`.


if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    _Block = Mapping[Any, Any] | DataclassInstance
else:
    _Block = Mapping[Any, Any]

# Text is allowed wherever a number is, because PyYAML reads 1e-4 as text.
_Number = float | str
_Typed = str | Callable[..., Any] | _Block


class Keywords(TypedDict, total=False):
    lr: _Number | torch.Tensor | None
    weight_decay: _Number | torch.Tensor | None
    optimizer: _Typed | None
    schedule: _Typed | None
    weight_decay_schedule: _Typed | None
    momentum_schedule: _Typed | None
    option_schedules: _Block | None
    max_grad_norm: _Number | _Block | None
    group_options: _Block | None
    precision: str | bool | None
    on_resize: str | None
    groups: _Block | None
    rules: _Block | None
    parts: _Block | None
    roles: _Block | None
    base_shapes: torch.nn.Module | Callable[[], Any] | _Block | None
    total_steps: _Number | None
    steps_per_epoch: _Number | None
    tokens_per_step: _Number | None
    on_nonfinite: str | bool | None
    skip_spikes: bool | _Block | None
    monitor: bool | _Block | None
    in_backward: bool | None
    optional_tags: bool | None
    strict: bool | None
