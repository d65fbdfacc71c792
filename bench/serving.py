"""What the serving features cost: drafts, latents in host memory, and an FP8 cache for GQA."""

from typing import Any

import torch
from torch import Tensor

from bench.accuracy import check_error, gap
from bench.blocks import GROUPS, HEADS, WIDTH
from bench.case import OURS, Options, Results
from bench.contest import Contest
from bench.kernels import ATTENTION_GAP
from bench.sources import normal
from bench.step import CONFIG, STEP_GAP
from bench.timing import ROUNDS, Captured, Run, median_microseconds
from sparse_attn import LatentCache, SequencePool, SparseMLA, ops
from sparse_attn.batch import PAGE_SIZE
from sparse_attn.reference.quantization import dequantize

PIECE = 1 << 15  # tokens of a prompt that are drawn at once
SINGLE, RESIDENT = "One decode step", "Latents on the GPU"


def drafts(options: Options, *, count: int, branches: int, keys: int) -> Results:
    """A layer's call on ``count`` drafts, of which ``branches`` follow the context and the rest a chain."""
    pool = SequencePool(keys + 2 * count * PAGE_SIZE)
    cache, sequence = LatentCache("fp8", pool=pool), pool.add()
    with options.device:
        layer, x = SparseMLA(CONFIG, backend=options.backend).bfloat16(), normal(1, count, CONFIG.hidden_size)
        with pool.step({sequence: keys - count}):
            layer(normal(1, keys - count, CONFIG.hidden_size), cache=cache)
    # A graph is captured inside a step, so it repeats that step's work on the GPU, copies of pages included.
    with pool.step({sequence: [-1] * branches + list(range(branches - 1, count - 1))}):
        steps = [pool.plan((1, count), x.device)]  # the graphs read their tensors
        verify = Captured(lambda: (layer(x, cache=cache),))
    pool.accept(sequence, -1)
    with pool.step({sequence: 1}):
        steps.append(pool.plan((1, 1), x.device))
        single = Captured(lambda: (layer(x[:, :1], cache=cache),))
    error = gap(verify.outputs[0][:, :1], single.outputs[0])
    check_error("gap", error, STEP_GAP)
    times = median_microseconds({OURS: verify, SINGLE: single})
    return {OURS: {"gap": error, "us": round(times[OURS], 2)}, SINGLE: {"us": round(times[SINGLE], 2)}}


def offload(options: Options, *, keys: int) -> Results:
    """A replayed step on a static FP8 cache. GPU bytes are the cache's own and a step's working memory."""
    with options.device:
        layer, x = SparseMLA(CONFIG, backend=options.backend).bfloat16(), normal(1, 1, CONFIG.hidden_size)
        layer(normal(1, 4096, CONFIG.hidden_size))  # so that libraries' workspaces are not counted
    calls, results = {}, {}
    for side in (OURS, RESIDENT):
        torch.manual_seed(0)
        before, cache = torch.cuda.memory_allocated(), LatentCache("fp8", capacity=keys, offload=side == OURS)
        with options.device:
            for first in range(0, keys - ROUNDS - 3, PIECE):
                layer(normal(1, min(PIECE, keys - ROUNDS - 3 - first), CONFIG.hidden_size), cache=cache)
        torch.cuda.reset_peak_memory_stats()
        layer(x, cache=cache)
        results[side] = {"gpu_bytes": float(torch.cuda.max_memory_allocated() - before)}
        calls[side] = Captured(lambda cache=cache: (layer(x, cache=cache),))  # type: ignore[misc]
    check_error("gap", gap(calls[OURS].outputs[0], calls[RESIDENT].outputs[0]), ATTENTION_GAP)
    return {side: results[side] | {"us": round(us, 2)} for side, us in median_microseconds(calls).items()}


def fp8_gqa(backend: str, *, batch: int, queries: int, keys: int, budget: int) -> Contest:
    """Block-sparse attention alone, in blocks of 64 that all of a sequence's queries share."""
    q, count = normal(batch * queries, HEADS, WIDTH), keys // PAGE_SIZE
    cached = [ops.act_quant(normal(batch * count, PAGE_SIZE, GROUPS, WIDTH)) for _ in range(2)]
    (k, k_scale), (v, v_scale) = ((rows, scale[..., 0]) for rows, scale in cached)
    wide = dequantize(k, k_scale, q.dtype), dequantize(v, v_scale, q.dtype)
    table = torch.randperm(batch * count).int().view(batch, count)
    blocks = (
        torch.rand(batch, GROUPS, count).topk(budget // PAGE_SIZE).indices.int().repeat_interleave(queries, 0)
    )

    def attend(k: Tensor, v: Tensor, **scales: Any) -> Run:
        return lambda: ops.block_sparse_attention(
            q, k, v, blocks, PAGE_SIZE, page_table=table, backend=backend, **scales
        )[:1]

    (expected,), limits = attend(*wide)(), {"gap": ATTENTION_GAP}
    ours, peers = (
        attend(k, v, key_scale=k_scale, value_scale=v_scale),
        {"bfloat16 cache": lambda: attend(*wide)},
    )
    return Contest(ours, peers, lambda out: {"gap": gap(out, expected)}, limits, limits)
