"""The contests of ``sparse_attn.compat``: each adapter beside the op under it, and dense decode."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bench import inputs, kernels, peers
from bench.accuracy import gap, sample_rows
from bench.contest import Contest
from bench.inputs import PAGE_SIZE, SCALE, TOPK
from bench.sources import RANDOM, normal
from bench.timing import Run
from sparse_attn import ops, reference
from sparse_attn.compat import deep_gemm, flash_mla, sglang
from sparse_attn.layout import FP8, KEY_DIM, LATENT_DIM
from sparse_attn.ops.compat import mapped_topk

BARE = "The op alone"


def flash_mla_sparse_fwd(backend: str, *, keys: int, heads: int, queries: int = 4096) -> Contest:
    q, kv = normal(queries, heads, KEY_DIM), normal(keys, KEY_DIM)
    indices = RANDOM.picks(inputs.causal_ends(queries, keys), TOPK)
    return _beside_op(
        backend,
        kernels.attention(backend, q, kv, indices),
        lambda: flash_mla.flash_mla_sparse_fwd(q, kv[:, None], indices[:, None], SCALE)[:1],
    )


def flash_mla_with_kvcache(backend: str, *, batch: int, heads: int, keys: int = 32768) -> Contest:
    q, cache, slots = inputs.decode_step(batch, 1, heads, keys)
    pages, (plan, _) = cache.view(FP8).unsqueeze(2), flash_mla.get_mla_metadata()
    decode = partial(
        flash_mla.flash_mla_with_kvcache, q[:, None], pages, None, None, LATENT_DIM, plan, None, SCALE
    )
    return _beside_op(
        backend,
        kernels.attention(backend, q, cache, slots),
        lambda: (decode(is_fp8_kvcache=True, indices=slots[:, None])[0][:, 0],),
    )


def fp8_mqa_logits(backend: str, *, keys: int, queries: int = 4096) -> Contest:
    given = inputs.windowed_indexer(queries, keys)
    arguments = (
        given.q,
        (given.keys, given.key_scale),
        given.weights,
        torch.zeros_like(given.ends),
        given.ends,
    )
    return _beside_op(
        backend, kernels.scoring(backend, given, {}), lambda: (deep_gemm.fp8_mqa_logits(*arguments),)
    )


def fp8_paged_mqa_logits(backend: str, *, batch: int, keys: int) -> Contest:
    given = inputs.paged_indexer(batch, keys)
    assert given.pages is not None and given.page_table is not None
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths := given.ends[:, None], PAGE_SIZE, 1)
    arguments = given.q[:, None], given.pages, given.weights, lengths, given.page_table, plan, keys
    return _beside_op(
        backend, kernels.scoring(backend, given, {}), lambda: (deep_gemm.fp8_paged_mqa_logits(*arguments),)
    )


def fast_topk_v2(backend: str, *, rows: int, keys: int) -> Contest:
    contest, scores, ends = _topk(backend, rows, keys)
    return _beside_op(backend, contest, lambda: (sglang.fast_topk_v2(scores, ends, TOPK),))


def fast_topk_transform_fused(backend: str, *, rows: int, keys: int) -> Contest:
    """A decode step. Each request's table maps a column to itself, so that both sides give the same picks."""
    contest, scores, ends = _topk(backend, rows, keys)
    table, requests = torch.arange(keys).int().repeat(rows, 1), torch.arange(rows + 1).int()
    contest = _beside_op(
        backend, contest, lambda: (sglang.fast_topk_transform_fused(scores, ends, table, requests, TOPK),)
    )
    looking_up = {
        "The op, with the lookup": lambda: lambda: (mapped_topk(scores, TOPK, None, ends, None, table),)
    }
    return replace(contest, peers={**contest.peers, **looking_up})


def act_quant(backend: str, *, rows: int, width: int) -> Contest:
    x = normal(rows, width)
    return _beside_op(backend, kernels.quantising(backend, x), lambda: sglang.act_quant(x))


def dense_decode(backend: str, *, batch: int, keys: int, heads: int) -> Contest:
    q, cache = normal(batch, heads, KEY_DIM), normal(batch * keys // PAGE_SIZE, PAGE_SIZE, KEY_DIM)
    table, lengths = torch.randperm(len(cache)).int().view(batch, -1), torch.full((batch,), keys).int()
    sample, pages, (plan, _) = sample_rows(q), cache.unsqueeze(2), flash_mla.get_mla_metadata()
    decode = partial(flash_mla.flash_mla_with_kvcache, q[:, None], pages, table, lengths, LATENT_DIM, plan)
    expected = reference.dense_mla(q[sample].float(), cache, SCALE, page_table=table[sample])[0]

    def flashmla() -> Run:
        attend = peers.flashmla_dense(q, cache, table)
        return lambda: (attend(),)

    sides: dict[str, Callable[[], Run]] = {"FlashMLA": flashmla}
    if backend == "auto":
        sides["Through compat"] = lambda: lambda: (decode(softmax_scale=SCALE)[0][:, 0],)
    return Contest(
        ours=lambda: ops.dense_mla(q, cache, SCALE, ends=lengths, page_table=table, backend=backend)[:1],
        peers=sides,
        judge=lambda out: {"gap": gap(out[sample], expected)},
        limits={"gap": kernels.ATTENTION_GAP},
        peer_limits={"gap": kernels.ATTENTION_GAP},
        work={"flops": 2 * batch * keys * heads * (KEY_DIM + LATENT_DIM), "bytes": cache.nbytes},
    )


def _topk(backend: str, rows: int, keys: int) -> tuple[Contest, Tensor, Tensor]:
    indexer = inputs.windowed_indexer(rows, keys)
    scores = ops.index_scores(**indexer.arguments, backend=backend)
    return kernels.picking(backend, scores, indexer.ends), scores, indexer.ends


def _beside_op(backend: str, of_op: Contest, adapter: Run) -> Contest:
    if backend != "auto":
        raise ValueError(f"the adapters run the default backend, got {backend!r}; leave --backend out")
    return replace(of_op, ours=adapter, peers={BARE: lambda: of_op.ours}, peer_limits=of_op.limits, work={})
