// Instructions that TileLang cannot spell.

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

__device__ __forceinline__ unsigned multiply_halves(unsigned x, unsigned y) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

__device__ __forceinline__ unsigned pack_halves(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ void prefetch_line(const void* item) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(item));
}

__device__ __forceinline__ unsigned scale_fp8_pair(unsigned short pair, float scale) {
  float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  __nv_bfloat162 y = __floats2bfloat162_rn(x.x * scale, x.y * scale);
  return *reinterpret_cast<unsigned*>(&y);
}

__device__ __forceinline__ void dequantize_fp8(void* target, const void* values, const void* scale_bits) {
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
