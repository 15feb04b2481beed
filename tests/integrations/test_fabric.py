import lightning
import lightning_fabric
import pytest
import torch
from engines import BATCHES, assert_close, by_hand, factory, share, whole
from helpers import Net, loss_of
from processes import Checks, main, start_nothing
from trainers import STEPS

from paramgroups import OptimizerFactory, audit, learning_rates
from paramgroups.integrations.fabric import setup

pytestmark = pytest.mark.slow


def check(fabric, directory, sharded=False):
    def run(end, load=None, save=None):
        model, optimizer, scheduler = setup(fabric, Net(), factory(), total_steps=STEPS)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if load:
            fabric.load(load, state)
            if sharded:  # that strategy only puts the saved dict in the scheduler's place
                scheduler.load_state_dict(state["scheduler"])
        for tokens in BATCHES[scheduler.last_epoch : end]:
            fabric.backward(loss_of(model, share(tokens)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if save:
            fabric.save(save, state)
        assert audit(model, optimizer) == [] and "top/no_decay" in learning_rates(optimizer)
        return whole(model.module) if sharded else model.state_dict()

    assert_close(unbroken := run(STEPS), by_hand())
    for stop in (2, 4):
        run(stop, save=directory / f"{stop}.ckpt")
        assert_close(run(STEPS, load=directory / f"{stop}.ckpt"), unbroken, 0)


@pytest.mark.parametrize("package", [lightning, lightning_fabric])
def test_in_one_process(tmp_path, package):
    check(package.Fabric(accelerator="cpu"), tmp_path)


checks = Checks("fabric", __file__, start_nothing)


@checks
def ddp_trains_as_by_hand_and_resumes(folder):
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    check(fabric, folder)


test_in_two_processes = checks.as_test()


def test_the_error_for_an_unknown_head_shows_where_the_example_goes():
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(2, 2), "b": torch.nn.Linear(2, 2)})
    factory = OptimizerFactory(lr=1, groups={"top": {"match": {"role": "head"}}})
    with pytest.raises(ValueError, match=r"setup\(fabric, model, factory, ..., example=lambda: model\(batch\)\)"):
        setup(lightning.Fabric(accelerator="cpu"), model, factory)


if __name__ == "__main__":
    main(checks)
