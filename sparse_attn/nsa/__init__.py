"""Native Sparse Attention (arXiv 2502.11089): compressed, selected and window branches, trained together."""

from sparse_attn.nsa.config import NSAConfig
from sparse_attn.nsa.layer import NativeSparseAttention

__all__ = ["NSAConfig", "NativeSparseAttention"]
