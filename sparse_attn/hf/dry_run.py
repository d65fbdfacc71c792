"""Compiling a model's Triton kernels ahead of time, by running its layers on meta tensors."""

import os
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sparse_attn.cache import GrowingPlanner
from sparse_attn.hf.models.base import FamilyLayer
from sparse_attn.modules import SparseMLA
from sparse_attn.ops.dispatch import LaunchOnMeta
from sparse_attn.selectors.shared import SharedIndices
from sparse_attn.triton_kernels.runtime import Gpu, compiling_for

MOST_WORKERS = 16
# Launchers choose a kernel by thresholds on a call's rows, its new tokens in each, and their length after it.
CALLS = ((1, 1), (512, 1), (1, 4), (1, 64), (1, 1024))
LENGTHS = tuple(3 << power for power in range(6, 19))
TRAINING_TOKENS = 1 << 16
META = torch.device("meta")


def compile_kernels(decoder: Any, dtype: torch.dtype, gpu: Gpu, *, training: bool) -> list[Any]:
    """Compile for ``gpu`` what ``decoder`` launches. It is on the meta device, with ``backend="triton"``."""
    layers = _distinct_layers(decoder)
    if dtype != torch.float16 or any(isinstance(layer, SparseMLA) for layer in layers):
        dtype = torch.bfloat16  # in which attention then runs on a GPU
    decoder.to(dtype).train(training)
    longest = getattr(decoder.config, "max_position_embeddings", None) or LENGTHS[-1]
    lengths = [length for length in LENGTHS if length < 2 * longest]
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    with compiling_for(gpu, workers) as kernels, LaunchOnMeta():
        for layer, length, shape in product(layers, lengths, CALLS):
            if shape[1] <= length:
                with torch.no_grad():
                    _run(decoder, layer, shape, length - shape[1])
        for layer, length, rows in product(layers, lengths, (1, 8)) if training else ():
            if rows * length <= TRAINING_TOKENS:
                _run(decoder, layer, (rows, length), 0).sum().backward()
    return kernels


def _distinct_layers(decoder: Any) -> list[Any]:
    """Return a layer of each kind. One that takes another's indices launches nothing new."""
    kinds: dict[object, Any] = {}
    for layer in decoder.sparsified.layers.values():
        if not isinstance(layer, FamilyLayer) and type(layer.selector) is not SharedIndices:
            kinds.setdefault((repr(layer.selector), getattr(layer, "head_dim", None)), layer)
    return list(kinds.values())


def _run(decoder: Any, layer: Any, shape: tuple[int, int], past: int) -> Tensor:
    """Run ``layer`` on new tokens of that ``shape``, after ``past`` cached ones in each row."""
    planner, buffers, config = GrowingPlanner(), decoder.sparsified.new_buffers(), decoder.config
    if past:
        planner.plan((shape[0], past), META, backend="triton")
        planner.commit()
    batch = planner.plan(shape, META, backend="triton").batch
    buffers.reserve(layer, planner, decoder.dtype, META)

    def inputs(*sizes: int) -> Tensor:
        learns = torch.is_grad_enabled()
        return torch.empty(len(batch), *sizes, dtype=decoder.dtype, device=META, requires_grad=learns)

    if isinstance(layer, SparseMLA):
        return layer.run(inputs(layer.config.hidden_size), batch, buffers)
    heads = (
        inputs(count, layer.head_dim) for count in (config.num_attention_heads, layer.groups, layer.groups)
    )
    return layer.attend(
        *heads, batch, buffers, logit_cap=getattr(config, "attn_logit_softcapping", None) or 0.0
    )
