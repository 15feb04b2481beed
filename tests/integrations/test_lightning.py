import csv
import warnings
from pathlib import Path

import engines
import lightning
import pytest
import torch
import trainers
from helpers import MUON, Net, assert_same_weights, loss_of, python, torchrun, train
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
from trainers import STEPS, TOKENS, plain_loop

from paramgroups import ConfigError, OptimizerFactory, learning_rates
from paramgroups.integrations.lightning import configure_optimizers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Module(lightning.LightningModule):
    def __init__(self, factory):
        super().__init__()
        self.factory = factory
        self.embed, self.blocks, self.head = Net().children()

    forward = Net.forward

    def training_step(self, tokens):
        return loss_of(self, tokens)

    def configure_optimizers(self):
        return configure_optimizers(self, self.factory)


def fit(module, size=8, ckpt_path=None, tokens=TOKENS, val=None, **options):
    trainer = lightning.Trainer(**{"max_epochs": 1, "logger": False, "enable_checkpointing": False, **QUIET, **options})
    trainer.fit(module, DataLoader(tokens, size), val, ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize("kind", trainers.CONFIGS)
def test_it_equals_a_plain_loop_also_with_accumulation(kind):
    assert_same_weights(fit(Module(trainers.factory(kind))), plain_loop(kind))
    accumulated = fit(Module(trainers.factory(kind)), size=4, accumulate_grad_batches=2)
    assert_same_weights(accumulated, plain_loop(kind), trainers.TOLERANCE[kind])


@pytest.mark.parametrize("kind", trainers.CONFIGS)
def test_it_resumes_from_lightnings_checkpoints(tmp_path, kind):
    options = {"max_epochs": 3, "tokens": TOKENS[:16]}
    saving = {"callbacks": ModelCheckpoint(tmp_path, save_top_k=-1), "enable_checkpointing": True}
    unbroken = fit(Module(trainers.factory(kind)), **options, **saving)
    paths = list(tmp_path.iterdir())
    assert len(paths) == 3
    for path in paths:
        assert_same_weights(fit(Module(trainers.factory(kind)), ckpt_path=path, **options), unbroken)


class Rates(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


def rates_in_fit(config, **options):
    options = {"max_epochs": 4, "accumulate_grad_batches": 5, "callbacks": [Rates()], **options}
    fit(Module(OptimizerFactory(**config)), size=4, tokens=trainers.ODD_TOKENS, **options)
    return next(callback for callback in options["callbacks"] if isinstance(callback, Rates)).seen


def test_the_trainer_supplies_the_length_of_an_epoch():
    assert rates_in_fit(trainers.BY_EPOCH) == trainers.rates_by_epoch()
    assert rates_in_fit(trainers.BY_EPOCH, max_epochs=-1, max_steps=12) == trainers.rates_by_epoch()
    assert rates_in_fit(trainers.BY_EPOCH, limit_train_batches=0.5) == trainers.rates_by_epoch(2)


def test_a_pasted_block_in_epochs_is_refused_and_with_the_key_equals_lightnings_own():
    class ByHand(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)]

    fit(
        ByHand(None),
        4,
        None,
        trainers.ODD_TOKENS,
        max_epochs=4,
        accumulate_grad_batches=5,
        callbacks=[theirs := Rates()],
    )
    block = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 4}
    with pytest.raises(ConfigError, match="T_max=4 looks written in epochs.* Add `interval: epoch`"):
        rates_in_fit({"lr": 0.1, "schedule": block})
    assert rates_in_fit({"lr": 0.1, "schedule": {**block, "interval": "epoch"}}) == theirs.seen


def test_a_plateau_in_lightnings_form_reads_its_own_monitor_once_an_epoch():
    class Validating(Module):
        def validation_step(self, tokens):
            self.log("val/flat", 1.0)

    plateau = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    module = Validating(OptimizerFactory(lr=1, schedule={"scheduler": plateau, "monitor": "val/flat"}))
    fit(module, 24, val=DataLoader(TOKENS, 48), max_epochs=4, val_check_interval=0.5, callbacks=[rates := Rates()])
    assert rates.seen == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


class Remembering(Module):
    def __init__(self, factory):
        super().__init__(factory)
        self.save_hyperparameters()


def test_a_factory_among_the_hyperparameters_loads_under_weights_only(tmp_path):
    module = fit(Remembering(trainers.factory("muon")))
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    loaded = Remembering.load_from_checkpoint(path, weights_only=True)
    assert_same_weights(fit(Module(loaded.factory)), plain_loop("muon"))


@pytest.mark.parametrize(("thaw", "trains"), [(17, True), (23, True), (24, False)])
@pytest.mark.filterwarnings("ignore:groups.late.frozen_until")
def test_a_group_thaws_after_weight_averaging_has_replaced_the_scheduler(thaw, trains):
    factory = OptimizerFactory(lr=0.1, schedule="cosine", groups={"late": {"match": "head", "frozen_until": thaw}})
    module = fit(Module(factory), max_epochs=4, callbacks=StochasticWeightAveraging(0.01, swa_epoch_start=2))
    assert (module.head.weight in module.trainer.optimizers[0].state) == trains


def test_our_clipping_holds_and_the_user_is_told():
    with pytest.warns(UserWarning, match="from the config, and ignoring gradient_clip_val=0.01"):
        module = fit(Module(trainers.factory("one")), gradient_clip_val=0.01)
    assert_same_weights(module, plain_loop("one"))


def test_without_ours_lightnings_clipping_holds_also_under_mixed_precision():
    factory = OptimizerFactory(optimizer="SGD", lr=1)
    module = fit(Module(factory), gradient_clip_val=0.01, max_steps=1, precision="bf16-mixed")
    moved = torch.cat([(a - b).flatten() for a, b in zip(module.parameters(), Net().parameters())])
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-2)


class Validating(Module):
    def validation_step(self, tokens):
        self.log("score", float(self.current_epoch))

    def configure_optimizers(self):
        return configure_optimizers(self, self.factory, monitor="score")


def test_plateau_reads_its_monitor_each_epoch_and_groups_are_logged_by_name(tmp_path):
    plateau = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    factory = OptimizerFactory(lr=0.12, schedule="linear", groups={"head": {"match": "head", "schedule": plateau}})
    logger = CSVLogger(tmp_path)
    options = {"callbacks": LearningRateMonitor("step"), "logger": logger, "log_every_n_steps": 1}
    fit(Validating(factory), size=24, val=DataLoader(TOKENS, 48), max_epochs=3, **options)
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert {key: [float(row[key]) for row in rows if row[key]] for key in rows[0] if key.startswith("lr")} == {
        "lr-Adam/default": pytest.approx([0.12, 0.1, 0.08, 0.06, 0.04, 0.02]),
        "lr-Adam/head": [0.12] * 4 + [0.06] * 2,
    }


def test_a_resumed_plateau_keeps_its_metrics(tmp_path):
    factory = OptimizerFactory(lr=0.1, schedule={"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5})
    options = {"size": 24, "val": DataLoader(TOKENS, 48), "max_epochs": 4}
    saving = {"callbacks": ModelCheckpoint(tmp_path, save_top_k=-1), "enable_checkpointing": True}
    unbroken = fit(Validating(factory), **options, **saving)
    for path in tmp_path.iterdir():
        assert_same_weights(fit(Validating(factory), ckpt_path=path, **options), unbroken)


def test_manual_optimisation_gets_a_pair_for_each_group():
    class Manual(Module):
        def training_step(self, tokens):
            self.zero_grad()
            self.manual_backward(loss_of(self, tokens))
            for stepper in (*self.optimizers(), *self.lr_schedulers()):
                stepper.step()

    factory = OptimizerFactory(lr=0.01, schedule="linear", groups=MUON)
    module, plain = Manual(factory), Net()
    module.automatic_optimization = False
    assert_same_weights(fit(module), train(plain, *factory(plain, total_steps=STEPS), range(STEPS)))
    assert [learning_rates(optimizer) for optimizer in module.optimizers()] == [{"default": 0}, {"hidden": 0}]


class Adversarial(Module):
    def __init__(self, factory, optimizers):
        super().__init__(factory)
        self.automatic_optimization, self.split = False, optimizers

    def training_step(self, tokens):
        self.zero_grad()
        self.manual_backward(loss_of(self, tokens))
        for stepper in (*self.optimizers(), *self.lr_schedulers()):
            stepper.step()

    def configure_optimizers(self):
        return configure_optimizers(self, self.factory, optimizers=self.split)


def test_manual_optimisation_with_several_groups_in_one_optimizer():
    groups = {**engines.CONFIG["groups"], "table": {"match": "embed"}}
    factory = engines.factory(groups=groups, max_grad_norm=None)
    module = fit(Adversarial(factory, ["top", ["default", "table"]]))
    owners = [{group["group"] for group in optimizer.param_groups} for optimizer in module.trainer.optimizers]
    assert owners == [{"top"}, {"default", "table"}]
    engines.assert_close(module.state_dict(), engines.by_hand(clip=1e9))
    with pytest.raises(ConfigError, match=r'(?s)"top" twice.*Did you mean "table".*leaves out the group "table"'):
        fit(Adversarial(factory, [["top", "tabel"], ["default", "top"]]))


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.embed)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.embed, optimizer, lr=0.3)
        if epoch > 1:
            self.make_trainable(module.embed)  # Lightning does not do that on a resume


def test_a_group_that_a_finetuning_callback_has_added_keeps_its_schedule_on_resume(tmp_path):
    factory, options = OptimizerFactory(lr=0.1, schedule="linear"), {"max_epochs": 4, "tokens": TOKENS[:16]}
    saving = ModelCheckpoint(tmp_path, save_top_k=-1)
    unbroken = fit(Module(factory), callbacks=[Thawing(), saving], enable_checkpointing=True, **options)
    with pytest.warns(UserWarning, match='"added" is back in the optimizer, but its tensors are frozen'):
        resumed = fit(Module(factory), ckpt_path=next(tmp_path.glob("epoch=1*")), callbacks=[Thawing()], **options)
    assert_same_weights(resumed, unbroken)


def test_rates_that_lightnings_callbacks_set_hold_or_are_told(tmp_path):
    def with_backbone(factory):
        module = Module(factory)
        vars(module)["backbone"] = module.embed
        return module

    def backbone_rates(**settings):
        callback = BackboneFinetuning(1, lambda epoch: 2, backbone_initial_lr=0.001)
        module = fit(with_backbone(OptimizerFactory(lr=0.1, **settings)), max_epochs=3, callbacks=[callback])
        return learning_rates(module.trainer.optimizers[0])["added"]

    assert backbone_rates() == 0.002
    with pytest.warns(UserWarning, match='lr of group "added" was edited'):
        backbone_rates(schedule="linear")

    module = Module(OptimizerFactory(lr=0.1, schedule="linear"))
    module.lr, options = 0.1, {"default_root_dir": tmp_path, "logger": False, "enable_checkpointing": False, **QUIET}
    trainer = lightning.Trainer(max_epochs=10, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The checkpoint differs")
        Tuner(trainer).lr_find(module, DataLoader(TOKENS, 8), num_training=30)
    with pytest.raises(
        ConfigError, match="the lr finder has set the module's lr to .*, which the factory does not read"
    ):
        trainer.fit(module, DataLoader(TOKENS, 8))
    module = Module(module.factory)
    module.lr = 0.1
    with pytest.raises(ConfigError, match="the lr finder has set"):
        fit(module, max_epochs=10, callbacks=[LearningRateFinder(num_training_steps=30)], default_root_dir=tmp_path)


ALONE = """
import sys
sys.modules["lightning"] = None
import engines, pytorch_lightning as pl, torch
from helpers import Net, loss_of
from trainers import TOKENS
from paramgroups.integrations.lightning import configure_optimizers

class Module(pl.LightningModule):
    def __init__(self, factory):
        super().__init__()
        self.factory, (self.embed, self.blocks, self.head) = factory, Net().children()
    forward = Net.forward
    def training_step(self, tokens):
        self.log("flat", 1.0)
        return loss_of(self, tokens)
    def configure_optimizers(self):
        return configure_optimizers(self, self.factory, monitor="flat")

def fit(factory, epochs):
    trainer = pl.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(module := Module(factory), torch.utils.data.DataLoader(TOKENS, 8))
    return module

engines.assert_close(fit(engines.factory(), 1).state_dict(), engines.by_hand())
plateau = engines.factory(schedule={"type": "ReduceLROnPlateau", "patience": 0})
print("rate", round(fit(plateau, 3).trainer.optimizers[0].param_groups[0]["lr"], 9))
"""


def test_the_pytorch_lightning_package_by_itself(tmp_path):
    assert "rate 0.0001" in python("-c", ALONE, cwd=tmp_path)


def test_under_ddp(tmp_path):
    torchrun(__file__, tmp_path)
    for kind, tolerance in trainers.TOLERANCE.items():
        torch.testing.assert_close(torch.load(tmp_path / kind), plain_loop(kind).state_dict(), rtol=0, atol=tolerance)


class FreezingEarly(Module):
    def setup(self, stage):
        self.factory.plan(self, total_steps=self.trainer.estimated_stepping_batches).freeze(self)


if __name__ == "__main__":
    import os
    import sys

    rank = int(os.environ["RANK"])
    ddp = {"size": 4, "tokens": TOKENS[rank::2], "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    for kind in trainers.CONFIGS:
        weights = fit(FreezingEarly(trainers.factory(kind)), **ddp).state_dict()
        if rank == 0:
            torch.save(weights, f"{sys.argv[1]}/{kind}")
    engines.assert_close(fit(FreezingEarly(engines.factory()), **ddp).state_dict(), engines.by_hand())
    short = {**ddp, "tokens": TOKENS[rank:16:2], "max_epochs": 3}
    saving = ModelCheckpoint(sys.argv[1], "{step}", save_top_k=-1)
    unbroken = fit(FreezingEarly(engines.factory()), **short, callbacks=saving, enable_checkpointing=True)
    assert_same_weights(
        fit(FreezingEarly(engines.factory()), ckpt_path=f"{sys.argv[1]}/step=2.ckpt", **short), unbroken
    )
    assert rates_in_fit(trainers.BY_EPOCH, devices=2, strategy="ddp") == trainers.rates_by_epoch(2)
    with pytest.raises(ConfigError, match="plan.freeze"):
        fit(Module(trainers.factory("one")), **ddp)


HALVING = {"type": "StepLR", "step_size": 1, "gamma": 0.5, "interval": "epoch"}


class HalvingByHand(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.named_parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`", "ignore:The checkpoint differs")
@pytest.mark.parametrize("first", [Module, HalvingByHand])
@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_resume_stays_in_its_epoch_at_any_batch_size_and_from_lightnings_own_scheduler(tmp_path, first, size):
    factory = OptimizerFactory(lr=0.1, schedule=HALVING)
    fit(first(factory), 4, tokens=TOKENS[:16], max_epochs=3).trainer.save_checkpoint(tmp_path / "last.ckpt")
    fit(Module(factory), size, tmp_path / "last.ckpt", TOKENS[:16], max_epochs=5, callbacks=[rates := Rates()])
    assert rates.seen == pytest.approx([0.1 * 0.5**epoch for epoch in (3, 4) for _ in range(16 // size)])


def test_where_epochs_differ_each_duration_follows_its_own_count():
    class Growing(Module):
        def train_dataloader(self):
            return DataLoader(TOKENS[: (2, 5, 3)[self.current_epoch]], 1)

        def on_before_optimizer_step(self, optimizer):
            seen.append(learning_rates(optimizer))

    groups = {
        "steps": {"match": "head", "frozen_until": 4, "schedule": {"type": "exponential", "gamma": 0.9}},
        "epochs": {"match": "embed", "frozen_until": "2 epochs", "schedule": "constant"},
    }
    schedule, seen = {**HALVING, "warmup": "2 steps", "warmup_mode": "multiply"}, []
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(**options, **QUIET).fit(Growing(OptimizerFactory(lr=1, schedule=schedule, groups=groups)))
    assert [own["default"] for own in seen] == [0, 0.5] + [0.5] * 5 + [0.25] * 3
    assert [own["steps"] for own in seen] == pytest.approx([0] * 4 + [0.9**step for step in range(4, 10)])
    assert [own["epochs"] for own in seen] == [0] * 7 + [1] * 3


def test_max_steps_is_not_taken_for_the_length_of_two_optimizers_schedules():
    class Alternating(Module):
        def __init__(self, **settings):
            super().__init__(OptimizerFactory(lr=1, parts={"a": ["embed", "blocks"], "b": "head"}, **settings))
            self.automatic_optimization, self.seen = False, []

        def training_step(self, tokens):
            self.seen.append(self.lr_schedulers()[0].get_last_lr()[0])
            for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers()):
                optimizer.step()
                scheduler.step()

    with pytest.raises(ConfigError, match="total_steps: is missing. max_steps counts the steps of all 2"):
        fit(Alternating(schedule="linear"), 1, max_steps=8)
    assert fit(Alternating(schedule="linear", total_steps=4), 1, max_steps=8).seen == [1, 0.75, 0.5, 0.25]
    assert fit(Alternating(schedule={"type": "constant", "warmup": 2}), 1, max_steps=8).seen == [0, 0.5, 1, 1]


def test_clipping_in_lightnings_hook_is_stopped_under_in_backward():
    class Clipping(Module):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            self.clip_gradients(optimizer, 0.1, "norm")

    with pytest.raises(RuntimeError, match="in_backward"):
        fit(Clipping(OptimizerFactory(lr=0.1, in_backward=True)))
