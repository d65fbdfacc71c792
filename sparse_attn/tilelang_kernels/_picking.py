"""Launching the top-k kernels."""

from typing import NamedTuple

from torch import Tensor

from sparse_attn.tilelang_kernels._columns import Columns
from sparse_attn.tilelang_kernels._launch import processor_count
from sparse_attn.tilelang_kernels._topk_rows import HELD
from sparse_attn.tilelang_kernels.topk import topk_kernel
from sparse_attn.tilelang_kernels.topk_lists import topk_lists_kernel


class Team(NamedTuple):
    threads: int
    cluster: int
    sieve: bool


class Target(NamedTuple):
    """Where picks go. With a table they are slots of ``pages`` pages; without, columns of one page."""

    picks: Tensor
    pages: int
    page_size: int


SHORT_TEAMS = Team(32, 1, False), Team(64, 1, False), Team(256, 1, False)
LONG_TEAM = Team(256, 1, True)
CLUSTER_TEAMS = {16: Team(256, 16, True), 96: Team(256, 4, True)}  # by the most rows that run at once
WHOLE_CARD = 114  # processors; with fewer, a card may have no 16 that can form a cluster


def team_for(scores: Tensor, hopper: bool) -> Team:
    rows, width = scores.shape
    largest = 1 if not hopper else 16 if processor_count(scores.device) >= WHOLE_CARD else 8
    holding = [team for team in SHORT_TEAMS if width <= HELD * team.threads]
    clusters = [team for most, team in CLUSTER_TEAMS.items() if rows <= most and team.cluster <= largest]
    return (*holding, *clusters, LONG_TEAM)[0]


def pick(scores: Tensor, columns: Columns, target: Target, hopper: bool) -> None:
    topk_kernel(*team_for(scores, hopper), False)(*_arguments(scores, columns, target), 1)


def pick_from_lists(scores: Tensor, counts: Tensor, columns: Columns, target: Target) -> Columns:
    """Return the columns of the rows that the lists could not settle; the other windows are empty."""
    unsettled = counts.new_empty(len(scores))
    topk_lists_kernel()(*_arguments(scores, columns, target), counts, unsettled)
    return columns._replace(ends=unsettled)


def pick_unsettled(scores: Tensor, columns: Columns, target: Target) -> None:
    topk_kernel(*LONG_TEAM, False)(*_arguments(scores, columns, target), 0)


def _arguments(scores: Tensor, columns: Columns, target: Target) -> tuple[Tensor | int, ...]:
    return scores, *columns.tensors, *target, columns.block_bits, len(scores) // columns.sequences
