// Loading FP8 rows and dequantizing them.

__device__ __forceinline__ void load_chunk(void* target, const void* source, bool valid) {
  *static_cast<uint4*>(target) = valid ? *static_cast<const uint4*>(source) : uint4{};
}

__device__ __forceinline__ unsigned scale_fp8_pair_to_half(unsigned short pair, float scale) {
  float2 x = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  __half2 y = __floats2half2_rn(x.x * scale, x.y * scale);
  return *reinterpret_cast<unsigned*>(&y);
}

__device__ __forceinline__ void dequantize_eight(void* target, unsigned a, unsigned b, float scale, bool half) {
  auto pair = [=](unsigned x) { return half ? scale_fp8_pair_to_half(x, scale) : scale_fp8_pair(x, scale); };
  *static_cast<uint4*>(target) = {pair(a), pair(a >> 16), pair(b), pair(b >> 16)};
}
