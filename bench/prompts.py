"""The contests of GQA attention alone over a whole prompt, which we read in chunks against a paged cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench import blocks, inputs
from bench.accuracy import check_error, gap, sample_rows
from bench.blocks import GROUPS, HEADS, LIMITS, TILE, WIDTH
from bench.case import K
from bench.contest import Contest
from bench.inputs import PAGE_SIZE
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.layout import FORCED_SPAN
from sparse_attn.modules.gqa import LIST_ROOM
from sparse_attn.modules.layer import CHUNK_INDICES
from sparse_attn.reference.quantization import dequantize

CHUNK = 8 * K  # as a model's
DENSE, FLEX = "cuDNN, dense", "FlexAttention, shared lists"

Heads = tuple[Tensor, Tensor, Tensor]


def selected(
    backend: str, *, keys: int, budget: int, block_size: int, union: int = 0, flex: int = 0
) -> Contest:
    """Each query has its own list for each group, as ``draw_selections`` makes them.

    With ``flex``, FlexAttention reads as many keys a query, but in blocks of 128 that 128 queries share.
    """
    heads, lists = blocks.draw_heads(keys, keys), draw_selections(keys, budget, block_size, union)
    ours = _in_chunks(backend, heads, lists.split(CHUNK), block_size)
    others = {DENSE: lambda: _dense(heads)} | ({FLEX: lambda: _flex(heads, budget)} if flex else {})
    return Contest(ours, {}, _judge(heads, lists, block_size), LIMITS, LIMITS, references=others)


def padded(backend: str, *, keys: int, budget: int, block_size: int, union: int) -> Contest:
    """-1 fills each list up to the blocks of the context, as under ``budget="auto"``.

    A layer then takes fewer queries at a time, and so do we.
    """
    heads, lists = blocks.draw_heads(keys, keys), draw_selections(keys, budget, block_size, union)
    chunk = min(CHUNK, LIST_ROOM * CHUNK_INDICES // (GROUPS * keys // block_size))
    parts = [
        pad(part, (0, max(0, min(keys, (number + 1) * chunk) // block_size - part.shape[2])), value=-1)
        for number, part in enumerate(lists.split(chunk))
    ]
    ours, unpadded = (_in_chunks(backend, heads, own, block_size) for own in (parts, lists.split(CHUNK)))
    return Contest(
        ours, {"unpadded lists": lambda: unpadded}, _judge(heads, lists, block_size), LIMITS, LIMITS
    )


def fp8_cache(backend: str, *, keys: int, budget: int, block_size: int, union: int = 0) -> Contest:
    (q, *caches), lists = blocks.draw_heads(keys, keys), draw_selections(keys, budget, block_size, union)
    (k, k_scale), (v, v_scale) = (reference.act_quant(cache) for cache in caches)
    heads = q, dequantize(k, k_scale[..., 0], q.dtype), dequantize(v, v_scale[..., 0], q.dtype)
    scales = {"key_scale": k_scale[..., 0], "value_scale": v_scale[..., 0]}
    wide = _in_chunks(backend, heads, lists.split(CHUNK), block_size)
    ours = _in_chunks(backend, (q, k, v), lists.split(CHUNK), block_size, scales=scales)
    return Contest(ours, {"bfloat16 cache": lambda: wide}, _judge(heads, lists, block_size), LIMITS, LIMITS)


def windowed(backend: str, *, keys: int, window: int = 0) -> Contest:
    """Each query sees its last ``window`` keys, or all. cuDNN sees all, so compare the rates."""
    heads, ends = blocks.draw_heads(keys, keys), inputs.causal_ends(keys, keys)
    starts = (ends - (window or keys)).clamp(min=0)

    def ours() -> tuple[Tensor, ...]:
        return *attend(), starts.clone()

    def judge(*outs: Tensor) -> dict[str, float]:
        *parts, own_starts = outs if len(outs) > 1 else (*outs, torch.zeros_like(starts))
        return {"gap": _gap(torch.cat(parts), heads, own_starts, None, TILE)}

    attend = _in_chunks(backend, heads, None, TILE, starts=starts)
    work, all_work = ({"flops": int(seen.sum()) * 4 * HEADS * WIDTH} for seen in (ends - starts, ends))
    peers = {DENSE: blocks.cudnn(*(part[None] for part in heads))}
    return Contest(ours, peers, judge, LIMITS, LIMITS, work, all_work)


def draw_selections(keys: int, budget: int, block_size: int, union: int) -> Tensor:
    """Return each query's forced blocks and its best others, by scores that 128 queries share in part.

    The lists of 32 neighbours hold ``union`` percent of a budget between them, or with 0 are random.
    """
    count = budget // block_size

    def draw(first: int, queries: int, angle: float) -> Tensor:
        block = torch.arange(max(count, (first + queries) // block_size))
        scores = torch.randn(queries // TILE, TILE, GROUPS, len(block)).mul_(math.sin(angle))
        scores.add_(torch.randn(len(scores), 1, GROUPS, len(block)), alpha=math.cos(angle))
        own, span = torch.arange(first, first + queries)[:, None, None], block * block_size // FORCED_SPAN
        scores = scores.flatten(0, 1).masked_fill_((span == 0) | (span >= own // FORCED_SPAN - 1), math.inf)
        best = scores.masked_fill_(block > own // block_size, -math.inf).topk(count).indices.sort().values
        return best.int().masked_fill_(best > own // block_size, -1)

    low, high = 0.0, math.pi / 2
    for _ in range(10 if union else 0):
        middle = (low + high) / 2
        visited = blocks.blocks_visited(draw(keys * 3 // 4, 4 * TILE, middle))
        low, high = (middle, high) if 100 * visited < union * count else (low, middle)
    return torch.cat([draw(first, min(CHUNK, keys - first), high) for first in range(0, keys, CHUNK)])


def _in_chunks(
    backend: str,
    heads: Heads,
    lists: Sequence[Tensor] | None,
    block_size: int,
    starts: Tensor | None = None,
    scales: dict[str, Tensor] | None = None,
) -> Run:
    """Return the calls that a layer makes, one for each of ``lists``, on shuffled pages."""
    q, keys, values = heads
    ends, table = inputs.causal_ends(len(q), len(q)), torch.randperm(len(q) // PAGE_SIZE, dtype=torch.int32)
    own_starts, chunk = (
        torch.zeros_like(ends) if starts is None else starts,
        len(lists[0]) if lists else CHUNK,
    )
    cache = {"keys": keys, "values": values} | (scales or {})
    pages: dict[str, Any] = {
        name: rows.unflatten(0, (-1, PAGE_SIZE))[table.argsort()] for name, rows in cache.items()
    }

    def attend(first: int) -> Tensor:
        rows = slice(first, first + chunk)
        return ops.block_sparse_attention(
            q[rows],
            **pages,
            blocks=lists[first // chunk] if lists else None,
            block_size=block_size,
            starts=own_starts[rows],
            ends=ends[rows],
            page_table=table[: rows.stop // PAGE_SIZE],
            trailing_padding=True,
            backend=backend,
        )[0]

    return lambda: tuple(map(attend, range(0, len(q), chunk)))


def _judge(heads: Heads, lists: Tensor, block_size: int) -> Callable[..., dict[str, float]]:
    def judge(*outs: Tensor) -> dict[str, float]:
        error = _gap(torch.cat(outs), heads, lists.new_zeros(len(lists)), lists, block_size)
        return {"gap": error, "blocks_visited": blocks.blocks_visited(lists)}

    return judge


def _dense(heads: Heads) -> Run:
    return _checked(blocks.cudnn(*(part[None] for part in heads))(), heads, None)


def _flex(heads: Heads, budget: int) -> Run:
    with heads[0].device:
        lists, make_mask = blocks.draw_lists(len(heads[0]), budget // TILE)
    attend = blocks.flex(make_mask())
    laid_out = [blocks.heads_first(part[None])[0].transpose(0, 1) for part in heads]
    return _checked(lambda: (attend(*laid_out),), heads, lists)


def _checked(run: Run, heads: Heads, lists: Tensor | None) -> Run:
    starts = heads[0].new_zeros(len(heads[0]), dtype=torch.int32)
    check_error("gap", _gap(run()[0], heads, starts, lists, TILE), LIMITS["gap"])
    return run


def _gap(out: Tensor, heads: Heads, starts: Tensor, lists: Tensor | None, block_size: int) -> float:
    q, keys, values = heads
    rows = sample_rows(q)
    expected, _ = reference.block_sparse_attention(
        q[rows].float(),
        keys,
        values,
        None if lists is None else lists[rows],
        block_size,
        starts=starts[rows],
        ends=rows.int() + 1,
    )
    return gap(out[rows], expected)
