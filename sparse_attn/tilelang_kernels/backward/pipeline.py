"""How the warps of an attention backward kernel share its work.

The producer warps gather a tile of keys, rebuild its weights and its logits' gradient, and add to the
queries' gradient. They hand those two matrices to the consumer warps, which turn them into the keys' gradient
and scatter it. So the atomics of one tile run under the GEMMs of the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels.backward import atomic_scatter as scatter
from sparse_attn.tilelang_kernels.backward.gather import BY_ROW, OWN_BARRIER, Warps, staged

PIECE = 64  # channels of the keys' gradient that one GEMM gives
# For each thread, by how far ahead the consumers work.
PRODUCER_REGISTERS = (216, 192)
CONSUMER_REGISTERS = (72, 120)
READY_BARRIER, FREE_BARRIER = OWN_BARRIER - 1, OWN_BARRIER - 2


class Pipeline(NamedTuple):
    producers: Warps
    keys: int  # in a tile; each consumer warp takes 16
    ahead: int = 0  # 1 if they start a piece's GEMM before they scatter the last, which takes more registers

    @property
    def threads(self) -> int:
        return self.producers.threads + 2 * self.keys


class Piece(NamedTuple):
    """Some channels of the keys' gradient: the sum of ``left.T @ right[:, span]`` over ``factors``."""

    column: int
    channels: int  # of ``span``, that are added to the sums
    span: slice
    factors: tuple[tuple[T.Buffer, T.Buffer], ...]


def pieces(column: int, channels: int, *factors: tuple[T.Buffer, T.Buffer]) -> list[Piece]:
    """Cut a gradient that takes ``channels`` of the sums, from ``column`` on. The tiles may be wider."""
    step = min(int(factors[0][1].shape[1]), PIECE)
    return [
        Piece(column + at, min(step, channels - at), slice(at, at + step), factors)
        for at in range(0, channels, step)
    ]


@T.macro
def take_registers(pipeline: Pipeline) -> None:
    if pipeline.producers.hopper:
        T.inc_max_nreg(PRODUCER_REGISTERS[pipeline.ahead])


def await_room(pipeline: Pipeline) -> T.PrimExpr:
    """Wait until the consumer warps have read the last tile's matrices, and the queries."""
    return T.sync_threads(FREE_BARRIER, pipeline.threads)


@T.macro
def hand_over(pipeline: Pipeline) -> None:
    pipeline.producers.settle()
    T.named_barrier_arrive(READY_BARRIER, pipeline.threads)


@T.macro
def consume(
    pipeline: Pipeline,
    sums: scatter.Sums,
    scheduler: scatter.TileScheduler,
    slots: T.Buffer,
    work: Sequence[Piece],
    width: int,
) -> None:
    """The consumer warps' whole part."""
    if pipeline.producers.hopper:
        T.dec_max_nreg(CONSUMER_REGISTERS[pipeline.ahead])
    warps = Warps(2 * pipeline.keys, pipeline.producers.hopper)
    terms = [
        T.alloc_fragment((pipeline.keys, min(width, PIECE)), T.float32) for _ in range(1 + pipeline.ahead)
    ]
    T.named_barrier_arrive(FREE_BARRIER, pipeline.threads)
    for step in T.serial(scheduler.tiles):
        T.sync_threads(READY_BARRIER, pipeline.threads)
        rows = scatter.own_rows(staged(slots, step % slots.shape[0]), pipeline.keys)
        scatter.advance(sums, scheduler)
        if pipeline.ahead:
            _start(warps, work[0], terms[0])
        for number, piece in tuple(enumerate(work)):
            if number + pipeline.ahead < len(work):
                _start(warps, work[number + pipeline.ahead], terms[(number + pipeline.ahead) % len(terms)])
            warps.wait(terms[number % len(terms)], pending=0 if piece is work[-1] else pipeline.ahead)
            if piece is work[-1]:
                T.named_barrier_arrive(FREE_BARRIER, pipeline.threads)
            scatter.add(sums, piece.column, terms[number % len(terms)], rows, piece.channels)
    scatter.leave(sums, scheduler)


def _start(warps: Warps, piece: Piece, terms: T.Buffer) -> None:
    for number, (left, right) in enumerate(piece.factors):
        T.evaluate(
            warps.start(
                left, right[:, piece.span], terms, transpose_A=True, policy=BY_ROW, clear_accum=number == 0
            )
        )
