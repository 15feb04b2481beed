"""Blocks that name a class or function and its options: the optimizer and the schedules."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import Problems, suggest
from .values import Block, Invalid, as_float, boolean, join, number, show, to_plain, whole

REQUIRED = inspect.Parameter.empty
HYDRA_KEYS = ("_target_", "_partial_", "_recursive_", "_convert_", "_isolate_", "_execution_whitelist_")


def typed_block(value: object, path: str, problems: Problems, inherited: Block | None = None) -> Block:
    """Bring every spelling to `{type, ...options}`. A block without a type amends `inherited`."""
    entries = dict(value) if isinstance(value, dict) else {"type": value}
    block = Block({key: item for key, item in entries.items() if key not in HYDRA_KEYS}, path, problems)
    if entries.get("_target_") is not None:
        if block.has("type") and entries["type"] != entries["_target_"]:
            problems.add(path, "has both type and _target_, which mean the same. Keep one.")
        block.entries["type"] = entries["_target_"]
        block.inherited["type"] = join(path, "_target_")
    if isinstance(partial := block.entries.get("type"), functools.partial):
        if partial.args:
            problems.add(path, "a partial with positional arguments cannot be used. Pass them by keyword.")
        block.entries = {**to_plain(partial.keywords, problems, path), **block.entries, "type": partial.func}
    if inherited and not block.has("type"):
        for key, item in inherited.entries.items():
            if not block.has(key):
                block.entries[key] = item
                block.inherited[key] = inherited.path_of(key)
    return block


def locate(name: object, known: Mapping[str, Any]) -> Any:
    """Return what a known name in any letter case, or a dotted path, stands for."""
    if callable(name):
        return name
    if not isinstance(name, str):
        raise Invalid(f"found {show(name)}. Write a name or a dotted import path.")
    for key, value in known.items():
        if key.lower() == name.strip().lower():
            return value
    if "." not in name:
        raise Invalid(f'unknown type "{name}". {suggest(name, known)} Anything else needs a dotted import path.')
    check_allowed(name.strip())
    try:
        return pkgutil.resolve_name(name.strip())
    except Exception as error:  # importing runs other people's code
        hint = f" {suggest(name.rpartition('.')[2], known)}" if known and name.startswith("torch.optim.") else ""
        raise Invalid(f'cannot import "{name}" ({error}). Check the path, and that it is installed.{hint}') from None


def dotted_name(target: object) -> str:
    kind = target if hasattr(target, "__qualname__") else type(target)
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(frozen=True)
class Signature:
    """The options of a class or function: its parameters after the first."""

    first: str
    defaults: dict[str, Any]
    whole: frozenset[str]  # annotated as int
    open: bool  # takes any keyword
    counts: frozenset[str] = frozenset()  # may be a number of steps, or a list of them

    @property
    def required(self) -> list[str]:
        return [name for name, default in self.defaults.items() if default is REQUIRED]


def signature_of(target: Callable[..., Any], supplied: str = "") -> Signature:
    """Return the options of a class or function. A subclass with `**kwargs` has its parents' options too.

    The parameter that is no option is the one called `supplied`, or else the first.
    """
    if isinstance(target, type):
        bases = [base for base in target.__mro__ if "__init__" in vars(base)]
        roots = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, object)
        functions = [vars(base)["__init__"] for base in bases if base not in roots] or [vars(bases[0])["__init__"]]
        lists = [list(inspect.signature(function).parameters.values())[1:] for function in functions]
    else:
        lists = [list(inspect.signature(target).parameters.values())]
    found: dict[str, inspect.Parameter] = {}
    for depth, parameters in enumerate(lists):
        if depth and any(parameter.name == "defaults" for parameter in parameters):
            break  # an abstract base: the subclass hands it a dict, and not its keywords
        others = [parameter for parameter in parameters if parameter.name != supplied]
        for parameter in others if len(others) < len(parameters) else parameters[1:]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                # The subclass may well supply what its base requires.
                is_met = depth and parameter.default is REQUIRED and issubclass(target, torch.optim.Optimizer)  # type: ignore[arg-type]
                found.setdefault(parameter.name, parameter.replace(default=None) if is_met else parameter)
        is_open = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        if not is_open:
            break
    firsts = [parameters[0] for parameters in lists if parameters]
    named = [first for first in firsts if first.kind != first.VAR_POSITIONAL] or firsts  # past `*args`
    return Signature(
        first=named[0].name if named else "",
        defaults={name: parameter.default for name, parameter in found.items()},
        whole=frozenset(name for name, parameter in found.items() if parameter.annotation in (int, "int")),
        open=is_open,
        counts=frozenset(name for name, parameter in found.items() if _may_count(parameter)),
    )


def _may_count(parameter: inspect.Parameter) -> bool:
    words = re.findall(r"\w+", str(parameter.annotation))
    return (type(parameter.default) is int or "int" in words or "float" in words) and "str" not in words


def read_options(
    block: Block, signature: Signature, owner: str, apart: tuple[str, ...], hints: dict[str, str] | None = None
) -> dict[str, Any]:
    """Return the block's options, checked against `signature`. The keys in `apart` are the caller's to read."""
    if not signature.open:
        block.allow([*signature.defaults, *apart], f"option of {owner}", hints)
    options = {}
    for key in block.entries:
        if key not in apart and (signature.open or key in signature.defaults):
            default = signature.defaults.get(key)
            if key in ("fused", "foreach"):
                default = False
            # -1 often stands for "none" or "to be filled in".
            is_signed = as_float(block.entries[key]) == -1 and (default == -1 or key.endswith(("steps", "_epoch")))
            parser = whole if key in signature.whole else functools.partial(as_option, default)
            value = -1 if is_signed else block.get(key, parser)
            if value is not None:
                options[key] = value
    return options


def as_option(default: object, value: object) -> Any:
    """Parse `value` as the kind of thing that the option's default is. For None, only numbers in text are parsed."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, dict) and value.get("_target_"):
        return nested_target(value)
    if isinstance(default, bool):
        return boolean(value)
    if isinstance(default, numbers.Real):
        if isinstance(value, list):  # one value for each torch group, in torch's schedulers
            raise Invalid(f"found {show(value)}. Write one number. Give a group its own block for another value.")
        result = number(value, signed=default < 0)
        return int(result) if isinstance(default, int) and result.is_integer() else result
    if isinstance(default, tuple) and default:
        if not isinstance(value, list) or len(value) != len(default):
            remedy = f"Write a list of {len(default)}, such as {list(default)}, with decimal points and not commas."
            raise Invalid(f"found {show(value)}. {remedy}")
        return tuple(
            None if item is None and like is None else as_option(like, item) for like, item in zip(default, value)
        )
    if isinstance(value, list):
        return tuple(as_option(None, item) for item in value)
    if as_float(value) is not None and not isinstance(default, str):
        result = number(value, signed=True)
        return int(result) if result.is_integer() else result
    return value


def nested_target(block: dict[str, Any]) -> Any:
    """Build a `_target_` among the options, as Hydra would."""
    if not block.get("_target_"):
        raise Invalid(f"found {show(block)}. Write a dotted import path, or a mapping with a _target_.")
    target = locate(block["_target_"], {})
    given = {key: as_option(None, value) for key, value in block.items() if key not in (*HYDRA_KEYS, "_args_")}
    arguments = block.get("_args_") or []
    is_partial = bool(block.get("_partial_"))
    try:
        if inspect.isfunction(target):
            signature = inspect.signature(target)
            bound = signature.bind_partial(*arguments, **given).arguments
            # A function that still lacks its first argument can only be meant as itself.
            first = next(iter(signature.parameters.values()), None)
            is_plain = first and first.kind == first.POSITIONAL_OR_KEYWORD and first.default is REQUIRED
            is_partial = is_partial or bool(first and is_plain and first.name not in bound)
        make = functools.partial if is_partial else call_target
        made = make(target if is_partial else block["_target_"], *arguments, **given)
    except Exception as error:  # other people's code, on the user's options
        raise Invalid(f"{dotted_name(target)} says: {error.__cause__ or error}. Correct its options.") from None
    if is_partial or (isinstance(target, type) and hasattr(made, "__dict__")):
        vars(made)["_written_as"] = (target, {**given, **({"_args_": arguments} if arguments else {})})  # for reports
    return made


# What a config imports or calls goes past Hydra, which from 1.4 on may hold it against an allow-list.


@contextlib.contextmanager
def _hydra() -> Iterator[Any]:
    import hydra.utils  # slow to import, and most configs name nothing by a dotted path

    with warnings.catch_warnings():
        # An app without an allow-list has been told so by its own call of `instantiate`.
        warnings.filterwarnings("ignore", message=r"(?s).*whitelist")
        yield hydra.utils


def check_allowed(path: str) -> None:
    """Raise if Hydra's allow-list forbids a dotted path. Call it before the import."""
    with _hydra() as utils:
        if not hasattr(utils, "execution_whitelist"):
            return
        try:
            utils.instantiate({"_target_": path.replace(":", "."), "_partial_": True})
        except Exception as error:
            if not str(error).startswith(("Error locating target", "Expected a callable")):  # the caller words those
                raise Invalid(f"Hydra does not allow it. {' '.join(str(error).split())}") from None


def call_target(target: str | Callable[..., object], *arguments: Any, **options: Any) -> Any:
    if not isinstance(target, str):
        return target(*arguments, **options)
    with _hydra() as utils:
        return utils.instantiate({"_target_": target, "_convert_": "all"}, *arguments, **options)


# What other libraries call our keys. The nearest spelling of such a name is often another key altogether.


def _each(names: str, remedy: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), remedy)


_TYPE = {
    **_each("class_path _component_ target class_name name _name_ cls", "Write the class as type, or as _target_."),
    **_each("init_args args kwargs", "Write these options beside type, and not under a key of their own."),
}
IN_SCHEDULES = {
    **_TYPE,
    **_each("warmup_steps num_warmup_steps warmup_iters warmup_updates warmup_t", "Write warmup."),
    **_each("warmup_epochs", "Write warmup, with the unit: 5 epochs."),
    **_each("warmup_ratio warmup_frac warmup_fraction warmup_proportion", "Write warmup, as a percentage: 10%."),
    **_each("warmup_lr warmup_lr_init warmup_start_lr warmup_init_lr init_lr", "Write warmup_from_value."),
    **_each("warmup_factor", "Write warmup_from."),
    **_each("min_lr eta_min lr_min lr_end end_lr final_lr lr_final", "Write final_value, in a type such as cosine."),
    **_each("min_lr_rate min_lr_ratio min_lr_factor alpha_f lrf", "Write final_factor, in a type such as cosine."),
    **_each("num_training_steps total_steps max_steps max_iters T_max t_initial", "Write steps, or leave it out."),
    **_each("epochs num_epochs max_epochs", "Write steps, with the unit: 90 epochs."),
    **_each("decay_steps num_decay_steps cooldown_steps", "Write decay, in a type such as linear."),
    **_each("num_cycles", "Write cycles."),
    **_each("decay_rate", "Write gamma."),
    **_each("step_size", "Write every, with staircase: true, in the type exponential."),
    **_each("by_epoch t_in_epochs", "Write interval: epoch, or leave it out."),
}
IN_OPTIMIZERS = {
    **_TYPE,
    **_each("learning_rate base_lr", "Write lr."),
    **_each("wd", "Write weight_decay."),
    **_each("sched scheduler lr_scheduler", "Move it beside the optimizer block, and call it schedule."),
    **_each("epsilon adam_epsilon", "Write eps."),
    **_each("beta1 beta2 beta_1 beta_2 b1 b2 adam_beta1 adam_beta2", "Write betas, such as [0.9, 0.95]."),
}
IN_GROUPS = {
    **_each("warmup_epochs warmup_ratio num_warmup_steps", "Write schedule: {type: ..., warmup: ...}."),
    **_each("min_lr", "Write schedule: {type: cosine, final_value: ...}."),
    **_each("grad_clip clip_grad clip_grad_norm gradient_clip_val gradient_clipping", "Call it max_grad_norm."),
    **_each("param_groups paramwise_cfg", "Write groups, a mapping from names to {match: ..., lr: ...}."),
    **_each("optimizer_in_bwd optim_in_bwd optimizer_in_backward", "Call it in_backward, at the top level."),
    **_each("sched", "Call it schedule, and write its name as type, such as {type: cosine, warmup: 500}."),
    **_each("name", "Name the class in the optimizer block, such as optimizer: {type: AdamW}."),
    **_each("params", "Select a group's tensors with match."),
    **_each("lr_scale lr_multiplier", "Call it lr_mult, in a group or a rule."),
    **_each("decay_mult wd_mult wd_multiplier", "Call it weight_decay_mult, in a group or a rule."),
}
