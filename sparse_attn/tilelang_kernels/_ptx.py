"""The few instructions that TileLang cannot spell. A kernel that calls one passes ``prelude=PRELUDE``.

Files with instructions of their own have a longer ``PRELUDE``, which includes this one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T
from tvm.runtime import convert
from tvm.tirx.script import builder

PRELUDE = r"""
#include <cuda_bf16.h>
#include <cuda_fp8.h>

__device__ __forceinline__ float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ __forceinline__ unsigned max_halves(unsigned x, unsigned y) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

__device__ __forceinline__ unsigned scale_fp8_pair(unsigned short pair, float scale) {
  float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  __nv_bfloat162 y = __floats2bfloat162_rn(x.x * scale, x.y * scale);
  return *reinterpret_cast<unsigned*>(&y);
}

__device__ __forceinline__ void widen_fp8(void* target, const void* values, const void* scale_bits) {
  unsigned a = static_cast<const unsigned*>(values)[0], b = static_cast<const unsigned*>(values)[1];
  float scale = __uint_as_float(*static_cast<const unsigned*>(scale_bits));
  *static_cast<uint4*>(target) = {scale_fp8_pair(a, scale), scale_fp8_pair(a >> 16, scale),
                                  scale_fp8_pair(b, scale), scale_fp8_pair(b >> 16, scale)};
}

__device__ __forceinline__ void store_word(void* target, unsigned word) {
  *static_cast<unsigned*>(target) = word;
}

__device__ __forceinline__ void store_matrices(void* row, const void* fragment) {
  const unsigned* x = static_cast<const unsigned*>(fragment);
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"((unsigned)__cvta_generic_to_shared(row)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}
"""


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


def permute_bytes(x: T.PrimExpr, y: T.PrimExpr, selector: int) -> T.PrimExpr:
    return T.call_pure_extern(T.uint32, "__byte_perm", x, y, selector)


def set_bits(word: T.BufferLoad, bits: T.PrimExpr) -> T.PrimExpr:
    """An atomic OR, on an int32 in shared memory."""
    return T.call_extern(T.int32, "atomicOr", T.access_ptr(word, "rw"), bits)


def widen_fp8(target: T.BufferLoad, values: T.BufferLoad, scale: T.BufferLoad) -> T.PrimExpr:
    """Write the 8 FP8 values whose bytes start at ``values``, times the float32 at ``scale``, as bfloat16."""
    return T.call_extern("handle", "widen_fp8", address(target, 8), address(values, 4), address(scale, 2))


def store_word(target: T.BufferLoad, word: T.PrimExpr) -> T.PrimExpr:
    """``target = word``, in shared memory that no GEMM reads: see ``address``."""
    return T.call_extern("handle", "store_word", address(target, 1), word)


def store_matrices(row: T.BufferLoad, fragment: T.BufferLoad) -> T.PrimExpr:
    """The inverse of ``_mma.load_matrices``, on Hopper."""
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
