"""Kills real saves at many points, and prints what could be loaded afterwards: `saver.py DIRECTORY`."""

import itertools
import json
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
from helpers import box, build

from paramgroups import load_state, save_state


def filled(value):
    model = box(big=(500_000,), small=(2,))
    optimizer, _ = build(model)
    for parameter in model.parameters():
        moments = {key: torch.full_like(parameter, value) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(float(value)), **moments}
    return optimizer


def survivors(directory):
    """For step 1 and for the latest step: the one value that all its tensors hold. Then the leftovers."""
    found = []
    for step in (1, None):
        load_state(directory, optimizer := filled(0), step=step)
        (value,) = torch.cat([t.flatten() for entry in optimizer.state.values() for t in entry.values()]).unique()
        found.append(int(value))
    for path in directory.rglob("*"):
        os.utime(path, (0, 0))  # an hour later
    save_state(directory, optimizer, step=9)
    return [*found, len(list(directory.rglob("*tensors"))) - len(list(directory.glob("*.json")))]


def die_at_line(count):
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_name not in ("write_step", "_flush"):
            return None
        if event == "line" and next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def fill_the_disk(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def attempt(directory, step, sabotage, kill_after=None):
    """Saves 3 over steps that hold 1 and 2. Gives how the saving process ended, and the survivors."""
    shutil.rmtree(directory, ignore_errors=True)
    for old in (1, 2):
        save_state(directory, filled(old), step=old)
    optimizer = filled(3)
    if not (child := os.fork()):
        status = 1
        try:
            sabotage()
            save_state(directory, optimizer, step=step)
            status = 0
        except OSError:
            status = 28
        finally:
            os._exit(status)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), *survivors(directory)]


if __name__ == "__main__":
    directory, outcomes = Path(sys.argv[1]), {"line": [], "time": [], "disk": []}
    for step in (2, 3):  # replacing a step, and adding one
        for count in range(500):
            outcomes["line"].append(attempt(directory, step, lambda count=count: die_at_line(count)))
            if outcomes["line"][-1][0] == 0:
                break
        outcomes["time"] += [attempt(directory, step, lambda: None, tick / 1000) for tick in range(20)]
        outcomes["disk"] += [attempt(directory, step, lambda size=size: fill_the_disk(size)) for size in (10, 10**6)]
    print(json.dumps(outcomes))
