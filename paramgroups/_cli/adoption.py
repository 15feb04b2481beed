"""`infer`, `lint` and `describe`: the commands about an optimizer that the user's own code builds."""

from __future__ import annotations

import argparse
import contextlib
import pkgutil
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import yaml

from .._report.text import plural, printable
from . import Mistake
from .commands import show
from .functions import named_function


def infer(args: argparse.Namespace) -> None:
    from .._adoption.infer import infer_config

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
    from .._adoption.lint import lint

    given = _called(args.callable)
    with _as_mistakes():
        findings = lint(*given[:2], example=_example(args, given[0]))
    print(
        *(printable(f"{finding.kind}: {finding}") for finding in findings), plural(len(findings), "finding"), sep="\n"
    )
    return int(bool(findings))


def describe(args: argparse.Namespace) -> None:
    from .._adoption.describe import describe

    given = _called(args.callable)
    with _as_mistakes():
        plan = describe(*given[:2])
    show(plan, args)


def _example(args: argparse.Namespace, model: Any) -> Any:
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
