"""Choosing queries' blocks by a gate and a rule, with only some of their scores in memory at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import PAGE_SIZE, TILE, pages_for
from sparse_attn.gates.base import GateLayer
from sparse_attn.gates.selection import Sampling, Selection, rule_for
from sparse_attn.layout import STRATA
from sparse_attn.ops.checks import FLOATS, check_tensor

SCORES_AT_ONCE = 1 << 28  # 512 MiB; half as many leave the card idle between launches


def scored_at_once(gate: GateLayer, rows: int, columns: int) -> int:
    """Return how many positions are scored at once, if each has so many ``rows`` of scores."""
    return max(1, SCORES_AT_ONCE // (rows * -(-columns // gate.block_size)) // TILE) * TILE


class _Call(NamedTuple):
    """The arguments of a call, which is cut into spans of each sequence's queries."""

    gate: GateLayer
    q: Tensor
    codes: Tensor
    starts: Tensor
    ends: Tensor
    page_table: Tensor
    weights: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        """The sequences, and the queries of each."""
        return len(self.page_table), len(self.q) // len(self.page_table)

    @property
    def columns(self) -> int:
        return self.page_table.shape[1] * PAGE_SIZE

    @property
    def step(self) -> int:
        """How many queries of each sequence are scored at once."""
        scored_heads = self.gate.spec.heads if self.weights is None else 1
        return scored_at_once(self.gate, len(self.page_table) * scored_heads, self.columns)

    def spans(self) -> list[slice]:
        seq = self.shape[1]
        return [slice(first, min(first + self.step, seq)) for first in range(0, seq, self.step)]

    def part(self, span: slice) -> "_Call":
        q, starts, ends, weights = (
            rows if rows is None else rows.unflatten(0, self.shape)[:, span].flatten(0, 1)
            for rows in (self.q, self.starts, self.ends, self.weights)
        )
        pages = max(1, pages_for(self.columns - self.shape[1] + span.stop))  # the rest lies in the future
        table = self.page_table[:, :pages].clone(memory_format=torch.contiguous_format)
        return _Call(self.gate, q, self.codes, starts, ends, table, weights)  # type: ignore[arg-type]

    def scores(self, backend: str) -> Tensor:
        windows = self.starts, self.ends, self.page_table
        return self.gate.score_blocks(self.q, self.weights, self.codes, *windows, backend)


@torch.no_grad()
def select_blocks(
    gate: GateLayer,
    q: Tensor,
    codes: Tensor,
    selection: Selection,
    *,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Choose each query's blocks, in bounded working memory.

    Args:
        gate: One layer of a gate.
        q: [T, H, D], as in ``GateInputs``.
        codes: From ``encode_keys``, in pages of 64 tokens.
        selection: What to keep. For a ``Sampling``, call ``sample_blocks`` instead.
        starts: int32 [T], the first column that each query may see.
        ends: int32 [T], one past the last.
        page_table: int32 [sequences, pages]. Each row serves equally many queries, which are consecutive
            positions of a causal sequence.
        weights: [T, H], over an indexer only.
        backend: Handed to the ops.

    Returns:
        int32 [T, G or H, n]: blocks in ascending order, and then -1.
    """
    call = _Call(gate, q, codes, starts, ends, page_table, weights)
    _check_call(*call)
    rule = rule_for(selection, decoding=call.shape[1] == 1)
    if isinstance(rule, Sampling):
        raise ValueError(f"the blocks of {rule} have weights, which a list cannot hold; call sample_blocks")

    def choose(part: _Call) -> Tensor:
        scores, starts, ends = (
            rows.unflatten(0, part.shape) for rows in (part.scores(backend), part.starts, part.ends)
        )
        return rule.choose(scores, gate, starts, ends, backend)

    if call.step >= call.shape[1]:
        return choose(call).flatten(0, 1)
    blocks = ends.new_empty(*call.shape, *rule.list_shape(gate, call.columns))
    for span in call.spans():
        _copy_lists(choose(call.part(span)), blocks[:, span])
    return blocks.flatten(0, 1)


@torch.no_grad()
def sample_blocks(
    gate: GateLayer,
    q: Tensor,
    codes: Tensor,
    rule: Sampling,
    *,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Draw each query's stratified sample of blocks, in bounded working memory.

    Args:
        gate: As for ``select_blocks``, and so are ``q``, ``codes``, ``starts``, ``ends``, ``page_table`` and
            ``backend``.
        rule: How much to read.

    Returns:
        As ``ops.sample_blocks`` does: int32 lists [3, T, G, n], and the logs of their weights [3, T].
    """
    call = _Call(gate, q, codes, starts, ends, page_table, None)
    _check_call(*call)

    def sample(part: _Call) -> tuple[Tensor, Tensor]:
        options = {"groups": gate.spec.groups, "starts": part.starts, "ends": part.ends, "backend": backend}
        return ops.sample_blocks(part.scores(backend), rule.share, gate.block_size, **options)  # type: ignore[arg-type]

    if call.step >= call.shape[1]:
        return sample(call)
    blocks = ends.new_empty(STRATA, *call.shape, gate.spec.groups, rule.list_shape(gate, call.columns)[1])
    log_weights = ends.new_empty(STRATA, *call.shape, dtype=torch.float32)
    for span in call.spans():
        part = call.part(span)
        own_blocks, log_weights[:, :, span] = (result.unflatten(1, part.shape) for result in sample(part))
        _copy_lists(own_blocks, blocks[:, :, span])
    return blocks.flatten(1, 2), log_weights.flatten(1)


def _copy_lists(lists: Tensor, longer: Tensor) -> None:
    longer[..., : lists.shape[-1]] = lists
    longer[..., lists.shape[-1] :] = -1


def _check_call(
    gate: GateLayer,
    q: Tensor,
    codes: Tensor,
    starts: Tensor,
    ends: Tensor,
    page_table: Tensor,
    weights: Tensor | None,
) -> None:
    check_tensor("q", q, ["tokens", gate.spec.heads, gate.spec.head_dim], FLOATS)
    check_tensor("starts", starts, [len(q)], [torch.int32], q.device)
    check_tensor("ends", ends, [len(q)], [torch.int32], q.device)
    check_tensor("page_table", page_table, ["sequences", "pages"], [torch.int32], q.device)
    if (weights is not None) != (gate.spec.target == "indexer"):
        raise ValueError(f"weights must be given for an indexer only, got a gate for {gate.spec}")
    if not len(q) or not page_table.numel() or len(q) % len(page_table):
        raise ValueError(
            "each row of page_table must have pages and serve equally many queries, one or more, "
            f"got {list(page_table.shape)} for {len(q)} queries"
        )
    if gate.span == 1 and (codes.ndim != 4 or codes.shape[1] != PAGE_SIZE):
        raise ValueError(f"codes must be [pages, {PAGE_SIZE}, groups, width], got {list(codes.shape)}")
