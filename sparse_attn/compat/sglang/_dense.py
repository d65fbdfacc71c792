"""SGLang's Triton extend and decode, for MLA: one KV head, whose values are the first channels of its keys.

Request ``i`` owns the slots ``kv_indices[kv_indptr[i] : kv_indptr[i + 1]]``. Results are written into ``o``.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.compat._latents import check_queries, one_head
from sparse_attn.compat._ragged import count_to, requests_of
from sparse_attn.config import check_count
from sparse_attn.ops.checks import FLOATS, MAX_ROWS, check_tensor

INTEGERS = (torch.int32, torch.int64)
LISTED_AT_ONCE = 1 << 24  # slots, under a custom mask

Attention = tuple[Tensor, Tensor]


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    num_kv_splits: int,
    sm_scale: float,
    logit_cap: float = 0.0,
) -> None:
    """Attend each request's query to all its slots.

    Args:
        q: [B, H, 576].
        k_buffer: The cache, [slots, 1, 576].
        v_buffer: The view ``k_buffer[..., :512]``.
        o: Receives the output, [B, H, 512].
        kv_indptr: Where each request's slots start in ``kv_indices``, [B + 1].
        kv_indices: The slots of all requests.
        attn_logits: Not used.
        num_kv_splits: Not used: the kernel chooses its splits.
        sm_scale: Multiplies the logits.
        logit_cap: If positive, a logit becomes ``logit_cap * tanh(logit / logit_cap)``.
    """
    keys, slots, bounds = _decode_inputs(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, num_kv_splits)
    _decode(q, keys, o, slots, bounds, sm_scale, logit_cap)


def decode_attention_fwd_grouped_rope(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    k_pe_tokens: Tensor | None,
    kv_lora_rank: int,
    rotary_dim: int,
    cos_sin_cache: Tensor,
    positions: Tensor,
    attn_logits: Tensor,
    num_kv_splits: int,
    sm_scale: float,
    logit_cap: float = 0.0,
    use_rope: bool = False,
    is_neox_style: bool = False,
) -> None:
    """Attend as ``decode_attention_fwd`` does, after rotating each query and its request's last key.

    Args:
        q: [B, H, 576].
        k_buffer: The cache, [slots, 1, 576].
        v_buffer: The view ``k_buffer[..., :512]``.
        o: Receives the output, [B, H, 512].
        kv_indptr: Where each request's slots start in ``kv_indices``, [B + 1].
        kv_indices: The slots of all requests.
        k_pe_tokens: Receives that key's rotated channels, [B, rotary_dim] or [B, 1, rotary_dim]. The cache
            keeps them unrotated.
        kv_lora_rank: The width of ``o``.
        rotary_dim: The channels after those, all of which are rotated.
        cos_sin_cache: Each position's cosines, then its sines, [positions, rotary_dim].
        positions: Of the queries, [B] or [B, 1].
        attn_logits: Not used.
        num_kv_splits: Not used: the kernel chooses its splits.
        sm_scale: Multiplies the logits.
        logit_cap: If positive, a logit becomes ``logit_cap * tanh(logit / logit_cap)``.
        use_rope: Whether to rotate at all.
        is_neox_style: Whether a channel pairs with its like in the other half, rather than with its
            neighbour.
    """
    keys, slots, bounds = _decode_inputs(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, num_kv_splits)
    if kv_lora_rank != o.shape[2]:
        raise ValueError(f"kv_lora_rank must be the width of o ({o.shape[2]}), got {kv_lora_rank}")
    if not use_rope:
        return _decode(q, keys, o, slots, bounds, sm_scale, logit_cap)
    rope = _angles(q, kv_lora_rank, rotary_dim, cos_sin_cache, positions)
    if k_pe_tokens is None:
        raise ValueError("use_rope needs k_pe_tokens, to write the rotated keys to, got None")
    heads = [1] * (getattr(k_pe_tokens, "ndim", 2) == 3)
    check_tensor("k_pe_tokens", k_pe_tokens, [q.shape[0], *heads, rotary_dim], FLOATS, q.device)
    if not slots.numel() or not keys.numel():
        return _decode(q, keys, o, slots, bounds, sm_scale, logit_cap)
    newest = slots[(bounds[1:] - 1).clamp(0, slots.shape[0] - 1)].clamp(0, keys.shape[0] - 1).long()
    rotary = keys[:, kv_lora_rank:]
    unrotated = rotary[newest]
    _decode(q, keys, o, slots, bounds, sm_scale, logit_cap, rope, not is_neox_style)
    k_pe_tokens.copy_(rotary[newest].view(k_pe_tokens.shape))
    rotary[newest] = unrotated  # our op leaves the key rotated in the cache


def extend_attention_fwd(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
) -> None:
    """Attend each request's new tokens to its prefix, and to each other: causally or by ``custom_mask``.

    Args:
        q_extend: The new tokens' queries, [T, H, 576].
        k_extend: Their keys, [T, 1, 576].
        v_extend: Their values, equal to ``k_extend[..., :512]``.
        o_extend: Receives the output, [T, H, 512].
        k_buffer: The cache, [slots, 1, 576].
        v_buffer: The view ``k_buffer[..., :512]``.
        qo_indptr: Where each request's new tokens start, [B + 1].
        kv_indptr: Where each request's slots start in ``kv_indices``, [B + 1].
        kv_indices: The slots of all prefixes.
        custom_mask: Flags of what a token may see: each request's [new, prefix + new], flattened and joined.
        mask_indptr: Where each request's flags start, [B + 1].
        max_len_extend: The most new tokens that a request has.
        sm_scale: Multiplies the logits; by default one over the root of a query's width.
        logit_cap: If positive, a logit becomes ``logit_cap * tanh(logit / logit_cap)``.
        skip_prefix_custom_mask: Whether the whole prefix is seen, whatever its flags say.
    """
    q, o = q_extend, o_extend
    cached = _keys(("q_extend", "o_extend"), q, o, k_buffer, v_buffer)
    check_tensor("k_extend", k_extend, [q.shape[0], 1, q.shape[2]], [q.dtype], q.device)
    check_tensor("v_extend", v_extend, [q.shape[0], 1, o.shape[2]], [q.dtype], q.device)
    check_count("max_len_extend", max_len_extend, 0, MAX_ROWS)
    rows, slots = _integers("qo_indptr", qo_indptr, q, 1), _integers("kv_indices", kv_indices, q, 0)
    bounds = _integers("kv_indptr", kv_indptr, q, rows.shape[0])
    spoiled = _spoiled(k_extend, v_extend)

    # Rows after the last request get its end as their start, and so empty windows.
    request = requests_of(q.shape[0], rows)
    following = (request + 1).clamp(max=rows.shape[0] - 1)
    first_row, last_row, first_slot, last_slot = (
        rows[request],
        rows[following],
        bounds[request],
        bounds[following],
    )
    token, new_keys = count_to(q.shape[0], q), k_extend[:, 0].contiguous()
    scale = q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    dense = partial(ops.dense_mla, q, scale=scale, value_dim=o.shape[2], logit_cap=logit_cap)
    if custom_mask is None:
        new = dense(new_keys, starts=first_row, ends=torch.minimum(token + 1, last_row))
    else:
        check_tensor("custom_mask", custom_mask, ["flags"], [torch.bool, torch.uint8], q.device)
        if mask_indptr is None:
            raise ValueError("custom_mask needs mask_indptr, where each request's flags start, got None")
        check_tensor("mask_indptr", mask_indptr, ["requests + 1"], INTEGERS, q.device)
        _check_length("mask_indptr", mask_indptr, rows.shape[0])
        prefix, count = last_slot - first_slot, last_row - first_row
        flags_at = mask_indptr[request] + (token - first_row).long() * (prefix + count)
        sparse = partial(ops.sparse_mla, scale=scale, value_dim=o.shape[2], logit_cap=logit_cap)
        masked = partial(_masked, sparse, q, custom_mask)
        new = masked(new_keys, token, first_row, count, flags_at + prefix, max_len_extend)
    if custom_mask is None or skip_prefix_custom_mask:
        old = dense(cached[:, None], starts=first_slot, ends=last_slot, page_table=slots)
    else:
        old = masked(cached, slots, first_slot, prefix, flags_at, slots.shape[0])
    o.copy_(ops.merge_attention(torch.stack([old[0], new[0]]), torch.stack([old[1], new[1] + spoiled]))[0])


def _keys(names: tuple[str, str], q: Tensor, o: Tensor, k_buffer: Tensor, v_buffer: Tensor) -> Tensor:
    """Check the tensors that extend and decode share, and return the cache [slots, width]."""
    check_tensor(names[1], o, ["tokens", "heads", "value width"], FLOATS)
    check_queries(names[0], q, ["tokens"], f"the width of {names[1]}", o.shape[2])
    check_tensor(names[1], o, [*q.shape[:2], "value width"], FLOATS, q.device)
    keys = one_head("k_buffer", k_buffer, ["slots"], q)
    check_tensor("k_buffer", k_buffer, ["slots", 1, q.shape[2]], [q.dtype])
    check_tensor("v_buffer", v_buffer, [keys.shape[0], 1, o.shape[2]], [q.dtype], q.device)
    if not v_buffer[:, 0].is_set_to(keys[:, : o.shape[2]]):
        raise ValueError(
            f"v_buffer must be the view k_buffer[..., :{o.shape[2]}], as in MLA, got other memory; "
            "for values of their own keep the original function"
        )
    return keys


def _decode_inputs(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    num_kv_splits: int,
) -> tuple[Tensor, Tensor, Tensor]:
    keys = _keys(("q", "o"), q, o, k_buffer, v_buffer)
    # A tensor here is a later release's order of arguments.
    check_count("num_kv_splits", num_kv_splits, 1, MAX_ROWS)
    bounds = _integers("kv_indptr", kv_indptr, q, q.shape[0] + 1)[: q.shape[0] + 1]
    return keys, _integers("kv_indices", kv_indices, q, 0), bounds


def _decode(
    q: Tensor,
    keys: Tensor,
    o: Tensor,
    slots: Tensor,
    bounds: Tensor,
    scale: float,
    logit_cap: float,
    rope: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
) -> None:
    out, _ = ops.dense_mla(
        q,
        keys[:, None],
        scale,
        starts=bounds[:-1],
        ends=bounds[1:],
        page_table=slots,
        rope=rope,
        interleaved=interleaved,
        value_dim=o.shape[2],
        logit_cap=logit_cap,
    )
    o.copy_(out)


def _integers(name: str, values: Tensor, q: Tensor, least: int) -> Tensor:
    check_tensor(name, values, ["entries"], INTEGERS, q.device)
    _check_length(name, values, least)
    return values.int()


def _check_length(name: str, values: Tensor, least: int) -> None:
    if values.shape[0] < least:
        raise ValueError(
            f"{name} must have {least} entries, one more than the requests, got {values.shape[0]}"
        )


def _angles(
    q: Tensor, kv_lora_rank: int, rotary_dim: int, cos_sin_cache: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    if rotary_dim != q.shape[2] - kv_lora_rank:
        raise ValueError(
            f"rotary_dim must cover the {q.shape[2] - kv_lora_rank} channels after kv_lora_rank, "
            f"got {rotary_dim}; rotate before the call, and pass use_rope=False"
        )
    check_tensor("cos_sin_cache", cos_sin_cache, ["positions", rotary_dim], FLOATS, q.device)
    column = [1] * (getattr(positions, "ndim", 1) == 2)
    check_tensor("positions", positions, [q.shape[0], *column], INTEGERS, q.device)
    cos, sin = cos_sin_cache[positions.flatten()].float().chunk(2, dim=1)
    return cos, sin


def _spoiled(k_extend: Tensor, v_extend: Tensor) -> Tensor:
    """Return [T, 1]: NaN for a token whose value is not its key's first channels, else 0.

    SGLang passes a copy of those channels, and on a GPU an error about it would have to wait for the card.
    """
    differs = (v_extend != k_extend[..., : v_extend.shape[2]]).any(-1)
    if differs.is_cpu and differs.any():
        raise ValueError(
            f"v_extend must equal k_extend[..., :{v_extend.shape[2]}], as in MLA, got {int(differs.sum())} "
            "tokens that differ; for values of their own keep the original function"
        )
    return torch.where(differs, torch.nan, 0.0)


def _masked(
    sparse: Callable[..., Attention],
    q: Tensor,
    mask: Tensor,
    keys: Tensor,
    slots: Tensor,
    first: Tensor,
    count: Tensor,
    flags_at: Tensor,
    most: int,
) -> Attention:
    """Attend query ``t`` to those of the ``count[t]`` ``slots`` from ``first[t]`` on that its flags allow."""
    within = count_to(most if mask.numel() and slots.numel() else 0, q)
    step, parts = max(1, LISTED_AT_ONCE // max(1, most)), []
    for row in range(0, max(1, q.shape[0]), step):
        rows = slice(row, row + step)
        allowed = mask[(flags_at[rows, None] + within).clamp(0, mask.shape[0] - 1)] != 0
        listed = slots[(first[rows, None] + within).clamp(0, slots.shape[0] - 1)]
        parts.append(sparse(q[rows], keys, listed.where(allowed & (within < count[rows, None]), -1)))
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts])
