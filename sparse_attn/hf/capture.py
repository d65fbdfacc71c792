"""Recording what each layer would show its gate, while a frozen model reads a text."""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sparse_attn.gates.spec import GateInputs
from sparse_attn.hf.attention import gate_inputs
from sparse_attn.hf.families import find_decoder, target_of
from sparse_attn.hf.versions import CACHE_KEYWORD

CHUNK_TOKENS = 512


class _SeenEnough(Exception):
    """Ends a forward pass before the layers that nobody watches."""


@torch.no_grad()
def capture(model: Any, ids: Tensor, rows: Tensor, layers: Collection[int]) -> dict[int, GateInputs]:
    """Read ``ids`` [tokens]; return for each of ``layers`` every key, and the queries at ascending ``rows``.

    Memory grows linearly with the tokens. A model with an indexer has to be sparsified for that.
    """
    decoder = find_decoder(model)
    ids, rows = ids.to(decoder.device), rows.to(decoder.device)
    step = len(ids) if _attends_in_linear_memory(decoder) else CHUNK_TOKENS
    cache = DynamicCache(config=decoder.config) if step < len(ids) else None
    parts: dict[int, list[GateInputs]] = {number: [] for number in layers}

    def record(attention: Any, _: tuple, arguments: dict[str, Any]) -> None:
        number = attention.layer_idx
        parts[number].append(gate_inputs(decoder, number, arguments, own_rows))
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
    if target_of(decoder) == "indexer":
        return True
    return decoder.dtype != torch.float32 if decoder.device.type == "cuda" else target_of(decoder) == "gqa"


def _joined(parts: list[GateInputs]) -> GateInputs:
    weights = [part.weights for part in parts if part.weights is not None]
    return GateInputs(
        torch.cat([part.q for part in parts]),
        torch.cat([part.keys for part in parts]),
        torch.cat(weights) if weights else None,
    )
