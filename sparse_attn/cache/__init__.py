"""What a layer remembers between calls."""

from sparse_attn.cache.paged import KVCache, LatentCache, PagedCache

__all__ = ["KVCache", "LatentCache", "PagedCache"]
