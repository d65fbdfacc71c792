"""Every kernel that a layer can launch, whatever its batch and lengths, to be built ahead.

Each launcher lists its own variants. These functions say which launchers a part of a layer calls.
"""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from tqdm import tqdm

from sparse_attn.layout import coded_channels
from sparse_attn.reference.nsa import BY_KEY_SIZES
from sparse_attn.tilelang_kernels.block_attention import launch as block_attention
from sparse_attn.tilelang_kernels.cache.act_quant import act_quant_kernel
from sparse_attn.tilelang_kernels.cache.packed_kv import unpack_kv_kernel
from sparse_attn.tilelang_kernels.cache.rotate_heads import rotate_heads_kernel
from sparse_attn.tilelang_kernels.cache.step_metadata import advance_kernel
from sparse_attn.tilelang_kernels.cache.store_index_keys import store_index_keys_kernel
from sparse_attn.tilelang_kernels.cache.store_latents import store_latents_kernel
from sparse_attn.tilelang_kernels.cache.store_rows import store_rows_kernel
from sparse_attn.tilelang_kernels.gate import mlp_codes
from sparse_attn.tilelang_kernels.gate.key_codes import key_codes_kernel, query_codes_kernel
from sparse_attn.tilelang_kernels.gate.launch import choice_variants, sampling_variants, score_variants
from sparse_attn.tilelang_kernels.gate.rank_blocks import rank_blocks_kernel
from sparse_attn.tilelang_kernels.indexer import loss
from sparse_attn.tilelang_kernels.indexer.candidates import candidates_kernel
from sparse_attn.tilelang_kernels.nsa import launch as nsa_backward
from sparse_attn.tilelang_kernels.runtime.jit import BUILDING_THREADS, Variant
from sparse_attn.tilelang_kernels.sparse_mla import launch as sparse_mla
from sparse_attn.tilelang_kernels.sparse_mla import merge
from sparse_attn.tilelang_kernels.sparse_mla.block_slots import block_slots_kernel
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.topk import launch as topk
from sparse_attn.tilelang_kernels.topk import select_tokens

MOST_WORKERS = 16


def build(variants: Collection[Variant], device: torch.device | None = None) -> None:
    """Compile side by side, or load from TileLang's cache, under a progress line.

    They are for ``device``, unless TileLang has been given a target.
    """
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    enter = None if device is None else partial(torch.cuda.set_device, device)
    progress = tqdm(total=len(variants), desc="sparse_attn: building kernels", leave=False, delay=1)
    pool, builds = ThreadPoolExecutor(workers, BUILDING_THREADS, enter), []
    try:
        for variant in variants:
            with torch.cuda.device(device or -1):
                variant.trace()
            builds.append(pool.submit(variant.compile))
            builds[-1].add_done_callback(lambda _: progress.update())
        for variant, built in zip(variants, builds, strict=True):
            if error := built.exception():
                raise ValueError(f"cannot compile {variant.name}, which needs nvcc: {error}") from error
    finally:
        pool.shutdown(cancel_futures=True)
        progress.close()


def latent_attention(
    heads: int, hopper: bool, rows: Rows, *, budget: int | None, extra: bool = False, with_sinks: bool = False
) -> Iterator[Variant]:
    """Yield the kernels of ``ops.sparse_mla`` over lists of at most ``budget`` entries, or any."""
    yield from sparse_mla.variants(heads, hopper, rows, extra=extra, with_sinks=with_sinks)
    if budget is None or budget > sparse_mla.LONG_LIST:
        yield from sparse_mla.long_list_variants(heads, hopper, rows, extra=extra, with_sinks=with_sinks)


def mla(
    heads: int, dtype: torch.dtype, hopper: bool, *, packed: bool, budget: int | None
) -> Iterator[Variant]:
    """Yield the kernels of MLA over at most ``budget`` selected tokens, or any, with its cache writes."""
    yield from latent_attention(heads, hopper, Rows(packed=packed), budget=budget)
    yield block_slots_kernel()
    yield store_latents_kernel(dtype, packed)
    yield advance_kernel()
    yield store_rows_kernel()
    if packed:
        yield unpack_kv_kernel()


def gqa(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, capped: bool = False
) -> Iterator[Variant]:
    """Yield the kernels of GQA over selected blocks, its RoPE and its cache writes. ``capped``: by tanh."""
    yield from block_attention.variants(width, dtype, block_size, hopper, fp8=fp8, capped=capped)
    yield advance_kernel()
    yield rotate_heads_kernel(width, dtype)
    yield store_rows_kernel()
    if fp8:
        yield act_quant_kernel(dtype, width, power_of_two=False)


def mla_training(heads: int, indexer: tuple[int, int] | None, hopper: bool) -> Iterator[Variant]:
    """Yield the kernels of MLA's backward pass, and of the loss of an ``indexer``: its heads and width."""
    yield from sparse_mla.backward_variants(heads, hopper, Rows())
    if indexer is not None:
        yield from loss.variants(heads, *indexer, hopper, Rows())


def gqa_training(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, capped: bool
) -> Iterator[Variant]:
    """Yield the kernels of GQA's backward pass."""
    yield from block_attention.backward_variants(width, dtype, block_size, hopper, capped=capped)


def nsa(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, training: bool
) -> Iterator[Variant]:
    """Yield those of its kernels that are TileLang's. Compressed rows are never in FP8."""
    for quantized in {False, fp8}:
        yield from gqa(width, dtype, block_size, hopper, fp8=quantized)
    yield from topk.variants(hopper)
    if training:
        yield from gqa_training(width, dtype, block_size, hopper, capped=False)
    if training and hopper and (width, block_size) == BY_KEY_SIZES:
        yield from nsa_backward.variants(dtype)


def indexer(
    heads: int, width: int, dtype: torch.dtype, hopper: bool, *, interleaved: bool
) -> Iterator[Variant]:
    """Yield the kernels of an indexer, with its cache writes."""
    yield from select_tokens.variants(heads, width, hopper)
    for weight_dtype in (dtype, torch.float32):  # some models keep the heads' weights in float32
        yield store_index_keys_kernel(width, dtype, weight_dtype, interleaved)


def gate(scores: torch.dtype, *, of_indexer: bool) -> Iterator[Variant]:
    """Yield what turns block ``scores`` into a list for each query."""
    yield from choice_variants(scores)
    if of_indexer:
        yield candidates_kernel()


def shared_lists(scores: torch.dtype, hopper: bool) -> Iterator[Variant]:
    """Yield what turns them into a list for each tile of queries."""
    yield rank_blocks_kernel(scores)
    yield from topk.variants(hopper)


def strata(scores: torch.dtype, width: int, dtype: torch.dtype) -> Iterator[Variant]:
    """Yield what turns them into a stratified sample, and merges the strata's outputs of that ``width``."""
    yield from sampling_variants(scores)
    yield merge.merge_attention_kernel(width, dtype, dtype, ways=1, mark_empty=False)


def keys(width: int, block_size: int, dtype: torch.dtype, hopper: bool) -> Iterator[Variant]:
    """Yield the kernels that make and score a ``KeysGate``'s codes, for heads of that ``width``."""
    yield from score_variants(coded_channels(width), block_size, hopper, four_bit=True)
    yield key_codes_kernel(width, dtype)
    yield query_codes_kernel(width, dtype)


def codes(
    head_dim: int,
    width: int,
    block_size: int,
    dtype: torch.dtype,
    hopper: bool,
    *,
    query_hidden: int,
    key_hidden: int,
    of_indexer: bool,
) -> Iterator[Variant]:
    """Yield the kernels that make and score an ``MLPGate``'s codes of that ``width``."""
    if dtype.itemsize == 2:
        yield from mlp_codes.variants(head_dim, query_hidden, width, dtype, summed=of_indexer)
        yield from mlp_codes.variants(head_dim, key_hidden, width, dtype, summed=False)
    yield from score_variants(width, block_size, hopper, four_bit=False)
