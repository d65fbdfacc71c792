"""How the warps of an attention backward kernel share its work.

The first warps gather a tile of keys, rebuild its weights and its logits' gradient, and add to the queries'
gradient. They hand those two matrices to the other warps, which turn them into the keys' gradient and scatter
it. So the atomics of one tile run under the GEMMs of the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from sparse_attn.tilelang_kernels import _scatter as scatter
from sparse_attn.tilelang_kernels._gather import BY_ROW, OWN_BARRIER, Gatherers, staged

PIECE = 64  # channels of the keys' gradient that one GEMM gives
FRONT_REGISTERS, BACK_REGISTERS = (216, 192), (72, 120)  # by how far ahead the scattering warps work
READY_BARRIER, FREE_BARRIER = OWN_BARRIER - 1, OWN_BARRIER - 2


class Crew(NamedTuple):
    front: Gatherers
    keys: int  # in a tile; each scattering warp takes 16
    ahead: int = 0  # 1 if they start a piece's GEMM before they scatter the last, which takes more registers

    @property
    def threads(self) -> int:
        return self.front.threads + 2 * self.keys


class Piece(NamedTuple):
    """Some channels of the keys' gradient: the sum of ``left.T @ right[:, span]`` over ``factors``."""

    column: int
    span: slice
    factors: tuple[tuple[T.Buffer, T.Buffer], ...]


def pieces(column: int, *factors: tuple[T.Buffer, T.Buffer]) -> list[Piece]:
    width = int(factors[0][1].shape[1])
    return [Piece(column + at, slice(at, min(at + PIECE, width)), factors) for at in range(0, width, PIECE)]


@T.macro
def take_registers(crew: Crew) -> None:
    if crew.front.hopper:
        T.inc_max_nreg(FRONT_REGISTERS[crew.ahead])


def await_room(crew: Crew) -> T.PrimExpr:
    """Wait until the scattering warps have read the last tile's matrices, and the queries."""
    return T.sync_threads(FREE_BARRIER, crew.threads)


@T.macro
def hand_over(crew: Crew) -> None:
    crew.front.settle()
    T.named_barrier_arrive(READY_BARRIER, crew.threads)


@T.macro
def serve(
    crew: Crew, sums: scatter.Sums, tour: scatter.Tour, slots: T.Buffer, work: Sequence[Piece], width: int
) -> None:
    """The scattering warps' whole part."""
    if crew.front.hopper:
        T.dec_max_nreg(BACK_REGISTERS[crew.ahead])
    team = Gatherers(2 * crew.keys, crew.front.hopper)
    terms = [T.alloc_fragment((crew.keys, min(width, PIECE)), T.float32) for _ in range(1 + crew.ahead)]
    T.named_barrier_arrive(FREE_BARRIER, crew.threads)
    for step in T.serial(tour.tiles):
        T.sync_threads(READY_BARRIER, crew.threads)
        rows = scatter.own_rows(staged(slots, step % slots.shape[0]), crew.keys)
        scatter.advance(sums, tour)
        if crew.ahead:
            _start(team, work[0], terms[0])
        for number, piece in tuple(enumerate(work)):
            if number + crew.ahead < len(work):
                _start(team, work[number + crew.ahead], terms[(number + crew.ahead) % len(terms)])
            team.wait(terms[number % len(terms)], pending=0 if piece is work[-1] else crew.ahead)
            if piece is work[-1]:
                T.named_barrier_arrive(FREE_BARRIER, crew.threads)
            scatter.add(sums, piece.column, terms[number % len(terms)], rows)
    scatter.leave(sums, tour)


def _start(team: Gatherers, piece: Piece, terms: T.Buffer) -> None:
    for number, (left, right) in enumerate(piece.factors):
        T.evaluate(
            team.start(
                left, right[:, piece.span], terms, transpose_A=True, policy=BY_ROW, clear_accum=number == 0
            )
        )
