"""Scoring and ranking blocks of keys, and attention over the chosen ones."""

import torch
from einops import einsum, rearrange, reduce
from torch import Tensor

from sparse_attn.layout import FORCED_SPAN
from sparse_attn.reference.attention import soft_cap, softmax_and_lse
from sparse_attn.reference.chunks import row_chunks
from sparse_attn.reference.paging import in_blocks, sequences
from sparse_attn.reference.quantization import dequantize
from sparse_attn.reference.selection import topk


def block_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """Return float16 [T, H, blocks]: the best ``q . code`` in each block before the own, else -inf."""
    codes = codes if codes.ndim == 4 else codes[None]
    columns = _columns(codes, page_table)
    starts, ends = _windows(q, columns, starts, ends, page_table)
    own_block = (ends - starts - 1) // block_size
    scores = q.new_full((*q.shape[:2], -(-columns // block_size)), -torch.inf, dtype=torch.float16)
    for own, _, (own_codes,) in sequences(len(q), page_table, codes):
        own_codes = own_codes.float()
        for start in starts[own].unique().tolist():  # each document has blocks of its own
            queries = own.start + (starts[own] == start).nonzero()[:, 0]
            for chunk in row_chunks(0, len(queries), q.shape[1] * (columns - start)):
                rows = queries[chunk]
                if (count := int(own_block[rows].max())) > 0:
                    heads = rearrange(q[rows].float(), "t (g h) c -> t g h c", g=codes.shape[2])
                    dots = einsum(
                        heads, own_codes[start : start + count * block_size], "t g h c, s g c -> g t h s"
                    )
                    best = reduce(dots, "g t h (b s) -> t (g h) b", "max", s=block_size)
                    later = torch.arange(count, device=q.device) >= own_block[rows, None, None]
                    scores[rows, :, :count] = best.masked_fill(later, -torch.inf).half()
    return scores


def rank_blocks(
    scores: Tensor, block_size: int, *, groups: int, ends: Tensor, starts: Tensor | None = None
) -> Tensor:
    """Return float32 [T, groups, blocks]: how much each group of heads wants each block.

    That is the mean of its heads' softmaxes over the blocks before the query's own. The own span gets
    4 and more, the first 3 and the previous 2 and more, the nearer block higher; later blocks get -inf.
    """
    own, logits = _own_and_logits(scores, block_size, starts, ends)
    wanted = reduce(softmax_and_lse(logits, dim=-1)[0], "t (g h) b -> t g b", "mean", g=groups)
    return _with_forced(wanted, own, block_size)


def threshold_blocks(
    scores: Tensor,
    threshold: float,
    block_size: int,
    *,
    groups: int,
    ends: Tensor,
    starts: Tensor | None = None,
    at_least: int = 0,
) -> Tensor:
    """Return int32 [T, groups, blocks]: those ranked ``threshold`` times an even share or more, then -1."""
    ranks = rank_blocks(scores, block_size, groups=groups, ends=ends, starts=starts)
    scored = ((ends if starts is None else ends - starts.clamp(min=0)) - 1) // block_size
    kept = ranks >= threshold / scored.clamp(min=1)[:, None, None]
    if at_least:
        best = topk(ranks.flatten(0, 1), min(at_least, ranks.shape[2])).view(*ranks.shape[:2], -1)
        kept = kept.scatter(2, best.long(), True) & (ranks > -torch.inf)
    block = torch.arange(ranks.shape[2], dtype=torch.int32, device=ranks.device).expand_as(kept)
    places = (kept.cumsum(2) * kept).long()  # 0 takes those that are left out
    return (
        block.new_full((*kept.shape[:2], 1 + kept.shape[2]), -1)
        .scatter_(2, places, block)[..., 1:]
        .contiguous()
    )


def best_blocks(
    scores: Tensor, count: int, block_size: int, *, ends: Tensor, starts: Tensor | None = None
) -> Tensor:
    """Return int32 [T, H, count]. One head's softmax keeps the order of its scores, so they are ranks."""
    own, logits = _own_and_logits(scores, block_size, starts, ends)
    ranks = _with_forced(logits * 2.0**-16, own, block_size).flatten(0, 1)
    seen = (own + 1).expand(-1, scores.shape[1], -1).flatten()
    return topk(ranks, count, ends=seen).view(*scores.shape[:2], count)


def _own_and_logits(
    scores: Tensor, block_size: int, starts: Tensor | None, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each query's own block [T, 1, 1], and finite scores for the blocks before it."""
    own = (((ends if starts is None else ends - starts.clamp(min=0)) - 1) // block_size)[:, None, None]
    later, limit = torch.arange(scores.shape[2], device=scores.device) >= own, torch.finfo(torch.float16).max
    return own, scores.float().nan_to_num(-limit).clamp(-limit, limit).masked_fill(later, -torch.inf)


def _with_forced(wanted: Tensor, own: Tensor, block_size: int) -> Tensor:
    block = torch.arange(wanted.shape[2], device=wanted.device)
    per_span = max(1, FORCED_SPAN // block_size)
    span, own_span, nearness = block // per_span, own // per_span, block % per_span / 8
    wanted = torch.where(span == own_span - 1, 2 + nearness, wanted)
    wanted = torch.where(span == 0, 3, wanted)
    return torch.where(span == own_span, 4 + nearness, wanted).masked_fill(block > own, -torch.inf)


def block_sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    block_size: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    scale: float | None = None,
    logit_cap: float = 0.0,
    page_table: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each query to the columns of its window that lie in its listed blocks."""
    if key_scale is not None and value_scale is not None:
        keys, values = dequantize(keys, key_scale, q.dtype), dequantize(values, value_scale, q.dtype)
    keys, values = (keys, values) if keys.ndim == 4 else (keys[None], values[None])
    starts, ends = _windows(q, _columns(keys, page_table), starts, ends, page_table)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    exact, groups = torch.promote_types(q.dtype, torch.float32), keys.shape[2]
    out = q.new_zeros(*q.shape[:2], values.shape[3])
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=exact)
    for own, slot_of, pools in sequences(len(q), page_table, keys, values):
        own_keys, own_values = (rearrange(pool.to(exact), "s g d -> g s d").contiguous() for pool in pools)
        for rows in row_chunks(own.start, own.stop, q.shape[1] * len(slot_of)):
            width = int(ends[rows].max())
            seen = in_blocks(blocks[rows], block_size, starts[rows], width)
            seen = seen & (torch.arange(width, device=q.device) < ends[rows, None, None])
            seen = rearrange(seen, "t (g h) s -> g t h s", g=groups)
            used = seen.any(dim=(1, 2))  # what no query sees may hold NaN
            needed = used.any(0).nonzero()[:, 0]
            if not len(needed):
                continue
            heads = rearrange(q[rows].to(exact) * scale, "t (g h) d -> g t h d", g=groups)
            logits = soft_cap(einsum(heads, own_keys[:, needed], "g t h d, g s d -> g t h s"), logit_cap)
            weights, part_lse = softmax_and_lse(logits.masked_fill_(~seen[..., needed], -torch.inf), dim=-1)
            chosen = own_values[:, needed].masked_fill(~used[:, needed, None], 0)
            out[rows] = einsum(weights, chosen, "g t h s, g s d -> t g h d").flatten(1, 2)
            lse[rows] = rearrange(part_lse, "g t h -> t (g h)")
    return out, lse


def causal_ends(q: Tensor, columns: int, page_table: Tensor | None) -> Tensor:
    """Return the window ends that make each sequence's queries its last columns."""
    sequences = 1 if page_table is None or page_table.ndim == 1 else max(page_table.shape[0], 1)
    first = columns - q.shape[0] // sequences + 1
    return torch.arange(first, columns + 1, dtype=torch.int32, device=q.device).repeat(sequences)


def _columns(pool: Tensor, page_table: Tensor | None) -> int:
    return (len(pool) if page_table is None else page_table.shape[-1]) * pool.shape[1]


def _windows(
    q: Tensor, columns: int, starts: Tensor | None, ends: Tensor | None, page_table: Tensor | None
) -> tuple[Tensor, Tensor]:
    ends = (causal_ends(q, columns, page_table) if ends is None else ends).clamp(0, columns)
    return torch.zeros_like(ends) if starts is None else starts.clamp(0, columns), ends
