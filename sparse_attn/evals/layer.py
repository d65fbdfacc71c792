"""What one attention layer, with random bfloat16 weights, costs to prefill and to train."""

import torch

from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.evals.cost import Cost, measure
from sparse_attn.hf import StockAttention
from sparse_attn.modules import SparseMLA


@torch.no_grad()
def layer_cost(config: SparseMLAConfig, tokens: int, device: torch.device, backend: str = "auto") -> Cost:
    """The peak is what ``SparseMLA`` needs beyond its weights, input, output and cache."""
    with device:
        layer, x = SparseMLA(config, backend=backend).bfloat16(), _input(config, tokens)
    layer(x)  # compiles the kernels
    cache = LatentCache()
    with measure(device) as cost:
        y = layer(x, cache=cache)
    return cost.beyond(y.nbytes + cache.nbytes)


@torch.no_grad()
def stock_layer_cost(config: SparseMLAConfig, tokens: int, device: torch.device) -> Cost:
    """The same for transformers' layer, which keeps no cache here."""
    with device:
        layer, x = StockAttention(config).bfloat16().eval(), _input(config, tokens)
    layer(x)
    with measure(device) as cost:
        y = layer(x)
    return cost.beyond(y.nbytes)


def training_cost(config: SparseMLAConfig, tokens: int, device: torch.device, backend: str = "auto") -> Cost:
    """A forward and a backward pass with the indexer's loss. The peak leaves out weights and input."""
    with device:
        layer, x = SparseMLA(config, backend=backend).bfloat16(), _input(config, tokens)
    return _both_passes(layer, x)


def stock_training_cost(config: SparseMLAConfig, tokens: int, device: torch.device) -> Cost:
    """The same for transformers' layer, which does not train its indexer."""
    with device:
        layer, x = StockAttention(config).bfloat16(), _input(config, tokens)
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


def _input(config: SparseMLAConfig, tokens: int) -> torch.Tensor:
    return torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
