// Atomic adds of 8 and of 16 bytes, and a store of two float32 into a tile of any dtype.

__device__ __forceinline__ void add_pair(const void* sums, float x, float y) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(sums), "f"(x), "f"(y));
}

__device__ __forceinline__ void add_chunk(const void* sums, const void* staged, bool wanted) {
  asm volatile("{ .reg .pred p; .reg .b32 a, b, c, d; setp.ne.b32 p, %2, 0;"
               "ld.shared.v4.b32 {a, b, c, d}, [%1]; @p red.global.add.v4.f32 [%0], {a, b, c, d}; }"
               :: "l"(sums), "r"((unsigned)__cvta_generic_to_shared(staged)), "r"((int)wanted) : "memory");
}

__device__ __forceinline__ void store_pair(const void* target, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
               :: "r"((unsigned)__cvta_generic_to_shared(target)), "f"(x), "f"(y) : "memory");
}

// A descriptor of a tile with a 128-byte swizzle. It is opaque, or each step's would be kept in two registers.
__device__ __forceinline__ void describe_here(
    tl::GmmaDescriptor& descriptor, const void* tile, int offset_bytes, int panel_bytes) {
  unsigned low = ((unsigned)__cvta_generic_to_shared(tile) + offset_bytes) / 16 + (panel_bytes / 16 << 16);
  asm volatile("" : "+r"(low));
  descriptor.reg32_[0] = low;
  descriptor.reg32_[1] = 1 << 30 | 1024 / 16;
}
