"""FSDP as each trainer sets it up, in two real processes. They run this file as a script."""

import pytest
import torch
from engines import BATCHES, assert_close, by_hand, factory, share, whole
from helpers import Block, Net, loss_of
from processes import Checks, main, start_nothing
from torch.distributed.fsdp import fully_shard
from trainers import STEPS, TOKENS

from paramgroups import audit

pytestmark = pytest.mark.slow


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only where it finds GPUs. All that follows that choice runs on a CPU too."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    original = AcceleratorState.__init__

    def choose(self, *arguments, fsdp_plugin=None, **options):
        original(self, *arguments, **options)
        if fsdp_plugin:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = choose


def through_hugging_face(directory, version=2, **settings):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from test_transformers import trainer

    from paramgroups.integrations.accelerate import prepare

    def run(steps, load=None, save=None, **changes):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=version, **settings)
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
        model, optimizer, scheduler = prepare(accelerator, Net(), factory(**changes), total_steps=STEPS)
        if load:
            accelerator.load_state(load)
        for step in steps:
            accelerator.backward(loss_of(model, share(BATCHES[step])))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if save:
            accelerator.save_state(save)
        assert audit(model, optimizer) == []
        return whole(model)

    settings["state_dict_type"] = "SHARDED_STATE_DICT"
    allow_fsdp_on_the_cpu()
    assert_close(unbroken := run(range(STEPS)), by_hand())
    for stop in (2, 4):
        run(range(stop), save=(path := str(directory / str(stop))))
        assert_close(run(range(stop, STEPS), load=path), unbroken, 0)
    for name in ("SGD", "Adagrad"):  # their fused kernels, which suit the tensors at the build, fail on DTensors
        assert_close(run(range(STEPS), optimizer=name), by_hand(make=getattr(torch.optim, name)), 1e-5)

    config = {"version": version, "auto_wrap_policy": "NO_WRAP", **settings}
    options = {"fsdp": True, "fsdp_config": config, "per_device_train_batch_size": 4}
    (first := trainer(directory, factory(), save_strategy="steps", save_steps=2, **options)).train()
    assert_close(whole(first.model_wrapped), by_hand())
    for stop in (2, 4):
        (second := trainer(directory, factory(), **options)).train(str(directory / f"checkpoint-{stop}"))
        assert_close(whole(second.model_wrapped), whole(first.model_wrapped), 0)

    if version == 2:
        with_meta_tensors_on_the_other_ranks(settings)


def with_meta_tensors_on_the_other_ranks(settings):
    """As transformers loads a model under `cpu_ram_efficient_loading`."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    from paramgroups.integrations.accelerate import prepare

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=True, **settings)
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    model = Net() if accelerator.is_main_process else Net().to("meta")
    model, optimizer, scheduler = prepare(accelerator, model, factory(), total_steps=STEPS)
    for tokens in BATCHES:
        accelerator.backward(loss_of(model, share(tokens)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_close(whole(model), by_hand())


def lightnings_fsdp1(directory):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from test_lightning import Module, fit
    from torch.distributed.fsdp import FullyShardedDataParallel

    class OnCpu(lightning.pytorch.strategies.FSDPStrategy):  # Lightning demands a GPU for the class itself
        pass

    class Freezing(Module):
        def setup(self, stage):
            self.factory.plan(self, total_steps=STEPS).freeze(self)

    def trained(tokens=TOKENS, **options):
        strategy = OnCpu(state_dict_type="sharded", auto_wrap_policy={Block})
        options.update(devices=2, strategy=strategy, use_distributed_sampler=False)
        return whole(fit(Freezing(factory()), size=4, tokens=share(tokens), **options).trainer.strategy.model)

    construct = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *a, **k: construct(*a, **{**k, "device_id": torch.device("cpu")})
    assert_close(trained(), by_hand())
    short = {"tokens": TOKENS[:16], "max_epochs": 3}
    unbroken = trained(
        **short, callbacks=ModelCheckpoint(directory, "{step}", save_top_k=-1), enable_checkpointing=True
    )
    for stop in (2, 4):
        assert_close(trained(**short, ckpt_path=directory / f"step={stop}.ckpt"), unbroken, 0)


def fsdp1_through_hugging_face(directory):
    from accelerate import Accelerator

    Accelerator.device = torch.device("cpu")  # FSDP1 refuses "cpu:0"
    through_hugging_face(directory, 1, use_orig_params=True, sync_module_states=False)


def through_lightning(directory):
    import lightning
    import test_fabric
    from lightning.pytorch.callbacks import ModelCheckpoint
    from test_lightning import Module, fit

    class Sharded(Module):
        def configure_model(self):
            self.factory.plan(self, total_steps=STEPS).freeze(self)
            fully_shard(self, mesh=self.device_mesh["data_parallel"])

    def trained(distributed=True, tokens=TOKENS, **options):
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
        options.update(devices=2, strategy=strategy, use_distributed_sampler=False)
        return whole(fit(Sharded(factory()), size=4, tokens=share(tokens), **options))

    assert_close(trained(), by_hand())
    for distributed in (True, False):
        saving = ModelCheckpoint(folder := directory / str(distributed), "{step}", save_top_k=-1)
        short = {"distributed": distributed, "tokens": TOKENS[:16], "max_epochs": 3}
        unbroken = trained(**short, callbacks=saving, enable_checkpointing=True)
        for stop in (2, 4):
            assert_close(trained(**short, ckpt_path=folder / f"step={stop}.ckpt"), unbroken, 0)

    strategy = lightning.fabric.strategies.ModelParallelStrategy(
        lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), data_parallel_size=2, tensor_parallel_size=1
    )
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    test_fabric.check(fabric, directory, sharded=True)


def alone(way):
    """Each way changes its library for good, and so gets processes of its own."""
    checks = Checks(way.__name__, __file__, start_nothing)
    checks(way)
    return checks


WAYS = [*map(alone, (through_hugging_face, fsdp1_through_hugging_face, through_lightning, lightnings_fsdp1))]
test_hf_fsdp2, test_hf_fsdp1, test_lightning_fsdp2, test_lightning_fsdp1 = (way.as_test() for way in WAYS)

if __name__ == "__main__":
    main(*WAYS)
