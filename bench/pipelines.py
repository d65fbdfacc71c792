"""The contests of the whole path: scores, top-k and attention back to back, alone or behind a gate."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench import dense, inputs, peers
from bench.accuracy import sample_rows, wrong_picks
from bench.contest import Contest
from bench.inputs import PAGE_SIZE, SCALE, TOPK, IndexerInputs
from bench.kernels import ATTENTION_GAP, PeerAttention, attention_gap
from bench.sources import GATE_BLOCK, RANDOM, Random, normal
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.gates import GateLayer, select_blocks
from sparse_attn.layout import KEY_DIM

STACK = "DeepGEMM + SGLang + FlashMLA"
NEAR_TIES = 0.005  # the share of picks that the rounding of scores may move across the cut
PEER_SCORES = 1 << 30  # that the peers hold at once: 4 GiB


def prefill(
    backend: str,
    *,
    keys: int,
    candidates: int = 0,
    heads: int = 128,
    queries: int = 4096,
    source: Random = RANDOM,
) -> Contest:
    q, kv = normal(queries, heads, KEY_DIM), normal(keys, KEY_DIM)
    indexer = inputs.windowed_indexer(queries, keys, source)
    others = {"cuDNN, dense": partial(dense.prefill, queries, heads, keys)}
    return _contest(
        backend, indexer, q, kv, partial(peers.flashmla_prefill, q, kv), others, candidates, source
    )


def decode(
    backend: str, *, batch: int, keys: int, candidates: int = 0, heads: int = 128, source: Random = RANDOM
) -> Contest:
    q, cache = normal(batch, heads, KEY_DIM), inputs.packed_cache(batch * keys)
    indexer = inputs.paged_indexer(batch, keys, source)
    attention = partial(peers.flashmla_decode, q, cache, batch)
    others = {"FlashMLA, dense": partial(dense.decode, q, keys)}
    return _contest(backend, indexer, q, cache, attention, others, candidates, source)


def _contest(
    backend: str,
    indexer: IndexerInputs,
    q: Tensor,
    kv: Tensor,
    attention: PeerAttention,
    dense_peers: Mapping[str, Callable[[], Run]],
    candidates: int,
    source: Random,
) -> Contest:
    """Dense attention runs beside the exact path on random inputs only: its time is the same on any."""
    sample, paged = sample_rows(q), indexer.page_table is not None
    sampled = indexer.take(sample)
    exact_scores = reference.index_scores(**sampled.arguments)
    choose = _gating(backend, source.gate(), indexer, candidates) if candidates else lambda: None

    def ours() -> tuple[Tensor, ...]:
        blocks = choose()
        picks = ops.select_tokens(
            **indexer.arguments, k=TOPK, slots=paged, blocks=blocks, block_size=GATE_BLOCK, backend=backend
        )
        out, _ = ops.sparse_mla(q, kv, picks, SCALE, backend=backend)
        return (picks, out) if blocks is None else (picks, out, blocks)

    def stack() -> Run:
        step = max(1, PEER_SCORES // exact_scores.shape[1])
        parts = [indexer.take(rows) for rows in torch.arange(len(q), device=q.device).split(step)]
        stages = [(peers.deepgemm_scores(p), peers.sglang_topk(p.ends, p.page_table)) for p in parts]
        attend = attention()

        def run() -> tuple[Tensor, Tensor]:
            picks = [pick(score()) for score, pick in stages]
            return (joined := picks[0] if len(picks) == 1 else torch.cat(picks)), attend(joined)

        return run

    def judge(picks: Tensor, out: Tensor, blocks: Tensor | None = None) -> dict[str, float]:
        columns, figures, scores = sampled.columns(picks[sample]), {}, exact_scores
        if blocks is not None:
            figures["recall"] = 1 - wrong_picks(columns, scores)
            block_of = torch.arange(scores.shape[1], device=scores.device) // GATE_BLOCK
            passed = torch.stack([torch.isin(block_of, own) for own in blocks[sample]])
            scores = scores.masked_fill(~passed, -torch.inf)
        return figures | {
            "wrong_picks": wrong_picks(columns, scores),
            "gap": attention_gap(out, q, kv, picks),
        }

    return Contest(
        ours=ours,
        peers={STACK: stack},
        judge=judge,
        limits={"wrong_picks": NEAR_TIES, "gap": ATTENTION_GAP},
        peer_limits={"gap": ATTENTION_GAP},
        references=dense_peers if source is RANDOM and not candidates else {},
    )


def _gating(backend: str, gate: GateLayer, indexer: IndexerInputs, candidates: int) -> Callable[[], Tensor]:
    """Return the gate's part of a step: encode and cache the new keys, then choose each query's blocks."""
    shown, ends, table = indexer.shown, indexer.ends, indexer.page_table
    length, batch = len(shown.keys), 1 if table is None else len(table)
    if table is None:
        table = torch.arange(length // PAGE_SIZE, dtype=torch.int32)[None]
    codes = gate.encode_keys(shown.keys, backend)
    pool = inputs.in_pages(codes.view(torch.uint8), table).view(codes.dtype)
    new_columns, starts = torch.arange(length - len(ends) // batch, length), torch.zeros_like(ends)
    slots = (table[:, new_columns // PAGE_SIZE] * PAGE_SIZE + new_columns % PAGE_SIZE).flatten()
    new_keys = shown.keys[new_columns.repeat(batch)]

    def choose() -> Tensor:
        gate.store_codes(new_keys, slots, pool, backend)
        where: dict[str, Any] = {
            "starts": starts,
            "ends": ends,
            "page_table": table,
            "weights": shown.weights,
        }
        return select_blocks(gate, shown.q, pool, candidates, **where, backend=backend)[:, 0]

    return choose
