// Atomic adds of whole lines, and the cursor that thread blocks share.

__device__ __forceinline__ void add_four(float* sums, const float* x, double*, bool wanted) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }"
               :: "l"(sums), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"((int)wanted));
#else
  for (int i = 0; i < 4 && wanted; ++i) atomicAdd(sums + i, x[i]);
#endif
}

__device__ __forceinline__ void add_four(double* sums, const float* x, double* grid, bool wanted) {
  if (!wanted) return;
  const double rounder = grid[0];
  if (rounder != 0) {
    for (int i = 0; i < 4; ++i) atomicAdd(sums + i, (x[i] + rounder) - rounder);
    return;
  }
  atomicAdd(sums, 1.0);
  float largest = 0;
  for (int i = 0; i < 4; ++i) largest = isfinite(x[i]) ? fmaxf(largest, fabsf(x[i])) : largest;
  if (largest > grid[1]) atomicMax((long long*)(grid + 1), __double_as_longlong(largest));
}

// The lanes of two neighbouring rows trade halves of 32 channels, so that eight lanes fill a line.
template <class Sum>
__device__ __forceinline__ void add_lines(
    const Sum* even, const Sum* odd, const double* grid,
    const void* terms, int at, int even_row, int odd_row) {
  const float* own = static_cast<const float*>(terms) + at;
  const bool second = threadIdx.x & 4;
  float to_even[4], to_odd[4];
  for (int i = 0; i < 4; ++i) {
    const float low = own[i / 2 * 4 + i % 2], high = own[8 + i / 2 * 4 + i % 2];
    const float traded = __shfl_xor_sync(~0u, second ? low : high, 4);
    to_even[i] = second ? traded : low;
    to_odd[i] = second ? high : traded;
  }
  add_four(const_cast<Sum*>(even), to_even, const_cast<double*>(grid), even_row >= 0);
  add_four(const_cast<Sum*>(odd), to_odd, const_cast<double*>(grid), odd_row >= 0);
}

struct Cursor { unsigned position, blocks; };  // 2^32 is once round a list

// Writes the tile to begin with, and the block's increment. The first blocks expect one on each SM.
__device__ __forceinline__ void join_cursor(const double* grid, int tiles, const int* plan) {
  Cursor* cursor = (Cursor*)grid;
  unsigned sms;
  asm("mov.u32 %0, %%nsmid;" : "=r"(sms));
  const unsigned position = *(volatile unsigned*)&cursor->position, blocks = atomicAdd(&cursor->blocks, 1) + 1;
  const_cast<int*>(plan)[0] = __umulhi(position, tiles);
  const_cast<int*>(plan)[1] = ~0u / (max(blocks, sms) * max(tiles, 1));
}

__device__ __forceinline__ void move_cursor(const double* grid, int increment) {
  atomicAdd(&((Cursor*)grid)->position, increment);
}

__device__ __forceinline__ void leave_cursor(const double* grid) { atomicSub(&((Cursor*)grid)->blocks, 1); }
