"""Schedules follow Lightning's own events, and what it logs is true."""

import csv
from pathlib import Path

import lightning
import pytest
import torch
import trainers
from helpers import MUON
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from test_lightning import QUIET, Module, Rates, fit, rates_in_fit
from torch.utils.data import DataLoader
from trainers import TOKENS

from paramgroups import OptimizerFactory

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
LINEAR = {"lr": 1, "schedule": "linear"}


def with_growing_accumulation(config, **options):
    """The epochs have 12, 12, 4 and 3 updates."""
    callbacks = [GradientAccumulationScheduler({0: 1, 2: 3, 3: 5}), Rates()]
    return rates_in_fit(config, accumulate_grad_batches=1, callbacks=callbacks, **options)


def test_a_schedule_ends_with_a_run_whose_accumulation_grows():
    assert with_growing_accumulation(LINEAR) == pytest.approx([1 - step / 31 for step in range(31)])
    assert with_growing_accumulation(LINEAR, max_steps=26) == pytest.approx([1 - step / 26 for step in range(26)])
    assert with_growing_accumulation(trainers.BY_EPOCH) == [1] * 12 + [0.75] * 12 + [0.5] * 4 + [0.25] * 3


def test_a_schedule_ends_with_a_run_whose_batch_size_was_searched(tmp_path):
    class Searched(Module):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(TOKENS, self.batch_size)

        def on_train_epoch_start(self):
            rates.seen *= self.current_epoch > 0  # without the finder's trials

    callbacks = [BatchSizeFinder(max_trials=2), rates := Rates()]
    trainer = lightning.Trainer(max_epochs=3, callbacks=callbacks, default_root_dir=tmp_path, **QUIET)
    trainer.fit(module := Searched(OptimizerFactory(**LINEAR)))
    updates = len(rates.seen)
    assert module.batch_size > 2 and updates == 3 * len(module.train_dataloader())
    assert rates.seen == pytest.approx([1 - step / updates for step in range(updates)])


class Flat(Module):
    """With a mapping in place of a factory, it gives Lightning a scheduler of torch's."""

    def training_step(self, tokens):
        self.log("train", 1.0)
        return super().training_step(tokens)

    def validation_step(self, tokens):
        self.log("val", 1.0)

    def configure_optimizers(self):
        if isinstance(self.factory, OptimizerFactory):
            return super().configure_optimizers()
        optimizer = torch.optim.Adam(self.parameters(), 1.0)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, **self.factory}}


@pytest.mark.parametrize(
    ("mapping", "options"),
    [
        ({"monitor": "val"}, {"val_check_interval": 4}),
        ({"monitor": "val", "frequency": 2}, {"check_val_every_n_epoch": 2}),
        ({"monitor": "val", "interval": "step", "frequency": 4}, {"val_check_interval": 2}),
        ({"monitor": "train", "interval": "step", "frequency": 4}, {}),
        ({"monitor": "train", "interval": "step", "frequency": 2}, {"accumulate_grad_batches": 2}),
        ({"monitor": "train", "frequency": 2}, {}),
    ],
    ids=str,
)
def test_a_pasted_plateau_cuts_when_lightnings_own_does(mapping, options):
    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    ours, theirs = Rates(), Rates()
    for rates, given in ((ours, OptimizerFactory(lr=1, schedule={"scheduler": plateau, **mapping})), (theirs, mapping)):
        fit(Flat(given), val=DataLoader(TOKENS, 48), max_epochs=7, callbacks=[rates], **options)
    assert ours.seen == theirs.seen and min(theirs.seen) < 0.5


@pytest.mark.filterwarnings("error::paramgroups._errors.ParamGroupsWarning")
def test_a_smoke_run_takes_the_real_config():
    groups = {"late": {"match": "head", "frozen_until": 500, "frozen_after": "90%"}}
    factory = OptimizerFactory(lr=0.1, schedule={"type": "linear", "warmup": 100, "decay": 200}, groups=groups)
    assert fit(Module(factory), fast_dev_run=True).trainer.global_step == 1


def test_the_monitor_logs_each_class_s_own_momentum(tmp_path):
    logger, monitor = CSVLogger(tmp_path), LearningRateMonitor("step", log_momentum=True)
    factory = OptimizerFactory(optimizer={"type": "AdamW", "betas": [0.8, 0.99]}, lr=0.1, groups=MUON)
    fit(Module(factory), callbacks=monitor, logger=logger, log_every_n_steps=1)
    row = next(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    momenta = {key.split("/")[1]: float(value) for key, value in row.items() if "momentum" in key}
    assert momenta == {"default-momentum": pytest.approx(0.8), "hidden-momentum": pytest.approx(0.95)}
