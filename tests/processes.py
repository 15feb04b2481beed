"""Runs checks that need processes of their own, so that each is a test result of its own.

A test file makes a `Checks` for each way of starting processes, and ends with `main(...)` under `__main__`. One launch
runs all checks of a set. After a failure the processes may wait for each other, so the rest gets a new launch.
"""

import functools
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

from paramgroups._errors import ParamGroupsWarning

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
_ON_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def launcher(processes):
    return ("-m", "torch.distributed.run", *_ON_LOOPBACK, f"--nproc-per-node={processes}")


def start_nothing():
    """For a trainer that starts its own process group."""


def start_gloo():
    dist.init_process_group("gloo")


def allow_deepspeed_on_the_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile
    # It allows fp16 only on CPUs that have instructions for it, although torch computes in it on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def start_deepspeed():
    allow_deepspeed_on_the_cpu()
    import deepspeed

    deepspeed.init_distributed("gloo")


class Checks:
    """Each check is called with a folder that all its processes share. With 0 `processes` there is no launcher.

    `after` is a set with one check, which runs first and leaves its files in `earlier(folder)`.
    """

    def __init__(self, name, script, start=start_gloo, processes=2, after=None):
        self.name, self.script, self.start, self.processes, self.after = name, script, start, processes, after
        self.functions = {}

    def __call__(self, function):
        self.functions[function.__name__] = function
        return function

    def each(self, *variants):
        """Register the function once for each variant, which is an argument or a tuple of them."""

        def register(function):
            for variant in variants:
                arguments = variant if isinstance(variant, tuple) else (variant,)
                name = "-".join(map(str, (function.__name__, *arguments)))
                self.functions[name] = functools.partial(function, *arguments)
            return function

        return register

    def as_test(self):
        @pytest.mark.xdist_group(f"{Path(self.script).stem}-{self.name}")
        @pytest.mark.parametrize("name", self.functions)
        def test(name, request):
            selected = [item.callspec.params["name"] for item in request.session.items if _runs(item, test)]
            if fault := self._faults(tuple(selected))[name]:
                pytest.fail(fault, pytrace=False)

        return test

    @functools.cache  # noqa: B019, since a set lives as long as its module
    def _faults(self, names):
        faults = {}
        while pending := [name for name in names if name not in faults]:
            with tempfile.TemporaryDirectory() as folder:
                faults.update(self._launch(pending, Path(folder)))
        return faults

    def _launch(self, names, folder):
        """Return what went wrong in each check that ran, or None. The first that fails is the last that runs."""
        if self.after:
            (folder / "earlier").mkdir()
            (fault,) = self.after._launch(list(self.after.functions), folder / "earlier").values()
            if fault:
                return dict.fromkeys(names, fault)
        command = [sys.executable, *(launcher(self.processes) if self.processes else ()), self.script]
        try:
            done = subprocess.run([*command, self.name, folder, *names], cwd=folder, capture_output=True, timeout=900)
            output = done.stderr.decode()[-6000:]
        except subprocess.TimeoutExpired:
            output = "It did not end."
        faults = {}
        for index, name in enumerate(names):
            if len(list(folder.glob(f"{index}.passed.*"))) < max(self.processes, 1):
                faults[name] = "\n".join(path.read_text() for path in folder.glob(f"{index}.failed.*")) or output
                break
            faults[name] = None
        return faults

    def run_here(self, folder, names):
        self.start()
        for index, name in enumerate(names):
            (own := folder / str(index)).mkdir(exist_ok=True)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error", ParamGroupsWarning)
                    self.functions[name](own)
            except BaseException:  # pytest's own failures are no Exception
                (folder / f"{index}.failed.{RANK}").write_text(traceback.format_exc())
                os._exit(1)
            (folder / f"{index}.passed.{RANK}").touch()
            if dist.is_initialized():
                dist.barrier()
        os._exit(0)  # some engines take seconds to shut down


def earlier(folder):
    return folder.parent / "earlier" / "0"


def _runs(item, test):
    return getattr(item, "function", None) is test


def main(*all_checks):
    name, folder, *names = sys.argv[1:]
    next(checks for checks in all_checks if checks.name == name).run_here(Path(folder), names)
