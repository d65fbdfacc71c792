"""How the kernels are compiled."""

import tilelang
from tilelang import PassConfigKey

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

hopper_jit = tilelang.jit(pass_configs=_HAND_SCHEDULED)
portable_jit = tilelang.jit(pass_configs=_HAND_SCHEDULED | _NO_WGMMA)
