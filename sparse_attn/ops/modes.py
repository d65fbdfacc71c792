"""The modes in which PyTorch may be running a call: autograd, autocast, and tracing or capture."""

import torch
from torch import Tensor


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that a projection of ``x`` has."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if not x.is_meta and torch.is_autocast_enabled(kind) else x.dtype


def is_recording(like: Tensor) -> bool:
    """Whether this call is being compiled or captured, to be run later and many times."""
    return torch.compiler.is_compiling() or (like.is_cuda and torch.cuda.is_current_stream_capturing())
