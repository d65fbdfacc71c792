"""``sparse-attn precompile``: build a model's kernels side by side, without its weights."""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sparse_attn import NativeSparseAttention, NSAConfig, ops, sparsify
from sparse_attn.hf import dry_run
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.source import ModelSource
from sparse_attn.ops.dispatch import LaunchOnMeta, backend_for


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
    backend, model = _backend(arch), source.outline()
    own_dtype = getattr(torch, dtype) if dtype else model.config.dtype or torch.float32
    decoder = find_decoder(sparsify(model, gate=gate, indexer=indexer, kv_cache=kv_cache, backend=backend))
    began, count = time.monotonic(), 0
    if backend != "triton":
        from sparse_attn.hf.kernels import kernels_of, training_kernels_of

        kernels = kernels_of(decoder, own_dtype, backend == "hopper")
        kernels += training_kernels_of(decoder, own_dtype, backend == "hopper") if training else []
        count += _build_tilelang(kernels, arch)
    if dry_run.launches_triton(decoder, backend):
        run = partial(dry_run.run_model, decoder.to(own_dtype), own_dtype, training=training)
        count += _build_triton(run, arch, backend)
    _report(count, began)


def precompile_nsa(file: Path, *, dtype: str | None, kv_cache: str, arch: str | None, training: bool) -> None:
    """``file`` holds the fields of an ``NSAConfig``, in JSON."""
    try:
        config = NSAConfig(**json.loads(file.read_text()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{file} must hold the fields of an NSAConfig, in JSON: {error}") from error
    backend, began = _backend(arch), time.monotonic()
    own_dtype = torch.float16 if dtype == "float16" else torch.bfloat16  # in which attention runs on a GPU
    with dry_run.META:
        call = dry_run.layer_call(NativeSparseAttention(config).to(own_dtype), own_dtype, kv_cache)
    run = partial(dry_run.run_all, call, None, training=training)
    count = _build_triton(run, arch, backend)
    if backend != "triton":
        from sparse_attn.tilelang_kernels.runtime.precompile import nsa

        sizes = config.head_dim, own_dtype, config.block_size, backend == "hopper"
        count += _build_tilelang(list(nsa(*sizes, fp8=kv_cache == "fp8", training=training)), arch)
    _report(count, began)


def _backend(arch: str | None) -> str:
    if arch is None and not torch.cuda.is_available():
        raise ValueError("there is no GPU to compile for; name the GPU that will run it, like --arch sm_90a")
    return backend_for(arch) if arch else ops.resolve_backend("cuda")


def _build_tilelang(kernels: list[Any], arch: str | None) -> int:
    from sparse_attn.tilelang_kernels.runtime.precompile import build

    if arch is not None:
        os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": arch})
    kernels = list(dict.fromkeys(kernels))
    build(kernels)
    return len(kernels)


def _build_triton(run: Callable[[], None], arch: str | None, backend: str) -> int:
    from sparse_attn.triton_kernels.runtime import GPUS, compiling_for, loading_on

    target = compiling_for(GPUS[arch]) if arch else loading_on(torch.device("cuda"))
    with target as kernels, LaunchOnMeta(backend):
        run()
    return len(kernels)


def _report(count: int, began: float) -> None:
    print(f"{count} kernels are ready, after {time.monotonic() - began:.0f} s")
