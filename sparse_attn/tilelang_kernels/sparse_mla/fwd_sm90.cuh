// A store that the L2 cache evicts first, so that the output does not push out the keys.

__device__ __forceinline__ void store_streaming(const void* target, const void* source) {
  __stcs((uint4*)target, *static_cast<const uint4*>(source));
}
