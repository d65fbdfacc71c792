"""The launcher of each kernel op, by its name. It takes the op's arguments, and then its results."""

from sparse_attn.triton_kernels.block_attention import block_sparse_attention
from sparse_attn.triton_kernels.block_attention_bwd import block_sparse_attention_backward
from sparse_attn.triton_kernels.block_scores import block_scores, key_scores
from sparse_attn.triton_kernels.cache import advance, block_slots, rotate_newest, store_heads, store_rows
from sparse_attn.triton_kernels.index_scores import index_scores
from sparse_attn.triton_kernels.indexer_loss import indexer_loss
from sparse_attn.triton_kernels.key_codes import key_codes, store_key_codes
from sparse_attn.triton_kernels.mlp_codes import mlp_codes, store_mlp_codes
from sparse_attn.triton_kernels.quantization import act_quant, pack_kv, unpack_kv
from sparse_attn.triton_kernels.rank_blocks import best_blocks, rank_blocks, threshold_blocks
from sparse_attn.triton_kernels.rotate_heads import rotate_heads
from sparse_attn.triton_kernels.sample_blocks import sample_blocks
from sparse_attn.triton_kernels.softmax import merge_attention
from sparse_attn.triton_kernels.sparse_mla import dense_mla, marked_sparse_mla, sparse_mla
from sparse_attn.triton_kernels.sparse_mla_bwd import sparse_mla_backward
from sparse_attn.triton_kernels.topk import mapped_topk, select_tokens, topk

__all__ = [
    "act_quant",
    "advance",
    "best_blocks",
    "block_scores",
    "block_slots",
    "block_sparse_attention",
    "block_sparse_attention_backward",
    "dense_mla",
    "index_scores",
    "indexer_loss",
    "key_codes",
    "key_scores",
    "mapped_topk",
    "marked_sparse_mla",
    "merge_attention",
    "mlp_codes",
    "pack_kv",
    "rank_blocks",
    "rotate_heads",
    "rotate_newest",
    "sample_blocks",
    "select_tokens",
    "sparse_mla",
    "sparse_mla_backward",
    "store_heads",
    "store_key_codes",
    "store_mlp_codes",
    "store_rows",
    "threshold_blocks",
    "topk",
    "unpack_kv",
]
