"""The errors for a role or a depth that is not known. Each shows its remedies as lines to paste, and no guess."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Iterator

from .._config.settings import Rule
from .._errors import ConfigError, config_error, some
from .._traverser import Mask, Tree
from .._wrappers import class_of
from .globs import as_yaml, globs_for
from .stacks import Stack

_EXAMPLE = contextvars.ContextVar("example", default="factory(model, ..., example=lambda: model({inputs}))")


@contextlib.contextmanager
def example_is_passed_as(line: str) -> Iterator[None]:
    """Have the errors show an integration's or a command's own way. `{inputs}` stands for those of `forward`."""
    token = _EXAMPLE.set(line)
    try:
        yield
    finally:
        _EXAMPLE.reset(token)


def unknown_head(tree: Tree, reason: str) -> ConfigError:
    model = tree.modules[0]
    on_class = f'param_groups = {{"LAYER": "head"}}   # in class {class_of(model).__name__}'
    is_the_users = tree.model_name != "model" and not class_of(model).__module__.startswith("torch.")
    remedies = {
        "in the config": "roles: {head: [LAYER]}",
        "or as a tag": on_class if is_the_users else 'paramgroups.annotate(module, {"LAYER": "head"})',
    }
    names = some([component.name for component in tree.components(0)], 12)
    text = f"the layers that give the outputs of {tree.model_name} are not known: {reason}. Its parts are {names}."
    return config_error([("roles.head", _with_remedies(tree, f"{text} Name the head", remedies))])


def unknown_hidden(tree: Tree, bare: Mask, of_layers: Mask, reason: str) -> ConfigError:
    names = some(globs_for(tree, bare), 6)
    text = f"no layer's class tells whether these are linear maps or tables: {names}. And {reason}. Add the maps"
    remedies = {"to this list in the config": as_yaml({"roles": {"hidden": globs_for(tree, of_layers)}})}
    return config_error([("roles.hidden", _with_remedies(tree, text, remedies))])


def unknown_order(tree: Tree, path: str, stacks: list[Stack], reason: str) -> tuple[str, str]:
    found = some([f'"{stack.glob}" ({len(stack.blocks)})' for stack in stacks], 12)
    text = f"the blocks and their order are not known: {reason}. " + (f"These repeat: {found}. " if found else "")
    layers = "{before: [INPUT_LAYERS], blocks: [BLOCKS.*], after: [OUTPUT_LAYERS]}"
    remedies = {"in the config": f"{path}.layers: {layers}"}
    return f"{path}.layer_decay", _with_remedies(tree, f"{text}Name them from input to output", remedies)


def unknown_place(tree: Tree, rule: Rule, mask: Mask, reason: str) -> tuple[str, str]:
    names = some(globs_for(tree, mask), 12)
    text = f"it is not known whether these run before the blocks or after them, as {reason}: {names}. Name each"
    before, after = (", ".join([*map(as_yaml, globs), "NAME"]) for globs in (rule.before, rule.after))
    blocks = "" if rule.layers is None else f"blocks: {as_yaml(rule.layers)}, "
    remedies = {
        "on its side": f"{rule.path}.layers: {{before: [{before}], {blocks}after: [{after}]}}",
        "or leave it without decay": f"{rule.path}.exclude: [NAME]",
    }
    return f"{rule.path}.layers", _with_remedies(tree, text, remedies)


def _with_remedies(tree: Tree, text: str, remedies: dict[str, str]) -> str:
    if not tree.observation:
        remedies["or let one forward pass decide"] = _EXAMPLE.get().replace("{inputs}", _inputs_of(tree))
    lines = [f"{label}:\n      {line}" for label, line in remedies.items()]
    return f"{text} " + "\n    ".join(lines)


def _inputs_of(tree: Tree) -> str:
    """Return the names of the arguments that the model's `forward` needs."""
    model = tree.modules[0]
    if hasattr(model, "main_input_name"):
        return "**batch"
    forward = getattr(class_of(model), "forward", None)
    arguments = list(inspect.signature(forward).parameters.values())[1:] if inspect.isfunction(forward) else []
    needed = [
        argument.name
        for argument in arguments
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    return ", ".join(needed) or "batch"
