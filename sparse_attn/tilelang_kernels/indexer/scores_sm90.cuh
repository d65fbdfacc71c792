// Predicated stores. A warpgroup's next GEMM waits for its stores to issue, and a branch round them costs
// 4% of the time.

__device__ __forceinline__ void store_if(bool wanted, float* target, float x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}"
               :: "r"((int)wanted), "l"(target), "f"(x));
}

__device__ __forceinline__ void store_pair_if(bool wanted, float* target, float x, int y) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}"
               :: "r"((int)wanted), "l"(target), "r"(__float_as_int(x)), "r"(y));
}
