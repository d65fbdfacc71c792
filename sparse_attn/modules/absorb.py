"""Applying ``kv_b_proj`` to queries and outputs, so that cached latents are never expanded per head."""

import torch
from torch import Tensor, nn


def effective_weight(linear: nn.Module, like: Tensor, in_features: int) -> Tensor:
    """Return the matrix [out, in] that a bias-free ``linear`` applies now. Nothing is kept to go stale.

    A quantised, adapted or offloaded layer computes with more than its ``weight`` shows, so it is
    asked for its result on the identity.
    """
    if type(linear) is nn.Linear and not linear.weight.is_meta:
        return linear.weight
    if any(name.endswith("bias") for name, _ in linear.named_parameters()):
        raise ValueError(
            "kv_b_proj is absorbed into the queries, so it must have no bias, got one; "
            "for LoRA pass lora_bias=False, or leave kv_b_proj out of target_modules"
        )
    return linear(torch.eye(in_features, dtype=like.dtype, device=like.device)).T


def project_heads(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fill ``out`` [T, H, n] with ``x`` [T, H, m] times each head's ``weight`` [H, m, n]."""
    x, weight = x.to(out.dtype).transpose(0, 1), weight.to(out.dtype)
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if needs_grad or torch.compiler.is_compiling():  # both refuse this out=
        out.copy_(torch.bmm(x, weight).transpose(0, 1))
    else:
        torch.bmm(x, weight, out=out.transpose(0, 1))
