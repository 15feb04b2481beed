"""`explain` and `diff`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._errors import quiet, suggest
from .._report.text import printable
from . import Mistake
from .compose import compose_file
from .functions import named_function

if TYPE_CHECKING:
    from .._plan import Plan

_SIZES = ("total_steps", "steps_per_epoch", "tokens_per_step")


def explain(args: argparse.Namespace) -> None:
    show(_plan(args.config, args.overrides, args)[1], args)


def show(plan: Plan, args: argparse.Namespace) -> None:
    from .._plan import layout_of

    text = plan.why(args.why) if args.why else json.dumps(plan.to_dict(), indent=2) if args.json else str(plan)
    try:
        if args.plot:
            from .._report.plot import save_plot

            save_plot(layout_of(plan), args.plot)
        if args.html:
            from .._report.page import page

            args.html.write_text(page(layout_of(plan)), encoding="utf-8")
    except ImportError:
        raise Mistake("--plot needs matplotlib. Install it, or paramgroups' plot extra.") from None
    except ValueError as error:  # an unknown file ending, or a schedule function that fails late
        raise Mistake(str(error)) from None
    if args.why:
        _print_warnings(plan)
    print(text)


def diff(args: argparse.Namespace) -> None:
    first, second = ([], list(args.overrides)) if args.vs is None else (args.overrides, list(args.vs))
    if not first and not second:
        raise Mistake("diff needs a second config, or overrides such as optim.lr=1e-3.")
    names_a_file = second and (Path(second[0]).is_file() or not re.search(r"=|^~", second[0]))
    other = Path(second.pop(0)) if names_a_file else args.config
    planned = [_plan(args.config, first, args), _plan(other, second, args)]
    _print_warnings(*(plan for _, plan in planned))

    from .._model.tree import Tree
    from .._plan import layout_of
    from .diff import Side, diff_text

    print(diff_text(*(Side(Tree(model), layout_of(plan)) for model, plan in planned)))


def _print_warnings(*plans: Plan) -> None:
    from .._plan import layout_of

    for warning in dict.fromkeys(text for plan in plans for text in layout_of(plan).warnings):
        print(f"paramgroups: warning: {printable(warning)}", file=sys.stderr)


def _plan(path: Path, overrides: list[str], args: argparse.Namespace) -> tuple[Any, Plan]:
    """Return the model and its plan."""
    config, _, settings = read_config(path, overrides, args)

    from .._factory import OptimizerFactory  # with torch, so only once the files are known to be sound
    from .models import example_for, with_model

    def plan(model: Any) -> tuple[Any, Plan]:
        with quiet():  # the plan lists its warnings
            return model, factory.plan(model, example=example_for(example, model), **sizes_in(args))

    factory, example = OptimizerFactory.from_config(settings), named_function("--example", args.example)
    return with_model(args.model, config, plan)


def sizes_in(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in _SIZES}


def read_config(path: Path, overrides: list[str], args: argparse.Namespace) -> tuple[DictConfig, str, Any]:
    """Return the whole config, the key of our settings in it, and those settings."""
    # The user's modules lie in the working directory, beside the config, or beside its folder.
    sys.path += map(str, list(path.resolve().parents)[:2])
    for module in args.imports:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                importlib.import_module(module)
        except Exception as error:  # the user's own code
            raise Mistake(f"--import {module}: {type(error).__name__}: {error}") from None
    config = compose_file(path, overrides)
    return config, *_settings(config, args.key)


def _settings(config: DictConfig, key: str | None) -> tuple[str, Any]:
    if key is None:
        found = list(_targets(OmegaConf.to_container(config), ""))
        if len(found) > 1 and "optim" not in found:
            raise Mistake(f"the config has settings at {' and '.join(found)}. Choose one with --key.")
        key = found[0] if len(found) == 1 else "optim" if "optim" in config else ""
    if key in ("", "."):
        if not config.keys() & {"lr", "groups", "optimizer"}:
            text = "the config has no OptimizerFactory as a _target_, no optim key and no lr at its root."
            raise Mistake(f"{text} Say where the settings are with --key.")
        return "", _Without(config, ("hydra", "model"))
    try:
        node = OmegaConf.select(config, key)
    except OmegaConfBaseException as error:
        raise Mistake(f"--key {key}: {error}") from None
    if not isinstance(node, DictConfig):
        names = [str(name) for name in config if name != "hydra"]
        raise Mistake(f"--key {key}: the config has no mapping there. {suggest(key, names)}")
    return key, node


def _targets(node: Any, path: str) -> Iterator[str]:
    """Yield the keys of the mappings whose `_target_` is our factory."""
    if isinstance(node, dict) and re.fullmatch(r"paramgroups\.(\w+\.)?OptimizerFactory", str(node.get("_target_"))):
        yield path
    elif isinstance(node, (dict, list)):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _targets(item, f"{path}.{key}" if path else str(key))


class _Without(Mapping[Any, Any]):
    """A config less some keys. A view, since the settings may interpolate from those."""

    def __init__(self, config: DictConfig, hidden: tuple[str, ...]) -> None:
        self._config, self._keys = config, [key for key in config if key not in hidden]

    def __getitem__(self, key: Any) -> Any:
        return self._config[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
