"""Checks the names in a model's tags against the config."""

from __future__ import annotations

import re
from itertools import takewhile

from .._config.settings import DEFAULT, Settings
from .._errors import Problems, suggest
from .._model.annotations import Annotations
from .._roles.heads import HEAD_TAG

# The K of `encoder_k` or of `encoderK`, or a digit. Names that differ in one of these are siblings, and no typos.
_COUNTER = re.compile(r"\d|(?<![A-Za-z])[a-z](?![a-z])|(?<![A-Z])[A-Z](?![A-Za-z])")


def named_by_annotations(annotations: Annotations) -> set[str]:
    return {name for tag in annotations.tags if tag.source for name in tag.names} - {DEFAULT}


def check_tags(settings: Settings, annotations: Annotations, problems: Problems) -> None:
    """Report each tag that names two groups, or names nothing in the config and may not be passed over."""
    known = dict.fromkeys([*settings.groups, *settings.rules, *sorted(settings.rules_off)])
    # A recipe's own groups have a match, and their names mean nothing to the model.
    for_tags = [name for name, group in settings.groups.items() if group.match is None]
    for_tags += [name for name, rule in settings.rules.items() if rule.match is None and not rule.layer_decay]
    for tag in annotations.tags:
        if len(groups := [name for name in dict.fromkeys(tag.names) if name in settings.groups]) > 1:
            problems.add(str(tag), f"names the groups {' and '.join(groups)}. A parameter is in one group: keep one.")
        for name in [name for name in tag.names if tag.source and name not in known and name != HEAD_TAG]:
            near = [other for other in for_tags if is_misspelling(name, other)] if settings.optional_tags else known
            if near:
                remedy = f"{suggest(name, near)} Or add groups.{name} to the config"
                remedy += "." if settings.optional_tags else ", or set optional_tags to true."
                problems.add_if_strict(str(tag), f'names "{name}", which is neither a group nor a rule. {remedy}')


def is_misspelling(name: str, other: str) -> bool:
    """Return whether two names differ only in case, in one letter, or in the order of two neighbouring letters."""
    start = _shared_length(name, other)
    end = _shared_length(name[start:][::-1], other[start:][::-1])
    first, second = (text[start : len(text) - end].lower() for text in (name, other))
    if any(_COUNTER.match(text, start) for text, middle in ((name, first), (other, second)) if middle):
        return False
    return max(len(first), len(second)) <= 1 or (len(first) == 2 and first == second[::-1])


def _shared_length(first: str, second: str) -> int:
    """Return how many letters at the start are the same, in any case."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first.lower(), second.lower())))
