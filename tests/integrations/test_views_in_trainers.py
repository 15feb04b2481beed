"""`precision`, `in_backward`, rows, parts and counted tokens under each trainer, against torch alone."""

import pytest
import torch
from features import Feature
from helpers import Net, assert_same_weights, batch, loss_of
from processes import PROCESSES, RANK, Checks, main
from test_lightning import Module, Rates, fit
from test_transformers import logged, trainer
from torch import optim

from paramgroups import ConfigError, OptimizerFactory
from paramgroups.integrations.lightning import configure_optimizers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
TOKENS = torch.cat([batch(step) for step in range(7)])
FEATURES = {
    "master": Feature(clip=0.1, has_masters=True, has_rows=True),
    "in_backward": Feature(in_backward=True, has_pieces=True, top_class="Adafactor", has_schedules=True),
    "cadence": Feature(each_clip=0.02, every=2, end=5, schedules_options=True, has_rows=True),
}
alone, in_two = Checks("alone", __file__, lambda: None, processes=0), Checks("in_two", __file__, lambda: None)


@pytest.mark.parametrize("name", FEATURES)
def test_lightning(name):
    feature = FEATURES[name]
    precision = "bf16-true" if feature.has_masters else "32-true"
    module = fit(Module(OptimizerFactory(**feature.config())), tokens=TOKENS, precision=precision)
    feature.assert_same(dict(module.state_dict()), feature.by_hand()[0])


@pytest.mark.parametrize("name", FEATURES)
def test_the_hugging_face_trainer_and_its_resume(name, tmp_path):
    feature = FEATURES[name]
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        run = trainer(tmp_path, OptimizerFactory(**feature.config()), save_strategy="steps", save_steps=3)
        run.train_dataset = [{"tokens": token, "labels": token} for token in TOKENS]
        run.model.to(feature.model().head.weight.dtype)
        run.train(resume_from_checkpoint=checkpoint)
        feature.assert_same(dict(run.model.state_dict()), feature.by_hand()[0])


@alone.each(*FEATURES)
def accelerate(name, folder):
    from accelerate import Accelerator

    from paramgroups.integrations.accelerate import prepare

    feature, accelerator = FEATURES[name], Accelerator(cpu=True)
    model, optimizer, scheduler = prepare(accelerator, feature.model(), OptimizerFactory(**feature.config()))
    for step in range(7):
        accelerator.backward(feature.loss(model, step))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    feature.assert_same(dict(model.state_dict()), feature.by_hand()[0])


@alone
def accelerate_refuses_accumulation_under_in_backward(folder):
    from accelerate import Accelerator

    from paramgroups.integrations.accelerate import prepare

    with pytest.raises(ConfigError, match="in_backward.*accumulation"):
        prepare(Accelerator(cpu=True, gradient_accumulation_steps=2), Net(), OptimizerFactory(lr=1, in_backward=True))


@pytest.mark.parametrize("option", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 1.0}], ids=str)
def test_lightning_refuses_what_needs_the_gradients_after_backward(option):
    with pytest.raises(ConfigError, match=f"in_backward.*{next(iter(option))}"):
        fit(Module(OptimizerFactory(lr=1, in_backward=True)), **option)


@pytest.mark.parametrize("option", [{"gradient_accumulation_steps": 2}, {"max_grad_norm": 1.0}], ids=str)
def test_the_trainer_refuses_that_too(option, tmp_path):
    with pytest.raises(ConfigError, match=f"in_backward.*{next(iter(option))}"):
        trainer(tmp_path, OptimizerFactory(lr=1, in_backward=True), **option).train()


class Alternating(Module):
    def __init__(self, factory):
        super().__init__(factory)
        self.automatic_optimization = False

    def training_step(self, tokens):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(loss_of(self, tokens))
            optimizer.step()


def test_lightnings_manual_optimization_gets_the_parts():
    parts, expected = {"first": ["embed", "blocks"], "second": ["blocks", "head"]}, Net()
    optimizers = [
        optim.Adam([param for name in names for param in getattr(expected, name).parameters()], lr=0.01)
        for names in parts.values()
    ]
    for tokens in TOKENS.split(8):
        for optimizer in optimizers:
            expected.zero_grad()
            loss_of(expected, tokens).backward()
            optimizer.step()
    assert_same_weights(fit(Alternating(OptimizerFactory(lr=0.01, parts=parts)), tokens=TOKENS), expected, atol=1e-5)


# Here a batch's count is the sum of its tokens' ids, so that each has another.
IN_TOKENS = OptimizerFactory(lr=1, schedule="linear", total_steps="1000 tokens", tokens_per_step=100)
RATES = [1 - int(TOKENS[: 8 * step].sum()) / 1000 for step in range(6)]


class Counting(Module):
    def configure_optimizers(self):
        return configure_optimizers(self, self.factory, count_tokens=torch.sum)


@alone
@in_two
def the_trainer_counts_tokens_over_processes_and_accumulation(folder):
    arguments = {"per_device_train_batch_size": 4 // PROCESSES, "gradient_accumulation_steps": 2}
    arguments.update({"ddp_backend": "gloo"} if PROCESSES > 1 else {}, save_strategy="steps", save_steps=2)
    for checkpoint in (None, str(folder / "checkpoint-2")):
        run = trainer(folder, IN_TOKENS, {"count_tokens": lambda inputs: inputs["tokens"].sum()}, **arguments)
        run.train(resume_from_checkpoint=checkpoint)
        assert logged(run, "lr/default") == pytest.approx(RATES)


@alone
@in_two
def lightning_counts_tokens_over_processes_and_accumulation(folder):
    rates = Rates()
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False} if PROCESSES > 1 else {}
    tokens = TOKENS[:48][RANK::PROCESSES]
    fit(Counting(IN_TOKENS), 4 // PROCESSES, tokens=tokens, accumulate_grad_batches=2, callbacks=rates, **options)
    assert rates.seen == pytest.approx(RATES)


def test_counting_needs_a_duration_in_tokens():
    with pytest.raises(ConfigError, match="count_tokens"):
        fit(Counting(OptimizerFactory(lr=1, schedule="linear")))


test_alone, test_in_two_processes = alone.as_test(), in_two.as_test()

if __name__ == "__main__":
    main(alone, in_two)
