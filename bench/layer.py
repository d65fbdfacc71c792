"""One layer of DeepSeek-V3.2's size in prefill, or with ``backward`` in training: time and working memory."""

import bisect
from typing import Any

import torch

from bench.case import OURS, K, Options, Results
from sparse_attn import SparseMLAConfig
from sparse_attn.evals.cost import Cost
from sparse_attn.evals.layer import layer_cost, stock_layer_cost, stock_training_cost, training_cost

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
