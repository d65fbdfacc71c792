"""The ``sparse-attn`` command, with what vLLM's CPU platform lacks to run its CUDA model of DeepSeek-V3.2.

Each of vLLM's processes imports this again, as their main module.
"""

import sys
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.utils import torch_utils
from vllm.v1.attention.backends.mla.xpu_mla_sparse import XPUMLASparseBackend, XPUMLASparseImpl

from sparse_attn.cli import main

stock_update = CpuPlatform.check_and_update_config


def update(config):
    """Without AMX, the platform turns off chunked prefill and prefix caching for MLA."""
    with mock.patch("torch.cpu._is_amx_tile_supported", return_value=True):
        stock_update(config)


def attend(self, q, kv_cache, topk_indices, valid_counts, *, block_size, **others):
    """Plain PyTorch in the place of the backend's kernel, which Triton would take minutes to interpret."""
    rows = kv_cache.as_strided((1 + topk_indices.max(), kv_cache.shape[-1]), (kv_cache.shape[-1], 1))
    keys = rows[topk_indices.clamp(min=0)]
    logits = (torch.cat(q, dim=2) if isinstance(q, tuple) else q) @ keys.mT * self.scale
    weights = logits.masked_fill(topk_indices[:, None] < 0, -torch.inf).softmax(2)
    return weights @ keys[..., : self.kv_lora_rank], None


CpuPlatform.check_and_update_config = staticmethod(update)
CpuPlatform.get_attn_backend_cls = staticmethod(
    lambda *_, **__: ".".join(XPUMLASparseBackend.full_cls_name())
)
XPUMLASparseImpl.supports_shardq = True  # as the CUDA backends do
XPUMLASparseImpl._forward_mqa_kernel = attend
torch_utils._StreamPlaceholder.wait_event = lambda self, event: None
torch.cuda.is_current_stream_capturing = lambda: False

if __name__ == "__main__":
    sys.exit(main())
