"""How far sparse attention's logits lie from dense attention's."""

from dataclasses import dataclass

import torch
from torch import Tensor

POSITIONS_AT_ONCE = 128  # vocabularies are large


@dataclass(frozen=True)
class Gap:
    mean_kl: float  # KL(dense || sparse) of a position, in nats
    max_logit_difference: float
    same_top_token: float  # a share of the positions


@dataclass(frozen=True)
class Check:
    tolerance: float
    passed: bool
    prefill: Gap | None = None  # None if a side ran out of memory
    decode: Gap | None = None


def check(dense: Tensor, sparse: Tensor, steps: int, tolerance: float) -> Check:
    """Both are [batch, positions, vocabulary]. The last ``steps`` positions are decode's. NaN fails."""
    parts = (slice(-steps), slice(-steps, None))
    gaps = [gap(dense[:, part].flatten(0, 1), sparse[:, part].flatten(0, 1)) for part in parts]
    return Check(tolerance, all(one.mean_kl <= tolerance for one in gaps), *gaps)


def gap(dense: Tensor, sparse: Tensor) -> Gap:
    """Both are [positions, vocabulary]."""
    divergences, differences = [], []
    for expected, actual in zip(dense.split(POSITIONS_AT_ONCE), sparse.split(POSITIONS_AT_ONCE), strict=True):
        expected, actual = expected.double(), actual.double()
        divergences.append((expected.softmax(1) * (expected.log_softmax(1) - actual.log_softmax(1))).sum(1))
        differences.append((expected - actual).abs().max())
    return Gap(
        mean_kl=torch.cat(divergences).mean().item(),
        max_logit_difference=torch.stack(differences).max().item(),
        same_top_token=(dense.argmax(1) == sparse.argmax(1)).double().mean().item(),
    )
