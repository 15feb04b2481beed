"""The arguments, and how a command ends. Imports nothing slow, so that --help is quick."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from .._errors import ConfigError
from .._report.text import printable
from . import Mistake, print_users_traceback


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--why", metavar="NAME", help="print what decided this parameter's values")
    output.add_argument("--json", action="store_true", help="print the plan as JSON, with every tensor")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the schedules (needs matplotlib)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the module tree and the reasons")


def _add_example(parser: argparse.ArgumentParser) -> None:
    about = "a function that takes the model, runs one forward pass and returns the outputs"
    parser.add_argument("--example", metavar="MODULE:CALLABLE", help=about)


def _add_tuning(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="OVERRIDE", help="as in Hydra: optim.lr=3e-4")
    about = "a function that takes the model and a step, and returns the loss on that step's batch"
    parser.add_argument("--loss", required=True, metavar="MODULE:CALLABLE", help=about)
    about = "a function that takes the model, and returns what is to be minimised (default: the late training loss)"
    parser.add_argument("--score", metavar="MODULE:CALLABLE", help=about)
    parser.add_argument("--budget", default=3, metavar="N", help="the cost, in whole runs (default: 3)")
    about = "the groups to search, with commas between them (default: all)"
    parser.add_argument("--groups", metavar="NAMES", help=about)
    parser.add_argument("--device", help="move the model there first, such as cuda")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the score by rate (needs matplotlib)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paramgroups", description="See what an optimizer config will do.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    runs_code = "Like any Hydra config, CONFIG imports and runs the code that it names."

    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("config", type=Path, metavar="CONFIG", help="a Hydra config, or a plain YAML file")
    about = (
        "module:callable, also from the working directory, the config's folder or its parent; or hf:NAME_OR_FOLDER, "
        "which reads no weights (default: the config's model node)"
    )
    common.add_argument("--model", help=about)
    common.add_argument("--key", help="where the settings are (default: by their _target_, at optim, or at the root)")
    about = "import this first, for your own resolvers and structured configs; it may be repeated"
    common.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=about)
    common.add_argument(
        "--total-steps", metavar="N", help="the length of the run: steps, or such as 90epochs or 2e9tokens"
    )
    common.add_argument("--steps-per-epoch", metavar="N", help="the updates in an epoch")
    common.add_argument("--tokens-per-step", metavar="N", help="the tokens in an update")
    _add_example(common)

    about = "print what each tensor gets"
    explain = commands.add_parser("explain", parents=[common], help=about, description=about, epilog=runs_code)
    explain.add_argument("overrides", nargs="*", default=[], metavar="OVERRIDE", help="as in Hydra: optim.lr=3e-4")
    _add_outputs(explain)

    about = "print which tensors change, from CONFIG to a second config or under overrides"
    diff = commands.add_parser("diff", parents=[common], help=about, description=about, epilog=runs_code)
    diff.add_argument(
        "overrides", nargs="*", default=[], metavar="OTHER|OVERRIDE", help="the second config, and overrides for it"
    )
    about = "the second side's config or overrides. The overrides in front of --vs are then the first side's"
    diff.add_argument("--vs", nargs="*", metavar="OTHER|OVERRIDE", help=about)

    about = "find each group's learning rate from short runs"
    _add_tuning(commands.add_parser("tune", parents=[common], help=about, description=about, epilog=runs_code))

    theirs = argparse.ArgumentParser(add_help=False)
    about = "a function that returns the model, the optimizer and perhaps the scheduler"
    theirs.add_argument("callable", metavar="MODULE:CALLABLE", help=about)
    about = "print the config that builds your own code's optimizer"
    infer = commands.add_parser("infer", parents=[theirs], help=about, description=about)
    infer.add_argument("--total-steps", metavar="N", help="how often the scheduler is stepped in the whole run")
    _add_example(infer)
    about = "print the likely mistakes in your own code's optimizer, and exit with 1 if there are any"
    _add_example(commands.add_parser("lint", parents=[theirs], help=about, description=about))
    about = "print what each tensor gets from your own code's optimizer"
    _add_outputs(commands.add_parser("describe", parents=[theirs], help=about, description=about))

    about = "print the steps, groups and sizes in saved state"
    inspect = commands.add_parser("inspect", help=about, description=about)
    inspect.add_argument("directory", type=Path, metavar="DIRECTORY", help="what save_state was given")
    about = "print the JSON Schema of a config, for completion and checks in an editor"
    limits = (
        "It sees one file before Hydra composes it, so it requires no key. It does not know the options of optimizer "
        "classes and pasted schedulers."
    )
    commands.add_parser("schema", help=about, description=about, epilog=limits)
    return parser


def _own_example_line() -> AbstractContextManager[None]:
    from .._roles.refusing import example_is_passed_as

    return example_is_passed_as("--example MODULE:run   # with def run(model): return model({inputs})")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)  # overrides may stand after the options
    if rest and ("overrides" not in args or any(item.startswith("-") for item in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest and getattr(args, "vs", None) is not None:
        parser.error(f"which side is {rest[0]} for? Put each override right behind CONFIG or --vs.")
    if rest:
        args.overrides = [*args.overrides, *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.insert(0, str(Path.cwd()))  # for the user's modules
    status = 0
    try:
        if args.command == "inspect":
            from .inspect import inspect

            inspect(args.directory)
        elif args.command == "schema":
            from .._config.schema import schema_text

            print(schema_text(), end="")
        elif args.command == "tune":
            from .commands import tune

            with _own_example_line():
                tune(args)
        elif "callable" in args:
            from . import commands as adoption

            status = getattr(adoption, args.command)(args) or 0
        else:
            from . import commands

            with _own_example_line():
                getattr(commands, args.command)(args)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Mistake, ConfigError, OSError) as error:
        print_users_traceback(error)
        print("paramgroups: error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2
    return status
