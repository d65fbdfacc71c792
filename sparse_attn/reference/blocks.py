"""Scoring and ranking blocks of keys, and attention over the chosen ones."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import max_pool1d
from torch.nn.utils.rnn import pad_sequence

from sparse_attn.layout import FORCED_SPAN
from sparse_attn.reference.attention import masked_attention
from sparse_attn.reference.chunks import fill_rows, row_chunks
from sparse_attn.reference.paging import gather_by_group, in_blocks, sequences
from sparse_attn.reference.quantization import dequantize, to_float
from sparse_attn.reference.selection import topk

VECTOR_HEADS = 32
GATHER_SHARERS = 4  # attention takes chunks this many times as long, as each gathers the keys for itself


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
    own_block = own_blocks(starts, ends, block_size)
    scores = q.new_full((*q.shape[:2], -(-columns // block_size)), -torch.inf, dtype=torch.float16)
    for own, _, (own_codes,) in sequences(len(q), page_table, codes):
        own_codes = to_float(own_codes).transpose(0, 1)
        for start in starts[own].unique().tolist():  # each document has blocks of its own
            queries = own.start + (starts[own] == start).nonzero()[:, 0]
            for chunk in row_chunks(0, len(queries), q.shape[1] * (columns - start)):
                rows = queries[chunk]
                if (count := int(own_block[rows].max())) > 0:
                    heads = rearrange(to_float(q[rows]), "t (g h) c -> g (t h) c", g=len(own_codes))
                    best = _best_dots(heads, own_codes[:, start : start + count * block_size], block_size)
                    best = rearrange(best, "g (t h) b -> t (g h) b", t=len(rows))
                    earlier = torch.arange(count, device=q.device) < own_block[rows]
                    scores[rows, :, :count] = best.half().where(earlier, -torch.inf)
    return scores


def _best_dots(heads: Tensor, codes: Tensor, block_size: int) -> Tensor:
    """Return [G, heads, blocks]. A CPU pools fastest across rows, once they fill its vectors."""
    if heads.shape[1] < VECTOR_HEADS:
        return max_pool1d(heads @ codes.mT, block_size)
    return (codes @ heads.mT).unflatten(1, (-1, block_size)).amax(2).mT


def rank_blocks(
    scores: Tensor, block_size: int, *, groups: int, ends: Tensor, starts: Tensor | None = None
) -> Tensor:
    """Return float32 [T, groups, blocks]: how much each group of heads wants each block.

    That is the mean of its heads' softmaxes over the blocks before the query's own. The own span gets
    4 and more, the first 3 and the previous 2 and more, the nearer block higher; later blocks get -inf.
    """
    own = own_blocks(starts, ends, block_size)
    ranks = scores.new_full((len(scores), groups, scores.shape[2]), -torch.inf, dtype=torch.float32)
    for rows in row_chunks(0, len(scores), scores.shape[1] * scores.shape[2]):
        seen = max(0, int(own[rows].max()) + 1)
        shares = _logits(scores[rows, :, :seen], own[rows]).softmax(-1)  # NaN only if all blocks are forced
        ranks[rows, :, :seen] = _with_forced(shares.unflatten(1, (groups, -1)).mean(2), own[rows], block_size)
    return ranks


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
        best = topk(ranks.flatten(0, 1), min(at_least, ranks.shape[2])).unflatten(0, ranks.shape[:2])
        kept = kept.scatter(2, best.long(), True) & (ranks > -torch.inf)
    return listed(kept).contiguous()


def listed(kept: Tensor) -> Tensor:
    """Return the blocks that the last axis of ``kept`` marks, in ascending order, and then -1."""
    block = torch.arange(kept.shape[-1], dtype=torch.int32, device=kept.device).expand_as(kept)
    places = (kept.cumsum(-1) * kept).long()  # 0 takes those that are left out
    return block.new_full((*kept.shape[:-1], 1 + kept.shape[-1]), -1).scatter_(-1, places, block)[..., 1:]


def best_blocks(
    scores: Tensor,
    count: int,
    block_size: int,
    *,
    ends: Tensor,
    starts: Tensor | None = None,
    groups: int | None = None,
) -> Tensor:
    """Return int32 [T, groups, count]: the blocks ranked highest, then -1."""
    own = own_blocks(starts, ends, block_size)
    if groups is None or groups == scores.shape[1]:  # one head's softmax keeps the order of its scores
        ranks = _with_forced(_logits(scores, own) * 2.0**-16, own, block_size)
    else:
        ranks = rank_blocks(scores, block_size, groups=groups, ends=ends, starts=starts)
    seen = (own + 1).expand(-1, ranks.shape[1], -1).flatten()
    return topk(ranks.flatten(0, 1), count, ends=seen).view(*ranks.shape[:2], count)


def own_blocks(starts: Tensor | None, ends: Tensor, block_size: int) -> Tensor:
    """Return each query's own block, as [T, 1, 1]."""
    lengths = ends if starts is None else ends - starts.clamp(min=0)
    return ((lengths - 1) // block_size)[:, None, None]


def _logits(scores: Tensor, own: Tensor) -> Tensor:
    """Return float32 ``scores``: finite for the blocks before a query's ``own``, else -inf."""
    earlier = torch.arange(scores.shape[2], device=scores.device) < own
    limit = torch.finfo(torch.float16).max
    return scores.float().nan_to_num(-limit).clamp_(-limit, limit).where(earlier, -torch.inf)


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
    blocks: Tensor | None,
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
    scales = [] if key_scale is None or value_scale is None else [key_scale, value_scale]
    pools = [cache if keys.ndim == 4 else cache[None] for cache in (keys, values, *scales)]
    columns = _columns(pools[0], page_table)
    starts, ends = _windows(q, columns, starts, ends, page_table)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    dtype = q.dtype
    exact = torch.promote_types(dtype, torch.float32)
    groups = keys.shape[-2]
    out = q.new_zeros(*q.shape[:2], values.shape[-1])
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=exact)
    if not len(q) or not columns or not keys.numel():
        return out, lse
    tables = torch.atleast_2d(
        torch.arange(len(pools[0]), device=q.device) if page_table is None else page_table
    )
    per_table = len(q) // len(tables)
    if blocks is None:
        every = torch.arange(-(-columns // block_size), dtype=torch.int32, device=q.device)
        blocks = every.expand(len(q), groups, -1)

    def attend(rows: slice, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, blocks, starts, ends, tables, *pools = inputs
        end = int(ends[rows].max())
        needed, seen = _needed_columns(blocks[rows], block_size, starts[rows], ends[rows], groups)
        keys, values, *scales = gather_by_group(pools, tables[rows.start // per_table], needed, end)
        if scales:
            keys = dequantize(keys, scales[0], dtype)
            values = dequantize(values, scales[1], dtype)
        heads = rearrange(q[rows].to(exact) * scale, "t (g h) d -> g h t d", g=groups)
        out, lse = masked_attention(heads, keys.to(exact), values.to(exact), seen, logit_cap)
        return out.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1).T

    chunks = [
        rows
        for first in range(0, len(q), per_table)
        for rows in row_chunks(first, first + per_table, q.shape[1] * columns // GATHER_SHARERS)
    ]
    out, lse = fill_rows((out, lse), chunks, attend, q, blocks, starts, ends, tables, *pools)
    return out, lse


def _needed_columns(
    blocks: Tensor, block_size: int, starts: Tensor, ends: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    """Return the columns [G, n] that some query of each group sees, and who sees them [G, lists, T, n].

    Only those are read, as the others may hold NaN. ``ends.max()``, which no query sees, pads a group's.
    """
    end = int(ends.max())
    column = torch.arange(end + 1, device=blocks.device)
    seen = in_blocks(blocks, block_size, starts, end + 1) & (column < ends[:, None, None])
    seen = rearrange(seen, "t (g h) s -> g h t s", g=groups)
    used = seen.view(torch.uint8).amax((1, 2))  # any() takes twenty times as long on a CPU
    used[:, end] = 1  # so that a softmax is never over nothing
    if used.amin():
        return column.expand(groups, -1), seen
    needed = pad_sequence([row.nonzero()[:, 0] for row in used], batch_first=True, padding_value=end)
    return needed, seen.gather(3, needed[:, None, None].expand(*seen.shape[:3], -1))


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
