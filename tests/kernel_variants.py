"""The launchers' own lists of variants, for one set of sizes. The compile and launch tests read them."""

import importlib
import pkgutil
from itertools import product
from operator import ne

import torch

from sparse_attn import tilelang_kernels
from sparse_attn.layout import KEY_DIM
from sparse_attn.selectors.base import DENSE_BLOCK
from sparse_attn.tilelang_kernels.block_attention import launch as block_attention
from sparse_attn.tilelang_kernels.cache.packed_kv import pack_kv_kernel
from sparse_attn.tilelang_kernels.indexer import loss
from sparse_attn.tilelang_kernels.nsa import launch as nsa
from sparse_attn.tilelang_kernels.runtime import precompile
from sparse_attn.tilelang_kernels.runtime.jit import Factory
from sparse_attn.tilelang_kernels.sparse_mla import dense
from sparse_attn.tilelang_kernels.sparse_mla import launch as sparse_mla
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows
from sparse_attn.tilelang_kernels.sparse_mla.rotate_newest import rotate_newest_kernel

# The sizes that take the most shared memory.
DTYPE = torch.bfloat16
HEADS, FEW_HEADS = 128, 16
INDEX_WIDTH = 128
CODE_WIDTH = 64
HIDDEN = 128
BLOCK_SIZE = 16
HEAD_WIDTH = {True: 96, False: 256}  # with Hopper's kernels, whose tiles 96 fills only in part, and without
V4, NARROWEST, WIDEST = Rows(512, 0, packed=True), Rows(128, 32), Rows(1024, 64)


def factories():
    modules = pkgutil.walk_packages(tilelang_kernels.__path__, f"{tilelang_kernels.__name__}.")
    members = (vars(importlib.import_module(module.name)).values() for module in modules)
    return {value for values in members for value in values if isinstance(value, Factory)}


def inference(hopper):
    """What ``sparse-attn precompile`` builds. The GQA model with an FP8 cache has a soft cap too."""
    for fp8 in (False, True):
        yield from precompile.mla(HEADS, DTYPE, hopper, packed=fp8, budget=None)
        for block_size in (BLOCK_SIZE, DENSE_BLOCK):
            yield from precompile.gqa(HEAD_WIDTH[hopper], DTYPE, block_size, hopper, fp8=fp8, capped=fp8)
    yield from precompile.indexer(HEADS, INDEX_WIDTH, DTYPE, hopper, interleaved=False)
    yield from precompile.gate(torch.float16, of_indexer=True)
    yield from precompile.shared_lists(torch.float16, hopper)
    yield from precompile.strata(torch.float16, INDEX_WIDTH, DTYPE)
    yield from precompile.keys(KEY_DIM, BLOCK_SIZE, DTYPE, hopper)
    options = {"query_hidden": HIDDEN, "key_hidden": HIDDEN, "of_indexer": True}
    yield from precompile.codes(INDEX_WIDTH, CODE_WIDTH, BLOCK_SIZE, DTYPE, hopper, **options)


def training(hopper):
    sizes = HEAD_WIDTH[hopper], DTYPE, BLOCK_SIZE, hopper
    for capped in (False, True):
        yield from sparse_mla.backward_variants(HEADS, hopper, Rows(), capped=capped)
        yield next(block_attention.variants(*sizes, fp8=False, capped=capped))  # the prefill kernel
        yield from block_attention.backward_variants(*sizes, capped=capped)
    yield from loss.variants(HEADS, HEADS, INDEX_WIDTH, hopper, Rows())
    yield from nsa.variants(DTYPE) if hopper else ()


def other_ops(hopper):
    """What only the ops' own callers and ``sparse_attn.compat`` reach."""
    for packed, capped in product((False, True), repeat=2):
        yield from sparse_mla.variants(HEADS, hopper, Rows(packed=packed), capped=capped)
        yield from dense.variants(HEADS, hopper, Rows(packed=packed), capped=capped)
    yield from sparse_mla.variants(HEADS, hopper, Rows(), mark_empty=True)
    yield pack_kv_kernel(DTYPE, power_of_two=False)
    yield rotate_newest_kernel()


def other_rows(hopper):
    """DeepSeek-V4's FP8 pages with two sources and sinks, and the least and the greatest widths."""
    yield from precompile.latent_attention(HEADS, hopper, V4, budget=None, extra=True, with_sinks=True)
    yield from sparse_mla.backward_variants(HEADS, hopper, V4._replace(packed=False))
    for rows in (NARROWEST, WIDEST):
        yield from sparse_mla.backward_variants(HEADS, hopper, rows)
        yield from loss.variants(HEADS, HEADS, INDEX_WIDTH, hopper, rows)


def few_heads(hopper):
    """With so few heads, Hopper unites the lists of neighbouring queries."""
    yield from sparse_mla.variants(FEW_HEADS, hopper, Rows())
    yield from sparse_mla.backward_variants(FEW_HEADS, hopper, Rows())


def listed(hopper):
    return list(
        dict.fromkeys([*inference(hopper), *training(hopper), *other_ops(hopper), *few_heads(hopper)])
    )


def samples(hopper):
    """Return, for each kernel, its first variant and the one least like it. All would take too long."""
    chosen, variants = {}, listed(hopper)
    for factory in dict.fromkeys(variant.factory for variant in variants):
        own = [variant for variant in variants if variant.factory is factory]
        farthest = max(own, key=lambda variant: sum(map(ne, variant.constants, own[0].constants)))
        chosen[factory] = list(dict.fromkeys([own[0], farthest]))
    return chosen
