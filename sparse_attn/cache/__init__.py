"""What a layer remembers between calls."""

from sparse_attn.cache.paged import KVCache, LatentCache, PagedCache
from sparse_attn.cache.sequences import PoolFullError, SequencePool

__all__ = ["KVCache", "LatentCache", "PagedCache", "PoolFullError", "SequencePool"]
