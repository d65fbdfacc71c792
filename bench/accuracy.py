"""How far an output is from the reference's, on a sample of rows."""

import torch
from torch import Tensor

SAMPLE_ROWS = 16


def sample_rows(tensor: Tensor) -> Tensor:
    """Return row numbers spread over ``tensor``, with its first and its last."""
    rows = len(tensor)
    return torch.linspace(0, rows - 1, min(rows, SAMPLE_ROWS), device=tensor.device).round().long()


def gap(actual: Tensor, expected: Tensor) -> float:
    """Return the worst row's ``1 - 2 a.e / (a.a + e.e)``, as FlashMLA and DeepGEMM do: 0 when equal."""
    actual, expected = actual.flatten(1).double(), expected.flatten(1).double()
    return ((actual - expected).square().sum(1) / (actual.square() + expected.square()).sum(1)).max().item()


def check_error(name: str, error: float, limit: float) -> None:
    """Raise if ``error`` is past its ``limit``, or NaN."""
    if not error <= limit:
        raise ValueError(f"wrong output: {name} is {error:.3g}, over the limit of {limit:g}")


def wrong_picks(picks: Tensor, scores: Tensor) -> float:
    """Return the share of ``picks`` [T, k] that are repeats, or score below their row's k-th best.

    A row with fewer than k scores above -inf is rightly padded with as many -1 as it lacks.
    """
    picks, k = picks.long().sort().values, picks.shape[1]
    inside, lacking = picks.clamp(0, scores.shape[1] - 1), k - (~scores.isneginf()).sum(1, keepdim=True)
    picked = scores.gather(1, inside)
    right = (picks == inside) & (picked >= scores.topk(k).values[:, -1:]) & ~picked.isneginf()
    right[:, 1:] &= picks[:, 1:] != picks[:, :-1]
    right |= (picks == -1) & (torch.arange(k, device=picks.device) < lacking)
    return (~right).double().mean().item()
