"""Kernel factories and their variants: how they are compiled, and how a compile is announced."""

import functools
import inspect
import logging
import re
from collections import namedtuple
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, ParamSpec

import tilelang
import tilelang.language as T
from tilelang import PassConfigKey
from tilelang.backend.target import determine_target
from tilelang.contrib.nvcc import have_pdl
from tilelang.jit import JITKernel

from sparse_attn.tilelang_kernels.runtime import backport

# Our kernels place their own barriers and bounds checks; without TileLang's barriers, buffers must not alias.
_HAND_SCHEDULED = {
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True,
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: True,
    PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
    PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING: True,
    PassConfigKey.TL_DISABLE_DATA_RACE_CHECK: True,
}
_NO_WGMMA = {PassConfigKey.TL_DISABLE_WGMMA: True}
# On Blackwell TileLang would load and store 32 bytes at once, which faults on tensors aligned to only 16.
_NARROW_VECTORS = {PassConfigKey.TL_DISABLE_VECTORIZE_256: True}
_TILELANG_NOTICE = re.compile(r"TileLang (begins|completes) to compile kernel `(\w+)`")
_NAMES: set[str] = set()
BUILDING_THREADS = "sparse_attn-build"  # how their names begin. A progress line speaks for them

logger = logging.getLogger("sparse_attn")

if tilelang.__version__.startswith("0.1.12"):
    backport.install(_NAMES)
else:
    _HAND_SCHEDULED[PassConfigKey.TL_DISABLE_BUFFER_INIT_CHECK] = True


_Constants = ParamSpec("_Constants")


class Factory(Generic[_Constants]):
    """A function from compile-time constants to a kernel's program. Calling it names a ``Variant``."""

    def __init__(
        self, trace: Callable[_Constants, T.PrimFunc], pass_configs: dict[PassConfigKey, bool]
    ) -> None:
        functools.update_wrapper(self, trace)
        self.name = trace.__name__.removesuffix("_kernel")
        self.trace = trace
        self.jit = tilelang.jit(pass_configs=pass_configs | _NARROW_VECTORS)(trace)
        fields = list(inspect.signature(trace).parameters)
        self._record = namedtuple(self.name, fields, defaults=trace.__defaults__)  # type: ignore[misc]
        _NAMES.add(self.name)

    def __call__(self, *args: _Constants.args, **kwargs: _Constants.kwargs) -> "Variant":
        return Variant(self, self._record(*args, **kwargs))


class Variant(NamedTuple):
    """A kernel with its constants, a named tuple. Calling it launches it, and the first call compiles it."""

    factory: Factory[...]
    constants: Any

    def __call__(self, *arguments: object) -> None:
        self.compile()(*arguments)

    def __repr__(self) -> str:
        return repr(self.constants)

    @property
    def name(self) -> str:
        return self.factory.name

    def trace(self) -> None:
        """Do the part of ``compile`` that runs in Python, and which threads would only slow down."""
        self.factory.jit.get_tir(*self.constants)

    def compile(self) -> JITKernel:
        """Return the kernel: from this process's memory, else from TileLang's cache, else from nvcc."""
        return self.factory.jit(*self.constants)


def hopper_jit(trace: Callable[_Constants, T.PrimFunc]) -> Factory[_Constants]:
    """Decorate a kernel that may use WGMMA."""
    return Factory(trace, _HAND_SCHEDULED)


def portable_jit(trace: Callable[_Constants, T.PrimFunc]) -> Factory[_Constants]:
    """Decorate a kernel for any GPU from Ampere on."""
    return Factory(trace, _HAND_SCHEDULED | _NO_WGMMA)


def read_header(module_file: str) -> str:
    """Return the text of the ``.cuh`` file beside a module, for a kernel's prelude.

    An ``#include`` would leave that text out of TileLang's cache key, and an edit would load the old binary.
    """
    return Path(module_file).with_suffix(".cuh").read_text(encoding="utf-8")


def allow_wgmma(allowed: bool) -> None:
    """Called in a kernel of ``hopper_jit``, which serves other GPUs too when it is not ``allowed``."""
    T.annotate_pass_configs({} if allowed else _NO_WGMMA)


def has_dependent_launch() -> bool:
    """Whether the GPU that kernels are compiled for can start one before the last has ended."""
    return have_pdl(determine_target(tilelang.env.get_default_target(), return_object=True))


def _announce(record: logging.LogRecord) -> bool:
    """Replace TileLang's two lines about one of our kernels, which go to standard output, by one warning."""
    notice = _TILELANG_NOTICE.match(record.getMessage())
    if notice is None or notice[2] not in _NAMES:
        return True
    if notice[1] == "begins" and not (record.threadName or "").startswith(BUILDING_THREADS):
        logger.warning(
            "sparse_attn: compiling the %s kernel, once; `sparse-attn precompile` does so ahead of time",
            notice[2],
        )
    return False


logging.getLogger("tilelang.jit.kernel").addFilter(_announce)
