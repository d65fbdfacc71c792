"""What a layer remembers between calls: planners do the bookkeeping, and buffers store."""

from sparse_attn.cache.buffers import Buffers, BufferSpec
from sparse_attn.cache.layer_cache import KVCache, LatentCache, LayerCache
from sparse_attn.cache.planners import GrowingPlanner, StaticPlanner
from sparse_attn.cache.pool import PoolFullError, SequencePool

__all__ = [
    "BufferSpec",
    "Buffers",
    "GrowingPlanner",
    "KVCache",
    "LatentCache",
    "LayerCache",
    "PoolFullError",
    "SequencePool",
    "StaticPlanner",
]
