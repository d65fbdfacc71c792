// The order of scores, and a transpose of bits across a warp.

__device__ __forceinline__ unsigned transpose_bits(unsigned word) {
#pragma unroll
  for (unsigned step = 16, low = 0xFFFF; step; step /= 2, low ^= low << step) {
    unsigned other = __shfl_xor_sync(0xFFFFFFFF, word, step);
    unsigned kept = threadIdx.x & step ? ~low : low;
    word = word & kept | __funnelshift_l(other, other, threadIdx.x & step ? 32 - step : step) & ~kept;
  }
  return word;
}

__device__ __forceinline__ unsigned order_of(float x) {
  unsigned order = 0 - __float_as_uint(x);
  asm("{.reg .pred p; setp.ge.f32 p, %1, 0f00000000; @p or.b32 %0, %2, 0x80000000;"
      " setp.nan.f32 p, %1, %1; @p mov.b32 %0, 1;}" : "+r"(order) : "f"(x), "r"(__float_as_uint(x)));
  return order;
}
