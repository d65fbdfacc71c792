"""What a layer remembers between calls."""

from sparse_attn.cache.latent import LatentCache

__all__ = ["LatentCache"]
