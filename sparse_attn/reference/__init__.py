"""Every op in plain PyTorch: the specification, the CPU path and the kernels' oracle.

These take any width and floating dtype, work in chunks of bounded size, and check nothing:
the functions of the same name in ``sparse_attn.ops`` do.
"""

from sparse_attn.reference.attention import merge_attention, sparse_mla
from sparse_attn.reference.blocks import (
    best_blocks,
    block_scores,
    block_sparse_attention,
    rank_blocks,
    threshold_blocks,
)
from sparse_attn.reference.cache import advance, read_rows, store_rows
from sparse_attn.reference.codes import mlp_codes
from sparse_attn.reference.dense import dense_mla
from sparse_attn.reference.keys import key_codes, key_scores
from sparse_attn.reference.quantization import act_quant, pack_kv, unpack_kv
from sparse_attn.reference.sampling import sample_blocks
from sparse_attn.reference.selection import index_scores, select_tokens, topk
from sparse_attn.reference.training import indexer_loss

__all__ = [
    "act_quant",
    "advance",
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
    "read_rows",
    "sample_blocks",
    "select_tokens",
    "sparse_mla",
    "store_rows",
    "threshold_blocks",
    "topk",
    "unpack_kv",
]
