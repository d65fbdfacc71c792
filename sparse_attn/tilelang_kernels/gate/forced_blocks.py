"""What a block's rank is made of: its score, unless the block is one that a query always keeps."""

import tilelang.language as T
import torch

from sparse_attn.layout import FORCED_SPAN
from sparse_attn.tilelang_kernels.primitives.ptx import once

LIMIT = torch.finfo(torch.float16).max


def as_logit(score: T.PrimExpr) -> T.PrimExpr:
    """Infinities become the limits of float16, and NaN the lower."""
    return T.min(T.max(T.cast(score, T.float32), -LIMIT), LIMIT)


def with_forced(block: T.PrimExpr, own: T.PrimExpr, block_bits: T.PrimExpr, wanted: T.PrimExpr) -> T.PrimExpr:
    """The rank of ``block`` for a query in block ``own``: ``wanted``, at most 1, unless it is forced."""
    span_bits = T.max(FORCED_SPAN.bit_length() - 1 - block_bits, 0)
    span, own_span = once(block >> span_bits), once(own >> span_bits)
    nearness = T.cast(block - (span << span_bits), T.float32) * 0.125
    wanted = T.Select(span == 0, T.float32(3), T.Select(span == own_span - 1, 2 + nearness, wanted))
    return T.Select(block > own, -T.infinity(T.float32), T.Select(span == own_span, 4 + nearness, wanted))
