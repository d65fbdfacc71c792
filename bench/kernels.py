"""The contests: each kernel alone."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from bench import inputs, peers
from bench.accuracy import gap, sample_rows, wrong_picks
from bench.contest import Contest
from bench.inputs import SCALE, TOPK, IndexerInputs
from bench.sources import INDEX_DIM, INDEX_HEADS, RANDOM, Random, normal
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.layout import KEY_DIM, LATENT_DIM, SCALE_BLOCK

ATTENTION_GAP = 1e-4  # above the rounding of bfloat16, below the typical loss of one key in 2048
SCORE_GAP = 2e-5  # FP8 tensor cores accumulate in less than float32
ROUNDING_GAP = 1e-3  # of FP8 itself: a peer may round ties another way

PeerAttention = Callable[[], Callable[[Tensor], Tensor]]


def prefill(backend: str, *, keys: int, heads: int, queries: int = 4096, source: Random = RANDOM) -> Contest:
    q, kv = normal(queries, heads, KEY_DIM), normal(keys, KEY_DIM)
    indices = source.picks(inputs.causal_ends(queries, keys), TOPK)
    return attention(backend, q, kv, indices, partial(peers.flashmla_prefill, q, kv))


def decode(
    backend: str, *, batch: int, heads: int, tokens: int = 1, keys: int = 32768, source: Random = RANDOM
) -> Contest:
    q, cache, slots = inputs.decode_step(batch, tokens, heads, keys, source)
    return attention(backend, q, cache, slots, partial(peers.flashmla_decode, q, cache, batch))


def scores(backend: str, *, keys: int, queries: int = 4096, source: Random = RANDOM) -> Contest:
    indexer = inputs.windowed_indexer(queries, keys, source)
    return scoring(backend, indexer, {"fp8_flops": 2 * int(indexer.ends.sum()) * INDEX_HEADS * INDEX_DIM})


def paged_scores(backend: str, *, batch: int, keys: int, source: Random = RANDOM) -> Contest:
    return scoring(
        backend, inputs.paged_indexer(batch, keys, source), {"bytes": batch * keys * (INDEX_DIM + 4)}
    )


def topk(backend: str, *, rows: int, keys: int, source: Random = RANDOM) -> Contest:
    """The input is the indexer's output: the speed and the errors of a radix select depend on its spread."""
    indexer = inputs.windowed_indexer(rows, keys, source)
    return picking(backend, ops.index_scores(**indexer.arguments, backend=backend), indexer.ends)


def act_quant(backend: str, *, rows: int, width: int) -> Contest:
    return quantising(backend, normal(rows, width))


def picking(backend: str, values: Tensor, ends: Tensor) -> Contest:
    sample = sample_rows(values)

    def sglang() -> Run:
        pick = peers.sglang_topk(ends)
        return lambda: (pick(values),)

    def deepselect() -> Run:
        pick = peers.deepselect_topk(values, ends)
        return lambda: (pick(),)

    def pytorch() -> Run:
        return lambda: (values.topk(TOPK, sorted=False).indices,)

    return Contest(
        ours=lambda: (ops.topk(values, TOPK, ends=ends, backend=backend),),
        peers={"SGLang": sglang, "DeepSelect": deepselect, "torch.topk": pytorch},
        judge=lambda picks: {"wrong_picks": wrong_picks(picks[sample], values[sample])},
        limits={"wrong_picks": 0},
        peer_limits={},
        work={"bytes": 4 * int(ends.sum())},
    )


def quantising(backend: str, x: Tensor) -> Contest:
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


def attention(
    backend: str, q: Tensor, kv: Tensor, indices: Tensor, peer: PeerAttention | None = None
) -> Contest:
    def flashmla(peer: PeerAttention) -> Run:
        attend = peer()
        return lambda: (attend(indices),)

    return Contest(
        ours=lambda: ops.sparse_mla(q, kv, indices, SCALE, backend=backend)[:1],
        peers={"FlashMLA": partial(flashmla, peer)} if peer else {},
        judge=lambda out: {"gap": attention_gap(out, q, kv, indices)},
        limits={"gap": ATTENTION_GAP},
        peer_limits={"gap": ATTENTION_GAP},
        work={
            "flops": 2 * indices.numel() * q.shape[1] * (KEY_DIM + LATENT_DIM),
            "bytes": len(indices.unique()) * kv.shape[-1] * kv.element_size()
            + q.nbytes
            + q[..., :LATENT_DIM].nbytes,
        },
    )


def scoring(backend: str, indexer: IndexerInputs, work: dict[str, int]) -> Contest:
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


def attention_gap(out: Tensor, q: Tensor, kv: Tensor, indices: Tensor) -> float:
    sample = sample_rows(q)
    return gap(out[sample], reference.sparse_mla(q[sample].float(), kv, indices[sample], SCALE)[0])
