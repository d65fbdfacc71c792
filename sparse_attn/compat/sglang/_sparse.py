"""SGLang's TileLang functions, and its FP8 cache."""

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._latents import check_queries, one_head, one_list
from sparse_attn.compat._ragged import count_to
from sparse_attn.layout import FP8, KEY_DIM, LATENT_DIM, PACKED_BYTES, native_fp8
from sparse_attn.ops.checks import BYTES, FLOATS, FP8_FORMATS, check_tensor


def act_quant(x: Tensor, block_size: int = 128, scale_fmt: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantize ``x`` to FP8, with a scale for each block of channels.

    Args:
        x: Floats [..., n].
        block_size: Channels in a block.
        scale_fmt: Anything but None rounds the scales up to powers of two.

    Returns:
        FP8 like ``x``, and the float32 scales [..., n / block_size]. On MI300 the format is
        ``float8_e4m3fnuz``, scaled to 224.
    """
    scale_fmt = None if scale_fmt is None else "ue8m0"
    return ops.act_quant(x, block_size=block_size, scale_fmt=scale_fmt, dtype=native_fp8())


def fp8_index(q: Tensor, q_s: Tensor, k: Tensor, k_s: Tensor) -> Tensor:
    """Return the index scores of every query against every key of its sequence, with no mask.

    Args:
        q: FP8 [B, M, H, D].
        q_s: The heads' weights, float32 [B, M, H] or [B, M, H, 1].
        k: FP8 [B, N, D].
        k_s: The keys' scales, float32 [B, N] or [B, N, 1].

    Returns:
        float32 [B, M, N].
    """
    check_tensor("q", q, ["b", "m", "h", "d"], FP8_FORMATS)
    check_tensor("k", k, [q.shape[0], "n", q.shape[3]], [q.dtype], q.device)
    weights, scales = _scales("q_s", q_s, q), _scales("k_s", k_s, k)
    table = None if q.shape[0] == 1 else count_to(q.shape[0], q)[:, None]  # each sequence is a page
    scores = ops.index_scores(q.flatten(0, 1), k, scales, weights.flatten(0, 1), page_table=table)
    return scores.unflatten(0, q.shape[:2])


def tilelang_sparse_fwd(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512) -> Tensor:
    """Attend each query to the rows of ``kv`` that it selected.

    Args:
        q: [T, H, 576].
        kv: [N, 1, 576].
        indices: Rows of ``kv``, int32 [T, 1, k]. Any outside it is skipped.
        sm_scale: Multiplies the logits.
        d_v: How many of a row's first channels are its value.

    Returns:
        [1, T, H, d_v].
    """
    check_queries("q", q, ["s_q"], "d_v", d_v)
    return ops.sparse_mla(q, one_head("kv", kv, ["s_kv"], q), one_list(indices, q), sm_scale, value_dim=d_v)[
        0
    ][None]


def quantize_k_cache(cache_k: Tensor, dv: int | None = None, scale_ue8m0: bool = False) -> Tensor:
    """Pack a cache of latents into FP8 rows.

    Args:
        cache_k: Floats [pages, page_size, 1, 576].
        dv: How many channels are quantized: 512 or None.
        scale_ue8m0: Whether to round the scales up to powers of two.

    Returns:
        [pages, page_size, 1, 656] bytes, whose dtype is ``float8_e4m3fn`` on every GPU, as in SGLang.
    """
    check_tensor("cache_k", cache_k, ["...", 1, KEY_DIM], FLOATS)
    _check_dv(dv)
    return ops.pack_kv(cache_k, scale_fmt="ue8m0" if scale_ue8m0 else None).view(FP8)


def dequantize_k_cache(quant_k_cache: Tensor, dv: int | None = None) -> Tensor:
    """Unpack what ``quantize_k_cache`` made.

    Args:
        quant_k_cache: Bytes [pages, page_size, 1, 656].
        dv: How many channels are quantized: 512 or None.

    Returns:
        bfloat16 [pages, page_size, 1, 576].
    """
    check_tensor("quant_k_cache", quant_k_cache, ["...", 1, PACKED_BYTES], BYTES)
    _check_dv(dv)
    return ops.unpack_kv(quant_k_cache)


def _check_dv(dv: int | None) -> None:
    if dv not in (None, LATENT_DIM):
        raise ValueError(f"dv must be {LATENT_DIM} or None, got {dv}; keep SGLang's function for this cache")


def _scales(name: str, scales: Tensor, values: Tensor) -> Tensor:
    trailing = [1] * (getattr(scales, "ndim", 0) == values.ndim)
    check_tensor(name, scales, [*values.shape[:-1], *trailing], [torch.float32], values.device)
    return scales.squeeze(-1) if trailing else scales
