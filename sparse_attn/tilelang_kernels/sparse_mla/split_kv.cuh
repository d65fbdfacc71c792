// Moving a split's float32 output out of shared memory.

__device__ __forceinline__ void read_remote_floats(void* target, const void* room, int at, int rank) {
  float* x = static_cast<float*>(target);
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3]) : "r"(remote(room, rank) + 4 * at));
}

__device__ __forceinline__ void write_floats(void* target, const void* room, int at, int count) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(target), "r"((unsigned)__cvta_generic_to_shared(room) + 4 * at), "r"(4 * count)
               : "memory");
}

__device__ __forceinline__ void wait_for_writes() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ __forceinline__ void store_float(void* room, int at, float x) {
  static_cast<float*>(room)[at] = x;
}
