"""95% confidence intervals."""

import math

import torch
from torch import Tensor

Z = 1.96
RUN_TOKENS = 128  # neighbouring tokens' losses are not independent, so a run of them counts as one sample


def share_interval(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's interval, which stays honest at none and at all."""
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    reach = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def ratio_interval(losses: Tensor, baseline: Tensor) -> tuple[float, float]:
    """The interval of one perplexity over another, from the losses that both had on the same tokens."""
    gaps = (losses - baseline).double()
    runs = torch.stack([run.mean() for run in gaps.tensor_split(max(2, len(gaps) // RUN_TOKENS))])
    reach = Z * runs.std() / len(runs) ** 0.5
    return (gaps.mean() - reach).exp().item(), (gaps.mean() + reach).exp().item()
