"""Adding the gradients of gathered keys back to their rows, with atomics.

They are fastest as whole 128-byte lines that are in the L2 cache. Of every 16 channels a thread holds two
pairs, 8 apart; the sums keep those side by side, and ``summed`` puts the channels back in order. And thread
blocks walk ascending lists of keys in a pack, which a new block joins at its mean position.

Float32 atomics round in the order of their arrival. Repeatable sums take two passes instead. The first counts
the terms and finds the largest. The second rounds each to a grid on which no float64 sum has to round.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilelang.language as T
import torch
from torch import Tensor

from sparse_attn.tilelang_kernels import _ptx
from sparse_attn.tilelang_kernels._gather import RowOf
from sparse_attn.tilelang_kernels._ptx import address, once, when

PRELUDE = (
    _ptx.PRELUDE
    + r"""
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

struct Pack { unsigned position, blocks; };  // 2^32 is once round a list

// Writes the tile to begin with, and the block's pace. The first blocks expect one on each processor.
__device__ __forceinline__ void join_pack(const double* grid, int tiles, const int* plan) {
  Pack* pack = (Pack*)grid;
  unsigned processors;
  asm("mov.u32 %0, %%nsmid;" : "=r"(processors));
  const unsigned position = *(volatile unsigned*)&pack->position, blocks = atomicAdd(&pack->blocks, 1) + 1;
  const_cast<int*>(plan)[0] = __umulhi(position, tiles);
  const_cast<int*>(plan)[1] = ~0u / (max(blocks, processors) * max(tiles, 1));
}

__device__ __forceinline__ void move_pack(const double* grid, int pace) {
  atomicAdd(&((Pack*)grid)->position, pace);
}

__device__ __forceinline__ void leave_pack(const double* grid) { atomicSub(&((Pack*)grid)->blocks, 1); }
"""
)


class Sums(NamedTuple):
    rows: T.Buffer
    # If repeatable: a number whose last place is the grid's step (0 in the first pass), and the largest term.
    # Otherwise it holds the ``Pack``.
    grid: T.Buffer

    @property
    def repeatable(self) -> bool:
        return self.rows.dtype == "float64"


class Tour(NamedTuple):
    """A thread block's way round its tiles."""

    tiles: T.PrimExpr
    first: T.PrimExpr
    pace: T.PrimExpr  # how far a tile moves the pack
    guide: T.PrimExpr  # whether this thread tells the pack

    def tile(self, step: T.PrimExpr) -> T.PrimExpr:
        """Past the last step, a tile that does not exist."""
        tile = self.first + step
        return once(
            T.Select(step < self.tiles, T.Select(tile < self.tiles, tile, tile - self.tiles), self.tiles)
        )


def annotations(rows: T.PrimExpr, width: int, repeatable: bool) -> Sums:
    return Sums(T.Tensor((rows, width), T.float64 if repeatable else T.float32), T.Tensor((2,), T.float64))


def join(sums: Sums, tiles: T.PrimExpr, threads: int) -> Tour:
    """All ``threads`` of the block must call this, and the last of them ``advance`` and ``leave``."""
    tiles, guide = once(tiles), T.get_thread_binding() == threads - 1
    if sums.repeatable:
        T.evaluate(T.sync_threads())
        return Tour(tiles, 0, 0, False)
    plan = T.alloc_shared((2,), T.int32, scope="shared")
    with when(guide):
        T.evaluate(T.call_extern("handle", "join_pack", address(sums.grid[0], 1), tiles, address(plan[0], 2)))
    T.evaluate(T.sync_threads())
    return Tour(tiles, once(plan[0]), plan[1], guide)


@T.macro
def advance(sums: Sums, tour: Tour) -> None:
    if tour.guide:
        T.call_extern("handle", "move_pack", address(sums.grid[0], 1), tour.pace)


@T.macro
def leave(sums: Sums, tour: Tour) -> None:
    if tour.guide:
        T.call_extern("handle", "leave_pack", address(sums.grid[0], 1))


@T.macro
def own_rows(rows: RowOf, keys: int) -> T.Buffer:
    """Look up where this thread adds to, for a GEMM whose warps each have 16 of ``keys`` rows."""
    own, thread = T.alloc_local((2, 2), T.int32), T.get_thread_binding()
    for r in T.unroll(2):
        for odd in T.unroll(2):
            own[r, odd] = rows(thread // 32 * 16 % keys + r * 8 + thread % 32 // 8 * 2 + odd)
    return own


@T.macro
def add(sums: Sums, column: int, terms: T.Buffer, rows: T.Buffer) -> None:
    """Add the GEMM result ``terms`` to ``own_rows`` of ``sums``, from ``column`` on. Row -1 is skipped."""
    first = column + T.get_thread_binding() % 8 * 4
    for r in T.unroll(2):
        for at in T.unroll(0, terms.shape[1], 32):
            targets = sums.rows[rows[r, 0], first + at], sums.rows[rows[r, 1], first + at], sums.grid[0]
            own = terms.data, at // 2 + r * 2, rows[r, 0], rows[r, 1]
            T.call_extern("handle", "add_lines", *(address(target, 2) for target in targets), *own)


def repeatable() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def summed(launch: Callable[[Tensor, Tensor], None], *results: Tensor) -> None:
    """Fill ``results``, whose rows lie side by side in the sums that ``launch(sums, grid)`` adds to."""
    widths = [result.shape[-1] for result in results]
    dtype = torch.float64 if repeatable() else torch.float32
    sums = results[0].new_zeros(results[0].shape[:-1].numel(), sum(widths), dtype=dtype)
    grid = sums.new_zeros(2, dtype=torch.float64)
    if repeatable():
        launch(sums, grid)
        grid[0] = 3 * torch.exp2((grid[1] * sums.max()).clamp(min=2.0**-149).log2().ceil())
        sums.zero_()
    launch(sums, grid)
    for result, part in zip(results, sums.split(widths, 1), strict=True):
        result.view(len(sums), -1, 2, 4, 2).copy_(part.unflatten(1, (-1, 4, 2, 2)).transpose(2, 3))
