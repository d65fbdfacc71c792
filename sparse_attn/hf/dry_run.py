"""Finding the Triton kernels that a model can launch, by running twins of its layers on meta tensors.

The twins are built anew, so the model's hooks, adapters and quantised weights take no part.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.cache import Buffers, GrowingPlanner
from sparse_attn.hf.cache import ModelCache
from sparse_attn.hf.gqa import GQALayer
from sparse_attn.hf.models.base import FamilyLayer, StockRotation
from sparse_attn.hf.models.grouped import GroupedLayer
from sparse_attn.hf.step import Sparsified, Step
from sparse_attn.modules import SparseMLA
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.rope import rotate_heads
from sparse_attn.selectors import Selector
from sparse_attn.selectors.shared import SharedIndices

# Launchers choose a kernel by thresholds on a call's rows, its new tokens in each, and their length after it.
SHAPES = ((1, 1), (512, 1), (1, 4), (1, 64), (1, 1024), (16, 1024))
MOST_PAIRS = 1 << 31  # of queries and keys. Launchers cut larger calls into chunks like the smaller ones
LENGTHS = tuple(1 << power for power in range(3, 21))
TRAINING_ROWS, TRAINING_TOKENS = (1, 8), 1 << 17
META = torch.device("meta")

Shape = tuple[int, int]
Call = Callable[[Shape, int], Tensor]  # runs new tokens of a shape, after so many cached ones in each row


def run_all(call: Call, longest: int | None, *, training: bool) -> None:
    """Make calls on either side of each threshold, in contexts of up to the ``longest``."""
    lengths = [length for length in LENGTHS if longest is None or length < 2 * longest] or LENGTHS[:1]
    with torch.no_grad():
        for length, (rows, tokens) in product(lengths, SHAPES):
            if rows * tokens * length <= MOST_PAIRS:
                call((rows, min(tokens, length)), max(0, length - tokens))
    for length, rows in product(lengths, TRAINING_ROWS) if training else ():
        if rows * length <= TRAINING_TOKENS:
            with torch.enable_grad():
                call((rows, length), 0).sum().backward()


def launches_triton(decoder: Any, backend: str) -> bool:
    """Whether a sparsified ``decoder`` launches any of Triton's kernels on a resolved ``backend``."""
    layers = decoder.sparsified.layers.values()
    if backend != "reference" and any(isinstance(layer, GroupedLayer) for layer in layers):
        return True  # see ``ops/grouped.py``
    indexed = any(getattr(layer, "indexer", None) for layer in layers)
    return backend == "triton" or (backend == "portable" and indexed)


def run_model(decoder: Any, dtype: torch.dtype, *, training: bool = False) -> None:
    """Launch all that a sparsified ``decoder`` can, if it computes in ``dtype``. See ``LaunchOnMeta``."""
    longest = getattr(decoder.config, "max_position_embeddings", None)
    run_all(model_call(decoder, dtype, training=training), longest, training=training)


def layer_call(layer: Any, dtype: torch.dtype, kv_cache: str) -> Call:
    """Return the call of a layer that stands alone, on the meta device."""

    def call(shape: Shape, past: int) -> Tensor:
        planner, buffers = GrowingPlanner(), Buffers(kv_cache=kv_cache)
        if past:
            planner.plan((shape[0], past), META)
            planner.commit()
        batch = planner.plan(shape, META).batch
        buffers.reserve(layer, planner, dtype, META)
        return layer.run(_inputs(dtype, len(batch), layer.config.hidden_size), batch, buffers)

    return call


def model_call(decoder: Any, dtype: torch.dtype, *, training: bool = False) -> Call:
    """Return the call of a layer of each kind in ``decoder``."""
    config, layers = decoder.config, dict(_distinct_layers(decoder.sparsified))
    if dtype != torch.float16 or any(isinstance(layer, SparseMLA) for layer in layers.values()):
        dtype = torch.bfloat16  # in which attention then runs on a GPU
    twins = {number: _twin(layer, dtype, training) for number, layer in layers.items()}
    windows = {number: size for number, size in decoder.sparsified.windows.items() if number in twins}
    sparsified = dataclasses.replace(decoder.sparsified, layers=twins, windows=windows, offload=False)

    def run(number: int, layer: Any, shape: Shape, step: Step) -> Tensor:
        batch, buffers = step.open(number, layer, dtype, META)
        if isinstance(layer, GQALayer):
            counts = config.num_attention_heads, layers[number].groups, layers[number].groups
            q, keys, values = (_inputs(dtype, len(batch), count, layer.head_dim) for count in counts)
            angles = q.new_empty(*shape, layer.head_dim)
            rotate_heads(
                q.detach().unflatten(0, shape), keys.detach().unflatten(0, shape), angles, angles, "triton"
            )
            cap = getattr(config, "attn_logit_softcapping", None) or 0.0
            return layer.attend(q, keys, values, batch, buffers, logit_cap=cap)
        x = _inputs(dtype, *shape, layer.config.hidden_size)
        if not isinstance(layer, FamilyLayer):
            return layer.run(x, batch, buffers, step)
        angles = x.new_empty(len(batch), layer.config.rope_dim // 2)
        rotation = StockRotation.of(angles, angles, batch.positions)
        return layer.wire(LayerInputs(x, x, rotation, batch, buffers), step)

    def call(shape: Shape, past: int) -> Tensor:
        cache = ModelCache(sparsified, GrowingPlanner(), lasting=not torch.is_grad_enabled())
        if past:
            cache.plan((shape[0], past), META, None, None)
            cache.planner.commit()
        step = Step(sparsified, cache.plan(shape, META, None, None).batch, cache)
        return torch.stack([run(number, layer, shape, step).sum() for number, layer in twins.items()])

    return call


def _inputs(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=META, requires_grad=torch.is_grad_enabled())


def _distinct_layers(sparsified: Sparsified) -> Iterator[tuple[int, Any]]:
    """Yield the first layer of each kind, and those before it whose indices or latents it may read."""
    firsts: dict[object, int] = {}
    for number, layer in sparsified.layers.items():
        sizes = layer.config if isinstance(layer, SparseMLA) else layer.head_dim
        if type(layer.selector) is not SharedIndices:  # which launches what its source does
            firsts.setdefault(repr((layer.selector, sizes, getattr(layer, "ratio", None))), number)
    for number, layer in sparsified.layers.items():
        if number in firsts.values() or (isinstance(layer, FamilyLayer) and number < max(firsts.values())):
            yield number, layer


def _twin(layer: Any, dtype: torch.dtype, training: bool) -> Any:
    twin: Any
    if isinstance(layer, GQALayer):
        twin = copy.copy(layer)
    else:
        with META:
            if isinstance(layer, FamilyLayer):
                stock = type(layer.stock)(layer.stock.config, layer.layer_idx)
                twin = type(layer)(stock, layer.family, layer.config)
            else:
                twin = SparseMLA(layer.config)
                twin.indexer = layer.indexer and twin.indexer
        twin.to(dtype).train(training)
    twin.selector = _on_meta(layer.selector)
    return twin


def _on_meta(selector: Selector) -> Selector:
    """Copy a selector, but not the values of its gate's weights."""
    weights = chain.from_iterable(chain(gate.parameters(), gate.buffers()) for gate in _gates(selector))
    return copy.deepcopy(selector, {id(weight): weight.detach().to(META) for weight in weights})


def _gates(selector: Selector) -> Iterator[nn.Module]:
    for part in vars(selector).values():
        if isinstance(part, nn.Module):
            yield part
        elif isinstance(part, Selector):
            yield from _gates(part)
