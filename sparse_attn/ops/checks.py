"""Argument checks that ops and layers share. None reads a tensor's values, so none waits for the GPU."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from sparse_attn.config import check_count, python_number
from sparse_attn.layout import BLOCK_SIZES, FP8_FNUZ, FP8_LIMITS
from sparse_attn.ops.dispatch import USE_REFERENCE

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8_FORMATS = tuple(FP8_LIMITS)
BYTES = (torch.uint8, torch.int8, *FP8_FORMATS)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MAX_COLUMNS = 1 << 24  # of one sequence
MAX_ROWS = 1 << 30  # of queries, keys or selected indices: indices are int32, and kernels round counts up


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Check dtype, device and shape. In ``shape`` a name matches any size, a leading "..." any axes."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    axes = shape[1:] if shape[0] == "..." else shape
    sizes = tensor.shape[-len(axes) :] if shape[0] == "..." else tensor.shape
    if len(sizes) != len(axes) or any(
        not isinstance(axis, str) and axis != size for axis, size in zip(axes, sizes, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other arguments, got {tensor.device}")


def check_scale(scale: float) -> None:
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")


def check_logit_cap(logit_cap: float) -> None:
    if not 0 <= logit_cap < math.inf:
        raise ValueError(f"logit_cap must be finite and positive, or 0 for none, got {logit_cap}")


def check_windows(starts: Tensor | None, ends: Tensor | None, rows: Tensor) -> None:
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            check_tensor(name, bound, [rows.shape[0]], [torch.int32], rows.device)


def check_served(name: str, value: object, served: Collection[object]) -> None:
    """Refuse what the reference can do and no kernel can."""
    if not any(value == choice for choice in served):  # torch.compile cannot look a size up in a range
        if isinstance(served, range):
            choices = f"{served[0]} to {served[-1]} in steps of {served.step}"
        else:
            choices = " or ".join(map(str, served))
        raise ValueError(f"the kernels serve {name} {choices}, got {value}; {USE_REFERENCE}")


def check_fp8_served(name: str, dtype: torch.dtype, backend: str) -> None:
    """Refuse MI300's format of FP8 for TileLang's kernels, which would read it as NVIDIA's."""
    if dtype == FP8_FNUZ and backend in ("hopper", "portable"):
        raise ValueError(f'backend={backend!r} does not serve {name} in {dtype}; pass backend="triton"')


def check_block_size(block_size: int) -> int:
    """Return ``block_size`` as a Python ``int``."""
    block_size = python_number(block_size)
    if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be one of {BLOCK_SIZES}, got {block_size!r}")
    return block_size


def check_cache(
    name: str,
    cache: Tensor,
    row: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    page_table: Tensor | None,
    q: Tensor,
) -> Sequence[int]:
    """Check ``cache`` [N, *row] or [pages, page_size, *row], and its table; return the leading sizes."""
    paged = page_table is not None or getattr(cache, "ndim", 0) == len(row) + 2
    check_tensor(name, cache, ["pages", "page_size", *row] if paged else ["keys", *row], dtypes, q.device)
    leading = cache.shape[: -len(row)]
    check_count("the number of keys", math.prod(leading), 0, MAX_ROWS)
    if page_table is not None:
        shape = ["pages"] if getattr(page_table, "ndim", 2) == 1 else ["sequences", "pages"]
        check_tensor("page_table", page_table, shape, [torch.int32], q.device)
        sequences = page_table.shape[0] if page_table.ndim == 2 else 1
        if q.shape[0] and (not sequences or q.shape[0] % sequences):
            raise ValueError(
                f"each row of page_table must serve equally many queries, "
                f"got {sequences} rows for {q.shape[0]}"
            )
    return leading


def count_columns(leading: Sequence[int], page_table: Tensor | None) -> int:
    """Return how many columns a query can see in a cache whose leading sizes are ``leading``."""
    columns = math.prod(leading) if page_table is None else page_table.shape[-1] * leading[1]
    return check_count("the number of columns", columns, 0, MAX_COLUMNS)


def check_cache_heads(name: str, cache: Tensor) -> None:
    """Like ``check_cache_rows``, for a cache with a head axis, whose other strides are free."""
    outer = zip(cache.shape[:-1], cache.stride()[:-1], strict=True)
    steps = [stride for size, stride in outer if size > 1]
    if cache.numel() and (
        cache.stride(-1) != 1 or not all(_is_kernel_stride(s, cache.element_size()) for s in steps)
    ):
        raise ValueError(
            f"{name} must have contiguous channels, and other strides of a multiple of 16 bytes and "
            f"under 2^31 elements, got strides {cache.stride()}; pass {name}.contiguous()"
        )


def check_cache_rows(name: str, cache: Tensor) -> None:
    """A cache is read in place, never copied, so its rows must suit 16-byte loads."""
    size = cache.element_size()
    dense_rows = cache.stride(-1) == 1 and (cache.shape[-2] <= 1 or cache.stride(-2) == cache.shape[-1])
    aligned_pages = cache.ndim == 2 or cache.shape[0] <= 1 or _is_kernel_stride(cache.stride(0), size)
    if cache.numel() and not (dense_rows and aligned_pages):
        raise ValueError(
            f"{name} must have contiguous rows, in pages a multiple of 16 bytes and under 2^31 elements "
            f"apart, got strides {cache.stride()}; pass {name}.contiguous()"
        )


def _is_kernel_stride(stride: int, element_size: int) -> bool:
    return stride * element_size % 16 == 0 and stride < 2**31


def per_token(
    name: str,
    values: Tensor,
    shape: torch.Size,
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = INTEGERS,
) -> Tensor:
    """Return ``values``, which may be one row for the whole batch, as ``shape`` [rows, seq] on ``device``."""
    if not isinstance(values, Tensor) or values.shape not in (shape, (1, shape[1])):
        got = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must be a tensor {list(shape)}, an entry for each new token, got {got}")
    if values.dtype not in dtypes:
        raise ValueError(f"{name} must hold integers, got {values.dtype}; pass {name}.long()")
    return values.to(device).expand(shape)


def check_states(name: str, states: Tensor, width: int) -> None:
    if not isinstance(states, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(states).__name__}")
    if states.ndim != 3 or states.shape[2] != width or not states.is_floating_point():
        raise ValueError(
            f"{name} must be a floating tensor [batch, seq, {width}], got {states.dtype} {list(states.shape)}"
        )
