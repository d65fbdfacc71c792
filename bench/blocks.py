"""The contests of block-sparse GQA with 32 heads in 8 groups: the kernel alone, and behind a gate."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from bench import inputs
from bench.accuracy import gap, sample_rows
from bench.contest import Contest
from bench.inputs import PAGE_SIZE
from bench.kernels import ATTENTION_GAP
from bench.sources import normal
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.gates import FixedBudget, GateLayer, GateSpec, KeysGate, MLPGate, select_blocks
from sparse_attn.gates.selection import Rule

HEADS, GROUPS, WIDTH = 32, 8, 128
TILE = 128  # queries that share a selection
KERNEL_TILE = 128 * GROUPS // HEADS  # queries whose union of blocks a thread block walks
LIMITS = {"gap": ATTENTION_GAP}


def block_prefill(backend: str, *, keys: int, blocks: int) -> Contest:
    (q, k, v), (lists, make_mask) = draw_heads(keys, keys), draw_lists(keys, blocks)

    def peer() -> Run:
        attend, laid_out = flex(make_mask()), [heads_first(t[None])[0].transpose(0, 1) for t in (q, k, v)]
        return lambda: (attend(*laid_out),)

    ends = inputs.causal_ends(keys, keys)
    return Contest(
        ours=lambda: ops.block_sparse_attention(q, k, v, lists, TILE, backend=backend)[:1],
        peers={"FlexAttention": peer},
        judge=lambda out: {"gap": _gap(out, q, k[None], v[None], ends, lists, TILE)},
        limits=LIMITS,
        peer_limits=LIMITS,
        work={"flops": int((lists >= 0).sum()) * 4 * TILE * WIDTH},
    )


def draw_lists(keys: int, blocks: int) -> tuple[Tensor, Callable[[], BlockMask]]:
    """Each head of each tile has its own list: its own block, and uniformly random earlier ones."""
    tile = torch.arange(keys // TILE)
    earlier = torch.rand(HEADS, len(tile), len(tile)).masked_fill_(tile >= tile[:, None], -1)
    earlier = earlier.argsort(descending=True).int()
    counts, own = tile.clamp(max=blocks - 1).int().repeat(HEADS, 1), tile.int()[:, None].expand_as(earlier)
    lists = earlier[..., : blocks - 1].masked_fill(torch.arange(blocks - 1) >= counts[..., None], -1)
    lists = torch.cat([lists, own[..., :1]], -1).transpose(0, 1).repeat_interleave(TILE, dim=0)

    def make_mask() -> BlockMask:
        return BlockMask.from_kv_blocks(
            torch.ones_like(counts)[None],
            own[None].contiguous(),
            counts[None],
            earlier[None],
            BLOCK_SIZE=TILE,
            mask_mod=lambda batch, head, query, key: query >= key,
        )

    return lists, make_mask


def flex(mask: BlockMask) -> Callable[..., Tensor]:
    """Return compiled FlexAttention, on views [T, H, D] of tensors that have their heads first."""
    compiled = torch.compile(flex_attention)

    def attend(*heads: Tensor) -> Tensor:
        q, k, v = (part.transpose(0, 1)[None] for part in heads)
        return compiled(q, k, v, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    return attend


def shared_prefill(backend: str, *, keys: int, blocks: int) -> Contest:
    """A tile of queries shares the blocks that the gate picks for it."""
    return _gated(
        backend, *draw_heads(keys, keys), 1, random_gate(TILE), FixedBudget(blocks * TILE, shared=True)
    )


def token_prefill(backend: str, *, keys: int, budget: int, block_size: int, untrained: int = 0) -> Contest:
    """Each query picks for itself, by a distilled gate or the ``untrained`` one."""
    (noise, k, v), gate = draw_heads(keys, keys), random_gate(block_size, untrained)
    return _gated(
        backend, local_queries(backend, noise, k, v, gate, budget), k, v, 1, gate, FixedBudget(budget)
    )


def gated_decode(
    backend: str, *, batch: int, keys: int, budget: int, block_size: int, untrained: int = 0
) -> Contest:
    gate = random_gate(block_size, untrained)
    return _gated(backend, *draw_heads(batch, batch * keys), batch, gate, FixedBudget(budget))


def local_queries(backend: str, noise: Tensor, k: Tensor, v: Tensor, gate: GateLayer, budget: int) -> Tensor:
    """Return queries whose neighbours choose alike, which random ones do not.

    They are a vector for each tile plus ``noise``, as much of it as makes the union of a thread block's picks
    twice the budget, on average over the second half of the queries.
    """
    common = normal(len(noise) // TILE, HEADS, WIDTH).repeat_interleave(TILE, dim=0)

    def mixed(angle: float) -> Tensor:
        return common * math.cos(angle) + noise * math.sin(angle)

    def too_alike(angle: float) -> bool:
        blocks = _gated(backend, mixed(angle), k, v, 1, gate, FixedBudget(budget)).ours()[1]
        return blocks_visited(blocks) * gate.block_size < 2 * budget

    return mixed(bisect(too_alike, 0, math.pi / 2))


def bisect(too_low: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (middle, high) if too_low(middle) else (low, middle)
    return high


def _gated(backend: str, q: Tensor, k: Tensor, v: Tensor, batch: int, gate: GateLayer, rule: Rule) -> Contest:
    """Ours encodes the new keys, selects and attends, on paged caches. The peer attends to everything."""
    queries, length = len(q) // batch, len(k) // batch
    ends = inputs.causal_ends(queries, length).repeat(batch)
    starts, table = (
        torch.zeros_like(ends),
        torch.arange(len(k) // PAGE_SIZE, dtype=torch.int32).view(batch, -1),
    )
    k, v = k.unflatten(0, (batch, -1)), v.unflatten(0, (batch, -1))
    key_pages, value_pages = (t.view(-1, PAGE_SIZE, GROUPS, WIDTH) for t in (k, v))
    codes, slots = gate.encode_keys(k.flatten(0, 1), backend), torch.arange(batch * length)
    code_pages = codes.view(-1, PAGE_SIZE, *codes.shape[1:]).transpose(1, 2).contiguous().transpose(1, 2)
    new_keys, new_slots = k[:, -queries:].flatten(0, 1), slots.view(batch, -1)[:, -queries:].flatten()

    def ours() -> tuple[Tensor, Tensor]:
        gate.store_codes(new_keys, new_slots, code_pages, backend)
        blocks = select_blocks(
            gate, q, code_pages, rule, starts=starts, ends=ends, page_table=table, backend=backend
        )
        out, _ = ops.block_sparse_attention(
            q,
            key_pages,
            value_pages,
            blocks,
            gate.block_size,
            ends=ends,
            page_table=table,
            trailing_padding=True,
            backend=backend,
        )
        return out, blocks

    def judge(out: Tensor, blocks: Tensor | None = None) -> dict[str, float]:
        if blocks is None:
            every = torch.arange(length // TILE, dtype=torch.int32, device=q.device).expand(
                len(q), GROUPS, -1
            )
            return {"gap": _gap(out, q, k, v, ends, every, TILE)}
        return {
            "gap": _gap(out, q, k, v, ends, blocks, gate.block_size),
            "blocks_kept": _blocks_kept(blocks),
            "blocks_visited": blocks_visited(blocks) if queries > 1 else _blocks_kept(blocks),
        }

    return Contest(ours, {"cuDNN, dense": cudnn(q.unflatten(0, (batch, -1)), k, v)}, judge, LIMITS, LIMITS)


def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Run]:
    def prepare() -> Run:
        queries, keys, values = map(heads_first, (q, k, v))

        def attend() -> tuple[Tensor]:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = scaled_dot_product_attention(
                    queries, keys, values, is_causal=q.shape[1] > 1, enable_gqa=True
                )
            return (out.transpose(1, 2).flatten(0, 1),)  # a view, with one sequence or one query

        return attend

    return prepare


def draw_heads(queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        normal(queries, HEADS, WIDTH),
        normal(keys, GROUPS, WIDTH),
        normal(keys, GROUPS, WIDTH),
    )


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous()


def random_gate(block_size: int, untrained: int = 0) -> GateLayer:
    """The keys gate, or a random ``MLPGate`` of the default size, which costs what a distilled one does."""
    spec = GateSpec(target="gqa", layers=(0,), heads=HEADS, groups=GROUPS, head_dim=WIDTH, scale=WIDTH**-0.5)
    layer = (KeysGate if untrained else MLPGate)(spec, block_size=block_size, dense_layers=()).layer(0)
    assert layer is not None
    return layer.requires_grad_(False).bfloat16()


def _blocks_kept(blocks: Tensor) -> float:
    return (blocks >= 0).sum(2).double().mean().item()


def blocks_visited(blocks: Tensor) -> float:
    """Return the mean size of the union of a thread block's lists, over the second half of the queries."""
    tiles = (
        blocks[len(blocks) // 2 :].unflatten(0, (-1, KERNEL_TILE)).transpose(1, 2).flatten(2).sort().values
    )
    return (tiles.diff(prepend=tiles.new_full((*tiles.shape[:2], 1), -1)) > 0).sum(2).double().mean().item()


def _gap(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, ends: Tensor, blocks: Tensor, block_size: int
) -> float:
    """``k`` and ``v`` are [sequences, N, G, D]."""
    gaps = []
    for row in sample_rows(q).tolist():
        rows, own = slice(row, row + 1), row * len(k) // len(q)
        expected, _ = reference.block_sparse_attention(
            q[rows].float(), k[own], v[own], blocks[rows], block_size, ends=ends[rows]
        )
        gaps.append(gap(out[rows], expected))
    return torch.tensor(gaps).max().item()
