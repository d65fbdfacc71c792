"""Recording what each layer would show its gate or its new indexer, while a frozen model reads a text."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.attention import gate_inputs, make_attention
from sparse_attn.hf.families import find_decoder, indexed_layers, layer_config, target_of
from sparse_attn.hf.versions import CACHE_KEYWORD

CHUNK_TOKENS = 512


class IndexerInputs(NamedTuple):
    """What an indexer reads in a layer of dense MLA, and the attention that it is to imitate."""

    tokens: Tensor  # [N, hidden]
    q_latent: Tensor  # [T, q_lora_rank or hidden]
    q: Tensor  # [T, H, rank + rope], absorbed and after RoPE
    kv: Tensor  # [N, rank + rope]


class _SeenEnough(Exception):
    """Ends a forward pass before the layers that nobody watches."""


def capture(model: Any, ids: Tensor, rows: Tensor, layers: Collection[int]) -> dict[int, GateInputs]:
    """Read ``ids`` [tokens]; return for each of ``layers`` every key, and the queries at ascending ``rows``.

    Memory grows linearly with the tokens. A model with an indexer has to be sparsified for that.
    """
    return _record(model, ids, rows, layers, gate_inputs)


def capture_for_indexers(model: Any, ids: Tensor, rows: Tensor) -> dict[int, IndexerInputs]:
    """Like ``capture``, for every layer of a dense MLA ``model``."""
    return _record(model, ids, rows, range(len(find_decoder(model).layers)), _indexer_inputs)


def _indexer_inputs(decoder: Any, number: int, arguments: Mapping[str, Any], rows: Tensor) -> IndexerInputs:
    layer: Any = make_attention(decoder, number, layer_config(decoder))
    tokens = arguments["hidden_states"].flatten(0, 1)
    q, keys, _ = gate_inputs(decoder, number, arguments, rows)
    return IndexerInputs(tokens, layer._q_latent(tokens[rows]), q.to(keys.dtype), keys[:, 0])


@torch.no_grad()
def _record(
    model: Any, ids: Tensor, rows: Tensor, layers: Collection[int], view: Callable[..., Any]
) -> dict[int, Any]:
    decoder = find_decoder(model)
    ids, rows = ids.to(decoder.device), rows.to(decoder.device)
    step = len(ids) if _attends_in_linear_memory(decoder) else CHUNK_TOKENS
    cache = DynamicCache(config=decoder.config) if step < len(ids) else None
    parts: dict[int, list[Any]] = {number: [] for number in layers}

    def record(attention: Any, _: tuple, arguments: dict[str, Any]) -> None:
        number = attention.layer_idx
        parts[number].append(view(decoder, number, arguments, own_rows))
        if cache is None and number == max(layers):
            raise _SeenEnough

    with ExitStack() as hooks:
        for number in layers:
            attention = decoder.layers[number].self_attn
            hooks.enter_context(attention.register_forward_pre_hook(record, with_kwargs=True))
        for first in range(0, len(ids), step):
            own_rows = rows[(rows >= first) & (rows < first + step)] - first
            with suppress(_SeenEnough):
                decoder(
                    ids[None, first : first + step], use_cache=cache is not None, **{CACHE_KEYWORD: cache}
                )
    return {number: _joined(parts.pop(number)) for number in layers}


def _attends_in_linear_memory(decoder: Any) -> bool:
    """PyTorch builds the whole score matrix for float32 on CUDA, and for MLA's unequal widths on the CPU."""
    if indexed_layers(decoder):
        return True
    return decoder.dtype != torch.float32 if decoder.device.type == "cuda" else target_of(decoder) == "gqa"


def _joined(parts: list[Any]) -> Any:
    """Join named tuples of tensors, field by field."""
    fields = zip(*parts, strict=True)
    return parts[0]._make(None if field[0] is None else torch.cat(field) for field in fields)
