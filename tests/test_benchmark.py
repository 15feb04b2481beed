"""The speed benchmark runs, here on tiny models. Nothing is asserted of its times."""

import functools

import pytest
import speed
import subjects
import timing

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("part", "rows"),
    {"step": 8, "bandwidth": 3, "combined": 1, "checks": 10, "scheduler": 2, "plan": 6, "build": 2, "files": 4}.items(),
)
def test_a_part_prints_all_its_rows(part, rows, monkeypatch, capsys):
    def few_tensors(count, device, *block):
        return subjects.small_tensors(28, device, *block)

    for name in ("gpt2", "vit_large"):
        monkeypatch.setattr(speed, name, functools.partial(few_tensors, 0))
    monkeypatch.setattr(speed, "small_tensors", few_tensors)
    monkeypatch.setattr(speed, "_megabytes", few_tensors)
    monkeypatch.setattr(speed, "lora", lambda width, rank, device: subjects.lora(8, 2, device))
    monkeypatch.setattr(speed, "compare", lambda ours, theirs, _, *before: timing.compare(ours, theirs, 1, *before))
    speed.PARTS[part]("cpu")
    assert len(capsys.readouterr().out.splitlines()) == rows
