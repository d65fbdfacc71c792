"""Every kernel that a layer can launch in inference, whatever its batch and lengths, to be built ahead.

Each launcher lists its own variants. These functions say which launchers a part of a layer calls.
"""

import logging
from collections.abc import Iterator

import torch

from sparse_attn.tilelang_kernels.block_attention import launch as block_attention
from sparse_attn.tilelang_kernels.cache.act_quant import act_quant_kernel
from sparse_attn.tilelang_kernels.cache.packed_kv import unpack_kv_kernel
from sparse_attn.tilelang_kernels.cache.step_metadata import advance_kernel
from sparse_attn.tilelang_kernels.cache.store_index_keys import store_index_keys_kernel
from sparse_attn.tilelang_kernels.cache.store_latents import store_latents_kernel
from sparse_attn.tilelang_kernels.cache.store_rows import store_rows_kernel
from sparse_attn.tilelang_kernels.gate import mlp_codes
from sparse_attn.tilelang_kernels.gate.launch import score_variants
from sparse_attn.tilelang_kernels.gate.rank_blocks import rank_blocks_kernel
from sparse_attn.tilelang_kernels.indexer.candidates import candidates_kernel
from sparse_attn.tilelang_kernels.runtime.jit import Variant, logger
from sparse_attn.tilelang_kernels.sparse_mla import launch as sparse_mla
from sparse_attn.tilelang_kernels.topk import launch as topk
from sparse_attn.tilelang_kernels.topk import select_tokens


def build(variant: Variant) -> None:
    """Compile into TileLang's cache, unless the kernel is there, and without saying so."""
    logger.setLevel(logging.ERROR)
    variant.compile()


def mla(heads: int, dtype: torch.dtype, hopper: bool, *, packed: bool) -> Iterator[Variant]:
    """Yield the kernels of MLA over selected tokens, with its cache writes."""
    yield from sparse_mla.variants(heads, hopper, packed=packed)
    yield store_latents_kernel(dtype, packed)
    yield advance_kernel()
    yield store_rows_kernel()
    if packed:
        yield unpack_kv_kernel()


def gqa(
    width: int, dtype: torch.dtype, block_size: int, hopper: bool, *, fp8: bool, capped: bool = False
) -> Iterator[Variant]:
    """Yield the kernels of GQA over selected blocks, with its cache writes. ``capped``: with a soft cap."""
    yield from block_attention.variants(width, dtype, block_size, hopper, fp8=fp8, capped=capped)
    yield advance_kernel()
    yield store_rows_kernel()
    if fp8:
        yield act_quant_kernel(dtype, width, power_of_two=False)


def indexer(
    heads: int, width: int, dtype: torch.dtype, hopper: bool, *, interleaved: bool
) -> Iterator[Variant]:
    """Yield the kernels of an indexer, with its cache writes."""
    yield from select_tokens.variants(heads, width, hopper)
    for weight_dtype in (dtype, torch.float32):  # some models keep the heads' weights in float32
        yield store_index_keys_kernel(width, dtype, weight_dtype, interleaved)


def gate(scores: torch.dtype, hopper: bool, *, one_head: bool, of_indexer: bool) -> Iterator[Variant]:
    """Yield what turns block ``scores`` into lists. With ``one_head``, each list is ranked by one head."""
    yield rank_blocks_kernel(scores)
    yield from topk.variants(hopper)
    if one_head and scores == torch.float16:
        yield from topk.variants(hopper, of_blocks=True)
    if of_indexer:
        yield candidates_kernel()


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
    yield from score_variants(width, block_size, hopper)
