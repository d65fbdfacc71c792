"""The Hadamard transform of a row that neighbouring lanes hold, each some neighbouring values."""

import tilelang.language as T

from sparse_attn.tilelang_kernels.primitives.ptx import once


@T.macro
def hadamard(values: T.Buffer, run: int) -> None:
    """Transform each ``run`` values, a power of two, without normalising. Whole warps must call this."""
    held = int(values.shape[0])
    for bit in tuple(1 << step for step in range(min(run, held).bit_length() - 1)):
        for i in tuple(i for i in range(held) if not i & bit):
            low, high = once(values[i]), once(values[i + bit])
            values[i], values[i + bit] = low + high, low - high
    for bit in tuple(1 << step for step in range((run // held).bit_length() - 1)):
        sign = once(T.Select(T.get_thread_binding() & bit == 0, T.float32(1), T.float32(-1)))
        for i in T.unroll(held):
            values[i] = T.shfl_xor(values[i], bit) + sign * values[i]
