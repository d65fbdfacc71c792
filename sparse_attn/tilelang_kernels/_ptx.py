"""The few instructions that TileLang cannot spell. A kernel that calls one passes ``prelude=PRELUDE``."""

import tilelang.language as T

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

__device__ __forceinline__ unsigned scale_fp8_pair(unsigned short pair, float scale) {
  float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  __nv_bfloat162 y = __floats2bfloat162_rn(x.x * scale, x.y * scale);
  return *reinterpret_cast<unsigned*>(&y);
}

__device__ __forceinline__ uint4 scale_fp8_octet(unsigned a, unsigned b, float scale) {
  return {scale_fp8_pair(a, scale), scale_fp8_pair(a >> 16, scale),
          scale_fp8_pair(b, scale), scale_fp8_pair(b >> 16, scale)};
}

__device__ __forceinline__ void widen_fp8(void* low, void* high, const void* scales, int block) {
  float scale;
  memcpy(&scale, __builtin_assume_aligned(static_cast<const float*>(scales) + block, 4), 4);
  uint4 raw = *static_cast<uint4*>(low);
  *static_cast<uint4*>(low) = scale_fp8_octet(raw.x, raw.y, scale);
  *static_cast<uint4*>(high) = scale_fp8_octet(raw.z, raw.w, scale);
}
"""


def exp2(x: T.PrimExpr) -> T.PrimExpr:
    """``2 ** x`` in one instruction: within 2 ulps, and 0 where the result would be subnormal."""
    return T.call_pure_extern(T.float32, "exp2_approx", x)


def max_or_nan(x: T.PrimExpr, y: T.PrimExpr) -> T.PrimExpr:
    """The maximum as PyTorch has it: NaN if either is."""
    return T.call_pure_extern(T.float32, "max_or_nan", x, y)


def widen_fp8(low: T.BufferLoad, high: T.BufferLoad, scales: T.BufferLoad, block: T.PrimExpr) -> T.PrimExpr:
    """Scale the 16 FP8 values at ``low`` by float32 ``scales[block]``; write them to ``low`` and ``high``."""
    return T.call_extern(
        "handle", "widen_fp8", _address(low, 8), _address(high, 8), _address(scales, 8), block
    )


def copy_async(target: T.BufferLoad, source: T.BufferLoad, count: int, valid: T.PrimExpr) -> T.PrimExpr:
    """Start copying ``count`` elements into shared memory. Unless ``valid``, write zeros and read nothing."""
    return T.ptx_cp_async(_address(target, count), _address(source, count), count, valid)


def once(value: T.PrimExpr) -> T.PrimExpr:
    """Compute ``value`` here, into a register. TileLang would paste a plain assignment into every use."""
    return T.alloc_var(value.dtype, init=value)[0]


def _address(element: T.BufferLoad, count: int) -> T.PrimExpr:
    """Declared read-only even where we write. TileLang answers a write with a proxy fence in the writing
    thread, which stalls on its copies in flight; our kernels fence in the thread that reads instead."""
    return T.access_ptr(element, "r", count)
