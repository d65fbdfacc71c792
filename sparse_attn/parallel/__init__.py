"""Inference with one layer on several devices: each takes some of its heads, or some of its cache."""

from sparse_attn.parallel.context import shard_context
from sparse_attn.parallel.heads import shard_heads

__all__ = ["shard_context", "shard_heads"]
