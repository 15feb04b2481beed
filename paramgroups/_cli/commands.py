"""The commands that plan or train, and those that read an optimizer which the user's own code builds."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import importlib.util
import json
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._errors import quiet, suggest
from .._report.text import plural, printable
from .._roles.example import Example
from .._traverser import Model
from . import Mistake, named_function
from .compose import compose_file

if TYPE_CHECKING:
    from .._plan import Plan

_SIZES = ("total_steps", "steps_per_epoch", "tokens_per_step")


def explain(args: argparse.Namespace) -> None:
    show(_plan(args.config, args.overrides, args)[1], args)


def show(plan: Plan, args: argparse.Namespace) -> None:
    from .._plan import data_of

    text = plan.why(args.why) if args.why else json.dumps(plan.to_dict(), indent=2) if args.json else str(plan)
    try:
        if args.plot:
            from .._report.plot import save_plot

            save_plot(data_of(plan), args.plot)
        if args.html:
            from .._report.page import page

            args.html.write_text(page(data_of(plan)), encoding="utf-8")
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

    from .._plan import data_of
    from .._traverser import Tree
    from .diff import Side, diff_text

    print(diff_text(*(Side(Tree(model), data_of(plan)) for model, plan in planned)))


def _print_warnings(*plans: Plan) -> None:
    from .._plan import data_of

    for warning in dict.fromkeys(text for plan in plans for text in data_of(plan).warnings):
        print(f"paramgroups: warning: {printable(warning)}", file=sys.stderr)


def _plan(path: Path, overrides: list[str], args: argparse.Namespace) -> tuple[Any, Plan]:
    """Return the model and its plan."""
    config, _, settings = read_config(path, overrides, args)

    from .._factory import OptimizerFactory
    from .models import example_for, with_model

    def plan(model: Model) -> tuple[Any, Plan]:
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


def _targets(node: object, path: str) -> Iterator[str]:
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


def tune(args: argparse.Namespace) -> None:
    config, key, settings = read_config(args.config, args.overrides, args)
    if args.plot:
        _check_plot(args.plot)

    from .._factory import OptimizerFactory
    from .._tools.tune import tune
    from .models import build_model, example_for

    with contextlib.redirect_stdout(sys.stderr):
        factory = OptimizerFactory.from_config(settings)
        loss, score, example = (
            named_function(f"--{name}", getattr(args, name)) for name in ("loss", "score", "example")
        )
        assert loss
        model = build_model(args.model, config, with_weights=True, pretrained=True)
        _get_ready(model, args.device)
        result = tune(
            model,
            factory,
            functools.partial(loss, model),
            score=functools.partial(score, model) if score else None,
            budget=args.budget,
            groups=args.groups.split(",") if args.groups else None,
            example=example_for(example, model),
            **sizes_in(args),
        )
    print(result, "", " ".join(result.overrides(key)), sep="\n")
    if args.plot:
        result.plot(args.plot)


def _check_plot(path: Path) -> None:
    """Find out before the search what would fail after it."""
    if not importlib.util.find_spec("matplotlib"):
        raise Mistake("--plot needs matplotlib. Install it, or paramgroups' plot extra.")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes() or not path.parent.is_dir():
        raise Mistake(f"--plot {path}: name a file that ends in .png, .svg or .pdf, in a folder that exists.")


def _get_ready(model: Model, device: str | None) -> None:
    import torch

    for module in model.values() if isinstance(model, Mapping) else [model]:
        if isinstance(module, torch.nn.Module):
            try:
                module.train().to(device)
            except (RuntimeError, AssertionError) as error:  # the second where torch was built without it
                raise Mistake(f"--device {device}: {error}") from None


# `infer`, `lint` and `describe`: the commands about an optimizer that the user's own code builds.


def infer(args: argparse.Namespace) -> None:
    from .._tools.infer import infer_config

    given = _called(args.callable)
    with _as_mistakes():
        config = infer_config(*given, total_steps=args.total_steps, example=_example(args, given[0]))
    try:
        head = {"_target_": "paramgroups.OptimizerFactory", "_recursive_": False}
        text = yaml.safe_dump(
            {**head, **config}, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True
        )
    except yaml.representer.RepresenterError as error:
        remedy = "Make it importable by a dotted path" + ("" if args.total_steps else ", or pass --total-steps")
        raise Mistake(f"the config needs {error.args[1]!r}, which YAML cannot name. {remedy}.") from None
    # A mapping without any other inside it would come on one line.
    print(text if not text.startswith("{") else yaml.safe_dump({**head, **config}, sort_keys=False), end="")


def lint(args: argparse.Namespace) -> int:
    from .._tools.lint import lint

    given = _called(args.callable)
    with _as_mistakes():
        findings = lint(*given[:2], example=_example(args, given[0]))
    print(
        *(printable(f"{finding.kind}: {finding}") for finding in findings), plural(len(findings), "finding"), sep="\n"
    )
    return int(bool(findings))


def describe(args: argparse.Namespace) -> None:
    from .._tools.lint import describe

    given = _called(args.callable)
    with _as_mistakes():
        plan = describe(*given[:2])
    show(plan, args)


def _example(args: argparse.Namespace, model: Model) -> Example | None:
    from .models import example_for

    return example_for(named_function("--example", args.example), model)


def _called(spec: str) -> tuple[Any, ...]:
    if ":" not in spec:
        raise Mistake(f"{spec}: write module:callable, such as train:build, which returns the model and the optimizer.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints is not part of the result
            given = pkgutil.resolve_name(spec)()
    except Exception as error:  # the user's own code
        raise Mistake(f"cannot call {spec}: {type(error).__name__}: {error}") from None
    if not isinstance(given, (tuple, list)) or len(given) not in (2, 3):
        raise Mistake(
            f"{spec} gave a {type(given).__name__}. Return the model, the optimizer and perhaps the scheduler."
        )
    return tuple(given)


@contextlib.contextmanager
def _as_mistakes() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except (TypeError, ValueError) as error:
            raise Mistake(str(error)) from error.__cause__
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"paramgroups: warning: {printable(message)}", file=sys.stderr)
