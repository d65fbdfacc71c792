"""Applying ``kv_b_proj`` to queries and outputs, so that cached latents are never expanded for each head.

That takes the projection as a matrix. A module that is hooked, adapted, quantised or sharded computes with
more than its ``weight`` shows, so its matrix is measured, and then checked against the module at every call.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparse_attn.introspection.plain import is_linear
from sparse_attn.ops.modes import is_recording, needs_gradient

CHECKED_TOKENS = 8
CHECKED_SIZE = 4.0  # of the random latents beside them: larger than real ones, so that a clamp shows
ROUNDINGS = 4  # the error that an affine map may show, in steps of its dtype
QUANTIZATION_NOISE = 0.1  # a quantised layer may round its input too, which absorption leaves out


class UpProjection(NamedTuple):
    weight: Tensor  # [heads * (nope + value), rank]
    bias: Tensor | None
    exact: bool  # if not, the module is no affine map, and attention has to call it


class Absorber:
    """Finds the matrix of a layer's ``kv_b_proj``, and keeps it for as long as it holds."""

    def __init__(self) -> None:
        self._known: UpProjection | None = None

    def __call__(self, module: Any, latents: Tensor, new_prompt: bool) -> UpProjection:
        """``latents`` are the call's own, in the shape that the stock layer would give the module."""
        learning = needs_gradient(*module.parameters())
        known = None if new_prompt or learning else self._known
        if known is not None and (is_recording(latents) or not known.exact):
            return known
        with _waiting(latents):
            observed = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
            shown = latents if observed else latents[..., -CHECKED_TOKENS:, :]
            with torch.no_grad():
                result = module(shown)
                if _only_watched(module, shown, result):
                    return UpProjection(module.weight, module.bias, exact=True)
            if known is not None and _reproduces(known, module, shown, result):
                return known
            found = _measure(module, latents)
            found = found._replace(exact=found.exact and _reproduces(found, module, shown, result))
        return found if learning else self._keep(found)

    def _keep(self, found: UpProjection) -> UpProjection:
        """A CUDA graph may read the earlier matrix, so that is overwritten where it lies."""
        old = self._known
        with torch.inference_mode(False), torch.no_grad():
            if old is None or _layout(old.weight) != _layout(found.weight) or found.weight.is_cpu:
                self._known = UpProjection(found.weight.clone(), found.bias.clone(), found.exact)  # type: ignore[union-attr]
            else:
                old.weight.data.copy_(found.weight)
                old.bias.data.copy_(found.bias)  # type: ignore[union-attr, arg-type]
                self._known = old._replace(exact=found.exact)
        return self._known


def _only_watched(module: Any, latents: Tensor, result: Tensor) -> bool:
    """Whether ``module`` is a plain linear layer whose hooks changed nothing."""
    if not is_linear(module) or module.weight.is_meta:
        return False
    return linear(latents, module.weight, module.bias).nan_to_num().equal(result.nan_to_num())


def _measure(module: nn.Module, latents: Tensor) -> UpProjection:
    """Ask ``module`` for its results on the identity and on zero, and try them on random latents."""
    rank, generator = latents.shape[-1], torch.Generator().manual_seed(0)
    trial = (CHECKED_SIZE * torch.randn(CHECKED_TOKENS, rank, generator=generator, device="cpu")).to(latents)
    rows = torch.cat([torch.eye(rank + 1, rank, dtype=latents.dtype, device=latents.device), trial])
    results = module(rows.view(*[1] * (latents.ndim - 2), -1, rank)).flatten(0, -2)
    found = UpProjection((results[:rank] - results[rank]).T, results[rank], exact=True)
    return found._replace(exact=_reproduces(found, module, trial, results[rank + 1 :]))


@torch.no_grad()
def _reproduces(up: UpProjection, module: nn.Module, latents: Tensor, result: Tensor) -> bool:
    if any(isinstance(part, nn.Dropout) and part.training and part.p for part in module.modules()):
        return True  # an adapter's dropout then draws one mask for all tokens
    if _layout(up.weight)[1:] != _layout(result)[1:]:
        return False
    quantized = any(
        w.element_size() == 1 or type(w).__module__.startswith("torchao") for w in module.parameters()
    )
    rounding = max(ROUNDINGS * torch.finfo(result.dtype).eps, 1e-4 if result.is_cpu else 2e-3)  # or TF32's
    error = (linear(latents.to(result.dtype), up.weight, up.bias) - result).nan_to_num().float().norm()
    return bool(error <= (QUANTIZATION_NOISE if quantized else rounding) * result.nan_to_num().float().norm())


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


@contextmanager
def _waiting(like: Tensor) -> Iterator[None]:
    """The check waits for the GPU. A capture skips it, so it must not make a step look unfit for one."""
    mode = torch.cuda.get_sync_debug_mode() if like.is_cuda else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def project_heads(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fill ``out`` [T, H, n] with ``x`` [T, H, m] times each head's ``weight`` [H, m, n]."""
    x, weight = x.to(out.dtype).transpose(0, 1), weight.to(out.dtype)
    if needs_gradient(x, weight) or torch.compiler.is_compiling():  # both refuse this out=
        out.copy_(torch.bmm(x, weight).transpose(0, 1))
    else:
        torch.bmm(x, weight, out=out.transpose(0, 1))
