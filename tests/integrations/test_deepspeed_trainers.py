"""DeepSpeed as each trainer sets it up, in two real processes on the CPU."""

from unittest import mock

import pytest
import torch
from deepspeed_runs import accelerator_with, forget_accelerate, weights_of, zero
from engines import BATCHES, assert_close, by_hand, factory, share
from helpers import Net, loss_of
from processes import Checks, main, start_deepspeed
from trainers import STEPS, TOKENS

from paramgroups import learning_rates
from paramgroups.integrations.accelerate import prepare
from paramgroups.integrations.fabric import setup

pytestmark = pytest.mark.slow

hugging_face = Checks("hugging_face", __file__, start_deepspeed)
lightning_and_fabric = Checks("lightning", __file__, start_deepspeed)


@hugging_face.each(1, 2, 3)
def through_accelerate(stage, folder):
    def run(steps, load=None, save=None):
        accelerator = accelerator_with(zero(stage, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2), 2)
        model, optimizer, scheduler = prepare(accelerator, Net(), factory(), total_steps=STEPS)
        if load:
            accelerator.load_state(load)
        for tokens in (part for step in steps for part in share(BATCHES[step]).chunk(2)):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, tokens))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if save:
            accelerator.save_state(save)
        return weights_of(model.module)

    assert_close(unbroken := run(range(STEPS)), by_hand())
    run(range(2), save=str(folder))
    assert_close(run(range(2, STEPS), load=str(folder)), unbroken, 0)


@hugging_face
def an_automatic_batch_size(folder):
    accelerator = accelerator_with(None, zero_stage=2)  # as `accelerate config` sets it up, with sizes of "auto"
    with pytest.raises(ValueError, match=r"Call accelerator.prepare\(loader\) first"):
        prepare(accelerator, Net(), factory(), total_steps=STEPS)
    loader, _ = accelerator.prepare(*(torch.utils.data.DataLoader(TOKENS, size) for size in (4, 12)))
    model, optimizer, scheduler = prepare(accelerator, Net(), factory(), total_steps=STEPS)
    for tokens in loader:
        accelerator.backward(loss_of(model, tokens))
        optimizer.step()
        scheduler.step()
    assert model.train_batch_size() == 8
    assert_close(weights_of(model.module), by_hand())


@hugging_face.each(1, 2, 3)
def through_the_trainer(stage, folder):
    from test_transformers import DATA, InOrder, WithLoss, logged
    from transformers import TrainingArguments

    def trainer():
        forget_accelerate()
        config = zero(stage, gradient_clipping="auto")
        options = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "save_steps": 2, "logging_steps": 1}
        arguments = TrainingArguments(folder, deepspeed=config, use_cpu=True, disable_tqdm=True, **options)
        return InOrder(WithLoss(), arguments, train_dataset=DATA, optimizer_factory=factory())

    (unbroken := trainer()).train()
    (resumed := trainer()).train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert unbroken.model_wrapped.zero_optimization_stage() == stage
    assert logged(unbroken, "lr/top")[2:4] == [0, pytest.approx(0.0427, abs=1e-4)]
    assert_close(weights_of(unbroken.model), by_hand())
    assert_close(weights_of(resumed.model), weights_of(unbroken.model), 0)


def on_the_cpu(strategies, stage):
    """Lightning's strategy demands a GPU in two checks. All that follows them runs on a CPU too."""

    class OnCpu(strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            with mock.patch.object(strategies.deepspeed, "_validate_device_index_selection"):
                strategies.DDPStrategy.setup_environment(self)

    return OnCpu(stage=stage, logging_batch_size_per_gpu=4, overlap_comm=False, process_group_backend="gloo")


@lightning_and_fabric.each(0, 2, 3)
def through_lightning(stage, folder):
    from lightning.pytorch import strategies
    from lightning.pytorch.callbacks import ModelCheckpoint
    from test_lightning import Module, fit

    def trained(tokens=TOKENS, **options):
        options.update(devices=2, strategy=on_the_cpu(strategies, stage), use_distributed_sampler=False)
        module = fit(Module(factory()), size=4, tokens=share(tokens), **options)
        assert module.trainer.strategy.model.zero_optimization_stage() == stage
        return weights_of(module)

    assert_close(trained(), by_hand())
    short = {"tokens": TOKENS[:16], "max_epochs": 3}
    unbroken = trained(**short, callbacks=ModelCheckpoint(folder, "{step}", save_top_k=-1), enable_checkpointing=True)
    for stop in (2, 4):
        assert_close(trained(**short, ckpt_path=folder / f"step={stop}.ckpt"), unbroken, 0)


@lightning_and_fabric.each(0, 2, 3)
def through_fabric(stage, folder):
    from lightning.fabric import Fabric, strategies

    def run(end, load=False):
        (fabric := Fabric(accelerator="cpu", devices=2, strategy=on_the_cpu(strategies, stage))).launch()
        model, optimizer, scheduler = setup(fabric, Net(), factory(), total_steps=STEPS)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if load:
            fabric.load(folder, state)
        for tokens in BATCHES[scheduler.last_epoch : end]:
            fabric.backward(loss_of(model, share(tokens)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if end < STEPS:
            fabric.save(folder, state)
        assert "top/no_decay" in learning_rates(optimizer)
        return weights_of(model.module)

    assert_close(unbroken := run(STEPS), by_hand())
    run(4)
    assert_close(run(STEPS, load=True), unbroken, 0)


test_hugging_face, test_lightning = hugging_face.as_test(), lightning_and_fabric.as_test()

if __name__ == "__main__":
    main(hugging_face, lightning_and_fabric)
