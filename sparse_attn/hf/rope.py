"""A decoder's RoPE as one kernel, in inference on a GPU.

transformers writes it as ten PyTorch ops, which take a twentieth of Llama-3.1-8B's time. The kernel gives the
same bits. Attention calls RoPE by a name in its Python module, so that name is ours while a pass runs.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.hf.step import RUNNING
from sparse_attn.ops.blocks import HEAD_WIDTHS
from sparse_attn.ops.rope import rotate_heads
from sparse_attn.reference import rope as reference

NAME = "apply_rotary_pos_emb"
DTYPES = (torch.bfloat16, torch.float16)

Rope = Callable[..., Any]


@contextmanager
def fused_rope(decoder: Any, device: torch.device) -> Iterator[None]:
    """Replace the RoPE of ``decoder``'s family. For other models, in other threads, it stays what it was."""
    family = sys.modules[type(decoder).__module__]
    stock, backend = getattr(family, NAME, None), ops.resolve_backend(device, decoder.sparsified.backend)
    if stock is None or isinstance(stock, _Fused) or backend == "reference" or torch.is_grad_enabled():
        yield
        return
    setattr(family, NAME, _Fused(stock, decoder.sparsified.layers, device, backend))
    try:
        yield
    finally:
        setattr(family, NAME, stock)


@functools.cache
def is_llamas_rope(rope: Rope, width: int, dtype: torch.dtype) -> bool:
    """Try it on random heads, as families copy Llama's under wrappers and with changes of their own."""
    noise = torch.randn(2, 5, 3, width, device="cpu", generator=torch.Generator().manual_seed(0)).to(dtype)
    q, keys, cos, sin = noise[:, :2], noise[:, 2:3], noise[:, 3], noise[:, 4]
    expected = reference.rotate_heads(q.transpose(1, 2), keys.transpose(1, 2), cos, sin)
    try:
        pairs = zip(rope(q, keys, cos, sin), expected, strict=True)
        return all(torch.equal(found.transpose(1, 2), wanted) for found, wanted in pairs)
    except Exception:  # it takes other arguments, or runs only on a GPU
        return False


class _Fused:
    """Stands in for ``stock`` in the passes of the model that has these ``layers``."""

    def __init__(self, stock: Rope, layers: object, device: torch.device, backend: str) -> None:
        self._stock, self._layers, self._device, self._backend = stock, layers, device, backend

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        is_ours = not torch.compiler.is_compiling() and getattr(RUNNING.get(), "layers", None) is self._layers
        if not is_ours or options or len(arguments) != 4 or not self._has_kernel(*arguments):
            return self._stock(*arguments, **options)
        q, keys, cos, sin = arguments
        q, keys = rotate_heads(q.transpose(1, 2), keys.transpose(1, 2), cos, sin, self._backend)
        return q.transpose(1, 2), keys.transpose(1, 2)

    def _has_kernel(self, q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> bool:
        alike = all(type(one) is Tensor and one.dtype == q.dtype for one in (q, keys, cos, sin))
        alike = alike and q.device == keys.device == cos.device == sin.device == self._device
        if not alike or q.ndim != 4 or keys.ndim != 4 or q.dtype not in DTYPES or torch.is_grad_enabled():
            return False
        rows, _, seq, width = q.shape
        angles_fit = cos.shape == sin.shape and cos.shape in ((1, seq, width), (rows, seq, width))
        keys_fit = keys.shape == (rows, keys.shape[1], seq, width) and width in HEAD_WIDTHS
        return angles_fit and keys_fit and is_llamas_rope(self._stock, width, q.dtype)
