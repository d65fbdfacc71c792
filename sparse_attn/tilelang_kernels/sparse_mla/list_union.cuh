// A hash set in shared memory. An entry is a slot, above a bit for each query that lists it.

// Returns where the slot was added, or -1 if an earlier query lists it, or -2 if this one already does.
__device__ __forceinline__ int add_to_set(const void* set, int bits, int queries, unsigned slot, int query) {
  unsigned* entries = (unsigned*)set;
  const unsigned own = 1u << query;
  for (unsigned at = slot * 2654435761u >> (32 - bits);; at = (at + 1) % (1u << bits)) {
    const unsigned found = atomicCAS(entries + at, 0, slot << queries | own);
    if (found == 0) return at;
    if (found >> queries == slot) return atomicOr(entries + at, own) & own ? -2 : -1;
  }
}
