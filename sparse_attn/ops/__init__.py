"""The public ops: each checks its arguments, then runs a kernel or its twin in ``sparse_attn.reference``."""

from sparse_attn.ops.attention import merge_attention, sparse_mla
from sparse_attn.ops.blocks import best_blocks, block_scores, block_sparse_attention, mlp_codes, rank_blocks
from sparse_attn.ops.dense import dense_mla
from sparse_attn.ops.dispatch import resolve_backend
from sparse_attn.ops.keys import key_codes, key_scores, threshold_blocks
from sparse_attn.ops.quantization import act_quant, pack_kv, unpack_kv
from sparse_attn.ops.sampling import sample_blocks
from sparse_attn.ops.selection import index_scores, select_tokens, topk
from sparse_attn.ops.training import indexer_loss

__all__ = [
    "act_quant",
    "best_blocks",
    "block_scores",
    "block_sparse_attention",
    "dense_mla",
    "index_scores",
    "indexer_loss",
    "key_codes",
    "key_scores",
    "merge_attention",
    "mlp_codes",
    "pack_kv",
    "rank_blocks",
    "resolve_backend",
    "sample_blocks",
    "select_tokens",
    "sparse_mla",
    "threshold_blocks",
    "topk",
    "unpack_kv",
]
