"""The columns of the table in `runtime/test_table.py`: each way in which people step, store and resume."""

import contextlib
import dataclasses
import functools
import warnings

import gpu
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from features import STEPS
from processes import PROCESSES, RANK
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from paramgroups import ConfigError, GroupMonitor, OptimizerFactory, load_state, save_state
from paramgroups._errors import ParamGroupsWarning


def on_the_host(state):
    """The stand-in for CUDA has no storages that torch could save."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, state)


def without_adafactor(feature):
    """By hand too, torch's Adafactor takes no DTensors and cannot be captured."""
    return dataclasses.replace(feature, top_class="") if feature.has_pieces else feature


class Plain:
    refuses = {}  # for a feature, what the error must say
    refuses_to_step = {}
    has_sam = False
    device = "cpu"

    def __init__(self, feature):
        self.feature, self.factory = feature, OptimizerFactory(**self.config(feature.config()))
        self.model, self.optimizer, self.scheduler = self.build(feature.model().to(self.device))

    @staticmethod
    def suited(feature):
        return feature

    def config(self, config):
        return config

    def build(self, model):
        return model, *self.factory(model)

    def loss(self, step):
        return self.feature.loss(self.model, step, RANK, PROCESSES, self.device)

    def backward(self, step):
        self.optimizer.zero_grad()
        (loss := self.loss(step)).backward()
        return loss

    def step(self, step):
        self.backward(step)
        self.optimizer.step()
        self.scheduler.step(**self.feature.scheduler_arguments(step))

    def save(self, folder):
        states = [item.state_dict() for item in (self.model, self.optimizer, self.scheduler)]
        torch.save(on_the_host(states), folder / "all.pt")

    def load(self, folder):
        for item, state in zip((self.model, self.optimizer, self.scheduler), torch.load(folder / "all.pt")):
            item.load_state_dict(state)

    def weights(self):
        return self.model.state_dict()


class Closure(Plain):
    def step(self, step):
        assert self.optimizer.step(functools.partial(self.backward, step)).ndim == 0
        self.scheduler.step(**self.feature.scheduler_arguments(step))


class Scaler(Plain):
    """With state files. The scaler itself skips a step that holds NaN, so the monitor does not see that one."""

    refuses_to_step = {"in_backward": "in_backward cannot work with a GradScaler"}

    def __init__(self, feature):
        super().__init__(feature)
        self.scaler = torch.amp.GradScaler(self.device, init_scale=1024.0)

    def step(self, step):
        self.optimizer.zero_grad()
        self.scaler.scale(self.loss(step)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step(**self.feature.scheduler_arguments(step))

    def save(self, folder):
        torch.save(on_the_host(self.model.state_dict()), folder / "model.pt")
        save_state(folder / "state", self.optimizer, self.scheduler)

    def load(self, folder):
        self.model.load_state_dict(torch.load(folder / "model.pt"))
        load_state(folder / "state", self.optimizer, self.scheduler, strict=True)


class FusedScaler(Scaler):
    """The scaler leaves unscaling and skipping to the optimizer."""

    def config(self, config):
        for block in (config, config["groups"]["top"]):
            if block.get("optimizer", {}).get("type") in ("AdamW", "SGD"):
                block["optimizer"]["fused"] = True
        return config


class Captured(Plain):
    """Each step that has all its state is the replay of a CUDA graph."""

    refuses_to_step = {
        **dict.fromkeys(("nonfinite", "all"), "on_nonfinite decides anew"),
        **dict.fromkeys(("schedules", "resume"), "weight_decay_schedule: every replay"),
        "spike": "skip_spikes decides anew",
        "monitor": "GroupMonitor decides anew",
        "frozen_after": "frozen_after: the replays would never stop",
        "update_every": "update_every decides anew",
        "option_schedules": "option_schedules.*every replay",
        **dict.fromkeys(("in_backward", "all_forms"), "in_backward|on_nonfinite"),
    }
    replay = None

    suited = staticmethod(without_adafactor)

    def config(self, config):
        return {**config, "optimizer": {**config["optimizer"], "capturable": True}}

    def step(self, step):
        self.optimizer.zero_grad(set_to_none=False)
        self.loss(step).backward()
        if step <= self.feature.thaw:
            self.optimizer.step()
        elif self.replay:
            self.replay()
        else:
            self.replay = gpu.captured(self.optimizer.step)
        self.scheduler.step(**self.feature.scheduler_arguments(step))


class Compiled(Plain):
    def __init__(self, feature):
        super().__init__(feature)
        torch._dynamo.reset()
        self.compiled = torch.compile(self.optimizer.step, backend="eager")

    def step(self, step):
        self.backward(step)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.compile leaves this step as it is")
            self.compiled()
        self.scheduler.step(**self.feature.scheduler_arguments(step))


class SamHalves(Plain):
    refuses = {
        "spike": "skip_spikes: SAM.* too late to skip",
        "nonfinite": "on_nonfinite: SAM.* too late to skip",
        **dict.fromkeys(("several_classes", "all", "split"), "SAM.* cannot be combined"),
        **dict.fromkeys(("update_every", "all_forms"), "update_every: SAM.* takes no mean"),
        "in_backward": "in_backward: .* SAM.* trains otherwise",
    }
    has_sam = True

    def config(self, config):
        return {**config, "optimizer": {"type": "pytorch_optimizer.SAM", "base_optimizer": config["optimizer"]}}

    def step(self, step):
        self.backward(step)
        self.optimizer.first_step()
        self.backward(step)
        self.optimizer.second_step()
        self.scheduler.step(**self.feature.scheduler_arguments(step))


class SamClosure(SamHalves):
    def step(self, step):
        self.backward(step)
        self.optimizer.step(functools.partial(self.backward, step))
        self.scheduler.step(**self.feature.scheduler_arguments(step))


class Primed(Plain):
    """Distributed checkpointing has taken its priming step, and does the storing."""

    def __init__(self, feature):
        super().__init__(feature)
        self.state()

    def state(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": self.scheduler.state_dict()}

    def save(self, folder):
        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0))

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])

    def weights(self):
        return get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))


class Ddp(Primed):
    refuses = {"in_backward": "in_backward: would update a tensor before the processes have averaged"}

    def build(self, model):
        return super().build(DistributedDataParallel(model))


class Fsdp2(Primed):
    suited = staticmethod(without_adafactor)

    def build(self, model):
        for block in model.blocks:
            fully_shard(block)
        return super().build(fully_shard(model))


class Fsdp1(Primed):
    refuses = {
        **dict.fromkeys(("rows", "split", "all_forms"), "rows, split or as_matrices needs shapes"),
        "master": "precision",
        "in_backward": "in_backward does not work under FullyShardedDataParallel",
    }

    def build(self, model):
        wrap = functools.partial(FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu"))
        if self.feature.top_class or self.feature.every > 1:  # one unit can hold only one kind of state
            model.head = wrap(model.head)
        return super().build(wrap(model))

    def weights(self):
        with FullyShardedDataParallel.summon_full_params(self.model):
            return {name: param.detach().clone() for name, param in self.model.named_parameters()}


class ZeroRedundancy(Plain):
    refuses = {
        **dict.fromkeys(("update_every", "all_forms"), "update_every does not work with zero_redundancy"),
        "in_backward": "in_backward",
    }

    def build(self, model):
        return (model := DistributedDataParallel(model)), *self.factory(model, zero_redundancy=True)

    def save(self, folder):
        self.optimizer.consolidate_state_dict()
        if RANK == 0:
            super().save(folder)
        dist.barrier()

    def weights(self):
        return self.model.module.state_dict()


class DeepSpeed0(Plain):
    stage = 0
    refuses = {"in_backward": "in_backward"}

    def build(self, model):
        from paramgroups.integrations.deepspeed import initialize

        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": self.stage}}
        if not self.feature.clip:
            config["gradient_clipping"] = 0
        engine, optimizer, _, scheduler = initialize(model, self.factory, config)
        return engine, optimizer, scheduler

    def step(self, step):
        self.model.backward(self.loss(step))
        self.model.step(lr_kwargs=self.feature.scheduler_arguments(step))

    def save(self, folder):
        self.model.save_checkpoint(folder)

    def load(self, folder):
        self.model.load_checkpoint(folder)

    def weights(self):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: param.detach().clone() for name, param in self.model.module.named_parameters()}


class DeepSpeed2(DeepSpeed0):
    stage = 2
    refuses = {
        **dict.fromkeys(("own_clipping", "all"), "groups.top.max_grad_norm: DeepSpeed clips all"),
        "nonfinite": "on_nonfinite: DeepSpeed checks",
        "spike": "skip_spikes: DeepSpeed checks",
        "monitor": "GroupMonitor needs the model's own tensors",
        "each_clipping": "max_grad_norm",
        "update_every": "update_every needs each step's gradients",
        "in_backward": "in_backward",
        **dict.fromkeys(("rows", "split", "all_forms"), "rows, split or as_matrices needs whole tensors"),
    }


class DeepSpeed3(DeepSpeed2):
    stage = 3


def check_cell(way, name, feature, folder):
    """Assert that the run equals the one by hand, or else is refused by name before its first step."""
    feature = way.suited(feature)

    def start():
        run = way(feature)
        return run, GroupMonitor(run.optimizer, every=1) if feature.is_monitored else None

    if name in way.refuses:
        with pytest.raises((ConfigError, ParamGroupsWarning), match=way.refuses[name]):
            start()
        return
    if name in way.refuses_to_step:
        run, _ = start()
        with pytest.raises(RuntimeError, match=way.refuses_to_step[name]):
            for step in range(STEPS):
                run.step(step)
        return
    weights, samples = feature.by_hand(way.has_sam)
    run, monitor = start()
    for step in range(STEPS):
        if step in feature.stops:
            (own := folder / str(step)).mkdir(exist_ok=True)
            run.save(own)
            run, monitor = start()
            run.load(own)
        is_spoilt = step == feature.spoilt_step
        warns = is_spoilt and not isinstance(run, Scaler)
        with pytest.warns(ParamGroupsWarning, match="inf or NaN") if warns else contextlib.nullcontext():
            run.step(step)
        if monitor and (warns or not is_spoilt):
            sample = monitor.read()
            assert {key: sample[key] for key in samples[step]} == pytest.approx(samples[step], rel=1e-3, nan_ok=True)
            assert (sample["skipped_steps"], sample["clipped_steps"]) == (is_spoilt, not is_spoilt)
    found = {name: tensor.cpu() for name, tensor in run.weights().items()}
    feature.assert_same(found, weights)
