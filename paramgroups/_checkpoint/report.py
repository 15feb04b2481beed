"""`LoadReport`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from .._errors import some, warn


@dataclass(frozen=True)
class LoadReport:
    """How the state that was loaded, or carried over by `refresh`, differed from the optimizer that took it.

    Args:
        new: the tensors that start afresh. There was no state for them, or it was another optimizer class's.
        dropped: the tensors whose state was not taken.
        changed: one line for each value that differs from the stored one, such as `head: lr 0.1 -> 0.01`.
        step: from `load_state`, the step that was loaded, or None if there was none.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> factory, model = OptimizerFactory(lr=0.1), torch.nn.Linear(2, 2)
    >>> optimizer, scheduler = factory(model)
    >>> model.bias = None
    >>> factory.refresh(model, optimizer, scheduler)
    LoadReport(new=[], dropped=['bias'], changed=[], step=None)
    """

    new: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    step: int | None = None


LoadReport.__module__ = "paramgroups"


def merged(reports: Iterable[LoadReport], dropped: list[str]) -> LoadReport:
    reports = list(reports)
    return LoadReport(
        new=[name for report in reports for name in report.new],
        dropped=dropped,
        changed=[line for report in reports for line in report.changed],
    )


def differing_tensors(report: LoadReport) -> list[str]:
    lines = []
    if report.new:
        lines.append(f"new, starting afresh: {some(report.new, 20)}")
    if report.dropped:
        lines.append(f"dropped, as the optimizer does not hold them: {some(report.dropped, 20)}")
    return lines


def warn_of(report: LoadReport, callers: int = 1) -> None:
    lines = differing_tensors(report)
    if report.changed:
        lines.append(f"changed, and taken from the config: {some(report.changed, 12)}")
    if lines:
        warn("The checkpoint differs from this optimizer.\n  " + "\n  ".join(lines), callers)
