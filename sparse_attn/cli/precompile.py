"""``sparse-attn precompile``: build a model's kernels side by side, without its weights."""

import json
import os
import time
from typing import Any

import torch

from sparse_attn import ops, sparsify
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.source import ModelSource
from sparse_attn.ops.dispatch import backend_for


def precompile(
    source: ModelSource,
    *,
    gate: str | None,
    indexer: str | None,
    dtype: str | None,
    kv_cache: str,
    arch: str | None,
    training: bool,
) -> None:
    if arch is None and not torch.cuda.is_available():
        raise ValueError("there is no GPU to compile for; name the GPU that will run it, like --arch sm_90a")
    backend = backend_for(arch) if arch else ops.resolve_backend("cuda")
    model = source.outline()
    own_dtype = getattr(torch, dtype) if dtype else model.config.dtype or torch.float32
    sparsify(model, gate=gate, indexer=indexer, kv_cache=kv_cache, backend=backend)
    build, began = _build_triton if backend == "triton" else _build_tilelang, time.monotonic()
    count = build(find_decoder(model), own_dtype, arch, training)
    print(f"{count} kernels are ready, after {time.monotonic() - began:.0f} s")


def _build_tilelang(decoder: Any, dtype: torch.dtype, arch: str | None, training: bool) -> int:
    from sparse_attn.hf.kernels import kernels_of, training_kernels_of
    from sparse_attn.tilelang_kernels.runtime.precompile import build

    if arch is not None:
        os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": arch})
    hopper = decoder.sparsified.backend == "hopper"
    kernels = kernels_of(decoder, dtype, hopper)
    if training:
        kernels = list(dict.fromkeys(kernels + training_kernels_of(decoder, dtype, hopper)))
    build(kernels)
    return len(kernels)


def _build_triton(decoder: Any, dtype: torch.dtype, arch: str | None, training: bool) -> int:
    from sparse_attn.hf.dry_run import compile_kernels
    from sparse_attn.triton_kernels.runtime import GPUS, present_gpu

    gpu = GPUS[arch] if arch else present_gpu(torch.cuda.current_device())
    return len(compile_kernels(decoder, dtype, gpu, training=training))
