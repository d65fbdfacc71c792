"""``sparse-attn precompile``: build a model's kernels side by side, without its weights."""

import json
import os
import time

import torch

from sparse_attn import ops, sparsify
from sparse_attn.hf.families import find_decoder
from sparse_attn.hf.kernels import kernels_of
from sparse_attn.hf.source import ModelSource
from sparse_attn.ops.dispatch import forces_portable
from sparse_attn.tilelang_kernels.runtime.precompile import build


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
        os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": arch})
    elif not torch.cuda.is_available():
        raise ValueError("there is no GPU to compile for; name the GPU that will run it, like --arch sm_90a")
    hopper = (not forces_portable() and arch == "sm_90a") if arch else ops.resolve_backend("cuda") == "hopper"
    model = source.outline()
    own_dtype = getattr(torch, dtype) if dtype else model.config.dtype or torch.float32
    sparsify(model, gate=gate, indexer=indexer, kv_cache=kv_cache)
    kernels, began = kernels_of(find_decoder(model), own_dtype, hopper), time.monotonic()
    build(kernels)
    print(f"{len(kernels)} kernels are ready, after {time.monotonic() - began:.0f} s")
