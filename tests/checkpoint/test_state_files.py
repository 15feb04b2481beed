import copy
import enum
import errno
import json
import math
import os
import pickle
import random
import shutil
import stat
import sys
import zlib
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import resumer
import torch
from helpers import DATA, MUON, ROOT, Net, assert_same_weights, box, build, python, set_grads, train
from safetensors.torch import save_file
from torch import nn, optim

from paramgroups import OptimizerFactory, learning_rates, load_state, save_state

pytestmark = pytest.mark.slow


def trained(steps=3, model=None, **settings):
    model = model or Net()
    pair = build(model, 10, **{"schedule": "linear", **settings})
    return (train(model, *pair, range(steps)), *pair)


def test_stopped_at_any_step_and_resumed_in_a_new_process(tmp_path):
    finals = {}
    for kind in resumer.KINDS:
        for schedule in resumer.SCHEDULES:
            directory = tmp_path / f"{kind}-{schedule}"
            model, stateful = resumer.start(kind, schedule)
            for step in range(resumer.STEPS):
                save_state(directory, *stateful)
                torch.save(model.state_dict(), directory / f"model{step}.pt")
                resumer.advance(model, stateful, schedule, step)
            finals[directory] = model.state_dict()
    python(resumer.__file__, tmp_path)
    for directory, final in finals.items():
        for stop in range(resumer.STEPS):
            torch.testing.assert_close(torch.load(directory / f"final{stop}.pt"), final, rtol=0, atol=0)


def test_killed_saves_and_a_full_disk_lose_nothing(tmp_path):
    outcomes = json.loads(python(ROOT / "tests" / "checkpoint" / "saver.py", tmp_path / "run"))
    assert len(outcomes["line"]) > 40
    # How the save ended, what the first and the latest step hold, and the tensor files too many after another save.
    assert set(map(tuple, outcomes["line"])) == {(-9, 1, 2, 0), (-9, 1, 3, 0), (0, 1, 3, 0)}
    assert set(map(tuple, outcomes["time"])) <= {(-9, 1, 2, 0), (-9, 1, 3, 0), (0, 1, 3, 0)}
    assert outcomes["disk"] == [[28, 1, 2, 0]] * 4


def test_a_directory_holds_many_steps(tmp_path):
    directory = tmp_path / "new" / "run [é]"
    _, optimizer, scheduler = trained(0)
    assert load_state(directory, optimizer, scheduler, missing_ok=True).step is None
    with pytest.raises(FileNotFoundError, match="missing_ok"):
        load_state(directory, optimizer)
    for steps in (2, 9, 10):
        save_state(directory, *trained(steps)[1:])
    save_state(str(directory), *trained(4)[1:], step=2)
    assert len(list(directory.iterdir())) == 6
    assert load_state(directory, optimizer, scheduler).step == scheduler.last_epoch == 10
    assert (load_state(directory, optimizer, scheduler, step=2).step, scheduler.last_epoch) == (2, 4)
    with pytest.raises(FileNotFoundError, match="no step 3. Its steps: 2, 9, 10"):
        load_state(directory, optimizer, step=3, missing_ok=True)
    with pytest.raises(ValueError, match="step is -1"):
        save_state(directory, optimizer, step=-1)


def test_only_abandoned_scratch_folders_are_cleared(tmp_path):
    for name in (".saving-old", ".saving-new"):
        (tmp_path / name).mkdir()
    os.utime(tmp_path / ".saving-old", (0, 0))
    save_state(tmp_path, trained()[1])
    assert [path.name for path in tmp_path.glob(".*")] == [".saving-new"]


def test_unfreezing_and_freezing(tmp_path):
    def start(frozen):
        model = Net()
        model.embed.requires_grad_(not frozen)
        return (model, *build(model))

    for frozen, kind in ((True, "new"), (False, "dropped")):
        train(*(old := start(frozen)), range(3))
        save_state(tmp_path, *old[1:])
        model, optimizer, scheduler = start(not frozen)
        with pytest.raises(ValueError, match=f"strict.*{kind}.*embed.weight"):
            load_state(tmp_path, optimizer, scheduler, strict=True)
        assert not optimizer.state and scheduler.last_epoch == 0
        with pytest.warns(UserWarning, match="embed.weight"):
            report = load_state(tmp_path, optimizer, scheduler)
        assert getattr(report, kind) == ["embed.weight"] == report.new + report.dropped
        train(model, optimizer, scheduler, [3])
        assert optimizer.state[model.head.bias]["step"] == 4
        assert optimizer.state[model.embed.weight].get("step") == (1 if frozen else None)


def test_parts_may_come_go_and_trade_tensors(tmp_path):
    model = Net()
    old = OptimizerFactory(lr=0.1, groups={"head": {"match": "head"}}).per_group(model)
    train(model, *zip(*old.values()))
    save_state(tmp_path, old)
    new = OptimizerFactory(lr=0.1, groups={"biases": {"match": "*.bias"}}).per_group(model)
    load_state(tmp_path, new, strict=True)
    assert new["biases"][1].last_epoch == new["biases"][0].state[model.head.bias]["step"] == 5
    with pytest.raises(ValueError, match="per_group returns, and cannot be loaded into one optimizer"):
        load_state(tmp_path, build(model)[0])


def same(a, b):
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return (a.dtype, a.layout, a.is_sparse or a.stride()) == (
            b.dtype,
            b.layout,
            b.is_sparse or b.stride(),
        ) and torch.equal(a.to_dense(), b.to_dense())
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    return len(a) == len(b) and all(map(same, a, b)) if isinstance(a, (list, tuple)) else repr(a) == repr(b)


class Phase(enum.IntEnum):
    EARLY, LATE = 1, 2


def odd_state():
    shared, big = torch.arange(3.0), torch.arange(4000.0)
    return {
        "plain": [1, 2**70, -0.0, math.inf, math.nan, None, True, "é", (), (1, (2.5, [3]))],
        "dicts": [{1: "a", (2, 3): "b"}, {"$tensor": 0}, Counter({3: 1}), {}],
        "moment": torch.ones(3),
        "shared": (shared, shared),
        "views": [big, big[1:2000], big.view(2, -1).t(), torch.empty(0, 3), torch.tensor(True)],
        "dtypes": [torch.ones(3, dtype=dtype) for dtype in (torch.float32, torch.uint8, torch.int64, torch.complex128)],
        "sparse": torch.eye(3).to_sparse(),
        "dtype": torch.float16,
        "collections": [{3}, frozenset({(1, 2)}), deque([torch.ones(2), 1], maxlen=5), b"\0\xff", bytearray(b"a")],
        "others": [Phase.LATE, 1 + 2j, range(3), slice(1, None), torch.Size([2]), torch.device("cpu"), np.eye(2)],
    }


@pytest.mark.parametrize(
    "make", [lambda model: build(model, optimizer="SGD")[0], lambda model: optim.SGD(model.parameters())]
)
def test_every_kind_of_state_comes_back_as_it_was(tmp_path, make):
    models = [box(w=(3,), idle=(1,)).bfloat16() for _ in range(2)]
    old, new = map(make, models)
    old.state[models[0].w], old.state["global"] = odd_state(), 7
    save_state(tmp_path, old)
    load_state(tmp_path, new)
    state = new.state[models[1].w]
    assert same(state, odd_state()) and state["shared"][0] is state["shared"][1] and new.state["global"] == 7


def test_what_would_need_pickle_is_refused_before_anything_is_written(tmp_path):
    model, optimizer, _ = trained()
    optimizer.state[model.embed.weight]["odd"] = [object()]
    with pytest.raises(TypeError, match="optimizer/state/0/odd/0 is a object.*state_dict"):
        save_state(tmp_path / "run", optimizer)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("ours", [True, False])
def test_channels_last_with_a_torch_scheduler_resumes_exactly(tmp_path, ours):
    def start():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = build(model)[0] if ours else optim.Adam(model.parameters(), lr=0.1, fused=True)
        return model, optimizer, optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])

    def run(model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(48.0).view(1, 3, 4, 4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model

    old, new = start(), start()
    new[0].load_state_dict(run(*old).state_dict())
    save_state(tmp_path, *old[1:])
    with pytest.raises(ValueError, match="MultiStepLR, not of a StepLR"):
        load_state(tmp_path, new[1], optim.lr_scheduler.StepLR(start()[1], 1))
    load_state(tmp_path, *new[1:])
    assert_same_weights(run(*new), run(*old))


def rewrite(path, change):
    index = json.loads(path.read_text())
    change(index)
    path.write_text(json.dumps(index))


def flip(path, at, bit=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bit
    path.write_bytes(data)


DAMAGE = {
    "truncated index": ("*.json", lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated or corrupt"),
    "edited index": ("*.json", lambda path: path.write_text(path.read_text().replace("0.999", "0.998")), "checksum"),
    "foreign index": ("*.json", lambda path: path.write_text("[1]"), "not written by save_state"),
    "deep index": ("*.json", lambda path: path.write_text("[" * 10**6), "truncated or corrupt"),
    "newer index": ("*.json", lambda path: rewrite(path, lambda index: index.update(version=3)), "newer paramgroups"),
    "missing tensors": ("*.safetensors", lambda path: path.unlink(), "is missing"),
    "truncated tensors": (
        "*.safetensors",
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        "truncated or corrupt",
    ),
    "flipped bit": ("*.safetensors", lambda path: flip(path, -9), "checksum"),
    "two flipped signs": ("*.safetensors", lambda path: [flip(path, at, 0x80) for at in (-1, -9)], "checksum"),
    "foreign tensors": ("*.safetensors", lambda path: save_file({"x": torch.ones(1)}, path), "checksum"),
}


@pytest.mark.parametrize(("glob", "damage", "text"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_named_and_the_optimizer_is_untouched(tmp_path, glob, damage, text):
    save_state(tmp_path, *trained()[1:])
    (path,) = tmp_path.glob(glob)
    damage(path)
    _, optimizer, scheduler = trained(1)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=f"{path.name}.*{text}"):
        load_state(tmp_path, optimizer, scheduler, missing_ok=True)
    assert same(optimizer.state_dict(), before) and scheduler.last_epoch == 1


def test_fuzzed_bytes_give_our_error_or_the_true_state(tmp_path):
    model = Net()
    model.large = nn.Parameter(torch.ones(3000))
    _, optimizer, scheduler = trained(model=model)
    set_grads(model, 0.5)
    optimizer.step()
    save_state(tmp_path, optimizer, scheduler)
    load_state(tmp_path, optimizer, scheduler)  # which orders the state's keys
    truth, rng, refused = copy.deepcopy(optimizer.state_dict()), random.Random(0), 0
    for path in sorted(tmp_path.iterdir()) * 400:
        data = path.read_bytes()
        at = rng.randrange(min(len(data), rng.choice([16, 600, 10**9])))
        path.write_bytes(data[:at] + rng.randbytes(rng.randint(0, 3)) + data[at + rng.choice([0, 1, 2, 3, 10**9]) :])
        try:
            load_state(tmp_path, optimizer, scheduler)
        except ValueError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        assert same(optimizer.state_dict(), truth)
        path.write_bytes(data)
    assert refused > 700


@pytest.mark.filterwarnings("ignore::paramgroups._errors.ParamGroupsWarning")
@pytest.mark.parametrize("parts", [False, True])
def test_fuzzed_structure_under_a_valid_checksum_gives_only_our_error(tmp_path, parts):
    def start():
        factory = OptimizerFactory(lr=0.1, schedule="linear", total_steps=9, groups=MUON)
        return (factory.per_group(Net()),) if parts else factory(Net())

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    def mutate(index):
        holder, key = rng.choice(list(places(index["content"])))
        holder[key] = rng.choice([None, -1, 10**30, "x", [], {}, [[1]], {"$tensor": 0}, {"$row": [0, 99]}, {"$x": 1}])
        index["crc32"] = zlib.crc32(json.dumps(index["content"], separators=(",", ":")).encode())

    stateful, rng, refused = start(), random.Random(0), 0
    for optimizer, _ in stateful[0].values() if parts else [stateful]:
        for group in optimizer.param_groups:
            set_grads(nn.ParameterList(group["params"]), 1)
        optimizer.step()
    save_state(tmp_path, *stateful)
    (path,) = tmp_path.glob("*.json")
    text = path.read_text()
    for _ in range(1500):
        rewrite(path, mutate)
        try:
            load_state(tmp_path, *stateful)
        except ValueError as error:
            assert str(tmp_path) in str(error)
            refused += 1
        path.write_text(text)
    assert refused > 300


@pytest.mark.filterwarnings("ignore:The checkpoint has no parameter names")
def test_lerobots_layout(tmp_path):
    model = Net()
    plain = optim.AdamW(model.parameters(), lr=0.1, fused=True)
    theirs = optim.lr_scheduler.LambdaLR(plain, lambda step: 1 - step / 16)
    resumed, state = copy.deepcopy(train(model, plain, theirs)), plain.state_dict()
    tensors = {f"state/{index}/{key}": value for index, entry in state["state"].items() for key, value in entry.items()}
    save_file(tensors, tmp_path / "optimizer_state.safetensors")
    (tmp_path / "optimizer_param_groups.json").write_text(json.dumps(state["param_groups"]))
    optimizer, scheduler = build(resumed, 16, optimizer="AdamW", schedule="linear")
    load_state(tmp_path, optimizer, scheduler)
    assert optimizer.state[resumed.head.bias]["step"] == 5
    (tmp_path / "scheduler_state.json").write_text(json.dumps(theirs.state_dict()))
    assert load_state(tmp_path, optimizer, scheduler).step == 5
    assert_same_weights(train(resumed, optimizer, scheduler), train(model, plain, theirs))

    (tmp_path / "several" / "default").mkdir(parents=True)
    for path in tmp_path.glob("optimizer_*"):
        shutil.copy(path, tmp_path / "several" / "default")
    parts = OptimizerFactory(lr=0.1, optimizer="AdamW").per_group(resumed)
    load_state(tmp_path / "several", parts)
    assert parts["default"][0].state[resumed.head.bias]["step"] == 5

    (tmp_path / "optimizer_param_groups.json").write_text("{}")
    with pytest.raises(ValueError, match="optimizer_param_groups.json is not a list"):
        load_state(tmp_path, optimizer)


def version_1_run():
    """What tests/data/version_1 was saved from, after two steps with all gradients 1."""
    model = box(small=(2,), large=(1100,), table=(2, 2))
    groups = {"sgd": {"match": "table", "optimizer": {"type": "SGD", "momentum": 0.5}, "lr": 1}}
    return (model, *build(model, 8, schedule="linear", max_grad_norm=100, groups=groups))


def test_format_version_1_opens():
    """These files are never written again: every later release must open them."""
    model, optimizer, scheduler = version_1_run()
    report = load_state(DATA / "version_1" / "moments", optimizer, scheduler, strict=True)
    assert (report.step, report.changed) == (2, [])
    assert learning_rates(optimizer) == pytest.approx({"default": 0.075, "sgd": 0.75})
    for parameter in (model.small, model.large):
        expected = {
            "step": torch.tensor(2.0),
            "exp_avg": torch.full_like(parameter, 0.19),
            "exp_avg_sq": torch.full_like(parameter, 0.001999),
        }
        torch.testing.assert_close(optimizer.state[parameter], expected)
    assert optimizer.state[model.table]["momentum_buffer"].tolist() == [[1.5, 1.5], [1.5, 1.5]]


def test_saves_of_one_step_at_the_same_time_always_leave_it_whole(tmp_path):
    def save_and_load(value):
        optimizer, _ = build(model := box(w=(2000,)))
        set_grads(model, value)
        optimizer.step()
        for _ in range(100):
            save_state(tmp_path, optimizer)
            load_state(tmp_path, build(box(w=(2000,)))[0])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, (1, 1, 2)))
    assert len(list(tmp_path.iterdir())) == 2


def test_tensor_files_that_no_index_names_are_cleared_unless_they_may_be_wanted(tmp_path):
    for step in (1, 2, 3):
        save_state(tmp_path, trained()[1], step=step)
    (tmp_path / "step_00000002.json").rename(tmp_path / "step_00000007.json")
    strays = {
        name: tmp_path / f"step_0000000{step}.deadbeef.safetensors"
        for name, step in (("overtaken", 1), ("old", 5), ("being copied", 6))
    }
    for path in strays.values():
        path.touch()
    for path in (strays["old"], *tmp_path.glob("step_00000002.*")):
        os.utime(path, (0, 0))
    save_state(tmp_path, trained()[1], step=4)
    assert [name for name, path in strays.items() if path.exists()] == ["being copied"]
    assert load_state(tmp_path, trained()[1]).step == 7


@pytest.mark.parametrize("code", [errno.EPERM, errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_without_modes_or_the_flush_of_a_directory(tmp_path, code):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, "refused")
        real(descriptor)

    refuse = {"side_effect": OSError(code, "refused")}
    with mock.patch("os.fsync", fsync), mock.patch("os.chmod", **refuse):
        save_state(tmp_path, *trained()[1:])
    assert load_state(tmp_path, *trained(0)[1:]).step == 3 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "name",
    [
        "optimizer_0/__0_0.distcp",
        ".metadata",
        "training_step.json",
        "optimizer.pt",
        "step_00000001.deadbeef.safetensors",
    ],
)
def test_a_folder_with_state_that_we_cannot_read_is_no_first_run(tmp_path, name):
    for harmless in ("model.safetensors", "optimizer.yaml", "train.log"):
        (tmp_path / harmless).touch()
    assert load_state(tmp_path, trained(0)[1], missing_ok=True).step is None
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"cannot read, such as {name}"):
        load_state(tmp_path, trained(0)[1], missing_ok=True)


class Marks:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["ours", "combined", "by hand"])
def test_bytes_that_heavyball_would_unpickle_are_not_given_to_it(tmp_path, kind):
    import heavyball

    def make():
        if kind == "by hand":
            return heavyball.AdamW(Net().parameters())
        return build(Net(), optimizer=heavyball.AdamW, groups=MUON if kind == "combined" else {})[0]

    with mock.patch("pickle.dumps", return_value=pickle.dumps(Marks(tmp_path / "ran"))) as dumps:
        save_state(tmp_path, make())
    load_state(tmp_path, make())
    assert dumps.called and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("named", [["this", "s"], ["os", "mkdir"], ["pathlib", "Path"]])
@pytest.mark.parametrize("tag", ["$enum", "$subclass"])
def test_a_file_cannot_have_a_module_imported_or_a_function_called(tmp_path, named, tag):
    def plant(index):
        index["content"]["state"]["odd"] = {tag: [*named, str(tmp_path / "ran")]}
        index["crc32"] = zlib.crc32(json.dumps(index["content"], separators=(",", ":")).encode())

    save_state(tmp_path, trained()[1])
    rewrite(next(tmp_path.glob("*.json")), plant)
    with pytest.raises(ValueError, match=f"holds a {named[0]}.{named[1]}, but no such"):
        load_state(tmp_path, trained()[1])
    assert "this" not in sys.modules and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("url", ["madeup://bucket/run", Path("madeup://bucket/run")])
def test_a_url_is_refused_by_name(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    optimizer, _ = build(Net())
    with pytest.raises(ValueError, match="madeup:/+bucket/run is a URL"):
        save_state(url, optimizer)
    with pytest.raises(ValueError, match="is a URL"):
        load_state(url, optimizer, missing_ok=True)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    optimizer, _ = build(Net())
    save_state("~/run", optimizer, step=3)
    assert load_state(tmp_path / "home" / "run", optimizer).step == load_state("~/run", optimizer).step == 3


def test_a_models_file_is_not_taken_for_another_tools_state(tmp_path):
    (tmp_path / "model_optimized.pt").touch()
    assert load_state(tmp_path, *build(Net()), missing_ok=True).step is None


def test_the_work_of_clearing_up_grows_no_faster_than_the_saves(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(names := listdir(path)) or names)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    optimizer, _ = OptimizerFactory(lr=0.1)(torch.nn.Linear(2, 2))
    for step in range(600):
        save_state(tmp_path, optimizer, step=step)
        if step == 500:
            (tmp_path / ".saving-killed").mkdir()
            os.utime(tmp_path / ".saving-killed", (0, 0))
    save_state(tmp_path, optimizer, step=3)
    assert len(listed) < 600 * 200 and len(listdir(tmp_path)) == 2 * 600
