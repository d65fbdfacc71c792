"""The layers, as plain ``nn.Module``."""

from sparse_attn.modules.gqa import GQAAttention, SparseGQA
from sparse_attn.modules.indexer import Indexer
from sparse_attn.modules.mla import SparseMLA

__all__ = ["GQAAttention", "Indexer", "SparseGQA", "SparseMLA"]
