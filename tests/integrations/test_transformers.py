import engines
import pytest
import torch
import trainers
from helpers import Net, assert_same_weights, loss_of
from processes import Checks, main, start_nothing
from torch.utils.data import SequentialSampler
from trainers import STEPS, TOKENS, plain_loop
from transformers import TrainingArguments

from paramgroups import ConfigError, OptimizerFactory
from paramgroups.integrations.transformers import Trainer

pytestmark = pytest.mark.slow

DATA = [{"tokens": token, "labels": token} for token in TOKENS]


class WithLoss(Net):
    def forward(self, tokens, labels=None):
        return {"loss": loss_of(super().forward, tokens)}


class InOrder(Trainer):
    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(self.train_dataset)


def trainer(path, factory, more=None, **arguments):
    defaults = {"num_train_epochs": 1, "per_device_train_batch_size": 8, "max_grad_norm": 0, "save_strategy": "no"}
    args = TrainingArguments(path, use_cpu=True, disable_tqdm=True, logging_steps=1, **{**defaults, **arguments})
    return InOrder(WithLoss(), args, train_dataset=DATA, eval_dataset=DATA, optimizer_factory=factory, **(more or {}))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("kind", trainers.CONFIGS)
def test_it_equals_a_plain_loop_and_resumes_from_its_own_checkpoints(tmp_path, kind):
    unbroken = trainer(tmp_path, trainers.factory(kind), save_strategy="steps", save_steps=2)
    unbroken.train()
    assert_same_weights(unbroken.model, plain_loop(kind))
    for step in (2, 4):
        resumed = trainer(tmp_path, trainers.factory(kind))
        resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_run_starts_again_quietly_when_the_batch_size_is_lowered(tmp_path, good_steps):
    factory = OptimizerFactory(lr=1, schedule={"type": "constant", "warmup": "1 epoch"})
    run, calls = trainer(tmp_path, factory, auto_find_batch_size=True, per_device_train_batch_size=16), []

    def run_out_of_memory(model, args, kwargs):
        calls.append(len(kwargs["tokens"]))
        if len(calls) > good_steps and calls[-1] > 8:
            raise RuntimeError("CUDA out of memory.")

    run.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    run.train()
    assert logged(run, "lr/default") == pytest.approx([step / 6 for step in range(6)])


def rates_by_epoch(path, **arguments):
    arguments = {"num_train_epochs": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 5, **arguments}
    run = trainer(path, OptimizerFactory(**trainers.BY_EPOCH), **arguments)
    run.train_dataset = DATA[:45]
    return run


def test_the_trainer_supplies_the_length_of_an_epoch(tmp_path):
    for run in (rates_by_epoch(tmp_path), early := rates_by_epoch(tmp_path, max_steps=12)):
        if run is early:
            run.create_optimizer()
        run.train()
        assert logged(run, "lr/default") == trainers.rates_by_epoch()


def test_a_resume_with_another_batch_size_says_so(tmp_path):
    rates_by_epoch(tmp_path, save_strategy="epoch").train()
    with pytest.warns(UserWarning, match="with steps_per_epoch 3 -> .* with steps_per_epoch 5"):
        rates_by_epoch(tmp_path, per_device_train_batch_size=2).train(resume_from_checkpoint=f"{tmp_path}/checkpoint-3")


def test_each_groups_rate_is_logged_once_an_update_and_a_second_run_starts_the_schedule_again(tmp_path):
    factory = OptimizerFactory(lr=0.3, schedule="linear", groups={"head": {"match": "head", "lr": 0.03}})
    run = trainer(tmp_path, factory, gradient_accumulation_steps=2)
    for updates in (3, 6):
        run.train()
        assert logged(run, "lr/default") == pytest.approx([0.3, 0.2, 0.1])
        assert logged(run, "lr/head") == pytest.approx([0.03, 0.02, 0.01])
        assert run.optimizer.state[run.model.head.bias]["step"] == updates


def test_the_user_is_told_which_settings_hold(tmp_path):
    with pytest.warns(UserWarning, match="do nothing: learning_rate=1.0, warmup_steps=3"):
        run = trainer(tmp_path, trainers.factory("one"), learning_rate=1.0, warmup_steps=3, max_grad_norm=0.001)
    with pytest.warns(UserWarning, match="ignoring the Trainer's max_grad_norm=0.001"):
        run.train()
    assert_same_weights(run.model, plain_loop("one"))
    with pytest.raises(ValueError, match="not both"):
        trainer(tmp_path, trainers.factory("one"), {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})})


def test_plateau_reads_the_evaluations(tmp_path):
    factory = OptimizerFactory(
        lr=0.01, schedule={"type": "ReduceLROnPlateau", "patience": 0, "threshold": 0.9, "factor": 0.5}
    )
    run = trainer(tmp_path, factory, eval_strategy="steps", eval_steps=2)
    run.train()
    assert logged(run, "lr/default") == [0.01] * 4 + [0.005] * 2
    with pytest.raises(ConfigError, match="eval_strategy"):
        trainer(tmp_path, factory).train()


def test_without_a_factory_it_is_the_ordinary_trainer(tmp_path):
    run = trainer(tmp_path, None)
    run.train()
    assert logged(run, "learning_rate")[0] == 5e-5 and run.state.global_step == STEPS


checks = Checks("ddp", __file__, start_nothing)


@checks.each(*trainers.TOLERANCE)
def it_trains_as_a_plain_loop_and_resumes(kind, folder):
    options = {"per_device_train_batch_size": 4, "ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = (trainer(folder, trainers.factory(kind), **options) for _ in range(2))
    unbroken.train()
    assert isinstance(unbroken.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_weights(unbroken.model, plain_loop(kind), trainers.TOLERANCE[kind])
    torch.distributed.barrier()
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert_same_weights(resumed.model, unbroken.model)


@checks
def epochs_are_those_of_one_process(folder):
    (run := rates_by_epoch(folder, ddp_backend="gloo")).train()
    assert logged(run, "lr/default") == trainers.rates_by_epoch(2)


@checks
def clipping_and_freezing_are_as_by_hand(folder):
    (run := trainer(folder, engines.factory(), per_device_train_batch_size=4, ddp_backend="gloo")).train()
    engines.assert_close(run.model.state_dict(), engines.by_hand())


test_under_ddp = checks.as_test()


def test_the_logged_learning_rate_is_that_of_a_group_that_trains(tmp_path):
    groups = {"default": {"frozen_until": 3}, "head": {"match": "head", "lr": 0.5}}
    (run := trainer(tmp_path, OptimizerFactory(lr=0.1, groups=groups))).train()
    assert logged(run, "learning_rate") == [0.5] * 3 + [0.1] * 3


if __name__ == "__main__":
    main(checks)
