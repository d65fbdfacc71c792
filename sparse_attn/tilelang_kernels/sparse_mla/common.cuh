// Dequantizing DeepSeek-V4's pages, whose scales are bare exponents. Their products are exact in bfloat16.

__device__ __forceinline__ unsigned scale_fp8_pair_exactly(unsigned short pair, unsigned scales) {
  const float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  unsigned y = __byte_perm(__float_as_uint(x.x), __float_as_uint(x.y), 0x7632);
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(y) : "r"(scales));
  return y;
}

__device__ __forceinline__ void dequantize_fp8_by_exponent(
    void* target, const void* values, const void* exponents, int which) {
  const unsigned a = static_cast<const unsigned*>(values)[0], b = static_cast<const unsigned*>(values)[1];
  const unsigned scales = (*static_cast<const unsigned short*>(exponents) >> 8 * which & 0xff) * 0x800080;
  *static_cast<uint4*>(target) = {scale_fp8_pair_exactly(a, scales), scale_fp8_pair_exactly(a >> 16, scales),
                                  scale_fp8_pair_exactly(b, scales), scale_fp8_pair_exactly(b >> 16, scales)};
}
