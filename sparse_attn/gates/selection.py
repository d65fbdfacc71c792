"""The rules that turn a gate's scores into blocks: a budget, a threshold, sampling, or PLAS's range."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import MAX_LENGTH, TILE
from sparse_attn.config import check_count, python_number, store_counts
from sparse_attn.gates.base import AUTO, DEFAULT_TOLERANCE, Gate, GateLayer, check_tolerance
from sparse_attn.layout import FORCED_SPAN, STRATA
from sparse_attn.reference.sampling import longest_sample

MIN_SHARED_BUDGET = 512  # leaves room for the own span of every query in a tile
BISECTIONS = 6


@dataclass(frozen=True)
class FixedBudget:
    """Each group of heads keeps the same number of its best blocks.

    Args:
        tokens: How many tokens, rounded up to whole blocks, forced ones included.
        shared: Whether each tile of 128 queries keeps one list: the blocks that any of them wants most.
            That is faster, but a token's result then depends on the later tokens of its tile.
    """

    tokens: int
    _: KW_ONLY
    shared: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", check_count("budget", self.tokens))
        if self.shared and self.tokens < MIN_SHARED_BUDGET:
            raise ValueError(
                f"a shared budget must be {MIN_SHARED_BUDGET} tokens or more, to hold the own blocks of a "
                f"whole tile, got {self.tokens}; raise it, or leave out shared"
            )

    def dense_up_to(self, block_size: int) -> int:
        """Return the longest context of which every block is kept."""
        return -(-self.tokens // block_size) * block_size

    def choose(self, scores: Tensor, gate: GateLayer, starts: Tensor, ends: Tensor, backend: str) -> Tensor:
        """Return int32 [sequences, n, G, blocks] for ``scores`` [sequences, n, H, all blocks]."""
        size, groups = gate.block_size, gate.spec.groups
        count = min(self.dense_up_to(size) // size, scores.shape[3])
        rows, windows = scores.flatten(0, 1), {"starts": starts.flatten(), "ends": ends.flatten()}
        if not self.shared:
            best = ops.best_blocks(rows, count, size, groups=groups, **windows, backend=backend)
            return best.unflatten(0, ends.shape)
        ranks = ops.rank_blocks(rows, size, groups=groups, **windows, backend=backend)
        ranks = _best_of_tiles(ranks.unflatten(0, ends.shape))
        seen = _best_of_tiles((ends - starts).add_(size - 1).floor_divide_(size))
        best = ops.topk(
            ranks.flatten(0, 2), count, ends=seen.flatten().repeat_interleave(groups), backend=backend
        )
        return _for_each_query(best.unflatten(0, ranks.shape[:3]), ends.shape[1])

    def list_shape(self, gate: GateLayer, columns: int) -> tuple[int, int]:
        """Return how many lists a query has, and their length."""
        return gate.spec.groups, -(-min(self.tokens, columns) // gate.block_size)


@dataclass(frozen=True)
class Threshold:
    """Each group of heads keeps the blocks that matter to it: ``"auto"``, unless the gate samples.

    Args:
        share: A block is kept if it gets this many times an even share of the gate's softmax. So those that
            are left out have less than ``share`` between them, at any length. From 0 to below 1.
        at_least: The best that many tokens are kept whatever their share.
    """

    share: float
    _: KW_ONLY
    at_least: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", _check_share(self.share))
        object.__setattr__(self, "at_least", check_count("at_least", self.at_least, 0))

    def dense_up_to(self, block_size: int) -> int:
        return max(3 * max(FORCED_SPAN, block_size), -(-self.at_least // block_size) * block_size)

    def choose(self, scores: Tensor, gate: GateLayer, starts: Tensor, ends: Tensor, backend: str) -> Tensor:
        blocks = ops.threshold_blocks(
            scores.flatten(0, 1),
            self.share,
            gate.block_size,
            groups=gate.spec.groups,
            starts=starts.flatten(),
            ends=ends.flatten(),
            at_least=-(-self.at_least // gate.block_size),
            backend=backend,
        )
        return blocks.unflatten(0, ends.shape)

    def list_shape(self, gate: GateLayer, columns: int) -> tuple[int, int]:
        return gate.spec.groups, -(-columns // gate.block_size)


@dataclass(frozen=True)
class Sampling:
    """Each group of heads reads its important blocks, and a weighted sample of the rest.

    Nothing is dropped without a stand-in, so thin attention over a long context needs few tokens. It is
    ``"auto"`` for MLA, and for a GQA gate with blocks of 16, calibrated at its model's limit of 8K or more.

    Args:
        share: The most of the gate's softmax that one sampled block may stand for. From 0 to below 1.
    """

    share: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", _check_share(self.share))

    def dense_up_to(self, block_size: int) -> int:
        unit_stride = int(min(block_size * 0.5 / self.share, MAX_LENGTH)) if self.share else MAX_LENGTH
        return max(3 * max(FORCED_SPAN, block_size), unit_stride)

    def list_shape(self, gate: GateLayer, columns: int) -> tuple[int, int]:
        blocks = -(-columns // gate.block_size)
        return STRATA * gate.spec.groups, longest_sample(blocks, self.share, gate.block_size)


@dataclass(frozen=True)
class BlockRange:
    """PLAS's rule: each head keeps the blocks above a threshold, bisected to leave ``left`` to ``right``.

    Args:
        left: The fewest blocks to aim for. The first, the own and the previous block come on top.
        right: The most.
        tile_union: Whether each tile of 128 queries keeps whatever one of them does.
        head_union: Whether each group of heads does.
    """

    left: int
    right: int
    _: KW_ONLY
    tile_union: bool = False
    head_union: bool = False

    def __post_init__(self) -> None:
        store_counts(self, "left", "right")
        if self.left > self.right:
            raise ValueError(f"left must be at most right ({self.right}), got {self.left}")

    def dense_up_to(self, block_size: int) -> int:
        return self.left * block_size

    def choose(self, scores: Tensor, gate: GateLayer, starts: Tensor, ends: Tensor, backend: str) -> Tensor:
        block = torch.arange(scores.shape[3], device=scores.device)
        own = ((ends - starts - 1) // gate.block_size)[..., None, None]
        kept = self._above_threshold(scores.float(), block < own)
        kept |= (block <= own) & ((block == 0) | (block >= own - 1) | (own < self.left))
        if self.head_union:
            kept = kept.unflatten(2, (gate.spec.groups, -1)).any(3)
        if self.tile_union:
            kept = _best_of_tiles(kept)
        blocks = torch.where(kept, block.int(), len(block)).sort().values
        blocks.masked_fill_(blocks == len(block), -1)
        return _for_each_query(blocks, ends.shape[1]) if self.tile_union else blocks

    def list_shape(self, gate: GateLayer, columns: int) -> tuple[int, int]:
        # Bisection may fail and a union may be anything, so only the context bounds a list.
        return gate.spec.groups if self.head_union else gate.spec.heads, -(-columns // gate.block_size)

    def _above_threshold(self, scores: Tensor, scored: Tensor) -> Tensor:
        scored = scored & scores.isfinite()
        low = scores.masked_fill(~scored, torch.inf).amin(-1, keepdim=True)
        scores = scores.masked_fill(~scored, -torch.inf)
        high = scores.amax(-1, keepdim=True)
        for _ in range(BISECTIONS):  # once the count is in range neither bound moves, so the threshold stays
            threshold = (low + high) / 2
            kept = scores >= threshold
            count = kept.sum(-1, keepdim=True)
            low, high = threshold.where(count > self.right, low), threshold.where(count < self.left, high)
        return kept


Rule = FixedBudget | Threshold | Sampling | BlockRange


@dataclass(frozen=True, kw_only=True)
class Phases:
    """One rule for calls with several new tokens in a row, and another for calls with one.

    Args:
        prefill: A rule, or a number of tokens.
        decode: Likewise.
    """

    prefill: int | Rule
    decode: int | Rule

    def __post_init__(self) -> None:
        for phase in ("prefill", "decode"):
            rule = getattr(self, phase)
            if not isinstance(rule, Rule):
                budget = check_count("a phase that is no FixedBudget or BlockRange", rule)
                object.__setattr__(self, phase, budget)


Selection = int | Rule | Phases


def rule_for(selection: Selection, decoding: bool) -> Rule:
    """Return the rule of a call with one new token in each row, or more. A number is a ``FixedBudget``."""
    if isinstance(selection, Phases):
        selection = selection.decode if decoding else selection.prefill
    return selection if isinstance(selection, Rule) else FixedBudget(selection)


def resolve(
    gate: Gate, selection: Selection | str | None, tolerance: float | None = None, at_least: int = 0
) -> Selection:
    """Return ``selection``, by default the gate's own, with ``"auto"`` worked out for ``tolerance``."""
    if selection is None:
        selection = gate.budget if tolerance is None else AUTO
    if not isinstance(selection, str):
        if tolerance is not None:
            raise ValueError(f'tolerance is for a budget of "auto", got {selection!r} too; pass one of them')
        return selection
    if selection != AUTO:
        raise ValueError(f'budget must be a positive integer, a rule or "auto", got {selection!r}')
    tolerance = DEFAULT_TOLERANCE if tolerance is None else check_tolerance(tolerance)
    share = gate.threshold_for(tolerance)
    return Sampling(share) if gate.samples else Threshold(share, at_least=at_least)


def rules_of(selection: Selection) -> tuple[Rule, Rule]:
    """Return the rules of prefill and of decode."""
    return rule_for(selection, decoding=False), rule_for(selection, decoding=True)


def check_rules(selection: Selection, layer: GateLayer) -> None:
    if any(isinstance(rule, BlockRange) for rule in rules_of(selection)) and layer.spec.target != "gqa":
        raise ValueError(
            "a BlockRange needs a GQA model, got MLA, whose heads share one list of a fixed length; "
            "pass a number of tokens or a FixedBudget"
        )
    if any(isinstance(rule, Sampling) for rule in rules_of(selection)) and layer.spec.target == "indexer":
        raise ValueError(
            "Sampling is for a model without an indexer, whose top-k has no use for weighted candidates; "
            "pass a number of tokens or a Threshold"
        )


def is_per_query(selection: Selection) -> bool:
    """Whether a query's blocks depend neither on its phase nor on its neighbours."""
    prefill, decode = rules_of(selection)
    shared = getattr(prefill, "shared", False) or getattr(prefill, "tile_union", False)
    return prefill == decode and not shared


def _check_share(share: float) -> float:
    share = python_number(share)
    if not isinstance(share, int | float) or not 0 <= share < 1:
        raise ValueError(f"share must be a number from 0 to below 1, got {share!r}")
    return share


def _best_of_tiles(values: Tensor) -> Tensor:
    """Return the maximum of ``values`` [sequences, n, ...] over each tile of queries."""
    whole = values.shape[1] // TILE * TILE
    best = values[:, :whole].unflatten(1, (whole // TILE, TILE)).amax(2)
    return best if whole == values.shape[1] else torch.cat([best, values[:, whole:].amax(1, keepdim=True)], 1)


def _for_each_query(tiles: Tensor, seq: int) -> Tensor:
    return tiles.repeat_interleave(min(TILE, seq), dim=1)[:, :seq]
