"""Attention over selected latents, and the merge of partial attention results."""

import torch
from torch import Tensor

from sparse_attn import reference
from sparse_attn.config import check_count
from sparse_attn.layout import FP8, FP8_FNUZ, KEY_DIM, LATENT_DIM, PACKED_BYTES, fp8_format
from sparse_attn.ops.checks import (
    BYTES,
    FLOATS,
    MAX_ROWS,
    check_cache,
    check_cache_heads,
    check_cache_rows,
    check_fp8_served,
    check_logit_cap,
    check_scale,
    check_served,
    check_tensor,
)
from sparse_attn.ops.dispatch import kernel_for, kernel_op, resolve_backend
from sparse_attn.ops.quantization import unpack_kv
from sparse_attn.reference.v4_pages import V4_BYTES, is_v4, unpack_v4_pages

MAX_SPLITS = 1024
VALUE_DIMS = (128, 256, 512, 1024)
# The widths of a key and of its value that the kernels serve.
WIDTHS = tuple((value_dim + rope, value_dim) for value_dim in VALUE_DIMS for rope in (0, 32, 64))


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    *,
    value_dim: int = 512,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    splits: int | None = None,
    mostly_padding: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend each query to the latents that it lists.

    Args:
        q: [T, H, D], the absorbed queries and their RoPE part. On a GPU, D is ``value_dim`` plus 0, 32 or 64.
        kv: [N, D], or [N, 656] from ``pack_kv``, or either in pages. Or for a D of 512, DeepSeek-V4's FP8
            cache as FlashMLA has it, [pages, page_size, 584].
        indices: int32 [T, k], rows of ``kv``. One outside [0, N), such as -1, is skipped.
        scale: The factor on the logits.
        value_dim: How many leading channels of a key are its value. On a GPU: 128, 256, 512 or 1024.
        logit_cap: If positive, each scaled logit ``x`` becomes ``logit_cap * tanh(x / logit_cap)``.
        sinks: float32 [H]. Each head's softmax has one more logit, neither scaled nor capped, of value 0.
        extra_kv: A second cache of the same format, such as pooled rows beside a window of tokens.
        extra_indices: int32 [T, k'], rows of ``extra_kv``. One softmax covers both lists.
        splits: Over how many thread blocks to spread each query's keys. The default suits the batch.
        mostly_padding: A hint that lists end in long runs of -1. The op then first finds where each one
            ends, as the kernels always do for a k above 4096.
        backend: See ``resolve_backend``.

    Returns:
        The output [T, H, value_dim] and the natural-log LSE [T, H] of all the logits, the sink's included.
        A query without keys has output 0, and as its LSE its sink, or else -inf.
    """
    backend = check_mla(q, kv, scale, value_dim, logit_cap, backend)
    splits = check_splits(splits)
    check_indices(indices, q)
    check_sinks(sinks, q)
    check_extra(extra_kv, extra_indices, q, kv, backend)
    if backend == "reference":
        return reference.sparse_mla(
            q,
            kv,
            indices,
            scale,
            value_dim=value_dim,
            logit_cap=logit_cap,
            sinks=sinks,
            extra_kv=extra_kv,
            extra_indices=extra_indices,
            mostly_padding=mostly_padding,
        )
    options = float(scale), int(value_dim), float(logit_cap), splits, bool(mostly_padding)
    return kernel_for(backend, _sparse_mla)(
        q, kv, indices, sinks, extra_kv, extra_indices, *options, backend == "hopper"
    )


def merge_attention(outs: Tensor, lses: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Merge attention over P disjoint sets of keys into attention over their union.

    Args:
        outs: [P, T, H, D]. A part whose LSE is -inf may hold anything.
        lses: float32 [P, T, H], in natural logs.
        backend: See ``resolve_backend``.

    Returns:
        The output [T, H, D] and the LSE [T, H].
    """
    check_tensor("outs", outs, ["parts", "tokens", "heads", "width"], FLOATS)
    check_tensor("lses", lses, outs.shape[:-1], [torch.float32, torch.float64], outs.device)
    check_count("the number of parts", outs.shape[0], 1, MAX_SPLITS)
    check_count("the width of outs", outs.shape[3])
    learning = torch.is_grad_enabled() and (outs.requires_grad or lses.requires_grad)
    backend = resolve_backend(outs.device, backend)
    if backend == "reference" or learning:  # a few elementwise steps
        return reference.merge_attention(outs, lses)
    check_served("outs of dtype", outs.dtype, [torch.bfloat16, torch.float16, torch.float32])
    check_served("lses of dtype", lses.dtype, [torch.float32])
    return kernel_for(backend, _merge_attention)(outs, lses)


def check_mla(q: Tensor, kv: Tensor, scale: float, value_dim: int, logit_cap: float, backend: str) -> str:
    """Check what sparse and dense MLA both take, and return the backend to run."""
    check_tensor("q", q, ["tokens", "heads", "width"], FLOATS)
    _check_kv(kv, q)
    check_count("value_dim", value_dim, 1, q.shape[2])
    check_scale(scale)
    check_logit_cap(logit_cap)
    backend = resolve_backend(q.device, backend)
    if backend != "reference":
        check_served("q of dtype", q.dtype, [torch.bfloat16])
        check_served("key and value widths", (q.shape[2], value_dim), WIDTHS)
        check_fp8_served("kv", kv.dtype, backend)
        _check_strides("kv", kv)
    return backend


def check_splits(splits: int | None) -> int | None:
    return None if splits is None else check_count("splits", splits, 1, MAX_SPLITS)


def check_indices(indices: Tensor, q: Tensor, name: str = "indices") -> None:
    check_tensor(name, indices, [q.shape[0], "k"], [torch.int32], q.device)
    check_count("k", indices.shape[1], 0, MAX_ROWS)


def check_sinks(sinks: Tensor | None, q: Tensor) -> None:
    if sinks is not None:
        dtypes = dict.fromkeys([torch.float32, torch.promote_types(q.dtype, torch.float32)])
        check_tensor("sinks", sinks, [q.shape[1]], dtypes, q.device)


def check_extra(
    extra_kv: Tensor | None, extra_indices: Tensor | None, q: Tensor, kv: Tensor, backend: str
) -> None:
    """Check a second source of rows, which must have the format of ``kv``."""
    if extra_kv is None and extra_indices is None:
        return
    if extra_kv is None or extra_indices is None:
        raise ValueError("extra_kv and extra_indices go together; pass both or neither, got one")
    alike = [dtype for dtype in BYTES if fp8_format(dtype) == fp8_format(kv.dtype)]
    check_cache("extra_kv", extra_kv, [kv.shape[-1]], alike if kv.dtype in BYTES else [kv.dtype], None, q)
    _check_v4_pages("extra_kv", extra_kv)
    check_indices(extra_indices, q, "extra_indices")
    if backend != "reference":
        _check_strides("extra_kv", extra_kv)


def _check_strides(name: str, kv: Tensor) -> None:
    """Rows may lie any multiple of 16 bytes apart, but a page of DeepSeek-V4's is all of a piece."""
    (check_cache_rows if is_v4(kv) else check_cache_heads)(name, kv)


def _check_v4_pages(name: str, kv: Tensor) -> None:
    if is_v4(kv) and (kv.ndim != 3 or kv.dtype == FP8_FNUZ):
        raise ValueError(
            f"with {V4_BYTES} bytes a token, {name} must be [pages, page_size, {V4_BYTES}] of {FP8} or "
            f"plain bytes, as a page keeps its scales at its end; got {list(kv.shape)} of {kv.dtype}"
        )


def _check_kv(kv: Tensor, q: Tensor) -> None:
    check_cache("kv", kv, ["width"], [q.dtype, *BYTES], None, q)
    packed = kv.dtype in BYTES
    if packed and kv.shape[-1] not in (PACKED_BYTES, V4_BYTES):
        raise ValueError(
            f"a packed kv must have {PACKED_BYTES} bytes a token, got {kv.shape[-1]}; "
            f"make it with pack_kv, or pass {q.dtype} latents"
        )
    _check_v4_pages("kv", kv)
    width = LATENT_DIM if is_v4(kv) else KEY_DIM if packed else kv.shape[-1]
    if q.shape[2] != width:
        raise ValueError(f"q must be as wide as the keys in kv ({width}), got {list(q.shape)}")


@kernel_op("tilelang_kernels.sparse_mla.launch")
def _sparse_mla_backward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    logit_cap: float,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The third result is each row's ``out . d_out - d_lse``, which its logits' gradients subtract."""
    return q.new_empty(q.shape), kv.new_zeros(kv.shape), lse.new_empty(lse.shape)


def _sparse_mla_gradients(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    mostly_padding: bool,
    hopper: bool,
    out: Tensor,
    lse: Tensor,
    *upstream: Tensor,
    backend: str = "portable",
) -> tuple[Tensor | None, ...]:
    """Two sources are joined into one. The sinks are in ``lse``, so the kernel need not know of them."""
    rows = _unpacked(kv, backend)
    first = len(rows)
    if extra_kv is not None and extra_indices is not None:
        rows = torch.cat([rows, _unpacked(extra_kv, backend)])
        moved = (extra_indices.clamp(max=len(rows) - first) + first).where(extra_indices >= 0, -1)
        indices = torch.cat([indices.where(indices < first, -1), moved], dim=1)
    d_q, d_rows, delta = kernel_for(backend, _sparse_mla_backward)(
        q, rows, indices, scale, logit_cap, hopper, out, lse, *upstream
    )
    d_sinks = None if sinks is None else -((sinks - lse).exp() * delta).where(lse.isfinite(), 0).sum(0)
    if kv.dtype in BYTES:
        return d_q, None, None, d_sinks
    d_extra = None if extra_kv is None else d_rows[first:].view(extra_kv.shape)
    return d_q, d_rows[:first].view(kv.shape), None, d_sinks, d_extra


def _unpacked(kv: Tensor, backend: str) -> Tensor:
    """Return a cache of any format as bfloat16 [N, D]."""
    if kv.dtype in BYTES:
        kv = unpack_v4_pages(kv) if is_v4(kv) else unpack_kv(kv, backend=backend)
    return kv.flatten(0, -2)


@kernel_op("tilelang_kernels.sparse_mla.launch", backward=_sparse_mla_gradients)
def _sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    scale: float,
    value_dim: int,
    logit_cap: float,
    splits: int | None,
    mostly_padding: bool,
    hopper: bool,
) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], value_dim), q.new_empty(q.shape[:2], dtype=torch.float32)


@kernel_op("tilelang_kernels.sparse_mla.merge")
def _merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
