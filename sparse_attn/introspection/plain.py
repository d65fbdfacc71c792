"""Whether a module does just what its weights say, so that a kernel or a matrix may stand in for it."""

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.config import SparseMLAConfig
from sparse_attn.layout import LATENT_DIM, ROPE_DIM
from sparse_attn.ops.modes import needs_gradient

INDEX_WIDTHS = (64, 128)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

plain_norms: dict[type, str] = {nn.RMSNorm: "eps", nn.LayerNorm: "eps"}  # and where each keeps its epsilon


def is_linear(module: nn.Module) -> bool:
    """Whether it is a linear layer with a matrix for a weight, and not a quantiser's or a sharded tensor."""
    return type(module) is nn.Linear and type(module.weight) in (nn.Parameter, Tensor)


def is_hooked(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward) or "forward" in vars(module)


def fuses(config: SparseMLAConfig, norm: nn.Module, backend: str, pages: Tensor, *inputs: Tensor) -> bool:
    """Whether a kernel can apply ``norm`` and RoPE to ``inputs`` and write ``pages``, without gradients."""
    if type(norm) not in plain_norms or is_hooked(norm):
        return False
    like, tensors = inputs[0], [*inputs, *norm.parameters()]
    return (
        (config.kv_lora_rank, config.qk_rope_head_dim) == (LATENT_DIM, ROPE_DIM)
        and like.dtype in _DTYPES
        and pages.is_contiguous()
        and all((tensor.dtype, tensor.device) == (like.dtype, like.device) for tensor in tensors)
        and not needs_gradient(*tensors)
        and ops.resolve_backend(like.device, backend) in ("hopper", "portable")
    )


def epsilon(norm: nn.Module) -> float:
    return getattr(norm, plain_norms[type(norm)])
