"""All that knows transformers and its versions.

Public: what ``__all__`` lists.
"""

from sparse_attn.hf.cache import cache_bytes
from sparse_attn.hf.capture import gate_inputs
from sparse_attn.hf.export import export_v32
from sparse_attn.hf.families import Family, describe, register_family
from sparse_attn.hf.identity import provenance_of
from sparse_attn.hf.indexers import save_indexers
from sparse_attn.hf.loading import load_model, load_tokenizer
from sparse_attn.hf.prefill import prefill
from sparse_attn.hf.runner import ModelRunner
from sparse_attn.hf.versions import CACHE_KEYWORD

__all__ = [
    "CACHE_KEYWORD",
    "Family",
    "ModelRunner",
    "cache_bytes",
    "describe",
    "export_v32",
    "gate_inputs",
    "load_model",
    "load_tokenizer",
    "prefill",
    "provenance_of",
    "register_family",
    "save_indexers",
]
