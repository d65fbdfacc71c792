"""All that knows transformers and its versions.

Public: ``describe``, ``export_v32``, ``load_model``, ``provenance_of`` and ``save_indexers``.
"""

from sparse_attn.hf.attention import gate_inputs
from sparse_attn.hf.cache import cache_bytes
from sparse_attn.hf.export import export_v32
from sparse_attn.hf.families import describe
from sparse_attn.hf.identity import provenance_of
from sparse_attn.hf.indexers import save_indexers
from sparse_attn.hf.loading import load_model, load_tokenizer
from sparse_attn.hf.prefill import prefill
from sparse_attn.hf.versions import CACHE_KEYWORD

__all__ = [
    "CACHE_KEYWORD",
    "cache_bytes",
    "describe",
    "export_v32",
    "gate_inputs",
    "load_model",
    "load_tokenizer",
    "prefill",
    "provenance_of",
    "save_indexers",
]
