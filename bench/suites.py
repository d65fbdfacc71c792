"""Every case that is measured, by suite."""

import pkgutil
from collections.abc import Callable
from functools import partial

from bench import blocks, kernels
from bench.case import Case, K, Options, Results
from bench.contest import Contest, race


def _contest(build: Callable[..., Contest], **params: int) -> Case:
    return Case(partial(race, build), params)


def _late(function: str, **params: int) -> Case:
    """A case whose module imports transformers, which a run of kernels alone should not wait for."""
    return Case(partial(_import_and_call, function), params)


def _import_and_call(function: str, options: Options, **params: int) -> Results:
    return pkgutil.resolve_name(function)(options, **params)


SUITES: dict[str, list[Case]] = {
    "prefill": [
        _contest(kernels.prefill, keys=keys, heads=heads)
        for heads in (128, 64, 16, 8)
        for keys in (8 * K, 32 * K, 128 * K)
    ],
    "decode": [
        *(_contest(kernels.decode, batch=batch, heads=128) for batch in (1, 8, 64)),
        _contest(kernels.decode, batch=128, tokens=2, heads=128),
        *(_contest(kernels.decode, batch=batch, heads=heads) for heads in (64, 16) for batch in (1, 64)),
    ],
    "scores": [_contest(kernels.scores, keys=keys) for keys in (32 * K, 128 * K)],
    "paged_scores": [_contest(kernels.paged_scores, batch=batch, keys=128 * K) for batch in (1, 8, 64)],
    "topk": [
        _contest(kernels.topk, rows=4096, keys=32 * K),
        *(_contest(kernels.topk, rows=rows, keys=128 * K) for rows in (4096, 64, 1)),
    ],
    "act_quant": [_contest(kernels.act_quant, rows=16 * K, width=7168)],
    "prefill_pipeline": [_contest(kernels.prefill_pipeline, keys=keys) for keys in (8 * K, 32 * K, 128 * K)],
    "decode_pipeline": [_contest(kernels.decode_pipeline, batch=batch, keys=128 * K) for batch in (1, 8, 64)],
    "block_prefill": [_contest(blocks.block_prefill, keys=128 * K, blocks=55)],
    "shared_prefill": [_contest(blocks.shared_prefill, keys=128 * K, blocks=55)],
    "token_prefill": [
        _contest(blocks.token_prefill, keys=128 * K, budget=4 * K, block_size=size) for size in (64, 128)
    ],
    "gated_decode": [
        _contest(blocks.gated_decode, batch=16, keys=128 * K, budget=4 * K, block_size=size)
        for size in (64, 128)
    ],
    "layer": [
        _late("bench.layer:alone", tokens=128 * K),
        _late("bench.layer:alone", tokens=128 * K // 10),
        _late("bench.layer:beside_stock", up_to=128 * K),
    ],
    "quality": [_late("bench.quality:against_dense", tokens=32 * K, windows=6, facts=16, budget=512)],
}
