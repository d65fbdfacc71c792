"""All that knows transformers and its versions. Public: ``describe`` and ``load_model``."""

from sparse_attn.hf.attention import gate_inputs
from sparse_attn.hf.cache import cache_bytes
from sparse_attn.hf.families import describe
from sparse_attn.hf.loading import load_model, load_tokenizer
from sparse_attn.hf.prefill import prefill
from sparse_attn.hf.stock import StockAttention
from sparse_attn.hf.versions import CACHE_KEYWORD

__all__ = [
    "CACHE_KEYWORD",
    "StockAttention",
    "cache_bytes",
    "describe",
    "gate_inputs",
    "load_model",
    "load_tokenizer",
    "prefill",
]
