"""A checkpoint of two DeepSpeed processes, converted to its universal format and resumed in one."""

import sys

import pytest
import torch
from deepspeed_runs import AT_ONCE, by_hand_in_deepspeed, start, train, zero
from engines import assert_close, by_hand
from processes import RANK, Checks, earlier, main, start_deepspeed

pytestmark = pytest.mark.slow

in_two = Checks("in_two", __file__, start_deepspeed)
in_one = Checks("in_one", __file__, start_deepspeed, processes=1, after=in_two)
MORE_GROUPS = {**AT_ONCE, "table": {"match": "embed"}}


def all_from(step):
    return {"groups": {"default": {"frozen_until": step}}, "rules": {}}


@in_two
def save(folder):
    for stage in (1, 2, 3):
        for name, engine in {"ours": start(zero(stage)), "hand": by_hand_in_deepspeed(zero(stage))}.items():
            train(engine, 4)
            engine.save_checkpoint(folder / f"{name}{stage}", tag="saved")
    train(early := start(zero(2)), 2)
    early.save_checkpoint(folder / "early2", tag="saved")
    train(single := start(zero(2), **all_from(2)), 4)
    single.save_checkpoint(folder / "single2", tag="saved")
    torch.save(train(single), folder / f"unbroken{RANK}.pt")


def resumed(folder, name, stage, **changes):
    from deepspeed.checkpoint import ds_to_universal

    if not (path := earlier(folder) / f"{name}{stage}").joinpath("universal").exists():
        sys.argv[1:] = [f"--input_folder={path}/saved", f"--output_folder={path}/universal"]
        sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())
    engine = start(zero(stage, train_micro_batch_size_per_gpu=8, checkpoint={"load_universal": True}), **changes)
    engine.load_checkpoint(path, tag="universal")
    return engine


@in_one.each(1, 2, 3)
def ours_and_hand_written_groups_resume(stage, folder):
    assert_close(train(resumed(folder, "ours", stage)), by_hand())
    assert_close(train(resumed(folder, "hand", stage, groups=AT_ONCE)), by_hand(thaw=0))


@in_one.each(1, 2, 3)
def a_changed_value_holds(stage, folder):
    with pytest.warns(UserWarning, match="Using the config's values.*default: weight_decay 0.5 -> 0.25"):
        train(changed := resumed(folder, "ours", stage, weight_decay=0.25))
    assert [group["weight_decay"] for group in changed.optimizer.param_groups] == [0.25, 0, 0.25, 0]


@in_one.each(1, 2, 3)
def groups_in_another_order(stage, folder):
    reordered = resumed(folder, "hand", stage, groups={**AT_ONCE, "body": {"match": ["embed", "blocks"]}})
    assert_close(train(reordered), by_hand(thaw=0))
    assert reordered.optimizer.param_groups[0]["name"] == "top"


@in_one
def a_single_group_keeps_its_count(folder):
    assert_close(train(resumed(folder, "single", 2, **all_from(0))), torch.load(earlier(folder) / "unbroken0.pt"))


@in_one
def a_group_that_still_waits_thaws_on_time(folder):
    assert_close(train(resumed(folder, "early", 2)), by_hand())


@in_one.each(("ours", 1), ("hand", 2), ("hand", 3))
def deepspeed_refuses_to_split_a_saved_group(name, stage, folder):
    with pytest.raises(ValueError, match="match one saved parameter group"):
        resumed(folder, name, stage, groups=MORE_GROUPS)


test_in_one_process = in_one.as_test()

if __name__ == "__main__":
    main(in_two, in_one)
