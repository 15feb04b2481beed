"""Hugging Face: `Trainer(..., optimizer_factory=factory)`."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from .._errors import config_error, warn
from .._factory import OptimizerFactory, settings_of
from .._peft import trained_beside_adapters
from .._plan import Plan, data_of
from .._report.monitor import learning_rates
from .._roles.example import Example
from .._roles.refusing import example_is_passed_as
from .._runtime.groups import plain
from .._runtime.resuming import Position
from .._runtime.runtime import has_modes
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._torch import CHILDREN, own_children
from .._traverser import Container
from .._wrappers import unwrap
from . import _deepspeed_config
from ._shared import (
    TokenCounter,
    build_for_trainer,
    decides_clipping,
    ends_by_tokens,
    follow_swapped_tensors,
    may_need_epochs,
    refuse_under_in_backward,
    require_names,
    send_samples,
)

__all__ = ["Trainer", "with_factory"]

_Mixin: Any = object  # to a type checker, the base class is whichever Trainer it is mixed with

_EXTRAS = "trained_tensors"  # a folder of a checkpoint
_TRAINED = StateDictOptions(ignore_frozen_params=True, strict=False)
# The training arguments that the factory's config replaces.
_REPLACED = (
    *("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "learning_rate_mapping"),
)
# The Trainer's methods that we override, and that it does not promise to keep.
_OVERRIDDEN = (
    *("_hp_search_setup", "set_initial_training_values", "_prepare_for_training", "_get_learning_rate", "_evaluate"),
    *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
)


class _EndInEvaluationMode(transformers.TrainerCallback):
    """Leaves the model with a schedule-free optimizer's averaged weights, before the best ones may be loaded."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if control.should_training_stop or state.global_step >= state.max_steps:
            self._optimizer.eval()


class _WithFactory(_Mixin):
    """What a Trainer needs for its optimizer and its schedule to come from `optimizer_factory`."""

    args: TrainingArguments
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        *args: Any,
        optimizer_factory: OptimizerFactory | None = None,
        count_tokens: Callable[[Any], Any] | None = None,
        example: Example | None = None,
        **kwargs: Any,
    ) -> None:
        if (count_tokens or example) and optimizer_factory is None:
            raise ValueError("count_tokens and example are for an optimizer_factory. Pass one.")
        if optimizer_factory is not None:
            require_names("transformers", transformers.Trainer, _OVERRIDDEN)
        super().__init__(*args, **kwargs)
        self.optimizer_factory = optimizer_factory
        self._count_tokens, self._example = count_tokens, example
        self._token_counter: TokenCounter | None = None
        self._plan: Plan | None = None
        self._scheduler: GroupScheduler | None = None
        self._rates: dict[str, float] = {}
        self._steps_per_epoch: int | None = None
        if optimizer_factory is None:
            return
        if self.optimizer is not None or self.lr_scheduler is not None or self.optimizer_cls_and_kwargs is not None:
            raise ValueError("Pass optimizer_factory, or optimizers or optimizer_cls_and_kwargs, but not both.")
        defaults = {field.name: field.default for field in dataclasses.fields(self.args)}
        top = settings_of(optimizer_factory).top
        betas = top.optimizer.values.get("betas") or (None, None)
        ours = {"learning_rate": top.lr, "weight_decay": top.base("weight_decay"), "adam_epsilon": top.base("eps")}
        ours |= {"adam_beta1": betas[0], "adam_beta2": betas[1]}
        if schedule := top.schedules.get("lr"):
            ours |= {"lr_scheduler_type": schedule.type, "warmup_steps": schedule.own.get("warmup")}
        given = {name: value for name, value in self._replaced().items() if value != ours.get(name)}
        if unused := [f"{name}={value}" for name, value in given.items() if value not in (defaults[name], None, {})]:
            warn(f"Using the optimizer_factory's config, so these training arguments do nothing: {', '.join(unused)}.")

    def _replaced(self) -> dict[str, Any]:
        return {name: getattr(self.args, name) for name in _REPLACED if hasattr(self.args, name)}

    def _hp_search_setup(self, trial: object) -> None:
        before = self._replaced()
        super()._hp_search_setup(trial)
        searched = [name for name, value in self._replaced().items() if value != before[name]]
        if self.optimizer_factory and searched:
            raise ValueError(
                f"The search varies {', '.join(searched)}, which the optimizer_factory's config replaces. Draw the "
                "value in model_init(trial), and set trainer.optimizer_factory there to a factory that has it."
            )

    @property
    def _deepspeed_config(self) -> Any:
        return self.accelerator.state.deepspeed_plugin.deepspeed_config

    def _make_plan(self, total_steps: int | None) -> None:
        """Plan and freeze. This runs before the model is wrapped, which is the last moment to freeze."""
        assert self.optimizer_factory
        if self._steps_per_epoch is None and may_need_epochs(self.optimizer_factory) and has_length(self.train_dataset):
            self.set_initial_training_values(self.args, self.get_train_dataloader())  # asked before `train`
        if self._count_tokens and ends_by_tokens(self.optimizer_factory):
            total_steps = None
        trained = with_loss(self.model, self)
        with example_is_passed_as("Trainer(model, ..., optimizer_factory=factory, example=lambda: model({inputs}))"):
            self._plan = self.optimizer_factory.plan(
                trained, total_steps=total_steps, steps_per_epoch=self._steps_per_epoch, example=self._example
            )
        needs_gradients = {
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps > 1,
            "the scaler of fp16": self.accelerator.scaler is not None,
            "the Trainer's max_grad_norm, which 0 turns off": self.args.max_grad_norm
            and not decides_clipping(self._plan),
        }
        refuse_under_in_backward(self._plan, needs_gradients)
        if self.is_deepspeed_enabled:
            if trained is not self.model:
                raise config_error(
                    [("loss", "has tensors of its own, which DeepSpeed's engine would not hold. Use DDP.")]
                )
            config, engine = self._deepspeed_config, _deepspeed_config.engine_in_config(self._deepspeed_config, trained)
            _deepspeed_config.reconcile(self._plan, config, engine, expected_clipping=self.args.max_grad_norm)
        self._plan.freeze(trained)
        self.remove_callback(LossTensors)
        if trained is not self.model:
            self.add_callback(LossTensors(trained.loss))
        if self.args.max_grad_norm and decides_clipping(self._plan):
            ours = {group.max_grad_norm for group in data_of(self._plan).groups}
            if (theirs := self.args.max_grad_norm) not in (transformers.TrainingArguments.max_grad_norm, *ours):
                warn(f"Using the config's max_grad_norm, and ignoring the Trainer's max_grad_norm={theirs}.")
            self.args = copy.copy(self.args)  # the caller may use them for another trainer
            self.args.max_grad_norm = 0.0

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[Any], *more: Any, **kwargs: Any
    ) -> Any:
        values = super().set_initial_training_values(args, dataloader, *more, **kwargs)
        self._steps_per_epoch = values[1] if has_length(dataloader) else None
        return values

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer_factory:
            self._make_plan(max_steps)
            if (
                self.optimizer is not None and self._scheduler and not self.is_deepspeed_enabled
            ):  # as the base class: the old state, a new schedule
                assert self._plan
                scheduling_of(self._scheduler).schedules.sizes = data_of(self._plan).sizes
                self.optimizer_factory.refresh(
                    with_loss(self.model, self), self.optimizer, self._scheduler, example=self._example
                )
                scheduling_of(self._scheduler).go_to(Position(0, [], {}), places=True)
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        if self._scheduler and self.accelerator.is_fsdp2:
            follow_swapped_tensors(self._scheduler.optimizer, with_loss(self.model, self))
        self.remove_callback(_EndInEvaluationMode)
        if self._scheduler and has_modes(self._scheduler.optimizer):
            self.add_callback(_EndInEvaluationMode(self._scheduler.optimizer))
        if self._scheduler and self._count_tokens:
            self._token_counter = TokenCounter(self._scheduler, self.args.device)
        return prepared

    def training_step(self, model: nn.Module, inputs: object, *args: Any, **kwargs: Any) -> Any:
        if self._token_counter and self._count_tokens:
            self._token_counter.add(self._count_tokens(inputs))
        return super().training_step(model, inputs, *args, **kwargs)

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        if self.optimizer_factory and self.optimizer is None:
            self._make_plan(num_training_steps)
        super().create_optimizer_and_scheduler(num_training_steps)

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        if self.optimizer_factory and self.optimizer is None:
            if self._plan is None:
                self._make_plan(self.args.max_steps if self.args.max_steps > 0 else None)
            assert self._plan
            trained = with_loss(self.model if model is None else model, self)
            if self.is_deepspeed_enabled:
                config, engine = (
                    self._deepspeed_config,
                    _deepspeed_config.engine_in_config(self._deepspeed_config, trained),
                )
                self.optimizer, self._scheduler = _deepspeed_config.build(self._plan, trained, config, engine)
            else:
                is_sharded = self.accelerator.is_fsdp2
                self.optimizer, self._scheduler = build_for_trainer(self._plan, trained, swaps_tensors=is_sharded)
            send_samples(self._scheduler, self._send_sample)
            scheduling_of(self._scheduler).metric_comes_apart = True
            if scheduling_of(self._scheduler).takes_metric and self.args.eval_strategy == "no":
                raise config_error([("schedule", "ReduceLROnPlateau needs a metric. Set the Trainer's eval_strategy.")])
        return super().create_optimizer() if model is None else super().create_optimizer(model)

    def _send_sample(self, sample: dict[str, float], step: int) -> bool:
        transformers.Trainer.log(self, dict(sample))  # a subclass's `log` would add its running means, and clear them
        return True

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        self.lr_scheduler = self._scheduler or self.lr_scheduler
        return super().create_scheduler(num_training_steps, optimizer)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self._scheduler and has_modes(self._scheduler.optimizer):
            self.optimizer.eval()  # the next training step switches back
        super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            for callback in self._loss_tensors():
                callback.save(output_dir)
        if self._has_sharded_extras():
            dcp.save(
                get_model_state_dict(self.model_wrapped, options=_TRAINED), checkpoint_id=Path(output_dir, _EXTRAS)
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            for callback in self._loss_tensors():
                callback.load(checkpoint)
        if checkpoint and self._has_sharded_extras() and Path(checkpoint, _EXTRAS).is_dir():
            state = get_model_state_dict(self.model_wrapped, options=_TRAINED)
            dcp.load(state, checkpoint_id=Path(checkpoint, _EXTRAS))
            set_model_state_dict(self.model_wrapped, state, options=_TRAINED)

    def _has_sharded_extras(self) -> bool:
        """Return whether tensors train beside PEFT's adapters under FSDP, whose checkpoints have only the adapters."""
        return bool(self.is_fsdp_enabled and any(map(trained_beside_adapters, self.model.modules())))

    def _loss_tensors(self) -> list[Any]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, LossTensors)]

    def _get_learning_rate(self) -> float:
        if self._scheduler:  # called between the update and the scheduler's step, so these are the rates just used
            self._rates, runtime = learning_rates(self.optimizer), scheduling_of(self._scheduler).runtime
            if training := [live for live in runtime.table.live_groups if not live.is_frozen_at(runtime.clock.step)]:
                return plain(training[0].group.get("lr")) or 0.0
        return super()._get_learning_rate()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in logs:
            logs.update({f"lr/{name}": lr for name, lr in self._rates.items()})
        super().log(logs, *args, **kwargs)

    def _evaluate(self, trial: object, ignore_keys_for_eval: object, skip_scheduler: bool = False) -> dict[str, float]:
        metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        if self._scheduler and scheduling_of(self._scheduler).takes_metric and not skip_scheduler:
            key = "eval_" + (self.args.metric_for_best_model or "loss").removeprefix("eval_")
            if key not in metrics:
                raise KeyError(f"ReduceLROnPlateau reads {key}. Set metric_for_best_model to one of {list(metrics)}.")
            scheduling_of(self._scheduler).observe(metrics[key])
        return metrics


class Trainer(_WithFactory, transformers.Trainer):
    """A `transformers.Trainer` whose optimizer and schedule come from `optimizer_factory`.

    It logs each torch group's rate as `lr/<name>`.

    Args:
        *args: the arguments of `transformers.Trainer`.
        optimizer_factory: the `OptimizerFactory`. Without one, this is the ordinary Trainer.
        count_tokens: takes a batch of one process and returns its tokens. Durations in tokens then follow their sum.
        example: a function that runs one forward pass and returns its outputs. It decides roles and depths.
        **kwargs: the keywords of `transformers.Trainer`.

    >>> import torch, transformers
    >>> from paramgroups import OptimizerFactory
    >>> from paramgroups.integrations.transformers import Trainer
    >>> args = transformers.TrainingArguments("run", max_steps=100)
    >>> trainer = Trainer(torch.nn.Linear(2, 2), args, optimizer_factory=OptimizerFactory(lr=1e-3, schedule="cosine"))
    """


@functools.cache
def with_factory(trainer_class: type) -> Any:
    """Return a subclass of another Trainer that takes `optimizer_factory`, `count_tokens` and `example`.

    Args:
        trainer_class: any subclass of `transformers.Trainer`, such as TRL's or sentence-transformers'.

    >>> import transformers
    >>> from paramgroups.integrations.transformers import with_factory
    >>> issubclass(with_factory(transformers.Seq2SeqTrainer), transformers.Seq2SeqTrainer)
    True
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(f"with_factory takes a subclass of transformers.Trainer, and not {trainer_class!r}.")
    if trainer_class is transformers.Trainer or issubclass(trainer_class, _WithFactory):
        return Trainer if trainer_class is transformers.Trainer else trainer_class
    namespace = {"__doc__": trainer_class.__doc__, "__module__": __name__}
    return type(trainer_class)(trainer_class.__name__, (_WithFactory, trainer_class), namespace)  # type: ignore[misc]


# A sentence-transformers loss may have tensors of its own, which neither DDP nor the Trainer knows of.

_FILE = "loss.safetensors"


def with_loss(model: nn.Module, trainer: Any) -> Any:
    """Return the model, or a view of it that also has the loss's own tensors, under `loss`."""
    loss = getattr(trainer, "loss", None)
    loss = Container(loss, "loss", 0) if isinstance(loss, Mapping) else loss
    if not isinstance(loss, nn.Module):
        return model
    of_loss = _without(loss, unwrap(model))
    if not {id(param) for param in of_loss.parameters() if param.requires_grad} - set(map(id, model.parameters())):
        return model
    if "loss" in own_children(model):
        raise config_error(
            [("loss", "the model has a submodule of this name, which the loss's tensors need. Rename it.")]
        )
    return _view(model, {**own_children(model), "loss": of_loss})


def _view(module: nn.Module, children: dict[str, Any]) -> nn.Module:
    twin: nn.Module = object.__new__(type(module))
    vars(twin).update(vars(module), **{CHILDREN: children})
    return twin


def _without(loss: nn.Module, model: nn.Module) -> nn.Module:
    kept = {
        name: child for name, child in own_children(loss).items() if child is not None and unwrap(child) is not model
    }
    return _view(loss, {name: _without(child, model) for name, child in kept.items()})


class LossTensors(TrainerCallback):
    """Keeps them equal on all processes, clears their gradients, and stores them beside the optimizer's state."""

    def __init__(self, loss: nn.Module) -> None:
        self._params = {name: param for name, param in loss.named_parameters() if param.requires_grad}

    def on_train_begin(self, args: TrainingArguments, *_: object, **kwargs: Any) -> None:
        if args.world_size > 1:
            for param in self._params.values():
                dist.broadcast(param.data, 0)

    def on_pre_optimizer_step(self, args: TrainingArguments, *_: object, **kwargs: Any) -> None:
        if args.world_size == 1:
            return
        params = list(self._params.values())
        used = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device=params[0].device)
        dist.all_reduce(used)
        for param in (param for param, count in zip(params, used.tolist()) if count):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            dist.all_reduce(param.grad.div_(args.world_size))

    def on_step_end(self, *_: object, **kwargs: object) -> None:
        for param in self._params.values():
            param.grad = None

    def save(self, directory: str) -> None:
        save_file({name: param.detach().contiguous() for name, param in self._params.items()}, Path(directory, _FILE))

    def load(self, directory: str) -> None:
        saved = load_file(path) if (path := Path(directory, _FILE)).exists() else {}
        if missing := [name for name in self._params if name not in saved]:
            warn(f"The checkpoint lacks these tensors of the loss, which start afresh: {', '.join(missing)}.")
        with torch.no_grad():
            for name in self._params.keys() & saved.keys():
                self._params[name].copy_(saved[name])
