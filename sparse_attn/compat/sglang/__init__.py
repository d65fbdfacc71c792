"""SGLang's functions for DeepSeek's attention, which it keeps in several modules and in ``sgl_kernel``."""

from sparse_attn.compat.sglang._dense import (
    decode_attention_fwd,
    decode_attention_fwd_grouped_rope,
    extend_attention_fwd,
)
from sparse_attn.compat.sglang._sparse import (
    act_quant,
    dequantize_k_cache,
    fp8_index,
    quantize_k_cache,
    tilelang_sparse_fwd,
)
from sparse_attn.compat.sglang._topk import (
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
)

__all__ = [
    "act_quant",
    "decode_attention_fwd",
    "decode_attention_fwd_grouped_rope",
    "dequantize_k_cache",
    "extend_attention_fwd",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "fp8_index",
    "quantize_k_cache",
    "tilelang_sparse_fwd",
]
