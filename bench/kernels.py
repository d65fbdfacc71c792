"""The contests: each kernel alone, and the three steps of sparse attention back to back."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench import inputs, peers
from bench.accuracy import gap, sample_rows, wrong_picks
from bench.contest import Contest
from bench.inputs import INDEX_DIM, INDEX_HEADS, SCALE, TOPK, IndexerInputs
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.layout import KEY_DIM, LATENT_DIM, SCALE_BLOCK

ATTENTION_GAP = 1e-4  # above the rounding of bfloat16, below the typical loss of one key in 2048
SCORE_GAP = 2e-5  # FP8 tensor cores accumulate in less than float32
ROUNDING_GAP = 1e-3  # of FP8 itself: a peer may round ties another way
NEAR_TIES = 0.005  # the share of picks that the rounding of scores may move across the cut

PeerAttention = Callable[[], Callable[[Tensor], Tensor]]


def prefill(backend: str, *, keys: int, heads: int, queries: int = 4096) -> Contest:
    q, kv = inputs.normal(queries, heads, KEY_DIM), inputs.normal(keys, KEY_DIM)
    indices = inputs.uniform_indices(inputs.causal_ends(queries, keys))
    return _attention(backend, q, kv, indices, partial(peers.flashmla_prefill, q, kv))


def decode(backend: str, *, batch: int, heads: int, tokens: int = 1, keys: int = 32768) -> Contest:
    q, cache = inputs.normal(batch * tokens, heads, KEY_DIM), inputs.packed_cache(batch * keys)
    first_slots = keys * torch.arange(batch, dtype=torch.int32).repeat_interleave(tokens)
    slots = first_slots[:, None] + inputs.uniform_indices(torch.full((len(q),), keys))
    return _attention(backend, q, cache, slots, partial(peers.flashmla_decode, q, cache, batch))


def scores(backend: str, *, keys: int, queries: int = 4096) -> Contest:
    indexer = inputs.windowed_indexer(queries, keys)
    return _scores(backend, indexer, {"flops": 2 * int(indexer.ends.sum()) * INDEX_HEADS * INDEX_DIM})


def paged_scores(backend: str, *, batch: int, keys: int) -> Contest:
    return _scores(backend, inputs.paged_indexer(batch, keys), {"bytes": batch * keys * (INDEX_DIM + 4)})


def topk(backend: str, *, rows: int, keys: int) -> Contest:
    """The input is the indexer's output: the speed and the errors of a radix select depend on its spread."""
    indexer = inputs.windowed_indexer(rows, keys)
    values, ends = ops.index_scores(**indexer.arguments, backend=backend), indexer.ends
    sample = sample_rows(values)

    def sglang() -> Run:
        pick = peers.sglang_topk(ends)
        return lambda: (pick(values),)

    def pytorch() -> Run:
        return lambda: (values.topk(TOPK, sorted=False).indices,)

    return Contest(
        ours=lambda: (ops.topk(values, TOPK, ends=ends, backend=backend),),
        peers={"SGLang": sglang, "torch.topk": pytorch},
        judge=lambda picks: {"wrong_picks": wrong_picks(picks[sample], values[sample])},
        limits={"wrong_picks": 0},
        peer_limits={},
        work={"bytes": 4 * int(ends.sum())},
    )


def act_quant(backend: str, *, rows: int, width: int) -> Contest:
    x = inputs.normal(rows, width)
    sample = sample_rows(x)

    def dequantise(values: Tensor, scales: Tensor) -> Tensor:
        return values.double() * scales.repeat_interleave(SCALE_BLOCK, dim=1)

    expected = dequantise(*reference.act_quant(x[sample]))
    return Contest(
        ours=lambda: ops.act_quant(x, backend=backend),
        peers={"SGLang": partial(peers.sglang_quant, x)},
        judge=lambda values, scales: {"gap": gap(dequantise(values[sample], scales[sample]), expected)},
        limits={"gap": 0},
        peer_limits={"gap": ROUNDING_GAP},
        work={"bytes": 3 * x.numel() + 4 * x.numel() // SCALE_BLOCK},
    )


def prefill_pipeline(backend: str, *, keys: int, heads: int = 128, queries: int = 4096) -> Contest:
    q, kv = inputs.normal(queries, heads, KEY_DIM), inputs.normal(keys, KEY_DIM)
    indexer = inputs.windowed_indexer(queries, keys)
    return _pipeline(backend, indexer, q, kv, partial(peers.flashmla_prefill, q, kv))


def decode_pipeline(backend: str, *, batch: int, keys: int, heads: int = 128) -> Contest:
    q, cache = inputs.normal(batch, heads, KEY_DIM), inputs.packed_cache(batch * keys)
    indexer = inputs.paged_indexer(batch, keys)
    return _pipeline(backend, indexer, q, cache, partial(peers.flashmla_decode, q, cache, batch))


def _attention(backend: str, q: Tensor, kv: Tensor, indices: Tensor, peer: PeerAttention) -> Contest:
    def flashmla() -> Run:
        attend = peer()
        return lambda: (attend(indices),)

    return Contest(
        ours=lambda: ops.sparse_mla(q, kv, indices, SCALE, backend=backend)[:1],
        peers={"FlashMLA": flashmla},
        judge=lambda out: {"gap": _attention_gap(out, q, kv, indices)},
        limits={"gap": ATTENTION_GAP},
        peer_limits={"gap": ATTENTION_GAP},
        work={"flops": 2 * indices.numel() * q.shape[1] * (KEY_DIM + LATENT_DIM)},
    )


def _scores(backend: str, indexer: IndexerInputs, work: dict[str, int]) -> Contest:
    sample = sample_rows(indexer.q)
    expected = reference.index_scores(**indexer.take(sample).arguments)
    outside = expected.isneginf()

    def deepgemm() -> Run:
        score = peers.deepgemm_scores(indexer)
        return lambda: (score(),)

    return Contest(
        ours=lambda: (ops.index_scores(**indexer.arguments, backend=backend),),
        peers={"DeepGEMM": deepgemm},
        judge=lambda out: {"gap": gap(out[sample].masked_fill(outside, 0), expected.masked_fill(outside, 0))},
        limits={"gap": SCORE_GAP},
        peer_limits={"gap": SCORE_GAP},
        work=work,
    )


def _pipeline(backend: str, indexer: IndexerInputs, q: Tensor, kv: Tensor, peer: PeerAttention) -> Contest:
    sample = sample_rows(q)
    sampled = indexer.take(sample)
    expected_scores = reference.index_scores(**sampled.arguments)

    def ours() -> tuple[Tensor, Tensor]:
        paged = indexer.page_table is not None
        picks = ops.select_tokens(**indexer.arguments, k=TOPK, slots=paged, backend=backend)
        return picks, ops.sparse_mla(q, kv, picks, SCALE, backend=backend)[0]

    def stack() -> Run:
        score, attend = peers.deepgemm_scores(indexer), peer()
        pick = peers.sglang_topk(indexer.ends, indexer.page_table)
        return lambda: (picks := pick(score()), attend(picks))

    def judge(picks: Tensor, out: Tensor) -> dict[str, float]:
        return {
            "wrong_picks": wrong_picks(sampled.columns(picks[sample]), expected_scores),
            "gap": _attention_gap(out, q, kv, picks),
        }

    return Contest(
        ours=ours,
        peers={"DeepGEMM + SGLang + FlashMLA": stack},
        judge=judge,
        limits={"wrong_picks": NEAR_TIES, "gap": ATTENTION_GAP},
        peer_limits={"gap": ATTENTION_GAP},
    )


def _attention_gap(out: Tensor, q: Tensor, kv: Tensor, indices: Tensor) -> float:
    sample = sample_rows(q)
    return gap(out[sample], reference.sparse_mla(q[sample].float(), kv, indices[sample], SCALE)[0])
