"""Whether a distilled gate is worth using: it must find as many facts as no training does, and read less."""

import math
from dataclasses import dataclass

import torch

from sparse_attn.batch import PAGE_SIZE
from sparse_attn.evals.sweep import Result
from sparse_attn.gates import Gate, GateSpec

LOST_FACTS = 0.05  # the share that may be lost, or else one: a fact on the edge flips at any change
VALUE_BYTES = 2  # of a cached number
SCALE_BYTES = 4  # beside an index key


@dataclass(frozen=True)
class Verdict:
    """A distilled gate against its rival at the default tolerance: the untrained gate, or an indexer alone.

    Attributes:
        rival: ``"keys"`` or ``"indexer"``.
        reads: A query's bytes of codes and of kept tokens, as a share of the bytes of all tokens.
        rival_reads: The same for the rival.
        facts: How many planted facts the gate finds.
        rival_facts: How many the rival finds.
    """

    rival: str
    reads: float
    rival_reads: float
    facts: int
    rival_facts: int

    @property
    def keeps_retrieval(self) -> bool:
        """Whether it finds at most one fact, or 5% of them, fewer."""
        return self.rival_facts - self.facts <= max(1, LOST_FACTS * self.rival_facts)

    @property
    def wins(self) -> bool:
        """Whether it keeps retrieval and reads less than both the rival and a model without a gate."""
        return self.keeps_retrieval and self.reads < min(1, self.rival_reads)


def judge(gate: Gate, result: Result, untrained: Gate | None, rival: Result, context: float) -> Verdict:
    """Compare results on queries with ``context`` keys. Without ``untrained``, the rival is an indexer."""
    rival_reads = 1.0 if untrained is None else _share_read(untrained, rival.kept / context)
    facts, rival_facts = (sum(task.found for task in one.retrieval.values()) for one in (result, rival))
    return Verdict(rival.attention, _share_read(gate, result.kept / context), rival_reads, facts, rival_facts)


def _share_read(gate: Gate, kept: float) -> float:
    """Return the share of the cache's bytes that a query reads, which bounds the speed of decoding."""
    layers = [layer for layer in map(gate.layer, gate.spec.layers) if layer is not None]
    codes = [layer.code_spec(torch.bfloat16) for layer in layers]
    page_bytes = sum(math.prod(code.row) * code.dtype.itemsize * code.page_rows for code in codes)
    return kept + page_bytes / (PAGE_SIZE * len(gate.spec.layers) * _token_bytes(gate.spec))


def _token_bytes(spec: GateSpec) -> int:
    if spec.target == "indexer":
        return spec.head_dim + SCALE_BYTES
    keys = spec.groups * spec.head_dim * VALUE_BYTES
    return 2 * keys if spec.target == "gqa" else keys  # a latent is its own value
