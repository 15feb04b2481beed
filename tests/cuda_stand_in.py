"""A stand-in for CUDA on a CPU build of torch: real numbers, the device's rules, and counts of waits and of memory.

A tensor on "cuda:N" is a plain torch.Tensor with CUDA's dispatch key, in the host's memory. Each kernel checks what the
real one checks, and then runs the CPU's kernel on that memory. It needs g++.
"""

import collections
import contextlib
import ctypes
import functools
import subprocess
import tempfile
import types
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_map

CPU, KEPT, PINNED = torch.device("cpu"), [], []
NATIVE = """#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
static c10::impl::FakeGuardImpl<c10::DeviceType::CUDA> guard;
static c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, &guard);
struct Hooks : at::CUDAHooksInterface {  // autograd asks whether the build has CUDA
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {} };
static auto* hooks = new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;"""
# ops["wait"] counts waits for the device. `peak` is None unless somebody asks for it.
gpu = types.SimpleNamespace(ops=collections.Counter(), graph=None, live={}, peak=None)
pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabel(tensor, device):
    """The same memory under another device."""
    capsule = torch._C._to_dlpack(tensor)
    where = (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)
    where[:] = (2, device.index or 0) if device.type == "cuda" else (1, 0)
    return torch._C._from_dlpack(capsule)


def allocated():
    gpu.live = {key: size for key, size in gpu.live.items() if not key.expired()}
    return sum(gpu.live.values())


def check_as_cuda_does(name, args, kwargs, tensors):
    is_fused, lr = name.startswith("_fused_"), kwargs.get("lr")
    devices = {t.device for t in tensors if t.is_cuda or t.ndim or (is_fused and t is not lr)}
    if len(devices) > 1 and name not in ("copy_", "index"):
        raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}")
    if is_fused:
        if isinstance(lr, torch.Tensor) and lr.is_cuda and lr.dtype != torch.float32:
            raise RuntimeError(f"{name} takes a float32 rate")
        columns = [column for column in args[: 5 if "adam" in name else 3] if column]
        for row in zip(*columns):
            layouts = {(t.shape, tuple(s for n, s in zip(t.shape, t.stride()) if n != 1)) for t in row}
            if len(layouts) > 1 or [t.dtype for t in row] != [column[0].dtype for column in columns]:
                raise RuntimeError(f"{name} got tensors of different dtypes or layouts")
    is_queued = name == "copy_" and args[2:] == (True,) and any(args[0] is pinned for pinned in PINNED)
    waits = name == "_local_scalar_dense" or (name == "copy_" and args[0].is_cpu and not is_queued)
    if waits and gpu.graph is not None:
        raise RuntimeError("a wait for the device during a capture")
    gpu.ops["wait" if waits else name] += 1


def kernel(op, *args, **kwargs):
    name, given = op.overloadpacket.__name__, {}
    tensors = [t for t in tree_flatten((args, kwargs))[0] if isinstance(t, torch.Tensor)]
    check_as_cuda_does(name, args, kwargs, tensors)
    device = kwargs.get("device") or next(t.device for t in tensors if t.is_cuda)

    def down(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            host = relabel(value, CPU) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device=CPU)
            given[id(host)] = host, value
            return host
        if isinstance(value, torch.Tensor) and gpu.graph is not None:
            return value.clone()  # a graph keeps the host's values as they were
        return CPU if isinstance(value, torch.device) else value

    def up(value):
        if not isinstance(value, torch.Tensor) or any(value is t for t in tensors):
            return value
        if id(value) in given:
            return given[id(value)][1]
        if not any(result.alias_info for result in op._schema.returns) and name != "_unsafe_view":
            gpu.live[StorageWeakRef(value.untyped_storage())] = value.untyped_storage().nbytes()
            gpu.peak = None if gpu.peak is None else max(gpu.peak, allocated())
        return relabel(value, device)

    def run():
        if name.startswith("_fused_adam") and a[0][0].dtype != a[2][0].dtype:  # CUDA alone takes bf16 moments
            wide = [[t.float() for t in column] for column in a[2:5]]
            op(*a[:2], *wide, *a[5:], **k)
            for narrow, moment in zip(tree_flatten(a[2:5])[0], tree_flatten(wide)[0]):
                narrow.copy_(moment)
            return None
        has_number = any(
            str(s.type) == "Tensor" and isinstance(v, (int, float)) for s, v in zip(op._schema.arguments, a)
        )
        return (op.overloadpacket if has_number else op)(*a, **k)

    with torch.no_grad(), torch._C.DisableTorchFunction():
        a, k = tree_map(down, (args, kwargs))
        result = run()
    for host, value in given.values():
        if host.shape != value.shape:  # an `out` that was resized
            value.data = relabel(host, value.device)
    if gpu.graph is not None:
        gpu.graph.append((run, result))
    return tree_map(up, result)


@contextlib.contextmanager
def capture():
    """As `torch.cuda.graph`, and gives the function that replays. Unlike a real capture, it also runs once."""
    gpu.graph = graph = []

    @torch.no_grad()
    def replay():
        for run, first in graph:
            for old, new in zip(tree_flatten(first)[0], tree_flatten(run())[0]):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    try:
        yield replay
    finally:
        gpu.graph = None


def install_cuda():
    """For good, so call it in a process of its own."""
    root = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", "-xc++", "-", "-o", f"{folder}/native.so", *flags], input=NATIVE.encode(), check=True)
        KEPT.extend([ctypes.CDLL(f"{folder}/native.so"), kernels := torch.library.Library("aten", "IMPL")])
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        lacks = has(full, "CPU") and not has(full, "CUDA") and not has(full, "CompositeImplicitAutograd")
        if full.startswith("aten::") and (lacks or full == "aten::copy_"):
            packet, _, overload = full[6:].partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernels.impl(full[6:], functools.partial(kernel, op), "CUDA")
    stream = types.SimpleNamespace(is_capturing=lambda: gpu.graph is not None)
    torch.cuda._lazy_init, torch.cuda.is_available = lambda: None, lambda: True
    torch.cuda._is_in_bad_fork = lambda: True  # so that nothing seeds it
    torch.cuda.is_current_stream_capturing = stream.is_capturing
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_stream = lambda device=None: stream
    deep_copy = torch.Tensor.__deepcopy__  # it would allocate a bare storage
    torch.Tensor.__deepcopy__ = lambda t, memo: (
        memo.setdefault(id(t), t.detach().clone()) if t.is_cuda else deep_copy(t, memo)
    )
    torch.Tensor.pin_memory = lambda tensor: PINNED.append(tensor.clone()) or PINNED[-1]
    torch.autograd.set_multithreading_enabled(False)
