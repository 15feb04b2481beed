"""Under a trainer, epochs, metrics and modes follow its events. Each run is held against the same one by hand."""

import copy

import lightning
import pytest
import schedulefree
import torch
from helpers import Net, assert_same_weights, loss_of
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from test_lightning import QUIET, Module, Rates, fit
from test_transformers import trainer
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from trainers import TOKENS

from paramgroups import OptimizerFactory
from paramgroups.integrations.lightning import configure_optimizers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
METRICS = [5.0, 4.0, 4.0, 4.0, 3.0, 3.0, 2.0, 2.0, 2.0, 1.0, 1.0, 1.0]


class Eventful(Module):
    """`factory` may also be a function that does `configure_optimizers` by hand."""

    def __init__(self, factory, lengths=(3,) * 12, ends_at=None):
        super().__init__(factory)
        self.lengths, self.ends_at = lengths, ends_at

    def train_dataloader(self):
        return DataLoader(TOKENS[: self.lengths[self.current_epoch]], 1)

    def val_dataloader(self):
        return DataLoader(TOKENS[:1], 1)

    def on_train_batch_start(self, batch, index):
        return -1 if (self.current_epoch, index) == self.ends_at else None

    def training_step(self, tokens):
        self.log("by_epoch", METRICS[self.current_epoch], on_step=False, on_epoch=True, batch_size=1)
        self.log("by_step", METRICS[self.global_step % 12])
        return loss_of(self, tokens)

    def on_train_epoch_end(self):
        self.log("in_hook", METRICS[self.current_epoch])

    def validation_step(self, tokens):
        self.log("val_loss", METRICS[self.current_epoch], batch_size=1)

    def configure_optimizers(self):
        return (
            configure_optimizers(self, self.factory)
            if isinstance(self.factory, OptimizerFactory)
            else self.factory(self)
        )


def rates_of(module, folder=None, ckpt_path=None, **options):
    callbacks = [Rates(), *([ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] if folder else [])]
    options = {"max_epochs": 6, "limit_val_batches": 0, "num_sanity_val_steps": 0, **QUIET, **options}
    run = lightning.Trainer(logger=False, enable_checkpointing=bool(folder), callbacks=list(callbacks), **options)
    run.fit(module, ckpt_path=ckpt_path)
    return callbacks[0].seen


def by_hand(make, **stepping):
    def configure(module):
        optimizer = optim.SGD(module.parameters(), lr=1.0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), **stepping}}

    return configure


def ours(schedule, **more):
    return OptimizerFactory(optimizer="SGD", lr=1.0, schedule=schedule, **more)


HALVING = {"type": "StepLR", "step_size": 1, "gamma": 0.5, "interval": "epoch"}
UNEVEN = {"reload_dataloaders_every_n_epochs": 1}


@pytest.mark.filterwarnings("ignore:The checkpoint differs")  # after a resume, the first epoch has another length
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("lengths", [(2, 4, 7, 6, 1, 3), (8, 3, 2, 5, 9, 4)])
def test_epochs_of_different_lengths_also_after_a_resume(lengths, accumulation, tmp_path):
    options = {**UNEVEN, "accumulate_grad_batches": accumulation}
    expected = rates_of(Eventful(by_hand(lambda own: lr_scheduler.StepLR(own, 1, 0.5)), lengths), **options)
    assert rates_of(Eventful(ours(HALVING), lengths), tmp_path, **options) == expected
    resumed = rates_of(Eventful(ours(HALVING), lengths), None, tmp_path / "epoch=2.ckpt", **options)
    assert resumed == expected[-len(resumed) :] and resumed[0] == 0.125


def test_an_epoch_that_the_module_ends_early():
    assert rates_of(Eventful(ours(HALVING), ends_at=(1, 1)), max_epochs=3) == [1, 1, 1, 0.5, 0.25, 0.25, 0.25]


def test_uneven_epochs_beside_counted_tokens_stop_the_run():
    class Counting(Eventful):
        def configure_optimizers(self):
            return configure_optimizers(self, self.factory, count_tokens=len)

    factory = OptimizerFactory(lr=1, tokens_per_step=1, schedule={**HALVING, "warmup": "2 tokens"})
    with pytest.raises(RuntimeError, match="cannot follow both the tokens and the epochs.* steps_per_epoch"):
        rates_of(Counting(factory, (2, 4, 4)), max_epochs=3, **UNEVEN)


@pytest.mark.parametrize(
    "monitor, interval, options",
    [
        ("by_epoch", "epoch", {}),
        ("by_epoch", "epoch", {"limit_val_batches": 1}),
        ("by_epoch", "epoch", {"limit_val_batches": 1, "check_val_every_n_epoch": 3}),
        ("in_hook", "epoch", {"limit_val_batches": 1}),
        ("in_hook", "epoch", {}),
        ("val_loss", "epoch", {"limit_val_batches": 1}),
        ("by_step", "step", {}),
        ("by_step", "step", {"limit_val_batches": 1}),
    ],
    ids=str,
)
def test_a_plateau_hears_its_metric_when_lightning_would_pass_it(monitor, interval, options, tmp_path):
    arguments, stepping = {"patience": 0, "factor": 0.5}, {"monitor": monitor, "interval": interval}
    make = by_hand(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, **arguments), **stepping)
    expected = rates_of(Eventful(make), max_epochs=9, **options)
    factory = ours({"scheduler": {"type": "ReduceLROnPlateau", **arguments}, **stepping})
    assert rates_of(Eventful(factory), tmp_path, max_epochs=9, **options) == expected and expected[-1] < 0.3
    if not options:  # the checkpoint comes after the metric
        assert rates_of(Eventful(factory), None, tmp_path / "epoch=2.ckpt", max_epochs=9) == expected[9:]


@pytest.mark.filterwarnings("ignore:The checkpoint has no parameter names")
def test_a_checkpoint_whose_scheduler_counted_epochs_goes_on_in_its_epoch(tmp_path):
    rates_of(Eventful(by_hand(lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))), tmp_path, max_epochs=4)
    assert rates_of(Eventful(ours(HALVING)), None, tmp_path / "epoch=3.ckpt") == [0.5**4] * 3 + [0.5**5] * 3


def test_a_waiting_group_is_outside_the_trainers_own_clipping(tmp_path):
    expected = Net()
    optimizer = optim.SGD(expected.parameters(), lr=1.0)
    for step, tokens in enumerate(TOKENS.split(8)):
        optimizer.zero_grad()
        loss_of(expected, tokens).backward()
        if step < 4:
            expected.head.zero_grad()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        optimizer.step()
    factory = ours(None, groups={"top": {"match": "head", "frozen_until": 4}})
    assert_same_weights(fit(Module(factory), gradient_clip_val=0.1), expected, atol=1e-6)
    (run := trainer(tmp_path, factory, max_grad_norm=0.1)).train()
    assert_same_weights(run.model, expected, atol=1e-6)


def test_lightnings_weight_averaging_keeps_frozen_statistics():
    module = Module(ours(None, rules={"kept": {"match": "blocks.2", "frozen_stats": True}}))
    module.blocks.append(nn.BatchNorm1d(8)).append(nn.BatchNorm1d(8))
    module.blocks[2].running_mean.fill_(3)
    fit(module, max_epochs=3, callbacks=StochasticWeightAveraging(0.1, swa_epoch_start=2, device="cpu"))
    assert module.blocks[2].running_mean.tolist() == [3] * 8 and module.blocks[3].running_mean.any()


def averaged_by_hand(steps):
    model = Net()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    for tokens in TOKENS.split(8)[:steps]:
        optimizer.zero_grad()
        loss_of(model, tokens).backward()
        optimizer.step()
    optimizer.eval()
    return dict(model.state_dict())


def assert_averaged(weights, steps):
    torch.testing.assert_close(dict(weights), averaged_by_hand(steps), rtol=0, atol=1e-4)


FREE = OptimizerFactory(optimizer="schedulefree.AdamWScheduleFree", lr=0.05)


def test_lightning_validates_saves_and_ends_with_a_schedule_free_optimizers_average(tmp_path):
    class Validating(Module):
        def validation_step(self, tokens):
            self.validated = copy.deepcopy(self.state_dict())

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"val": DataLoader(TOKENS[:1]), "val_check_interval": 5}
    module = fit(Validating(FREE), callbacks=saving, enable_checkpointing=True, **options)
    assert_averaged(module.validated, 5)
    assert_averaged(module.state_dict(), 6)
    saved = torch.load(tmp_path / "step=4.ckpt")
    assert_averaged(saved["state_dict"], 4)
    assert not saved["optimizer_states"][0]["param_groups"][0]["train_mode"]


def test_the_trainer_saves_and_ends_with_it_too(tmp_path):
    from safetensors.torch import load_file

    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        (run := trainer(tmp_path, FREE, save_strategy="steps", save_steps=4)).train(resume_from_checkpoint=checkpoint)
        assert_averaged(run.model.state_dict(), 6)
    assert_averaged(load_file(tmp_path / "checkpoint-4" / "model.safetensors"), 4)
    (run := trainer(tmp_path, FREE)).train()
    assert_averaged(run.model.state_dict(), 6)
