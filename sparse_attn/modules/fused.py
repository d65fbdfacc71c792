"""When a layer's norms, RoPE, quantisation and cache writes can run as one kernel, and the calls that do."""

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.layout import FP8, KEY_DIM, LATENT_DIM, PACKED_BYTES, ROPE_DIM
from sparse_attn.modules.plan import Chunk
from sparse_attn.ops import cache as cache_ops

INDEX_WIDTHS = (64, 128)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


plain_norms: dict[type, str] = {nn.RMSNorm: "eps", nn.LayerNorm: "eps"}  # and where each keeps its epsilon


def serves(config: SparseMLAConfig, norm: nn.Module, backend: str, *inputs: Tensor) -> bool:
    """The kernels stand in for ``norm``, so it must do just what its weights say. They have no backward."""
    if (
        type(norm) not in plain_norms
        or norm._forward_hooks
        or norm._forward_pre_hooks
        or "forward" in vars(norm)
    ):
        return False
    like, tensors = inputs[0], [*inputs, *norm.parameters()]
    return (
        (config.kv_lora_rank, config.qk_rope_head_dim) == (LATENT_DIM, ROPE_DIM)
        and like.dtype in _DTYPES
        and all((tensor.dtype, tensor.device) == (like.dtype, like.device) for tensor in tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and ops.resolve_backend(like.device, backend) != "reference"
    )


def store_latents(
    config: SparseMLAConfig,
    norm: nn.Module,
    projected: Tensor,
    q: Tensor,
    rotated_q: Tensor,
    chunk: Chunk,
    cache: LatentCache,
) -> tuple[Tensor, Tensor]:
    """Rotate ``q`` [T, H, 64] into ``rotated_q``, and cache the keys. Return those, and the pages of all."""
    width, dtype = (PACKED_BYTES, torch.uint8) if cache.kv_cache == "fp8" else (KEY_DIM, torch.bfloat16)
    pool = cache.pool("latents", projected.new_empty(0, width, dtype=dtype), chunk.history)
    rotation = *chunk.rotation.tables(), config.rope_interleave
    keys = cache_ops.store_latents(
        projected, norm.weight, _eps(norm), q, *rotation, chunk.slots, rotated_q, pool
    )
    return keys, pool


def store_index_keys(
    config: SparseMLAConfig,
    norm: nn.Module,
    keys: Tensor,
    q: Tensor,
    weights: Tensor,
    keep_q: bool,
    chunk: Chunk,
    cache: LatentCache,
) -> tuple[Tensor, ...]:
    """Return the pages of all keys and of their scales, then what ``cache_ops.store_index_keys`` does."""
    pool = cache.pool("index keys", keys.new_empty(0, keys.shape[1], dtype=torch.uint8), chunk.history)
    scales = cache.pool("index scales", keys.new_empty(0, dtype=torch.float32), chunk.history)
    rotation = *chunk.rotation.tables(), config.indexer_rope_interleave
    results = cache_ops.store_index_keys(
        keys, norm.weight, norm.bias, _eps(norm), q, weights, *rotation, keep_q, chunk.slots, pool, scales
    )
    return pool.view(FP8), scales, *results


def _eps(norm: nn.Module) -> float:
    return getattr(norm, plain_norms[type(norm)])
