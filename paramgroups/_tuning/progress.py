"""What the user sees and can do while the search runs: a progress bar, and Ctrl-C."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._report.text import figure, printable
from .result import Trial
from .trial import Runner


@contextlib.contextmanager
def showing_progress(runner: Runner, is_wanted: bool) -> Iterator[Callable[[Trial], None]]:
    """Show a bar on stderr, and yield a function that prints a finished trial. A log file gets those lines alone."""
    from rich import console, progress  # slow to import

    distributed = torch.distributed
    if not is_wanted or (distributed.is_available() and distributed.is_initialized() and distributed.get_rank()):
        yield lambda trial: None
        return
    columns = progress.TextColumn("tune"), progress.BarColumn(), progress.TaskProgressColumn()
    terminal = console.Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=terminal, transient=True, redirect_stdout=False
    )
    task = bar.add_task("", total=runner.calls_left)
    runner.on_call = lambda: bar.advance(task)

    def show(trial: Trial) -> None:
        rates = ", ".join(f"{printable(name)} {figure(rate)}" for name, rate in trial.rates.items())
        outcome = "diverged" if trial.diverged else f"score {figure(trial.score)}"
        minutes, seconds = divmod(round(bar.tasks[0].time_remaining or 0), 60)
        terminal.print(f"tune: {rates}: {outcome} (up to {minutes}:{seconds:02} left)")

    with bar:
        yield show


@contextlib.contextmanager
def stopping_between_steps(runner: Runner) -> Iterator[None]:
    """Put Ctrl-C off until the end of a backward pass, where all processes can stop. A second one acts at once."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(*_: Any) -> None:
        runner.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
