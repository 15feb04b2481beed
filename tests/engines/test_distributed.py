"""Two real processes over gloo. They run this file as a script, and leave their results for the tests."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import trainers
from helpers import Net, assert_same_weights, batch, loss_of, torchrun, train
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainers import STEPS, TOKENS, TOLERANCE, plain_loop

from paramgroups import ConfigError, GroupMonitor, OptimizerFactory, load_state, save_state

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("distributed"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
STOPS = (2, 4)  # before and after the late group thaws
CASES = [(engine, kind) for engine in ("ddp", "fsdp2") for kind in trainers.CONFIGS]


def shard(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def fsdp1(model, use_orig_params=True):
    return FullyShardedDataParallel(model, use_orig_params=use_orig_params, device_id=torch.device("cpu"))


ENGINES = {"alone": lambda model: model, "ddp": DistributedDataParallel, "fsdp2": shard, "fsdp1": fsdp1}


class Run:
    def __init__(self, engine, kind):
        model = Net()
        self.plan = trainers.factory(kind).plan(model, total_steps=STEPS)
        self.plan.freeze(model)
        self.model = ENGINES[engine](model)
        self.optimizer, self.scheduler = self.plan.build(self.model)
        self.share = slice(None) if engine == "alone" else slice(dist.get_rank(), None, 2)

    def train_to(self, end):
        for tokens in TOKENS.split(8)[self.scheduler.last_epoch : end]:
            loss_of(self.model, tokens[self.share]).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load(self, path):
        dcp.load(state := self.state(), checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        return self

    def weights(self):
        if isinstance(self.model, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(self.model):
                return {name: tensor.detach().clone() for name, tensor in self.model.named_parameters()}
        return get_model_state_dict(self.model, options=StateDictOptions(full_state_dict=True))

    def outcome(self):
        monitor = GroupMonitor(self.optimizer, every=STEPS - 1)
        weights = self.train_to(STEPS).weights()
        groups = [(group["name"], group["param_names"]) for group in self.optimizer.param_groups]
        wrapped_plan = OptimizerFactory(lr=1, rules=trainers.NO_DECAY).plan(self.model).to_dict()
        return {"weights": weights, "groups": groups, "sample": monitor.read(), "plan": wrapped_plan}


def error_of(action):
    with pytest.raises((ConfigError, ValueError)) as caught:
        action()
    return str(caught.value)


ON_SHARDS = {"SGD": {"momentum": 0.9}, "Adagrad": {}, "AdamW": {}}


def sharded_run(name):
    """At step 2, one rank's shard of one gradient holds a NaN."""
    model = shard(Net())
    optimizer, _ = OptimizerFactory(optimizer={"type": name, **ON_SHARDS[name]}, lr=0.01, on_nonfinite="skip")(model)
    with pytest.warns(UserWarning, match="head.bias hold inf or NaN"):
        for step in range(5):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            if step == 2 and dist.get_rank() == 1:
                model.head.bias.grad.to_local()[0] = torch.nan
            optimizer.step()
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def on_each_rank(directory):
    results = {case: Run(*case).outcome() for case in [*CASES, ("fsdp1", "one")]}
    for engine, kind in CASES:
        for stop in STOPS:
            dcp.save(Run(engine, kind).train_to(stop).state(), checkpoint_id=directory / f"{engine}-{kind}-{stop}")
            results[engine, kind, stop] = (
                Run(engine, kind).load(directory / f"alone-{kind}-{stop}").train_to(STEPS).weights()
            )
    run = Run("ddp", "muon")
    for stop in range(1, 5):
        run.train_to(stop)
        for _ in range(5):
            save_state(directory / "every rank", run.optimizer, run.scheduler, step=0)
    results["weights at save"] = run.weights()
    dist.barrier()
    sharded = Run("fsdp2", "muon")
    set_model_state_dict(sharded.model, dict(run.weights()), options=StateDictOptions(full_state_dict=True))
    load_state(directory / "every rank", sharded.optimizer, sharded.scheduler)
    results["sharded after load_state"] = sharded.train_to(STEPS).weights()
    results["errors"] = {
        **{
            f"save {e}": error_of(lambda e=e: save_state(directory / "no", Run(e, "one").optimizer))
            for e in ("fsdp1", "fsdp2")
        },
        **{
            f"freeze {e}": error_of(lambda e=e: trainers.factory("one")(ENGINES[e](Net()), total_steps=6))
            for e in ("ddp", "fsdp1", "fsdp2")
        },
        "flat": error_of(lambda: OptimizerFactory(lr=1)(fsdp1(Net(), use_orig_params=False))),
        "muon": error_of(lambda: Run("fsdp1", "muon")),
    }
    results.update({name: sharded_run(name) for name in ON_SHARDS})
    torch.save(results, directory / f"rank{dist.get_rank()}.pt")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    for kind in trainers.CONFIGS:
        for stop in STOPS:
            dcp.save(Run("alone", kind).train_to(stop).state(), checkpoint_id=directory / f"alone-{kind}-{stop}")
    torchrun(__file__, directory)
    return directory


@pytest.fixture(scope="module")
def ranks(directory):
    return [torch.load(directory / f"rank{rank}.pt") for rank in (0, 1)]


def assert_as_one_process(weights, kind):
    torch.testing.assert_close(dict(weights), dict(plain_loop(kind).state_dict()), rtol=0, atol=TOLERANCE[kind])


@pytest.mark.parametrize(("engine", "kind"), [*CASES, ("fsdp1", "one")])
def test_two_processes_give_the_groups_norms_and_weights_of_one(ranks, engine, kind):
    alone = Run("alone", kind).outcome()
    for results in ranks:
        found = results[engine, kind]
        assert found["groups"] == alone["groups"] and found["plan"]["tensors"] == alone["plan"]["tensors"]
        expected = dict(alone["sample"])
        if engine.startswith("fsdp"):  # shards have only the peaks of the norms that clipping takes
            late = [value for key, value in expected.items() if key.startswith("peak_grad_norm/late")]
            expected = {key: value for key, value in expected.items() if "peak" not in key or key.endswith("/total")}
            expected["peak_grad_norm/total/late"] = math.hypot(*late)
        assert found["sample"] == pytest.approx(expected, rel=1e-2)
        assert_as_one_process(found["weights"], kind)


@pytest.mark.parametrize(("engine", "kind"), CASES)
@pytest.mark.parametrize("stop", STOPS)
def test_a_checkpoint_moves_between_one_process_and_two(directory, ranks, engine, kind, stop):
    assert_as_one_process(ranks[0][engine, kind, stop], kind)
    assert_as_one_process(
        Run("alone", kind).load(directory / f"{engine}-{kind}-{stop}").train_to(STEPS).weights(), kind
    )


@pytest.mark.parametrize("name", ON_SHARDS)
def test_each_class_steps_dtensors_and_all_ranks_skip_a_nan_alike(ranks, name):
    model = Net()
    train(model, getattr(torch.optim, name)(model.parameters(), lr=0.01, **ON_SHARDS[name]), steps=[0, 1, 3, 4])
    for results in ranks:
        torch.testing.assert_close(results[name], dict(model.state_dict()), rtol=0, atol=1e-5)


def test_every_rank_may_save_under_ddp(directory, ranks):
    assert len(list((directory / "every rank").iterdir())) == 2
    run = Run("alone", "muon")
    run.model.load_state_dict(ranks[0]["weights at save"])
    load_state(directory / "every rank", run.optimizer, run.scheduler, strict=True)
    assert_same_weights(run.train_to(STEPS).model, plain_loop("muon"), TOLERANCE["muon"])


def test_load_state_shards_whole_tensors(ranks):
    assert_as_one_process(ranks[0]["sharded after load_state"], "muon")


def test_refusals_say_what_to_do(directory, ranks):
    remedies = {
        "save": "torch.distributed.checkpoint",
        "freeze": "plan.freeze",
        "flat": "use_orig_params=True",
        "muon": "fully_shard",
    }
    for case, text in ranks[0]["errors"].items():
        assert remedies[case.split()[0]] in text
    assert not (directory / "no").exists()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    on_each_rank(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
