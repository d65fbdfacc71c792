// Dequantizing DeepSeek-V4's pages, whose scales are bare exponents.

__device__ __forceinline__ void dequantize_fp8_by_exponent(
    void* target, const void* values, const void* exponents, int which) {
  const unsigned scale_bits = (*static_cast<const unsigned short*>(exponents) >> 8 * which & 0xff) << 23;
  dequantize_fp8(target, values, &scale_bits);
}
