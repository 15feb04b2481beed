import re

import pytest
import torch
from helpers import ROOT, python, torchrun

pytestmark = pytest.mark.slow

TRAIN = ROOT / "examples" / "train.py"
SHORT = ("steps=20", "batch_size=8")


def losses(output):
    return [float(loss) for loss in re.findall(r"held-out loss \w+: ([\d.]+)", output)]


def test_it_learns_shows_an_override_and_resumes_exactly(tmp_path):
    args = (TRAIN, *SHORT, "optim=muon", "+optim.groups.head.lr=0.0123")
    output = python(*args, "checkpoint_dir=whole", cwd=tmp_path)
    assert re.search(r"head +2 +24,832 +AdamW +0.0123", output) and re.search(r"hidden +12 +[\d,]+ +Muon", output)
    assert losses(output)[1] < losses(output)[0] - 2 and "moves most" in output
    python(*args, "checkpoint_dir=split", "stop_after=7", cwd=tmp_path)
    assert "resumed at step 7" in python(*args, "checkpoint_dir=split", cwd=tmp_path)
    torch.testing.assert_close(
        *(torch.load(tmp_path / run / "model_20.pt") for run in ("whole", "split")), rtol=0, atol=0
    )


def test_under_torchrun_it_equals_one_process(tmp_path):
    assert losses(torchrun(TRAIN, *SHORT, cwd=tmp_path)) == pytest.approx(
        losses(python(TRAIN, *SHORT, cwd=tmp_path)), abs=2e-3
    )


def test_one_override_fine_tunes_distilgpt2(tmp_path):
    output = python(TRAIN, "experiment=distilgpt2", "steps=6", "batch_size=2", "context=32", cwd=tmp_path)
    assert re.search(r"layer6 +transformer.h.5 +0.8\n", output) and losses(output)[1] < losses(output)[0] < 6


@pytest.mark.parametrize("name", ["lightning", "fabric", "accelerate", "transformers"])
def test_the_trainer_examples(tmp_path, name):
    output = python(ROOT / "examples" / f"with_{name}.py", "steps=40", "batch_size=8", cwd=tmp_path)
    assert float(re.search(r"last loss: ([\d.]+)", output)[1]) < 4  # it starts near log(256) = 5.5


def test_activations_stay_level_with_mup_and_grow_without(tmp_path):
    rows = [line.split() for line in python(ROOT / "examples" / "mup.py", cwd=tmp_path).splitlines()[1:]]
    _, with_mup, without = ([float(cell) for cell in column] for column in zip(*rows))
    assert len(rows) == 3 and max(with_mup) < 1.2 * min(with_mup)
    assert without[0] == with_mup[0] and without[1] > 2 * without[0] and without[2] > 5 * without[0]
