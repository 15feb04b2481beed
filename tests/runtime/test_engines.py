"""torch's own engines in two real processes, each against one process by hand. They run this file as a script."""

import copy
import sys
from pathlib import Path

import engines
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engines import BATCHES, assert_close, by_hand, factory, share
from helpers import MUON, Net, loss_of, torchrun
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from trainers import STEPS

from paramgroups import ConfigError, gradient_norms, load_state, save_state


@pytest.mark.parametrize("engine", ["zero_redundancy", "sharded"])
def test_in_two_processes(tmp_path, engine):
    assert torchrun(__file__, engine, tmp_path).count("all checks ran") == 2


def test_zero_redundancy_without_processes():
    with pytest.raises(ConfigError, match="needs a process group"):
        factory()(Net(), total_steps=STEPS, zero_redundancy=True)


def train(model, optimizer, scheduler, end=STEPS, part=share):
    for tokens in BATCHES[scheduler.last_epoch : end]:
        optimizer.zero_grad()
        loss_of(model, part(tokens)).backward()
        optimizer.step()
        scheduler.step()
    return model


def start(wrap, changes=None, **options):
    plan = factory(**changes or {}).plan(model := Net(), total_steps=STEPS)
    plan.freeze(model)
    return (model := wrap(model)), *plan.build(model, **options)


def zero_redundancy(directory):
    def zero(changes=None):
        return start(DistributedDataParallel, changes, zero_redundancy=True)

    model, optimizer, scheduler = zero()
    assert isinstance(optimizer, ZeroRedundancyOptimizer) and scheduler.optimizer is optimizer
    assert_close(unbroken := train(model, optimizer, scheduler).module.state_dict(), by_hand())
    dist.all_reduce(held := torch.tensor(len(optimizer.optim.state)))
    assert 0 < len(optimizer.optim.state) < held == 9 and gradient_norms(optimizer)["total"] > 0.1

    for stop in (2, 4):
        train(*(first := zero()), stop)
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            first[1].state_dict()
        first[1].consolidate_state_dict(to=1)
        if dist.get_rank() == 1:
            torch.save([item.state_dict() for item in first], directory / f"{stop}.pt")
            save_state(directory / str(stop), *first[1:])
        dist.barrier()
        states = torch.load(directory / f"{stop}.pt")
        before = copy.deepcopy(states[1]["state"])
        for item, state in zip(second := zero(), states):
            item.load_state_dict(state)
        torch.testing.assert_close(states[1]["state"], before)
        assert_close(train(*second).module.state_dict(), unbroken, 0)
        alone = start(lambda model: model)  # on another number of processes
        alone[0].load_state_dict(first[0].module.state_dict())
        load_state(directory / str(stop), *alone[1:], strict=True)
        assert_close(train(*alone, part=lambda tokens: tokens).state_dict(), by_hand())
        train(*first)
        with pytest.raises(RuntimeError, match="after the last step"):
            first[1].state_dict()

    muon = {"groups": MUON}
    expected = train(*start(DistributedDataParallel, muon)).module.state_dict()
    assert_close(train(*zero(muon)).module.state_dict(), expected, 0)
    with pytest.raises(ConfigError, match="Prodigy needs all tensors in one step"):
        zero({"optimizer": "prodigyopt.Prodigy", "groups": {}})
    with pytest.raises(ValueError, match="add_param_group does not work with zero_redundancy=True"):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match="refresh does not work with zero_redundancy=True"):
        factory().refresh(model, optimizer, scheduler)


def fsdp2(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def validated_first(model):
    with torch.no_grad():
        fsdp2(model)(BATCHES[0])
    return model


def fsdp1(model):
    return FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))


def tensor_parallel(model):
    layers = {name: ColwiseParallel(output_layouts=Replicate()) for name in ("blocks.*.fc", "head")}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), layers)


def sharded(directory):
    def whole(model):
        if isinstance(model, FullyShardedDataParallel):
            return engines.whole(model)
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    def state(model, optimizer, scheduler):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}

    def resumed(wrap, path):
        model, optimizer, scheduler = run = start(wrap)
        dcp.load(saved := state(*run), checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        return run

    for wrap in (validated_first, tensor_parallel, fsdp1):
        part = (lambda tokens: tokens) if wrap is tensor_parallel else share
        assert_close(unbroken := whole(train(*start(wrap), part=part)), by_hand())
        for stop in (2, 4):
            train(*(first := start(wrap)), stop, part)
            dcp.save(state(*first), checkpoint_id=(path := directory / f"{wrap.__name__}-{stop}"))
            assert_close(whole(train(*resumed(wrap, path), part=part)), unbroken, 0)
            alone = resumed(lambda model: model, path)  # on another number of processes
            assert_close(train(*alone, part=lambda tokens: tokens).state_dict(), by_hand())
    with pytest.raises(ConfigError, match="is for DDP"):
        start(fsdp2, zero_redundancy=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    print("all checks ran")
    dist.barrier()
    dist.destroy_process_group()
