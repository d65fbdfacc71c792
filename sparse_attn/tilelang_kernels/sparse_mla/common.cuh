// Dequantizing DeepSeek-V4's pages, whose scales are bare exponents, and reading one of two lists.

__device__ __forceinline__ void dequantize_fp8_by_exponent(
    void* target, const void* values, const void* exponents, int which) {
  const unsigned scale_bits = (*static_cast<const unsigned short*>(exponents) >> 8 * which & 0xff) << 23;
  dequantize_fp8(target, values, &scale_bits);
}

// One load under a predicate. The compiler would branch between two.
__device__ __forceinline__ int read_either(const int* first, const int* second, bool in_first, bool in_second) {
  const int* entry = in_first ? first : second;
  return in_first || in_second ? *entry : -1;
}
