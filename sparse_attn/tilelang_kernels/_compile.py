"""How the kernels are compiled, and how a compile is announced."""

import logging
import re
from collections.abc import Callable

import tilelang
import tilelang.language as T
from tilelang import PassConfigKey
from tilelang.backend.target import determine_target
from tilelang.contrib.nvcc import have_pdl
from tilelang.jit import JITImpl

# Our kernels place their own barriers and bounds checks; without TileLang's barriers, buffers must not alias.
_HAND_SCHEDULED = {
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True,
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE: True,
    PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True,
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True,
    PassConfigKey.TL_DISABLE_LOOP_UNSWITCHING: True,
    PassConfigKey.TL_DISABLE_DATA_RACE_CHECK: True,
    PassConfigKey.TL_DISABLE_BUFFER_INIT_CHECK: True,
}
_NO_WGMMA = {PassConfigKey.TL_DISABLE_WGMMA: True}
# On Blackwell TileLang would load and store 32 bytes at once, which faults on tensors aligned to only 16.
_NARROW_VECTORS = {PassConfigKey.TL_DISABLE_VECTORIZE_256: True}
_TILELANG_NOTICE = re.compile(r"TileLang (begins|completes) to compile kernel `(\w+)`")
_NAMES: set[str] = set()

logger = logging.getLogger("sparse_attn")


def hopper_jit(factory: Callable[..., object]) -> JITImpl:
    return _jit(factory, _HAND_SCHEDULED)


def portable_jit(factory: Callable[..., object]) -> JITImpl:
    return _jit(factory, _HAND_SCHEDULED | _NO_WGMMA)


def allow_wgmma(allowed: bool) -> None:
    """Called in a kernel of ``hopper_jit``, which serves other cards too when it is not ``allowed``."""
    T.annotate_pass_configs({} if allowed else _NO_WGMMA)


def has_dependent_launch() -> bool:
    """Whether the card that kernels are compiled for can start one before the last has ended."""
    return have_pdl(determine_target(tilelang.env.get_default_target(), return_object=True))


def _jit(factory: Callable[..., object], pass_configs: dict[PassConfigKey, bool]) -> JITImpl:
    _NAMES.add(factory.__name__.removesuffix("_kernel"))
    return tilelang.jit(pass_configs=pass_configs | _NARROW_VECTORS)(factory)


def _announce(record: logging.LogRecord) -> bool:
    """Replace TileLang's two lines about one of our kernels, which go to standard output, by one warning."""
    notice = _TILELANG_NOTICE.match(record.getMessage())
    if notice is None or notice[2] not in _NAMES:
        return True
    if notice[1] == "begins":
        logger.warning(
            "sparse_attn: compiling the %s kernel, once; `sparse-attn precompile` does so ahead of time",
            notice[2],
        )
    return False


logging.getLogger("tilelang.jit.kernel").addFilter(_announce)
