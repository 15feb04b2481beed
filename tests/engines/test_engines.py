"""torch's own engines in two real processes, each against one process by hand."""

import copy
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import engines
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engines import BATCHES, assert_close, by_hand, factory, share
from helpers import DATA, MUON, NO_DECAY, Net, loss_of
from processes import RANK, Checks, earlier, main
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from trainers import STEPS

from paramgroups import ConfigError, gradient_norms, load_state, save_state

pytestmark = pytest.mark.slow

checks = Checks("engines", __file__)
in_four = Checks("in_four", __file__, processes=4)
after_four = Checks("after_four", __file__, after=in_four)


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


@checks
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


def whole(model):
    if isinstance(model, FullyShardedDataParallel):
        return engines.whole(model)
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def state(model, optimizer, scheduler):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}


def start_after_sharding(wrap):
    """The torch groups then depend on which tensors are DTensors."""
    return (model := wrap(Net())), *factory(rules=NO_DECAY)(model, total_steps=STEPS)


def resumed(wrap, path, start=start, *, partial=False):
    model, optimizer, scheduler = run = start(wrap)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
    dcp.load(saved := state(*run), checkpoint_id=path, planner=planner)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    return run


def part_under(wrap):
    return (lambda tokens: tokens) if wrap is tensor_parallel else share


@checks.each("validated_first", "tensor_parallel", "fsdp1")
def a_sharded_run_resumes_in_two_processes_and_in_one(name, folder):
    part = part_under(wrap := globals()[name])
    assert_close(unbroken := whole(train(*start(wrap), part=part)), by_hand())
    for stop in (2, 4):
        train(*(first := start(wrap)), stop, part)
        dcp.save(state(*first), checkpoint_id=(path := folder / str(stop)))
        assert_close(whole(train(*resumed(wrap, path), part=part)), unbroken, 0)
        alone = resumed(lambda model: model, path)
        assert_close(train(*alone, part=lambda tokens: tokens).state_dict(), by_hand())


@checks.each("fsdp2", "tensor_parallel")
def a_checkpoint_of_release_0_2_resumes_under_its_layout(name, folder):
    wrap = globals()[name]
    for stop in (2, 4):
        run = resumed(wrap, DATA / "version_2" / "sharded" / f"{name}_{stop}", start_after_sharding)
        assert_close(whole(train(*run, part=part_under(wrap))), by_hand(freezes=False))


@checks.each("fsdp2", "tensor_parallel")
def a_checkpoint_of_release_0_3_resumes_under_its_layout(name, folder):
    wrap = globals()[name]
    for stop in (2, 4):
        run = resumed(wrap, DATA / "version_3" / "sharded" / f"{name}_{stop}")
        assert_close(whole(train(*run, part=part_under(wrap))), by_hand())


@checks.each(("fsdp2", "tensor_parallel"), ("tensor_parallel", "fsdp2"))
def a_checkpoint_moves_to_another_layout(source, target, folder):
    wrap = globals()[target]
    for stop in (2, 4):
        path = DATA / "version_2" / "sharded" / f"{source}_{stop}"
        run = resumed(wrap, path, start_after_sharding, partial=True)
        assert_close(whole(train(*run, part=part_under(wrap))), by_hand(freezes=False))


@checks
def a_plan_from_before_the_sharding_has_the_same_groups_in_every_layout(folder):
    train(*(run := start(fsdp2)), 4)
    dcp.save(state(*run), checkpoint_id=folder)
    assert_close(whole(train(*resumed(tensor_parallel, folder), part=part_under(tensor_parallel))), by_hand())
    notes = factory().plan(tensor_parallel(Net()), total_steps=STEPS).to_dict()["notes"]
    assert "default, default/no_decay" in notes[0] and "allow_partial_load=True" in notes[0]


@checks
def zero_redundancy_is_refused_on_a_sharded_model(folder):
    with pytest.raises(ConfigError, match="is for DDP"):
        start(fsdp2, zero_redundancy=True)


@checks
def under_zero_redundancy_a_group_thaws_beside_a_torch_scheduler(folder):
    model, optimizer, ours = start(DistributedDataParallel, {"schedule": None}, zero_redundancy=True)
    theirs, before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), Net().head.weight
    optimizer.register_step_post_hook(lambda *_: ours.step())
    assert torch.equal(train(model, optimizer, theirs, 3).module.head.weight, before)
    assert not torch.equal(train(model, optimizer, theirs, 4).module.head.weight, before)


@checks.each("ours", "by_hand")
def fsdp1_state_stays_on_its_tensor_when_the_groups_change(saver, folder):
    model, old, scheduler = start(fsdp1, {"groups": {}, "rules": {}, "schedule": None})
    if saver == "by_hand":
        old = torch.optim.AdamW([{"params": [*model.head.parameters()]}, {"params": [*model.parameters()][:-2]}], 0.01)
    train(model, old, scheduler, 3)
    options = (StateDictType.SHARDED_STATE_DICT,)
    with FullyShardedDataParallel.state_dict_type(model, *options), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the values that differ
        saved = FullyShardedDataParallel.optim_state_dict(model, old)
        new, _ = factory(groups={"first": {"match": "blocks.0.fc"}}, rules=NO_DECAY)(model, total_steps=STEPS)
        new.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(model, new, saved))
    own = [param for param in model.parameters() if param.numel() and param.requires_grad]
    assert len(own) > 3 and all(torch.equal(new.state[p]["exp_avg"], old.state[p]["exp_avg"]) for p in own)


@checks
def two_kinds_of_state_in_one_fsdp1_unit_are_warned_of(folder):
    with pytest.warns(UserWarning, match="default, top keep different kinds of state"):
        start(fsdp1, {"groups": {"top": {"match": "head", "optimizer": {"type": "SGD", "momentum": 0.9}}}})


ENGINES = {"fsdp2": fsdp2, "fsdp1": fsdp1}


@in_four
def save_in_four(folder):
    for name, wrap in ENGINES.items():
        train(*(run := start(wrap)), 4)
        dcp.save(state(*run), checkpoint_id=folder / name)
    train(*(run := start(DistributedDataParallel, zero_redundancy=True)), 4)
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        run[1].consolidate_state_dict()
    if RANK == 0:
        buffers = [call.args[0] for call in empty.call_args_list if call.kwargs.get("dtype") is torch.uint8]
        assert len(buffers) == 3  # one for each other process
        torch.save([item.state_dict() for item in run], folder / "zero.pt")


@after_four.each(*ENGINES, "zero_redundancy")
def a_run_in_four_processes_resumes_in_two(name, folder):
    if name in ENGINES:
        return assert_close(whole(train(*resumed(ENGINES[name], earlier(folder) / name))), by_hand())
    run = start(DistributedDataParallel, zero_redundancy=True)
    for item, saved in zip(run, torch.load(earlier(folder) / "zero.pt")):
        item.load_state_dict(saved)
    assert_close(train(*run).module.state_dict(), by_hand())


def write_samples(directory):
    """Run as `torchrun --nproc-per-node 2 test_engines.py DIRECTORY`, with the release to pin first on PYTHONPATH."""
    dist.init_process_group("gloo")
    for wrap, stop in itertools.product((fsdp2, tensor_parallel), (2, 4)):
        train(*(run := start_after_sharding(wrap)), stop, part_under(wrap))
        dcp.save(state(*run), checkpoint_id=Path(directory, f"{wrap.__name__}_{stop}"))


test_in_two_processes, test_after_four_processes = checks.as_test(), after_four.as_test()

if __name__ == "__main__":
    write_samples(sys.argv[1]) if len(sys.argv) == 2 else main(checks, in_four, after_four)
