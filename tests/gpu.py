"""The device on which the CUDA tests run: a real GPU where there is one, and else the stand-in."""

import contextlib
import gc
import warnings

import cuda_stand_in
import pytest
import torch

IS_REAL = torch.cuda.is_available()
needs_a_device = pytest.mark.skipif(
    torch.backends.cuda.is_built() and not IS_REAL, reason="needs a GPU, since the stand-in is for CPU builds of torch"
)


def start():
    if not IS_REAL:
        cuda_stand_in.install_cuda()
        torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def waits_of(work):
    """Run `work`, and return how often the host waited for the device."""
    if not IS_REAL:
        before = cuda_stand_in.gpu.ops["wait"]
        work()
        return cuda_stand_in.gpu.ops["wait"] - before
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


def captured(work):
    """Run `work` once, and return the function that replays it as a CUDA graph."""
    if not IS_REAL:
        with cuda_stand_in.capture() as replay:
            work()
        return replay
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    graph.replay()
    return graph.replay


def allocated():
    return torch.cuda.memory_allocated() if IS_REAL else cuda_stand_in.allocated()


def peak_of(work):
    """Run `work`, and return the most bytes that were allocated."""
    if IS_REAL:
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()
    cuda_stand_in.gpu.peak = 0
    work()
    peak, cuda_stand_in.gpu.peak = cuda_stand_in.gpu.peak, None
    return peak


@contextlib.contextmanager
def without_collector():
    """No allocator of a device runs Python's cycle collector before it gives up."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
