"""Sparse MLA on Hopper: a thread block takes 64 heads of one query after another, or one split of one query.

Three warpgroups pass 64-key tiles round a ring of three stages:

- The scorer keeps the queries' latents in registers, which halves its shared-memory reads and frees the
  room for the third stage. It writes a tile's weights over that tile's RoPE part, dead by then.
- Two accumulators own half the output channels each. When they have applied a tile's weights they refill its
  stage. If the cache is packed, they dequantize a later tile while their GEMM runs.

The ring does not drain between queries. The turn after a query's last tile brings the next query in, and
takes this one's output out, while the next one's first tiles are on their way.

The splits of a decode step can form a cluster, and then merge themselves (``split_kv``).
Compiles once per cache format and cluster size, for any head count and k, and values of up to 512 channels.
"""

from typing import NamedTuple

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm import tirx

from sparse_attn.layout import ROPE_DIM
from sparse_attn.tilelang_kernels.primitives import online_softmax as softmax
from sparse_attn.tilelang_kernels.primitives import wgmma
from sparse_attn.tilelang_kernels.primitives.mma import load_matrices
from sparse_attn.tilelang_kernels.primitives.pdl_cluster import pdl_wait
from sparse_attn.tilelang_kernels.primitives.ptx import address, once, prefetch_line, store_matrices, when
from sparse_attn.tilelang_kernels.primitives.warp import ballot
from sparse_attn.tilelang_kernels.primitives.windows import Windows
from sparse_attn.tilelang_kernels.runtime.jit import hopper_jit, read_header
from sparse_attn.tilelang_kernels.sparse_mla import common, list_union, sinks, split_kv
from sparse_attn.tilelang_kernels.sparse_mla.common import CHUNK, PIECES, Rows
from sparse_attn.tilelang_kernels.sparse_mla.lists import HEADER as LISTS_HEADER
from sparse_attn.tilelang_kernels.sparse_mla.lists import lists_of

PRELUDE = split_kv.PRELUDE + common.HEADER + read_header(__file__)
MAX_LATENT = 512  # the output then takes half of an SM's registers
HEADS = 64
KEYS = 64
STAGES = 3
STEP = 16  # channels in a GEMM step
SCORERS, ACCUMULATORS = 128, 256  # threads
THREADS = SCORERS + ACCUMULATORS
SCORER_BARRIER, ACCUMULATOR_BARRIER = 15, 14
# A block with many tiles dequantizes the first pieces of each after the next gather, whose latency they hide.
FIRST_PIECES, LAST_PIECES = PIECES[:5], PIECES[5:]
BY_COLUMN = T.GemmWarpPolicy.FullCol


class Ring(NamedTuple):
    """A query's turns are its tiles, and one more. Later turns are the next query's."""

    q: T.Buffer
    loaded: T.Buffer
    scored: T.Buffer
    first_head: T.PrimExpr
    start: T.PrimExpr  # the place of this query's turn 0, in two laps of the ring
    stride: T.PrimExpr | None  # from this query to the next, if a block takes several

    def stage(self, turn: T.PrimExpr) -> T.PrimExpr:
        return T.truncmod(self.start + turn, STAGES)

    def wait(self, barriers: T.Buffer, turn: T.PrimExpr) -> T.PrimExpr:
        return T.barrier_wait(barriers[self.stage(turn)], T.truncdiv(self.start + turn, STAGES) & 1)

    def start_after(self, loop: common.Mainloop) -> T.PrimExpr:
        return T.truncmod(self.start + loop.tiles, 2 * STAGES) + 1

    def has_next(self, loop: common.Mainloop) -> T.PrimExpr:
        return False if self.stride is None else loop.token + self.stride < self.q.shape[0]

    def has_keys(self, loop: common.Mainloop, turn: T.PrimExpr) -> T.PrimExpr:
        return T.Or(turn < loop.tiles, T.And(turn > loop.tiles, self.has_next(loop)))

    def tile_of(self, loop: common.Mainloop, turn: T.PrimExpr) -> tuple[common.Mainloop, T.PrimExpr]:
        """Return the loop that ``turn`` belongs to, and its tile there."""
        if self.stride is None:
            return loop, turn
        later = once(T.And(turn > loop.tiles, self.has_next(loop)))
        token = once(loop.token + T.Select(later, self.stride, 0))
        return loop._replace(token=token), turn - T.Select(later, loop.tiles + 1, 0)


def _matrix_row(thread: T.PrimExpr) -> tuple[T.PrimExpr, T.PrimExpr]:
    """The head and channel that a scorer names when its warp moves a 16 x 16 matrix."""
    return thread % 128 // 32 * 16 + thread % 16, thread % 32 // 16 * CHUNK


def _first_head(thread: T.PrimExpr) -> T.PrimExpr:
    """The first of the two heads, 8 apart, whose accumulators a thread holds."""
    return thread % 128 // 32 * 16 + thread % 32 // 4


def _held_steps(rows: Rows) -> int:
    """How many steps of the queries are kept in registers: at the greatest width, the last would not fit."""
    return rows.latent // STEP - 1


@T.macro
def _hold_queries(
    loop: common.Mainloop, stage: T.PrimExpr, q_held: T.Buffer, q_tail: T.Buffer, q_rope: T.Buffer
) -> None:
    """Move a warp's heads out of their stage: into registers, but for the last step and the RoPE part."""
    head, channel = _matrix_row(loop.thread)
    held = _held_steps(loop.rows)
    for i in T.vectorized(CHUNK):
        q_tail[head, channel + i] = loop.latent[stage, head, held * STEP + channel + i]
    if loop.rows.rope:
        for at in T.unroll(0, loop.rows.rope, STEP):
            for i in T.vectorized(CHUNK):
                q_rope[head, at + channel + i] = loop.rope[stage, head, at + channel + i]
    for step in T.unroll(held):
        load_matrices(q_held[step * 8], loop.latent[stage, head, step * STEP + channel])
    T.sync_threads(SCORER_BARRIER, SCORERS)


def _describe(loop: common.Mainloop, q_tail: T.Buffer, q_rope: T.Buffer) -> list[T.Buffer]:
    tiles = (q_tail, wgmma.STEP_BYTES), (q_rope, 128), (loop.latent, 128), (loop.rope, 128)
    return [wgmma.described(*tile) for tile in tiles]


@T.macro
def _start_dots(
    rows: Rows, stage: T.PrimExpr, logits: T.Buffer, q_held: T.Buffer, descriptors: list[T.Buffer]
) -> None:
    tail, q_rotated, latents, rotated = descriptors
    latents_at, rotated_at = stage * (KEYS * rows.latent * 2), stage * (KEYS * ROPE_DIM * 2)
    wgmma.begin(logits)
    if rows.rope:
        for at in T.unroll(0, rows.rope * 2, wgmma.STEP_BYTES):
            wgmma.step_from_shared(logits, KEYS, "bfloat16", q_rotated, at, rotated, rotated_at + at, at > 0)
    for step in T.unroll(_held_steps(rows)):
        at = latents_at + wgmma.step_bytes(step, KEYS)
        wgmma.step_from_registers(logits, KEYS, q_held, step * 8, latents, at, add=rows.rope > 0 or step > 0)
    at = latents_at + wgmma.step_bytes(_held_steps(rows), KEYS)
    wgmma.step_from_shared(logits, KEYS, "bfloat16", tail, 0, latents, at, True)
    T.warpgroup_commit_batch()


def _read_listed(loop: common.Mainloop, tile: T.PrimExpr, members: tirx.Buffer | None) -> list[T.PrimExpr]:
    """A lane's two slots of a tile. Of a union, one of the eight words that say which query lists them."""
    if members is None:
        return [once(loop.slot(tile, first + loop.thread % 32)) for first in (0, 32)]
    word, query = loop.thread // list_union.GROUP % 2, loop.thread % list_union.GROUP
    return [once(T.reinterpret(members[loop.token, tile * 2 + word, query], T.uint32))]


@T.macro
def _keep_members(logits: T.Buffer, words: T.PrimExpr, queries: list[T.PrimExpr], thread: T.PrimExpr) -> None:
    for row, query in tuple(enumerate(queries)):
        for word in (0, 1):
            bits = once(T.shfl_sync(words, word * list_union.GROUP + query))
            softmax.keep_columns(logits, word, bits, thread, row)


@T.macro
def _share_weights(loop: common.Mainloop, stage: T.PrimExpr, weights: T.Buffer) -> None:
    head, key = _matrix_row(loop.thread)
    narrow = T.alloc_local((8,), T.bfloat16)
    if loop.rows.rope:
        T.sync_threads(SCORER_BARRIER, SCORERS)  # every warp has read the RoPE part
    for step in T.unroll(KEYS // STEP):
        for i in T.vectorized(8):
            narrow[i] = weights[step * 8 + i]
        store_matrices(loop.rope[stage, head, step * STEP + key], narrow[0])


@T.macro
def _share_rows(values: T.Buffer, factors: T.Buffer, stage: T.PrimExpr, thread: T.PrimExpr) -> None:
    if thread % 4 == 0:
        for r in T.unroll(2):
            factors[stage, _first_head(thread) + 8 * r] = values[r]


@T.macro
def _refill(loop: common.Mainloop, ring: Ring, turn: T.PrimExpr) -> None:
    """Start gathering what ``turn`` brings. All but a packed tile announces itself when it lands."""
    stage = once(ring.stage(turn))
    with when(ring.has_keys(loop, turn)):
        common.gather_keys(loop, stage)
        if not loop.rows.packed:
            T.cp_async_barrier_noinc(ring.loaded[stage])
    with when(turn == loop.tiles):
        if ring.stride is not None:
            with when(ring.has_next(loop)):
                common.gather_queries(loop, ring.q, loop.token + ring.stride, ring.first_head, stage)
        T.cp_async_barrier_noinc(ring.loaded[stage])
    if loop.rows.packed:
        T.ptx_commit_group()
    common.fetch_slots(*ring.tile_of(loop, turn + 1))


@T.macro
def _dequantize(
    loop: common.Mainloop, ring: Ring, turn: T.PrimExpr, pieces: range, later_gathers: int = 1
) -> None:
    if loop.rows.packed:
        with when(ring.has_keys(loop, turn)):
            if pieces.start == PIECES.start:
                T.ptx_wait_group(later_gathers)
            common.dequantize_keys(loop, ring.stage(turn), pieces)
            if pieces.stop == PIECES.stop:
                T.barrier_arrive(ring.loaded[ring.stage(turn)])


@T.macro
def _prefetch_queries(loop: common.Mainloop, ring: Ring) -> None:
    """Bring the next query into the L2 cache early: all blocks reach their next at about the same time."""
    lanes = ACCUMULATORS // HEADS
    head, first = once(ring.first_head + loop.thread // lanes), loop.thread % lanes * common.LINE
    with when(T.And(ring.has_next(loop), head < ring.q.shape[1])):
        for at in T.unroll(0, loop.rows.latent, lanes * common.LINE):
            prefetch_line(ring.q[loop.token + ring.stride, head, (at + first) % loop.rows.latent])


@T.macro
def _store(
    loop: common.Mainloop, stage: T.PrimExpr, result: T.Buffer, out: T.Buffer, first_head: T.PrimExpr
) -> None:
    """Write the real heads. They pass through ``stage``, so as to fill whole lines."""
    T.copy(result, loop.latent[stage, :, :])
    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
    lanes = loop.rows.latent // CHUNK
    column = loop.thread % lanes * CHUNK
    for turn in T.unroll(HEADS * lanes // ACCUMULATORS, unroll_factor=4):
        h = turn * (ACCUMULATORS // lanes) + loop.thread // lanes
        if first_head + h < out.shape[2]:
            chunks = out[0, loop.token, first_head + h, column], loop.latent[stage, h, column]
            T.call_extern("handle", "store_streaming", *(address(chunk, CHUNK) for chunk in chunks))
    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)


@hopper_jit
def sparse_mla_hopper_kernel(
    rows: Rows,
    extra: bool,
    partial: bool,
    capped: bool,
    cluster: int,
    windowed: bool = False,
    with_max_logits: bool = False,
    united: bool = False,
) -> T.PrimFunc:
    """Splits are merged here if they form a ``cluster``, or else written out as ``partial`` results.

    The grid covers ``at_once`` queries, which must be all of them if they are split or ``windowed``.
    ``with_max_logits``, which allows no splits, also writes each head's highest logit. With ``extra`` there
    is a second source of rows. ``united``, the queries are groups, and the windows their ``list_union``.
    """
    args = common.signature(
        rows, extra=extra, partial=partial, windowed=windowed, with_max_logits=with_max_logits
    )
    packed, width = rows.packed, rows.latent
    parts, tokens, heads = args.lse.shape
    Members = list_union.members_annotation(tokens) if united else T.int32
    splits = parts if cluster == 1 else cluster
    whole = cluster == 1 and not partial
    persistent = whole and not windowed
    prelude = PRELUDE + LISTS_HEADER if extra else PRELUDE

    @T.prim_func
    def sparse_mla_hopper(
        q: args.q,
        kv: args.kv,
        indices: args.indices,
        extra_kv: args.extra_kv,
        extra_indices: args.extra_indices,
        out: args.out,
        lse: args.lse,
        sink_logits: args.sinks,
        mark_empty: T.int32,
        scale: T.float32,
        cap: T.float32,
        starts: args.starts,
        ends: args.ends,
        max_logits: args.max_logits,
        at_once: T.int32,
        members: Members,
    ) -> None:
        blocks = at_once * T.ceildiv(heads, HEADS), splits
        with T.ClusterKernel(*blocks, cluster_dims=(1, cluster, 1), threads=THREADS, prelude=prelude) as at:
            block, split = at
            latent = T.alloc_shared((STAGES, KEYS, width), T.bfloat16)
            rope = T.alloc_shared((STAGES, KEYS, ROPE_DIM), T.bfloat16)
            q_rope = T.alloc_shared((HEADS, ROPE_DIM), T.bfloat16)
            q_tail = T.alloc_shared((HEADS, STEP), T.bfloat16)
            factors = T.alloc_shared((STAGES, HEADS), T.float32, scope="shared")  # in the barriers' kilobyte
            loaded = T.alloc_barrier([ACCUMULATORS] * STAGES)
            scored = T.alloc_barrier([SCORERS] * STAGES)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (latent, rope, q_rope, q_tail)})
            slots = common.allocate_slots(KEYS, ACCUMULATORS)
            lists = lists_of(kv, indices, extra_kv, extra_indices, extra)
            own_sinks = sinks.Sinks(None if partial else sink_logits, mark_empty)
            part = split_kv.Part(latent, q_tail)

            thread = T.get_thread_binding()
            pdl_wait()
            windows = Windows(starts, ends, lists.length) if windowed else None
            first_token, first_head, first_key, own_tiles, window = common.locate(
                args, lists, block, split, splits, HEADS, KEYS, windows
            )
            if united:
                list_union.exit_if(own_tiles == 0)
            # A refill looks that far ahead, and must not pass the next query.
            tiles = T.max(T.ceildiv(lists.length, KEYS), STAGES) if persistent else own_tiles
            token, start = T.alloc_var(T.int32, init=first_token), T.alloc_var(T.int32, init=1)
            loop = common.Mainloop(
                rows, lists, latent, rope, slots, token, 0 if persistent else first_key, tiles, thread, window
            )
            ring = Ring(q, loaded, scored, first_head, start, at_once if persistent else None)
            queries = T.truncdiv(tokens - first_token + at_once - 1, at_once) if persistent else 1

            if thread >= ACCUMULATORS:
                T.inc_max_nreg(184)
                q_held = T.alloc_local((_held_steps(rows) * 8,), T.bfloat16)
                logits = T.alloc_local((KEYS // 2,), T.float32)
                state = softmax.allocate()
                descriptors = _describe(loop, q_tail, q_rope)
                sinks.prefetch(own_sinks, first_head + thread % HEADS)
                own = [list_union.query_of(_first_head(thread) + r, heads) for r in (0, 8)] if united else []
                ring.wait(loaded, -1)
                for _ in T.serial(queries):
                    _hold_queries(loop, ring.stage(-1), q_held, q_tail, q_rope)
                    T.barrier_arrive(scored[ring.stage(-1)])
                    softmax.begin(state)
                    highest = softmax.begin_highest() if with_max_logits else None
                    for tile in T.serial(tiles):
                        stage = ring.stage(tile)
                        ring.wait(loaded, tile)
                        T.fence_proxy_async()
                        listed = _read_listed(loop, tile, members if united else None)
                        _start_dots(rows, stage, logits, q_held, descriptors)
                        # Handed over only now, the last tile's GEMM runs under this tile's softmax. A packed
                        # cache is bound by its loads instead, and wants the stage back early.
                        if tile > 0 and not packed:
                            T.barrier_arrive(scored[ring.stage(tile - 1)])
                        valid = [] if united else [ballot(loop.in_cache(tile, slot)) for slot in listed]
                        wgmma.wait(logits)
                        softmax.apply_cap(logits, scale, cap, capped)
                        if united:
                            _keep_members(logits, listed[0], own, thread)
                        elif once(~(valid[0] & valid[1]) != 0):
                            softmax.keep_columns(logits, 0, valid[0], thread)
                            softmax.keep_columns(logits, 1, valid[1], thread)
                        softmax.step(state, logits, softmax.remaining_scale(scale, cap, capped), highest)
                        _share_weights(loop, stage, logits)
                        _share_rows(state.rescale, factors, stage, thread)
                        if packed or tile == tiles - 1:
                            T.fence_proxy_async()
                            T.barrier_arrive(scored[stage])

                    softmax.finish(state)
                    if whole:
                        sinks.apply_to_rows(own_sinks, state, first_head + _first_head(thread))
                    if with_max_logits:
                        softmax.write_highest(highest, max_logits, token, first_head + _first_head(thread))
                    for r in T.unroll(2):
                        head = _first_head(thread) + 8 * r
                        if cluster > 1 and thread % 4 == 0:
                            part.put_lse(head, state.row_max[r])
                        if cluster == 1 and thread % 4 == 0 and first_head + head < heads:
                            lse[split, token, first_head + head] = state.row_max[r]
                    ring.wait(loaded, tiles)
                    _share_rows(state.rescale, factors, ring.stage(tiles), thread)
                    token += at_once
                    start = ring.start_after(loop)
                T.barrier_arrive(scored[ring.stage(-1)])
            else:
                T.dec_max_nreg(160)
                result = T.alloc_fragment((HEADS, width), T.float32)
                common.fetch_slots(loop, 0)
                common.gather_queries(loop, q, token, first_head, ring.stage(-1))
                T.cp_async_barrier_noinc(loaded[ring.stage(-1)])
                for turn in T.serial(STAGES):
                    if turn == STAGES - 1:
                        ring.wait(scored, -1)
                    _refill(loop, ring, turn)
                    if turn > 0:
                        _dequantize(loop, ring, turn - 1, FIRST_PIECES if persistent else PIECES)
                    if persistent and turn == 1:
                        _dequantize(loop, ring, 0, LAST_PIECES)

                for _ in T.serial(queries):
                    T.clear(result)
                    if persistent and not packed:
                        _prefetch_queries(loop, ring)
                    for tile in T.serial(tiles):
                        stage = ring.stage(tile)
                        ring.wait(scored, tile)
                        if softmax.any_rescaled(
                            factors[stage, _first_head(thread)], factors[stage, _first_head(thread) + 8]
                        ):
                            for h, d in T.Parallel(HEADS, width):
                                result[h, d] *= factors[stage, h]
                        T.wgmma_gemm(rope[stage, :, :], latent[stage, :, :], result, policy=BY_COLUMN)
                        if persistent:
                            _dequantize(loop, ring, tile + 1, LAST_PIECES)
                        else:
                            _dequantize(loop, ring, tile + STAGES - 1, PIECES, 0)
                        T.wait_wgmma(0)
                        T.warpgroup_fence_operand(result, num_regs=HEADS * width // ACCUMULATORS)
                        T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
                        _refill(loop, ring, tile + STAGES)
                        if persistent:
                            _dequantize(loop, ring, tile + STAGES - 1, FIRST_PIECES)

                    if persistent:
                        _dequantize(loop, ring, tiles + 1, LAST_PIECES)
                    ring.wait(scored, tiles)
                    for h, d in T.Parallel(HEADS, width):
                        result[h, d] *= factors[ring.stage(tiles), h]
                    if whole:
                        _store(loop, ring.stage(tiles), result, out, first_head)
                    else:
                        for h, d in T.Parallel(HEADS, width):
                            part.put(h, d, result[h, d])
                    if persistent:
                        _refill(loop, ring, tiles + STAGES)
                        _dequantize(loop, ring, tiles + STAGES - 1, FIRST_PIECES)
                        token += at_once
                        start = ring.start_after(loop)
                if partial:
                    T.fence_proxy_async()
                    T.sync_threads(ACCUMULATOR_BARRIER, ACCUMULATORS)
                    split_kv.write_out(part, out, split, token, first_head, ACCUMULATORS)
                elif cluster > 1:
                    split_kv.merge(part, own_sinks, out, lse, token, first_head, cluster, ACCUMULATORS)

    return sparse_mla_hopper
