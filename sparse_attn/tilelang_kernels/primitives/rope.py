"""What the preprocessing kernels share: RoPE, and rounding where PyTorch code would."""

import tilelang.language as T

from sparse_attn.layout import ROPE_DIM
from sparse_attn.tilelang_kernels.primitives.ptx import once


def tables(tokens: T.PrimExpr) -> tuple[T.Buffer, T.Buffer]:
    """The annotations of each token's cosines and sines."""
    cos, sin = (
        T.StridedTensor((tokens, ROPE_DIM // 2), (stride, 1), T.float32)
        for stride in T.dynamic("cos_stride, sin_stride")
    )
    return cos, sin


def turn(
    own: T.PrimExpr, partner: T.PrimExpr, cos: T.PrimExpr, sin: T.PrimExpr, place: T.PrimExpr
) -> T.PrimExpr:
    """Rotate the channel that is first (``place`` 0) or second in its pair."""
    return own * cos + partner * T.Select(place == 0, -sin, sin)


def rounded(value: T.PrimExpr, dtype: T.dtype) -> T.PrimExpr:
    return T.cast(once(T.cast(value, dtype)), T.float32)
