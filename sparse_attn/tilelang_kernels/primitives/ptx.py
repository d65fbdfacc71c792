"""The few instructions that TileLang cannot spell. A kernel that calls one passes ``prelude=PRELUDE``.

Their C++ is in ``ptx.cuh``. A module with a header of its own has a longer ``PRELUDE``, which includes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T
from tvm.runtime import convert
from tvm.tirx.script import builder

from sparse_attn.tilelang_kernels.runtime.jit import read_header

PRELUDE = read_header(__file__)


def once(value: T.PrimExpr) -> T.PrimExpr:
    """Compute ``value`` here, into a register. TileLang would paste a plain assignment into every use."""
    value = convert(value)  # a comparison is lazy
    return T.alloc_var(value.dtype, init=value)[0]


@contextmanager
def when(condition: T.PrimExpr) -> Iterator[None]:
    """One branch round a long body. TileLang gives each statement under a plain ``if`` a branch of its
    own, which keeps the body's registers alive outside it; an ``else`` stops that."""
    with builder.If(condition):
        with builder.Then():
            yield
        with builder.Else():
            builder.evaluate(0)


def exp2(x: T.PrimExpr) -> T.PrimExpr:
    """``2 ** x`` in one instruction: within 2 ulps, and 0 where the result would be subnormal."""
    return T.call_pure_extern(T.float32, "exp2_approx", x)


def max_or_nan(x: T.PrimExpr, y: T.PrimExpr) -> T.PrimExpr:
    """The maximum as PyTorch has it: NaN if either is."""
    return T.call_pure_extern(T.float32, "max_or_nan", x, y)


def max_halves(x: T.PrimExpr, y: T.PrimExpr) -> T.PrimExpr:
    """The maxima of two uint32 that each hold a pair of float16."""
    return T.call_pure_extern(T.uint32, "max_halves", x, y)


def multiply_halves(x: T.PrimExpr, y: T.PrimExpr) -> T.PrimExpr:
    """Their products, likewise."""
    return T.call_pure_extern(T.uint32, "multiply_halves", x, y)


def pack_halves(low: T.PrimExpr, high: T.PrimExpr) -> T.PrimExpr:
    """Two float32 as a pair of float16 in a uint32."""
    return T.call_pure_extern(T.uint32, "pack_halves", low, high)


def prefetch_line(item: T.BufferLoad) -> T.PrimExpr:
    """Start bringing the cache line of ``item`` into the L2 cache. That is safe before ``pdl_wait``."""
    return T.call_extern("handle", "prefetch_line", address(item, 1))


def set_bits(word: T.BufferLoad, bits: T.PrimExpr) -> T.PrimExpr:
    """An atomic OR, on an int32 in shared memory."""
    return T.call_extern(T.int32, "atomicOr", T.access_ptr(word, "rw"), bits)


def dequantize_fp8(target: T.BufferLoad, values: T.BufferLoad, scale: T.BufferLoad) -> T.PrimExpr:
    """Write the 8 FP8 values whose bytes start at ``values``, times the float32 at ``scale``, as bfloat16."""
    return T.call_extern(
        "handle", "dequantize_fp8", address(target, 8), address(values, 4), address(scale, 2)
    )


def store_word(target: T.BufferLoad, word: T.PrimExpr) -> T.PrimExpr:
    """``target = word``, in shared memory that no GEMM reads: see ``address``."""
    return T.call_extern("handle", "store_word", address(target, 1), word)


def store_matrices(row: T.BufferLoad, fragment: T.BufferLoad) -> T.PrimExpr:
    """The inverse of ``mma.load_matrices``, on Hopper."""
    return T.call_extern("handle", "store_matrices", address(row, 8), address(fragment, 8))


def copy_async(target: T.BufferLoad, source: T.BufferLoad, count: int, valid: T.PrimExpr) -> T.PrimExpr:
    """Start copying ``count`` elements into shared memory. Unless ``valid``, write zeros and read nothing."""
    return T.ptx_cp_async(address(target, count), address(source, count), count, valid)


def element(tensor: T.Buffer, offset: T.PrimExpr) -> T.BufferLoad:
    """The element ``offset`` past the first. Copies at constant steps from one offset share an address."""
    return tensor[(*[0] * (len(tensor.shape) - 1), offset)]


def offset_of(tensor: T.Buffer, *indices: T.PrimExpr) -> T.PrimExpr:
    """The int64 offset of ``tensor[indices]``, computed once."""
    steps = zip(indices, tensor.strides, strict=True)
    return once(sum(T.cast(index, T.int64) * T.cast(stride, T.int64) for index, stride in steps))


def address(item: T.BufferLoad, count: int) -> T.PrimExpr:
    """Declared read-only even where we write. TileLang answers a write with a proxy fence in the writing
    thread, which stalls on its copies in flight; our kernels fence in the thread that reads instead."""
    return T.access_ptr(item, "r", count)
