"""Perplexity on the late part of a sample, where a query has far more keys than its budget."""

from typing import Any

import torch
from torch import Tensor

from sparse_attn.evals.haystack import Haystack
from sparse_attn.hf import CACHE_KEYWORD

SPAN = (0.5, 0.9)  # of the sample


def prefill_with_losses(model: Any, haystack: Haystack, chunk: int) -> tuple[Any, Tensor]:
    """Read the sample; return the cache, and the loss of each token in ``SPAN`` that is not planted."""
    ids, scored = haystack.ids.to(model.device), ~haystack.planted
    scored[: int(SPAN[0] * len(ids))] = scored[int(SPAN[1] * len(ids)) :] = False
    cache, losses = None, []
    for start in range(0, len(ids), chunk):
        rows = scored[start + 1 : start + 1 + chunk].nonzero()[:, 0].to(model.device)  # row i predicts i + 1
        step = model(
            ids[None, start : start + chunk], use_cache=True, logits_to_keep=rows, **{CACHE_KEYWORD: cache}
        )
        cache = step[CACHE_KEYWORD]
        losses.append(
            torch.nn.functional.cross_entropy(step.logits[0].float(), ids[start + 1 + rows], reduction="none")
        )
    return cache, torch.cat(losses)
