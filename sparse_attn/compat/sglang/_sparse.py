"""SGLang's TileLang functions, and its FP8 cache."""

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._latents import check_queries, one_head, one_list
from sparse_attn.compat._ragged import count_to
from sparse_attn.layout import FP8, KEY_DIM, PACKED_BYTES
from sparse_attn.ops.checks import BYTES, FLOATS, check_tensor


def act_quant(x: Tensor, block_size: int = 128, scale_fmt: str | None = None) -> tuple[Tensor, Tensor]:
    """Return ``x`` as FP8, and a float32 scale for each block. Any ``scale_fmt`` means powers of two."""
    return ops.act_quant(x, block_size=block_size, scale_fmt=None if scale_fmt is None else "ue8m0")


def fp8_index(q: Tensor, q_s: Tensor, k: Tensor, k_s: Tensor) -> Tensor:
    """Return the unmasked index scores [B, M, N] of FP8 ``q`` [B, M, H, D] and ``k`` [B, N, D].

    The heads' weights ``q_s`` [B, M, H] and the keys' scales ``k_s`` [B, N] may have a last axis of 1.
    """
    check_tensor("q", q, ["b", "m", "h", "d"], [FP8])
    check_tensor("k", k, [q.shape[0], "n", q.shape[3]], [FP8], q.device)
    weights, scales = _scales("q_s", q_s, q), _scales("k_s", k_s, k)
    table = None if q.shape[0] == 1 else count_to(q.shape[0], q)[:, None]  # each sequence is a page
    scores = ops.index_scores(q.flatten(0, 1), k, scales, weights.flatten(0, 1), page_table=table)
    return scores.unflatten(0, q.shape[:2])


def tilelang_sparse_fwd(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512) -> Tensor:
    """Attend ``q`` [T, H, 576] to the rows of ``kv`` [N, 1, 576] in ``indices`` [T, 1, k]: [1, T, H, d_v]."""
    check_queries("q", q, ["s_q"], "d_v", d_v)
    return ops.sparse_mla(q, one_head("kv", kv, ["s_kv"], q), one_list(indices, q), sm_scale, value_dim=d_v)[
        0
    ][None]


def quantize_k_cache(cache_k: Tensor) -> Tensor:
    """Pack ``cache_k`` [pages, page_size, 1, 576] into rows of 656 bytes, whose dtype is FP8."""
    check_tensor("cache_k", cache_k, ["...", 1, KEY_DIM], FLOATS)
    return ops.pack_kv(cache_k).view(FP8)


def dequantize_k_cache(quant_k_cache: Tensor) -> Tensor:
    """Unpack ``quant_k_cache`` [pages, page_size, 1, 656] into bfloat16 rows of 576."""
    check_tensor("quant_k_cache", quant_k_cache, ["...", 1, PACKED_BYTES], BYTES)
    return ops.unpack_kv(quant_k_cache)


def _scales(name: str, scales: Tensor, values: Tensor) -> Tensor:
    trailing = [1] * (getattr(scales, "ndim", 0) == values.ndim)
    check_tensor(name, scales, [*values.shape[:-1], *trailing], [torch.float32], values.device)
    return scales.squeeze(-1) if trailing else scales
