"""What the launchers share: declaring a kernel, and the facts of a GPU. Nothing here waits for one."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from sparse_attn import layout
from sparse_attn.layout import FP8, FP8_FNUZ

SCRATCH_BYTES = 576 << 20
MOST_WORKERS = 16  # that compile side by side
MIN_DOT = 16  # the least size of a GEMM's axis

Unaligned = tl.pointer_type  # annotates a tensor that callers slice anywhere, such as ``ends``


class Gpu(NamedTuple):
    target: GPUTarget
    shared_bytes: int  # for one thread block
    sms: int

    @property
    def fp8(self) -> torch.dtype | None:
        """The format of FP8 that it multiplies."""
        if self.target.backend == "cuda":
            return FP8 if self.target.arch >= 89 else None
        return {"gfx942": FP8_FNUZ, "gfx950": FP8}.get(self.target.arch)

    @property
    def is_hopper(self) -> bool:
        return self.target.arch == 90

    def stages(self, wanted: int) -> int:
        """Return the depth of a loop's pipeline. AMD's GPUs have too little shared memory for one."""
        return wanted if self.target.backend == "cuda" else 1


GPUS = {
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), 163 << 10, 108),
    "sm_86": Gpu(GPUTarget("cuda", 86, 32), 99 << 10, 72),
    "sm_89": Gpu(GPUTarget("cuda", 89, 32), 99 << 10, 142),
    "sm_90a": Gpu(GPUTarget("cuda", 90, 32), 227 << 10, 132),
    "sm_100a": Gpu(GPUTarget("cuda", 100, 32), 227 << 10, 148),
    "sm_120a": Gpu(GPUTarget("cuda", 120, 32), 99 << 10, 170),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), 64 << 10, 304),
}

# Stands for the GPU where tensors are on none: in the interpreter, and while compiling ahead of time.
absent_gpu = GPUS["sm_90a"]
_compiled: ContextVar[list[Any] | None] = ContextVar("compiled", default=None)  # where launches only compile


def gpu_of(tensor: Tensor) -> Gpu:
    return present_gpu(tensor.device.index) if tensor.is_cuda else absent_gpu


@functools.cache
def present_gpu(index: int) -> Gpu:
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(index)
    with torch.cuda.device(index):
        return Gpu(driver.get_current_target(), facts["max_shared_mem"], facts["multiprocessor_count"])


class Kernel:
    """A decorator like ``triton.jit``, which by itself compiles anew for a length of 1 or a multiple of 16.

    Parameters annotated as ``tl.int32`` or ``Unaligned`` never cause a compile. Strides are ``tl.int64``, and
    do: wide loads depend on their divisibility.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        free = [one.name for one in parameters if one.annotation is tl.int32 or one.annotation is Unaligned]
        self.jitted = triton.jit(function, do_not_specialize=free)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        if (compiled := _compiled.get()) is None:
            return self.jitted[grid]
        return lambda *args, **options: compiled.append(
            self.jitted.run(*args, grid=grid, warmup=True, **options)
        )


@contextlib.contextmanager
def compiling_for(gpu: Gpu) -> Iterator[list[Any]]:
    """Make each launch on meta tensors compile its kernel for ``gpu``, into Triton's cache on disk.

    At the end, the yielded list holds each compiled kernel once.
    """
    driver = SimpleNamespace(
        get_current_target=lambda: gpu.target, get_current_device=lambda: gpu, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    layout.assumed_fp8 = gpu.fp8 or FP8
    try:
        with ThreadPoolExecutor(_workers()) as pool, _compiling(gpu, pool) as kernels:
            yield kernels
    finally:
        triton.runtime.driver.set_active(None)  # the default
        layout.assumed_fp8 = None


@contextlib.contextmanager
def loading_on(device: torch.device) -> Iterator[list[Any]]:
    """Like ``compiling_for`` a GPU that is present. The kernels end up on it, ready to launch."""
    with torch.cuda.device(device):
        index = torch.cuda.current_device()
        with ThreadPoolExecutor(_workers(), initializer=torch.cuda.set_device, initargs=(index,)) as pool:
            with _compiling(present_gpu(index), pool) as kernels:
                yield kernels
            list(pool.map(lambda kernel: kernel[1, 1, 1], kernels))  # given a grid, it builds its launcher


@contextlib.contextmanager
def _compiling(gpu: Gpu, pool: ThreadPoolExecutor) -> Iterator[list[Any]]:
    global absent_gpu
    kernels: list[Any] = []
    before, absent_gpu, token = absent_gpu, gpu, _compiled.set(kernels)
    try:
        with triton.AsyncCompileMode(pool):
            yield kernels
        done = (one.result() if isinstance(one, triton.FutureKernel) else one for one in kernels)
        kernels[:] = {one.hash: one for one in done}.values()
    finally:
        absent_gpu = before
        _compiled.reset(token)


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """Return the power of two that holds ``size``, and ``least`` too: a tile's sizes must be such."""
    return max(least, 1 << (size - 1).bit_length())


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def strides_of(tensor: Tensor) -> list[int]:
    """Return its strides, with 0 for an axis of size 1: that stride may be anything, and cause a compile."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Keep a view over tokens and heads, such as a batched matmul's result, if its last axis is dense."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def split_count(programs: int, steps: int, resident: int, least_steps: int) -> int:
    """Return into how many parts to cut each of ``programs`` loops, for ``resident`` parts to run at once."""
    return max(1, min(resident // programs, steps // least_steps))


def row_chunks(rows: int, sequences: int, most: int) -> Iterator[tuple[slice, slice]]:
    """Yield up to ``most`` rows, and their sequences: several whole ones, or part of one."""
    each = rows // sequences
    together = max(1, most // each)
    for sequence in range(0, sequences, together):
        last = min(sequence + together, sequences) * each
        for first in range(sequence * each, last, most):
            yield slice(first, min(first + most, last)), slice(sequence, sequence + together)
