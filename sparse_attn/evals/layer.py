"""What one attention layer, with random bfloat16 weights, costs to prefill."""

import torch

from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.evals.cost import Cost, measure
from sparse_attn.modules import SparseMLA


@torch.no_grad()
def layer_cost(config: SparseMLAConfig, tokens: int, device: torch.device, backend: str = "auto") -> Cost:
    """The peak is what ``SparseMLA`` needs beyond its weights, input, output and cache."""
    with device:
        layer, x = SparseMLA(config, backend=backend).bfloat16(), random_input(config, tokens)
    layer(x)  # compiles the kernels
    cache = LatentCache()
    with measure(device) as cost:
        y = layer(x, cache=cache)
    return cost.beyond(y.nbytes + cache.nbytes)


def random_input(config: SparseMLAConfig, tokens: int) -> torch.Tensor:
    return torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
