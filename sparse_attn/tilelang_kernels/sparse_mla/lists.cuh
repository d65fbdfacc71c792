// One load from one of two lists, under a predicate. The compiler would branch between two loads.

__device__ __forceinline__ int read_either(
    const int* first, const int* second, bool in_first, bool in_second) {
  const int* entry = in_first ? first : second;
  return in_first || in_second ? *entry : -1;
}
