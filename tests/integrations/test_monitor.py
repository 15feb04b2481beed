"""The key `monitor` reaches each trainer's own logger."""

import csv
import json

import lightning
import pytest
import torch
from helpers import Net, loss_of
from processes import Checks, main, start_deepspeed, start_nothing
from test_lightning import Module, fit
from test_transformers import trainer
from trainers import STEPS, TOKENS

from paramgroups import OptimizerFactory
from paramgroups.integrations import accelerate, deepspeed, fabric

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
FACTORY = OptimizerFactory(optimizer="SGD", lr=0.6, schedule="linear", max_grad_norm=1e-3, monitor={"every": 2})
RATES = pytest.approx([0.6, 0.4, 0.2])


def assert_samples(rows):
    rows = [row for row in rows if row.get("update_ratio/default")]
    assert [int(row["step"]) for row in rows] == [0, 2, 4] and [float(row["lr/default"]) for row in rows] == RATES
    assert [float(row["clipped_steps"]) for row in rows] == [1, 2, 2]


def in_csv(folder):
    with next(folder.rglob("metrics.csv")).open() as file:
        return list(csv.DictReader(file))


def loop(model, optimizer, scheduler, backward):
    for tokens in TOKENS.split(8):
        backward(loss_of(model, tokens))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def test_lightning(tmp_path):
    fit(Module(FACTORY), logger=lightning.pytorch.loggers.CSVLogger(tmp_path))
    assert_samples(in_csv(tmp_path))


def test_fabric(tmp_path):
    own = lightning.Fabric(accelerator="cpu", loggers=lightning.fabric.loggers.CSVLogger(tmp_path))
    loop(*fabric.setup(own, Net(), FACTORY, total_steps=STEPS), own.backward)
    own.logger.save()
    assert_samples(in_csv(tmp_path))


def test_the_trainer(tmp_path):
    (run := trainer(tmp_path, FACTORY)).train()
    assert_samples(run.state.log_history)
    assert sum("loss" in row for row in run.state.log_history) == STEPS


hugging_face, zero = (
    Checks("accelerate", __file__, start_nothing, processes=0),
    Checks("deepspeed", __file__, start_deepspeed),
)


@hugging_face
def accelerates_tracker(folder):
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

    class Lines(GeneralTracker):
        name, requires_logging_directory, tracker = "lines", False, None

        def log(self, values, step=None, **_):
            with (folder / "log").open("a") as file:
                print(json.dumps({**values, "step": step}), file=file)

    (accelerator := Accelerator(cpu=True, log_with=Lines())).init_trackers("run")
    loop(*accelerate.prepare(accelerator, Net(), FACTORY, total_steps=STEPS), accelerator.backward)
    assert_samples(map(json.loads, (folder / "log").read_text().splitlines()))


@zero.each(0, 2, 3)
def deepspeeds_monitor(stage, folder):
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": stage}}
    config["csv_monitor"] = {"enabled": True, "output_path": str(folder), "job_name": "run"}
    factory = OptimizerFactory.from_config({**FACTORY.to_config(), "groups": {"top": {"match": "head"}}})
    engine, *_ = deepspeed.initialize(Net(), factory, config, total_steps=STEPS)
    for tokens in TOKENS.split(8):
        engine.backward(loss_of(engine, tokens))
        engine.step()
    torch.distributed.barrier()
    lines = (folder / "run" / "Train_lr_default.csv").read_text().splitlines()[1:]
    assert [float(line.split(",")[1]) for line in lines] == RATES
    assert (folder / "run" / "Train_update_ratio_top.csv").exists() == (stage == 0)


test_accelerate, test_deepspeed = hugging_face.as_test(), zero.as_test()

if __name__ == "__main__":
    main(hugging_face, zero)
