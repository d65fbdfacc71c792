"""A decoder's RMS norms as one kernel each, in inference on a GPU.

transformers writes its norm as eight PyTorch ops. In Llama-3.1-8B those take an eighth of a prompt's time and
a third of a decode step's launches. PyTorch's own kernel computes the same, with one rounding fewer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from sparse_attn.hf.overrides import override
from sparse_attn.hf.step import RUNNING


def fuse_norms(decoder: Any) -> None:
    """Leave out the norm of MLA's latents, which the kernel that stores them applies."""
    for name, module in decoder.named_modules():
        if is_llamas_norm(module) and not name.endswith("kv_a_layernorm"):
            override(module, "forward", _fused, decoder=None)  # peft copies a norm that it is to train


def is_llamas_norm(module: nn.Module) -> bool:
    """Most families copy Llama's norm under a name of their own, so it is known by its code."""
    return "forward" not in vars(module) and _code(type(module)) == _code(LlamaRMSNorm)


def _code(kind: type[nn.Module]) -> tuple[object, ...] | None:
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _fused(norm: Any, stock: Callable[..., Tensor], hidden_states: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or RUNNING.get() is None:
        return stock(hidden_states)
    weight = norm.weight
    plain = type(hidden_states) is Tensor and type(weight) is nn.Parameter
    alike = plain and weight.shape == hidden_states.shape[-1:] and weight.dtype == hidden_states.dtype
    if torch.is_grad_enabled() or torch.is_autocast_enabled() or not alike or not weight.is_cuda:
        return stock(hidden_states)
    return torch.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)
