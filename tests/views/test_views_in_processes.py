"""What the table in `test_table.py` leaves out of `precision`, pieces and `in_backward` in several processes."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engines import share, whole
from fixed_gradients import noise, weights
from helpers import Net, batch, build, loss_of, train
from processes import RANK, Checks, main
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paramgroups import ConfigError

pytestmark = pytest.mark.slow

checks = Checks("forms", __file__)


def sharded(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def train_on_shares(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, share(batch(step))).backward()
        optimizer.step()
        scheduler.step()
    return model


@checks.each("master", "stochastic", None)
def replicas_stay_identical(precision, folder):
    model = DistributedDataParallel(Net().bfloat16())
    torch.manual_seed(RANK)
    train_on_shares(model, *build(model, lr=1e-3, precision=precision, max_grad_norm=0.5), range(10))
    own = nn.utils.parameters_to_vector(model.parameters()).detach().float()
    dist.all_gather(both := [own.clone(), own.clone()], own)
    assert torch.equal(*both) and not torch.equal(own, nn.utils.parameters_to_vector(Net().bfloat16().parameters()))


@checks.each(("master", False), ("stochastic", False), ("stochastic", True), (None, False), (None, True))
def a_sharded_resume_is_exact(precision, in_backward, folder):
    def start():
        rules = {"some": {"match": "embed", "rows": [1, 4, 7]}, "fused": {"match": "head.weight", "split": [3, 7]}}
        model = sharded(Net().bfloat16())
        return model, *build(model, lr=1e-3, precision=precision, in_backward=in_backward, rules=rules)

    def state_of(model, optimizer, _):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    first, second = start(), start()
    train_on_shares(*first, range(3))
    dcp.save(state_of(*first), checkpoint_id=folder)
    dcp.load(state := state_of(*second), checkpoint_id=folder)
    set_state_dict(*second[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.testing.assert_close(*(whole(train_on_shares(*run, range(3, 9))) for run in (first, second)), rtol=0, atol=0)


@checks.each(3, 5)
def muon_sees_pieces_that_cross_a_shards_edge(first, folder):
    expected, model = Net(), Net()
    for own in (expected, model):
        own.requires_grad_(False).head.weight.requires_grad_(True)
    start, views = (
        copy.deepcopy(expected.head.weight),
        functools.partial(torch.split, split_size_or_sections=[first, 10 - first]),
    )
    pieces = [nn.Parameter(piece.clone()) for piece in views(start.detach())]
    muon = optim.Muon(pieces, lr=0.1)
    for step in range(4):
        expected.zero_grad()
        loss_of(expected, batch(step)).backward()
        for piece, grad in zip(pieces, views(expected.head.weight.grad)):
            piece.grad = grad.clone()
        muon.step()
        expected.head.weight.detach().copy_(torch.cat(pieces).detach())
    model, rules = sharded(model), {"fused": {"match": "head.weight", "split": [first, 10 - first]}}
    train_on_shares(model, *build(model, optimizer="Muon", rules=rules), range(4))
    assert (whole(model)["head.weight"] - expected.head.weight).norm() < 0.05 * (expected.head.weight - start).norm()


class Collectives(TorchDispatchMode):
    """Notes the number of elements in each."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that we see what it does
        if "c10d" in op.namespace and not op.__name__.startswith(("wait", "_wrap")):
            self.sizes.append(sum(own.numel() for own in tree_leaves(args) if isinstance(own, torch.Tensor)))
        return op(*args, **(kwargs or {}))


def collectives_of(name, dtype=torch.float32, **cut):
    """Return those of one step on a sharded matrix. The weights must be those of one process."""
    models = [nn.Linear(16, 72, bias=False, dtype=dtype) for _ in range(2)]
    for model in models:
        model.weight.data = noise((72, 16)).to(dtype)
    for model in (models[0], fully_shard(models[1])):
        optimizer, _ = build(model, optimizer=name, lr=0.01, precision="master", groups={"default": cut})
        for step in range(3):
            optimizer.zero_grad()
            model(noise((32, 16), step).to(dtype)).square().mean().backward()
            with Collectives() as seen:
                optimizer.step()
    torch.testing.assert_close(whole(models[1])["weight"], models[0].weight.detach(), rtol=0.01, atol=1e-3)
    moments = [own for own in optimizer.state[models[1].weight].values() if getattr(own, "shape", ()) == (2, 16)]
    assert all(isinstance(own, DTensor) for own in moments)  # the pieces' state stays sharded
    return seen.sizes


@checks.each(*itertools.product(("Muon", "AdamW", "Adafactor"), ("float32", "bfloat16")))
def pieces_take_no_more_collectives_than_muon_takes_for_the_whole(name, dtype, folder):
    assert 0 < len(collectives_of(name, getattr(torch, dtype), split=36)) <= 4 <= len(collectives_of("Muon"))


@checks.each("-8:", "30:44:2")
def only_the_rows_that_train_travel(rows, folder):
    sizes = collectives_of("AdamW", rows=rows)
    assert len(sizes) == 2 and max(sizes) <= 8 * 16


@checks.each(0, 1)
def rows_of_a_table_that_is_sharded_in_either_dimension(dim, folder):
    mesh, models = init_device_mesh("cpu", (2,)), [weights(table=(9, 6)) for _ in range(2)]
    models[1]["table"] = nn.Parameter(distribute_tensor(models[1].table.detach(), mesh, [Shard(dim)]))
    for model in models:
        optimizer, _ = build(model, groups={"default": {"rows": [1, 4, 8]}})
        for _ in range(3):
            optimizer.zero_grad()
            model.table.square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[1].table.full_tensor(), models[0].table)


@checks
def under_fsdp1_the_default_keeps_small_updates(folder):
    model = nn.LayerNorm(8192, bias=False).bfloat16()
    model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    optimizer, _ = build(model, lr=1e-4)
    for _ in range(10):
        optimizer.zero_grad()
        model(noise((1, 8192)).bfloat16()).square().sum().backward()
        optimizer.step()
    assert FullyShardedDataParallel.optim_state_dict(model, optimizer) is not None
    assert 1 - whole(model)["weight"].double().mean().item() == pytest.approx(1e-3, rel=0.1)


@checks
def in_backward_is_refused_for_replicas_also_if_they_are_wrapped_later(folder):
    with pytest.raises(ConfigError, match="in_backward"):
        build(Net(), in_backward=True)
    model = sharded(Net())
    train(model, *build(model, in_backward=True))
    assert all(param.grad is None for param in model.parameters())


@checks
def under_fsdp1_a_waiting_group_counts_in_nobodys_clipping(folder):
    model = FullyShardedDataParallel(Net(), use_orig_params=True, device_id=torch.device("cpu"))
    _pair, by_hand = build(model, groups={"late": {"match": "head", "frozen_until": 2}}), Net()
    by_hand.head.requires_grad_(False)
    loss_of(model, share(batch(0))).backward()
    loss_of(by_hand, batch(0)).backward()
    torch.testing.assert_close(model.clip_grad_norm_(1.0), nn.utils.clip_grad_norm_(by_hand.parameters(), 1.0))


test_in_two_processes = checks.as_test()

if __name__ == "__main__":
    main(checks)
