"""Recording what each layer would show its gate or its new indexer, while a frozen model reads a text."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from sparse_attn.config import SparseMLAConfig
from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.families import (
    attention_modules,
    family_of,
    find_decoder,
    indexed_layers,
    layer_config,
    stock_of,
    window_of,
)
from sparse_attn.hf.gqa import by_token
from sparse_attn.hf.mla import MLASelfAttention, by_name
from sparse_attn.hf.step import is_selected
from sparse_attn.hf.versions import CACHE_KEYWORD, CACHE_KEYWORDS
from sparse_attn.ops.rope import Rotation

CHUNK_TOKENS = 512
_RECORDING = "sparse_attn_recording"  # an attention function that only reports its inputs


class IndexerInputs(NamedTuple):
    """What an indexer reads in a layer of dense MLA, and the attention that it is to imitate."""

    tokens: Tensor  # [N, hidden]
    q_latent: Tensor  # [T, q_lora_rank or hidden]
    q: Tensor  # [T, H, rank + rope], absorbed and after RoPE
    kv: Tensor  # [N, rank + rope]


class _SeenEnough(Exception):
    """Ends a call before the work that nobody watches."""


def capture(
    model: Any, ids: Tensor, rows: Tensor, layers: Collection[int], position_ids: Tensor | None = None
) -> dict[int, GateInputs]:
    """Read ``ids`` [tokens]; return for each of ``layers`` every key, and the queries at ascending ``rows``.

    ``position_ids`` [tokens] ascend, and may have gaps. Memory grows linearly with the tokens. A model
    with an indexer has to be sparsified for that.
    """
    return _record(model, ids, rows, layers, _gate_inputs, position_ids)


def capture_for_indexers(model: Any, ids: Tensor, rows: Tensor) -> dict[int, IndexerInputs]:
    """Like ``capture``, for every layer of a dense MLA ``model``."""
    return _record(model, ids, rows, attention_modules(find_decoder(model)), _indexer_inputs)


@torch.no_grad()
def gate_inputs(
    model: nn.Module, layer_idx: int, arguments: Mapping[str, Any], rows: Tensor | slice = slice(None)
) -> GateInputs:
    """Work out what the gate of a layer sees.

    Args:
        model: A stock or a sparsified model.
        layer_idx: The layer's number.
        arguments: The keywords of a call to its attention module, as a forward pre-hook gets them.
        rows: Which of the call's tokens, in row-major order, to return queries for.

    Returns:
        Those queries, and a key for each of the call's tokens.
    """
    decoder = find_decoder(model)
    return _gate_inputs(decoder, attention_modules(decoder)[layer_idx], (), arguments, rows)


def _gate_inputs(
    decoder: Any, attention: Any, args: tuple, arguments: Mapping[str, Any], rows: Tensor | slice
) -> GateInputs:
    if family_of(decoder) is None:
        q, keys = _stock_heads(attention, args, arguments)
        return GateInputs(q[rows], keys)
    layer, tokens, rotation = _as_mla(decoder, attention, args, arguments)
    q_latent, q_rotation = layer.query_latent(tokens[rows]), rotation.part(lambda table: table[rows])
    if layer.indexer is not None:
        q, weights = layer.indexer.queries(tokens[rows], q_latent, q_rotation)
        return GateInputs(q, layer.indexer.keys(tokens, rotation), weights)
    keys, (q_nope, q_rope) = (
        layer.keys(layer.kv_a_proj_with_mqa(tokens), rotation),
        layer.query_heads(q_latent),
    )
    q = layer.absorb(q_nope, layer.rotate(q_rope, q_rotation), layer.up_projection(keys, tokens))
    return GateInputs(q, keys[:, None])


def _indexer_inputs(
    decoder: Any, attention: Any, args: tuple, arguments: Mapping[str, Any], rows: Tensor
) -> IndexerInputs:
    layer, tokens, _ = _as_mla(decoder, attention, args, arguments)
    q, keys, _ = _gate_inputs(decoder, attention, args, arguments, rows)
    return IndexerInputs(tokens, layer.query_latent(tokens[rows]), q, keys[:, 0])


def _as_mla(
    decoder: Any, attention: Any, args: tuple, arguments: Mapping[str, Any]
) -> tuple[MLASelfAttention, Tensor, Rotation]:
    config, x = cast(SparseMLAConfig, layer_config(decoder)), args[0] if args else arguments["hidden_states"]
    family = cast(Any, family_of(decoder))
    if family.layer is not None:
        if not family.layer.has_deepseek_scores:
            raise ValueError(f"sparse_attn does not serve {decoder.config.model_type} with a gate")
        config = family.layer.configure(stock_of(attention))
    layer = (family.layer or MLASelfAttention)(attention, family, config)
    return layer, x.flatten(0, 1), layer.rotation_in(by_name(args[1:], arguments), x)


def _stock_heads(attention: Any, args: tuple, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """Run a GQA module, without its cache, as far as the queries and keys that it would attend with."""
    twin = copy.copy(attention)
    twin.config = copy.copy(attention.config)
    twin.config._attn_implementation_internal = _RECORDING
    try:
        type(twin).forward(
            twin, *args, **{n: None if n in CACHE_KEYWORDS else v for n, v in arguments.items()}
        )
    except _SeenEnough as seen:
        return tuple(map(by_token, seen.args))
    raise ValueError(f"{type(attention).__name__} must call transformers' attention interface, got no call")


def _report(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise _SeenEnough(query, key)


AttentionInterface.register(_RECORDING, _report)


@torch.no_grad()
def _record(
    model: Any,
    ids: Tensor,
    rows: Tensor,
    layers: Collection[int],
    view: Callable[..., Any],
    position_ids: Tensor | None = None,
) -> dict[int, Any]:
    decoder = find_decoder(model)
    position_ids = torch.arange(len(ids)) if position_ids is None else position_ids
    ids, rows, position_ids = (tensor.to(decoder.device) for tensor in (ids, rows, position_ids))
    mask = torch.ones_like(ids)  # without one, transformers takes a gap for the start of another document
    step = len(ids) if _attends_in_linear_memory(decoder) else CHUNK_TOKENS
    cache = DynamicCache(config=decoder.config) if step < len(ids) else None
    parts: dict[int, list[Any]] = {number: [] for number in layers}

    def record(attention: Any, args: tuple, arguments: dict[str, Any]) -> None:
        parts[attention.layer_idx].append(view(decoder, attention, args, arguments, own_rows))
        if cache is None and attention.layer_idx == max(layers):
            raise _SeenEnough

    with ExitStack() as hooks:
        for number, attention in attention_modules(decoder).items():
            if number in layers:
                hooks.enter_context(attention.register_forward_pre_hook(record, with_kwargs=True))
        for first in range(0, len(ids), step):
            end = first + step
            own_rows = rows[(rows >= first) & (rows < end)] - first
            with suppress(_SeenEnough):
                decoder(
                    ids[None, first:end],
                    attention_mask=mask[None, :end],
                    position_ids=position_ids[None, first:end],
                    use_cache=cache is not None,
                    **{CACHE_KEYWORD: cache},
                )
    return {number: _joined(parts.pop(number)) for number in layers}


def _attends_in_linear_memory(decoder: Any) -> bool:
    """Eager attention and a sliding window's mask are quadratic.

    So is PyTorch's own attention for float32 on CUDA, and for MLA's unequal widths on the CPU.
    """
    config = decoder.config
    if indexed_layers(decoder) or is_selected(config):
        return True
    if config._attn_implementation == "eager" or any(
        window_of(config, m) for m in attention_modules(decoder).values()
    ):
        return False
    return decoder.dtype != torch.float32 if decoder.device.type == "cuda" else family_of(decoder) is None


def _joined(parts: list[Any]) -> Any:
    """Join named tuples of tensors, field by field."""
    fields = zip(*parts, strict=True)
    return parts[0]._make(None if field[0] is None else torch.cat(field) for field in fields)
