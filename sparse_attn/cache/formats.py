"""How keys, values and latents are stored: as they are, or with ``kv_cache="fp8"`` quantised."""

import torch
from torch import Tensor

from sparse_attn import ops, reference
from sparse_attn.cache.buffers import Buffers, BufferSpec
from sparse_attn.config import SparseMLAConfig
from sparse_attn.layout import LATENT_DIM, PACKED_BYTES, ROPE_DIM, native_fp8, packed_dtype
from sparse_attn.ops.cache import store_heads
from sparse_attn.reference.quantization import dequantize


def heads_spec(kv_cache: str, heads: int, width: int, dtype: torch.dtype) -> dict[str, BufferSpec]:
    """Return GQA's buffers. In FP8, each token and head has a scale."""
    if kv_cache != "fp8":
        return dict.fromkeys(["keys", "values"], BufferSpec((heads, width), dtype))
    scales = dict.fromkeys(["key_scale", "value_scale"], BufferSpec((heads,), torch.float32))
    return heads_spec("auto", heads, width, native_fp8()) | scales


def write_heads(
    buffers: Buffers, slots: Tensor, keys: Tensor, values: Tensor, backend: str, prefix: str = ""
) -> None:
    if buffers.kv_cache != "fp8" and not torch.is_grad_enabled():
        store_heads(keys, values, slots, buffers[f"{prefix}keys"], buffers[f"{prefix}values"], backend)
        return
    for name, heads in ((f"{prefix}key", keys), (f"{prefix}value", values)):
        if buffers.kv_cache == "fp8":
            heads, scales = ops.act_quant(
                heads.detach(), block_size=heads.shape[2], dtype=native_fp8(), backend=backend
            )
            buffers.write(f"{name}_scale", slots, scales[..., 0], backend)
        buffers.write(f"{name}s", slots, heads, backend)


def read_heads(buffers: Buffers, name: str, dtype: torch.dtype, slots: Tensor) -> Tensor:
    """Return the ``"key"`` or ``"value"`` of each of ``slots``, as [n, heads, width] in ``dtype``."""
    rows = reference.read_rows(buffers[f"{name}s"], slots)
    if buffers.kv_cache != "fp8":
        return rows
    return dequantize(rows, reference.read_rows(buffers[f"{name}_scale"], slots), dtype)


def as_stored(buffers: Buffers, name: str, heads: Tensor, slots: Tensor) -> Tensor:
    """Return ``heads``, which were just written to ``slots``, as later queries will see them."""
    return read_heads(buffers, name, heads.dtype, slots) if buffers.kv_cache == "fp8" else heads


def latents_spec(kv_cache: str, config: SparseMLAConfig, dtype: torch.dtype) -> dict[str, BufferSpec]:
    """Return MLA's buffer. In FP8, a token is packed into 656 bytes."""
    widths = config.kv_lora_rank, config.qk_rope_head_dim
    if kv_cache != "fp8":
        return {"latents": BufferSpec((sum(widths),), dtype)}
    if widths != (LATENT_DIM, ROPE_DIM):
        raise ValueError(
            f'kv_cache="fp8" needs kv_lora_rank {LATENT_DIM} and qk_rope_head_dim {ROPE_DIM}, '
            f'got {widths[0]} and {widths[1]}; pass kv_cache="auto"'
        )
    return {"latents": BufferSpec((PACKED_BYTES,), packed_dtype(native_fp8()))}


def write_latents(buffers: Buffers, slots: Tensor, keys: Tensor, backend: str) -> None:
    rows = ops.pack_kv(keys, dtype=native_fp8(), backend=backend) if buffers.kv_cache == "fp8" else keys
    buffers.write("latents", slots, rows, backend)


def read_latents(buffers: Buffers, backend: str, slots: Tensor) -> Tensor:
    """Return the key of each of ``slots``, as [n, 1, rank + rope]."""
    rows = reference.read_rows(buffers["latents"], slots)
    return (ops.unpack_kv(rows, backend=backend) if buffers.kv_cache == "fp8" else rows)[:, None]
