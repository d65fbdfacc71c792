"""One layer of DeepSeek-V3.2's size in prefill, or with ``backward`` in training: time and working memory."""

import bisect
from typing import Any

import torch

from bench.case import OURS, K, Options, Results
from bench.stock_layer import StockAttention
from sparse_attn import SparseMLA, SparseMLAConfig
from sparse_attn.evals.cost import Cost, measure
from sparse_attn.evals.layer import layer_cost, random_input

CONFIG = SparseMLAConfig()
STEP = K  # of the search for the stock layer's longest prompt


def alone(options: Options, *, tokens: int, backward: int = 0) -> Results:
    cost = training_cost if backward else layer_cost
    return {OURS: _figures(tokens, cost(CONFIG, tokens, options.device, options.backend))}


def beside_stock(options: Options, *, up_to: int, backward: int = 0) -> Results:
    """Both layers, at the longest length that the stock one has the memory for."""
    costs: dict[int, Cost] = {}
    stock_cost = stock_training_cost if backward else stock_layer_cost

    def overflows(tokens: int) -> bool:
        torch.cuda.empty_cache()
        try:
            costs[tokens] = stock_cost(CONFIG, tokens, options.device)
        except torch.OutOfMemoryError:
            return True
        return False

    if not bisect.bisect_left(range(STEP, up_to + 1, STEP), True, key=overflows):
        raise ValueError(f"the stock layer runs out of memory even at {STEP} tokens")
    longest = max(costs)
    ours = alone(options, tokens=longest, backward=backward)
    return ours | {"transformers": _figures(longest, costs[longest])}


def _figures(tokens: int, cost: Cost) -> dict[str, Any]:
    return {"tokens": tokens, "ms": round(1e3 * cost.seconds, 2), "working_bytes": cost.peak_bytes}


@torch.no_grad()
def stock_layer_cost(config: SparseMLAConfig, tokens: int, device: torch.device) -> Cost:
    """Like ``layer_cost``, for transformers' layer, which keeps no cache here."""
    with device:
        layer, x = StockAttention(config).bfloat16().eval(), random_input(config, tokens)
    layer(x)
    with measure(device) as cost:
        y = layer(x)
    return cost.beyond(y.nbytes)


def training_cost(config: SparseMLAConfig, tokens: int, device: torch.device, backend: str = "auto") -> Cost:
    """A forward and a backward pass with the indexer's loss. The peak leaves out weights and input."""
    with device:
        layer, x = SparseMLA(config, backend=backend).bfloat16(), random_input(config, tokens)
    return _both_passes(layer, x)


def stock_training_cost(config: SparseMLAConfig, tokens: int, device: torch.device) -> Cost:
    """The same for transformers' layer, which does not train its indexer."""
    with device:
        layer, x = StockAttention(config).bfloat16(), random_input(config, tokens)
    return _both_passes(layer, x)


@torch.enable_grad()
def _both_passes(layer: torch.nn.Module, x: torch.Tensor) -> Cost:
    x.requires_grad_()
    for _ in range(2):  # the first round compiles the kernels
        layer.zero_grad()
        x.grad = None
        with measure(x.device) as cost:
            layer(x).backward(x.detach())
    return cost
