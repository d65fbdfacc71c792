"""``sparse-attn precompile``: build a model's kernels side by side, from its config alone."""

import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from tqdm import tqdm

from sparse_attn import SparseGQAConfig, ops
from sparse_attn.config import LayerConfig
from sparse_attn.gates import Gate, GateSpec, MLPGate
from sparse_attn.gates.base import DEFAULT_BUDGET
from sparse_attn.hf.families import describe, find_decoder, layer_config
from sparse_attn.hf.gate_sources import open_gate
from sparse_attn.hf.indexers import open_indexers
from sparse_attn.hf.install import check_options
from sparse_attn.hf.source import ModelSource
from sparse_attn.modules.plain import INDEX_WIDTHS
from sparse_attn.ops.dispatch import forces_portable
from sparse_attn.selectors.base import DENSE_BLOCK
from sparse_attn.tilelang_kernels.runtime import precompile as catalogue
from sparse_attn.tilelang_kernels.runtime.jit import Variant

MOST_WORKERS = 16  # each takes about 1 GiB


def precompile(
    source: ModelSource,
    *,
    gate: str | None,
    indexer: str | None,
    dtype: str | None,
    kv_cache: str,
    arch: str | None,
) -> None:
    if arch is not None:
        os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": arch})  # for the workers
    elif not torch.cuda.is_available():
        raise ValueError("there is no GPU to compile for; name the GPU that will run it, like --arch sm_90a")
    model = source.outline()
    own_dtype = getattr(torch, dtype) if dtype else model.config.dtype or torch.float32
    config, spec = layer_config(find_decoder(model)), describe(model)
    if indexer is not None:
        config = open_indexers(indexer, find_decoder(model)).config
        spec = GateSpec.of(config, spec.layers)
    check_options(config, kv_cache, "auto")
    if gate is None and spec.target != "indexer":
        raise ValueError("a model without an indexer needs --gate; make one with `sparse-attn distill`")
    hopper = (not forces_portable() and arch == "sm_90a") if arch else ops.resolve_backend("cuda") == "hopper"
    opened = None if gate is None else open_gate(gate, spec, DEFAULT_BUDGET)
    kernels = list(dict.fromkeys(kernels_of(config, opened, own_dtype, kv_cache, hopper)))
    began = time.monotonic()
    workers = min(len(kernels), len(os.sched_getaffinity(0)), MOST_WORKERS)
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        builds = [pool.submit(catalogue.build, kernel) for kernel in kernels]
        for kernel, build in zip(kernels, tqdm(builds, unit=" kernels", leave=False), strict=True):
            if error := build.exception():
                pool.shutdown(cancel_futures=True)
                raise ValueError(f"cannot compile {kernel.name}, which needs nvcc: {error}") from error
    print(f"{len(kernels)} kernels are ready, after {time.monotonic() - began:.0f} s on {workers} processes")


def kernels_of(
    config: LayerConfig, gate: Gate | None, dtype: torch.dtype, kv_cache: str, hopper: bool
) -> Iterator[Variant]:
    if isinstance(config, SparseGQAConfig):
        attention = dtype if dtype == torch.float16 else torch.bfloat16
        for block_size in (DENSE_BLOCK, *([] if gate is None else [gate.block_size])):
            yield from catalogue.gqa(config.head_dim, attention, block_size, hopper, fp8=kv_cache == "fp8")
    else:
        yield from catalogue.mla(config.num_attention_heads, dtype, hopper, packed=kv_cache == "fp8")
        if config.index_topk is not None and config.index_head_dim in INDEX_WIDTHS:
            sizes = config.index_n_heads, config.index_head_dim
            yield from catalogue.indexer(*sizes, dtype, hopper, interleaved=config.indexer_rope_interleave)
    if gate is not None:
        spec, of_indexer = gate.spec, gate.spec.target == "indexer"
        scores = torch.float16 if isinstance(gate, MLPGate) else torch.float32
        one_head = of_indexer or spec.heads == spec.groups
        yield from catalogue.gate(scores, hopper, one_head=one_head, of_indexer=of_indexer)
    if isinstance(gate, MLPGate):
        yield from catalogue.codes(
            spec.head_dim,
            gate.width,
            gate.block_size,
            dtype,
            hopper,
            query_hidden=gate.query_hidden,
            key_hidden=gate.key_hidden,
            of_indexer=of_indexer,
        )
