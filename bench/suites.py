"""Every case that is measured, by suite."""

import pkgutil
from collections.abc import Callable
from functools import partial

from bench import (
    adapters,
    auto,
    backward,
    blocks,
    ceilings,
    deepseek_v4,
    engine,
    grouped,
    kernels,
    nsa,
    pipelines,
    prompts,
    sampling,
    serving,
    step,
)
from bench.case import Case, K, Options, Results
from bench.contest import Contest, race


def _contest(build: Callable[..., Contest], **params: int) -> Case:
    return Case(partial(race, build), params)


def _adapter(build: Callable[..., Contest], **params: int) -> Case:
    return Case(partial(race, build), params, build.__name__)


def _both(build: Callable[..., Contest], *cases: dict[str, int]) -> list[Case]:
    """Each case on random inputs, then each on the example model's."""
    return [_contest(build, **params, **real) for real in ({}, {"real": 1}) for params in cases]


def _late(function: str, **params: int) -> Case:
    """A case whose module imports transformers, which a run of kernels alone should not wait for."""
    return Case(partial(_import_and_call, function), params)


def _model(title: str, shape: str, **params: int) -> Case:
    return Case(partial(_import_and_call, "bench.models:generate", shape=shape), params, title)


def _import_and_call(function: str, options: Options, **params: int | str) -> Results:
    return pkgutil.resolve_name(function)(options, **params)


LENGTHS = (4 * K, 8 * K, 32 * K, 128 * K, K * K)
V4_SIZES = ({"heads": 64, "topk": 512}, {"heads": 128, "topk": 1024})
GATED = {"candidates": 8 * K}
# SmolLM2-135M's own logits give 284 in blocks of 16 and 257 in 64s, 8K into a novel with a budget of 512.
LOCAL = {"union": 280}
GATES = [{"block_size": 64}, {"block_size": 128}, *({"block_size": n, "untrained": 1} for n in (16, 32, 64))]
FAMILIES = (
    *("hy_v4", "axk2", "dots3_note", "dots3_note with a window", "mistral_large4", "glm5_next"),
    *("deepseek_v4", "deepseek_v4 with heavy compression", "qwen4_exp", "minimax_m3_vl", "kolibri1_1"),
)

SUITES: dict[str, list[Case]] = {
    "ceilings": [Case(ceilings.measure, {})],
    "generate": [
        _model("Llama-3.1-8B", "llama", layers=32, tokens=K, compiled=1),
        _model("Llama-3.1-8B", "llama", layers=32, tokens=8 * K),
        *(_model("Llama-3.1-8B", "llama", layers=32, tokens=tokens, **LOCAL) for tokens in LENGTHS[2:4]),
        _model("Llama-3.1-8B", "llama", layers=4, tokens=512 * K),
        _model("Qwen3-30B-A3B", "qwen3_moe", layers=4, tokens=128 * K),
        _model("DeepSeek-V3.2", "deepseek_v32", layers=3, tokens=32 * K, compiled=1),
    ],
    "pool": [_late("bench.models:pool", layers=8, sequences=8, tokens=128 * K)],
    "eager_step": [
        _late("bench.models:eager_step", layers=8, tokens=8 * K, **kind)
        for kind in ({}, {"beams": 4}, {"drafts": 4})
    ],
    "mixed_step": [
        _late("bench.models:mixed_step", layers=8, decodes=8, chunks=chunks, tokens=32 * K, **more)
        for chunks, more in ((1, {}), (4, {}), (4, {"long": 4 * K}))
    ],
    "first_call": [_late("bench.models:first_call", tokens=8 * K)],
    "prefill": [
        *_both(kernels.prefill, *({"keys": n, "heads": h} for h in (128, 16) for n in LENGTHS[1:4])),
        *(_contest(kernels.prefill, keys=keys, heads=64) for keys in LENGTHS[1:4]),
    ],
    "decode": _both(
        kernels.decode,
        *({"batch": batch, "heads": 128} for batch in (1, 8, 32, 64)),
        {"batch": 128, "tokens": 2, "heads": 128},
        *({"batch": batch, "heads": 16} for batch in (1, 64)),
    ),
    "v4_prefill": [_contest(deepseek_v4.prefill, keys=128 * K, **sizes) for sizes in V4_SIZES],
    "v4_decode": [
        _contest(deepseek_v4.decode, batch=batch, **sizes) for sizes in V4_SIZES for batch in (1, 64)
    ],
    "scores": _both(kernels.scores, {"keys": 32 * K}, {"keys": 128 * K}),
    "paged_scores": _both(kernels.paged_scores, *({"batch": batch, "keys": 128 * K} for batch in (1, 8, 64))),
    "topk": _both(
        kernels.topk,
        {"rows": 4096, "keys": 32 * K},
        *({"rows": rows, "keys": 128 * K} for rows in (4096, 64, 1)),
    ),
    "act_quant": [_contest(kernels.act_quant, rows=16 * K, width=7168)],
    "dense_decode": [
        _contest(adapters.dense_decode, batch=64, keys=8 * K, heads=heads) for heads in (16, 128)
    ],
    "compat": [
        _adapter(adapters.flash_mla_sparse_fwd, keys=32 * K, heads=128),
        *(_adapter(adapters.flash_mla_with_kvcache, batch=batch, heads=128) for batch in (1, 64)),
        _adapter(adapters.fp8_mqa_logits, keys=32 * K),
        _adapter(adapters.fp8_paged_mqa_logits, batch=8, keys=128 * K),
        _adapter(adapters.fast_topk_v2, rows=4096, keys=32 * K),
        _adapter(adapters.fast_topk_transform_fused, rows=64, keys=128 * K),
        _adapter(adapters.act_quant, rows=16 * K, width=7168),
    ],
    "prefill_pipeline": [
        *(_contest(pipelines.prefill, keys=keys) for keys in LENGTHS),
        _contest(pipelines.prefill, keys=128 * K, real=1),
    ],
    "decode_pipeline": [
        *(_contest(pipelines.decode, batch=16, keys=keys) for keys in LENGTHS),
        *_both(pipelines.decode, *({"batch": batch, "keys": 128 * K} for batch in (1, 64))),
    ],
    "gated_prefill_pipeline": [
        _contest(pipelines.prefill, keys=32 * K, **GATED),
        *_both(pipelines.prefill, *({"keys": keys} | GATED for keys in LENGTHS[3:])),
        *(_contest(pipelines.prefill, keys=keys, **GATED, wide=1) for keys in LENGTHS[3:]),
    ],
    "gated_decode_pipeline": [
        *(_contest(pipelines.decode, batch=16, keys=keys, **GATED) for keys in LENGTHS[2:4]),
        *_both(
            pipelines.decode, {"batch": 64, "keys": 128 * K} | GATED, {"batch": 16, "keys": K * K} | GATED
        ),
        _contest(pipelines.decode, batch=64, keys=128 * K, **GATED, wide=1),
        _contest(pipelines.decode, batch=16, keys=K * K, **GATED, wide=1),
    ],
    "layer_step": [Case(step.decode, {"batch": 1, "keys": 128 * K})],
    "short_prompt": [_contest(step.short_prompt, tokens=tokens) for tokens in (64, 192, 384, 512, 2048)],
    "block_prefill": [_contest(blocks.block_prefill, keys=128 * K, blocks=55)],
    "shared_prefill": [_contest(blocks.shared_prefill, keys=128 * K, blocks=55)],
    "token_prefill": [_contest(blocks.token_prefill, keys=128 * K, budget=4 * K, **gate) for gate in GATES],
    "prompt": [
        _contest(prompts.selected, keys=keys, budget=2 * K, block_size=size, **lists, **peer)
        for keys, peer in ((32 * K, {}), (128 * K, {"flex": 1}))
        for size in (16, 64)
        for lists in ({}, LOCAL)
    ],
    "padded_prompt": [
        _contest(prompts.padded, keys=128 * K, budget=2 * K, block_size=size, **LOCAL) for size in (16, 64)
    ],
    "fp8_prompt": [
        _contest(prompts.fp8_cache, keys=128 * K, budget=2 * K, block_size=size, **lists)
        for size in (16, 64)
        for lists in ({}, LOCAL)
    ],
    "window_prompt": [
        _contest(prompts.windowed, keys=32 * K, **window) for window in ({}, {"window": 4 * K})
    ],
    "gated_decode": [
        _contest(blocks.gated_decode, batch=16, keys=128 * K, budget=4 * K, **gate) for gate in GATES
    ],
    "auto_budget": [
        _contest(auto.auto_budget, batch=batch, queries=queries, keys=128 * K, budget=4 * K, **rule)
        for batch, queries in ((16, 1), (1, 4 * K))
        for rule in ({"block_size": 64}, {"block_size": 16}, {"block_size": 16, "sampled": 1})
    ],
    "sampling": [
        _contest(sampling.layer_step, batch=batch, queries=queries, keys=128 * K, heads=heads, **gate)
        for batch, queries in ((16, 1), (1, K))
        for heads in (128, 16)
        for gate in ({}, {"untrained": 1})
    ],
    "drafts": [Case(serving.drafts, {"count": 4, "branches": n, "keys": 128 * K}) for n in (1, 2)],
    "offload": [Case(serving.offload, {"keys": K * K})],
    "fp8_gqa": [
        _contest(serving.fp8_gqa, batch=batch, queries=queries, keys=128 * K, budget=4 * K)
        for batch, queries in ((16, 1), (1, 4 * K))
    ],
    "engine_attention": [
        _contest(engine.attention, batch=16, keys=128 * K, budget=4 * K, **more)
        for more in ({}, {"fp8": 1}, {"chunk": 2 * K})
    ],
    "engine_indexer": [
        _contest(engine.indexer, batch=16, keys=128 * K, **GATED, **more) for more in ({}, {"chunk": 2 * K})
    ],
    "backward": _both(backward.sparse_mla, *({"keys": 32 * K, "heads": heads} for heads in (128, 64, 16))),
    "block_backward": [_contest(backward.block_sparse, keys=128 * K, blocks=55)],
    "nsa_fla": [_contest(nsa.against_fla, keys=64 * K, backward=backward) for backward in (0, 1)],
    "nsa_dense": [_contest(nsa.against_dense, keys=64 * K, heads=64, groups=groups) for groups in (4, 16)],
    "nsa_twins": [Case(nsa.twin, {"dense": dense, "seed": 0}) for dense in (1, 0)],
    "grouped": [
        _adapter(family, batch=batch, queries=queries, keys=64 * K)
        for family in (grouped.qwen4, grouped.minimax)
        for batch, queries in ((1, 64 * K), (16, 1))
    ],
    "layer": [
        _late("bench.layer:alone", tokens=128 * K),
        _late("bench.layer:alone", tokens=128 * K // 10),
        _late("bench.layer:beside_stock", up_to=128 * K),
    ],
    "training_layer": [
        _late("bench.layer:alone", tokens=32 * K, backward=1),
        _late("bench.layer:beside_stock", up_to=32 * K, backward=1),
    ],
    "families": [
        Case(partial(_import_and_call, "bench.families:prefill", family=name), {"tokens": 128 * K}, name)
        for name in FAMILIES
    ],
    "quality": [_late("bench.quality:against_dense", tokens=32 * K, windows=6, facts=16, budget=512)],
}
