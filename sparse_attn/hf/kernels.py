"""The TileLang kernels that a sparsified model can launch. Importing this loads TileLang."""

from collections.abc import Iterator
from typing import Any

import torch

from sparse_attn.config import SparseMLAConfig
from sparse_attn.families.selectors import BestBlocks
from sparse_attn.gates import FixedBudget, Gate, KeysGate, MLPGate, Sampling
from sparse_attn.gates.selection import Selection, rules_of
from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.hf.models.deepseek_v4 import DeepseekV4Layer
from sparse_attn.hf.models.grouped import GroupedLayer
from sparse_attn.introspection.plain import INDEX_WIDTHS
from sparse_attn.layout import BLOCK_SIZES, KEY_DIM
from sparse_attn.modules import SparseMLA
from sparse_attn.ops.attention import WIDTHS
from sparse_attn.ops.blocks import HEAD_WIDTHS
from sparse_attn.selectors.base import DENSE_BLOCK
from sparse_attn.tilelang_kernels.runtime import precompile
from sparse_attn.tilelang_kernels.runtime.jit import Variant
from sparse_attn.tilelang_kernels.sparse_mla.common import Rows


def kernels_of(decoder: Any, dtype: torch.dtype, hopper: bool) -> list[Variant]:
    """List them for a model that computes in ``dtype``. Sizes that the ops would refuse get none."""
    settings, layers = decoder.sparsified.settings, decoder.sparsified.layers.values()
    gate, fp8 = settings.gate, decoder.sparsified.kv_cache == "fp8"
    kernels: list[Variant] = []
    if gate is not None:
        selection = settings.budget if settings.candidates is None else settings.candidates
        kernels += _gate(gate, selection, dtype, hopper)
        if any(isinstance(rule, Sampling) for rule in rules_of(selection)):
            is_mla = gate.spec.target == "mla"
            values = (decoder.config.v_head_dim, dtype) if is_mla else (gate.spec.head_dim, _half(dtype))
            kernels += precompile.strata(_scores_dtype(gate), *values)
    for layer in layers:
        if isinstance(layer, FamilyLayer):
            kernels += _family_attention(layer, dtype, hopper, fp8=fp8)
            kernels += _family_indexer(layer, dtype, hopper) if layer.indexer else ()
        elif isinstance(layer, SparseMLA):
            kernels += _mla(layer.config, dtype, hopper, fp8=fp8)
        elif layer.head_dim in HEAD_WIDTHS:
            capped = bool(getattr(decoder.config, "attn_logit_softcapping", None))
            kernels += _gqa(layer, dtype, hopper, fp8=fp8, capped=capped)
    return list(dict.fromkeys(kernels))


def training_kernels_of(decoder: Any, dtype: torch.dtype, hopper: bool) -> list[Variant]:
    """List those that its backward pass and its indexers' loss add."""
    kernels: list[Variant] = []
    for layer in decoder.sparsified.layers.values():
        if isinstance(layer, FamilyLayer):
            continue
        if isinstance(layer, SparseMLA):
            config = layer.config
            indexed = config.index_topk is not None and config.index_head_dim in INDEX_WIDTHS
            indexer = (config.index_n_heads, config.index_head_dim) if indexed else None
            kernels += precompile.mla_training(config.num_attention_heads, indexer, hopper)
        elif layer.head_dim in HEAD_WIDTHS:
            capped = bool(getattr(decoder.config, "attn_logit_softcapping", None))
            for size in (layer.selector.block_size, DENSE_BLOCK):
                kernels += precompile.gqa_training(layer.head_dim, _half(dtype), size, hopper, capped=capped)
    return list(dict.fromkeys(kernels))


def _gqa(layer: Any, dtype: torch.dtype, hopper: bool, *, fp8: bool, capped: bool) -> Iterator[Variant]:
    for block_size in (layer.selector.block_size, DENSE_BLOCK):
        yield from precompile.gqa(layer.head_dim, _half(dtype), block_size, hopper, fp8=fp8, capped=capped)


def _mla(config: SparseMLAConfig, dtype: torch.dtype, hopper: bool, *, fp8: bool) -> Iterator[Variant]:
    yield from precompile.mla(config.num_attention_heads, dtype, hopper, packed=fp8, budget=config.index_topk)
    if config.index_topk is not None and config.index_head_dim in INDEX_WIDTHS:
        sizes = config.index_n_heads, config.index_head_dim
        yield from precompile.indexer(*sizes, dtype, hopper, interleaved=config.indexer_rope_interleave)


def _family_attention(layer: Any, dtype: torch.dtype, hopper: bool, *, fp8: bool) -> Iterator[Variant]:
    config, selector = layer.config, layer.selector
    heads, rows, options = config.num_attention_heads, Rows(config.kv_lora_rank, config.rope_dim, fp8), {}
    budget = selector.dense_up_to(None)  # no list is longer than a context that is read whole
    yield from (precompile.advance_kernel(), precompile.store_rows_kernel(), precompile.block_slots_kernel())
    if isinstance(layer, GroupedLayer):
        for size in (DENSE_BLOCK, selector.block_size):
            if size in BLOCK_SIZES and config.v_head_dim in HEAD_WIDTHS:
                yield from precompile.gqa(config.v_head_dim, torch.bfloat16, size, hopper, fp8=False)
        return
    if isinstance(layer, DeepseekV4Layer):
        rows, options = (
            Rows(config.v_head_dim, 0),
            {"extra": layer.compressor is not None, "with_sinks": True},
        )
        budget //= layer.ratio
    elif rows.width == KEY_DIM:
        yield from precompile.mla(heads, dtype, hopper, packed=fp8, budget=budget)
    if (rows.width, rows.latent) in WIDTHS:
        yield from precompile.latent_attention(heads, hopper, rows, budget=budget, **options)


def _family_indexer(layer: Any, dtype: torch.dtype, hopper: bool) -> Iterator[Variant]:
    config, selector, width = layer.config, layer.selector, layer.config.index_head_dim
    if width not in INDEX_WIDTHS:
        return
    if isinstance(selector, BestBlocks):
        yield from precompile.score_variants(width, selector.block_size, hopper, four_bit=False)
        return
    yield from precompile.indexer(
        config.index_n_heads, width, dtype, hopper, interleaved=config.indexer_rope_interleave
    )
    yield precompile.act_quant_kernel(dtype, width, power_of_two=True)
    yield precompile.candidates_kernel()


def _gate(gate: Gate, selection: Selection, dtype: torch.dtype, hopper: bool) -> Iterator[Variant]:
    spec, of_indexer = gate.spec, gate.spec.target == "indexer"
    dtype = {"indexer": dtype, "gqa": _half(dtype), "mla": torch.bfloat16}[spec.target]  # that of its keys
    scores = _scores_dtype(gate)
    yield from precompile.gate(scores, of_indexer=of_indexer)
    if any(isinstance(rule, FixedBudget) and rule.shared for rule in rules_of(selection)):
        yield from precompile.shared_lists(scores, hopper)
    if isinstance(gate, KeysGate) and spec.head_dim in (*HEAD_WIDTHS, KEY_DIM):
        yield from precompile.keys(spec.head_dim, gate.block_size, dtype, hopper)
    if isinstance(gate, MLPGate):
        options = {"query_hidden": gate.query_hidden, "key_hidden": gate.key_hidden}
        yield from precompile.codes(
            spec.head_dim, gate.width, gate.block_size, dtype, hopper, **options, of_indexer=of_indexer
        )


def _scores_dtype(gate: Gate) -> torch.dtype:
    return torch.float16 if isinstance(gate, MLPGate | KeysGate) else torch.float32


def _half(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float16 else torch.bfloat16
