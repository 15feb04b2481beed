"""What the table in `test_table.py` leaves out of `precision`, pieces and `in_backward` in several processes."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from engines import share, whole
from helpers import Net, batch, build, loss_of, train
from processes import RANK, Checks, main
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from paramgroups import ConfigError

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


@checks.each("master", "stochastic")
def replicas_stay_identical(precision, folder):
    model = DistributedDataParallel(Net().bfloat16())
    torch.manual_seed(RANK)
    train_on_shares(model, *build(model, lr=1e-3, precision=precision, max_grad_norm=0.5), range(10))
    own = nn.utils.parameters_to_vector(model.parameters()).detach().float()
    dist.all_gather(both := [own.clone(), own.clone()], own)
    assert torch.equal(*both) and not torch.equal(own, nn.utils.parameters_to_vector(Net().bfloat16().parameters()))


@checks.each(("master", False), ("stochastic", False), ("stochastic", True))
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
