"""Reading a sample, and judging its late part, where a query has far more keys than it keeps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn.evals.haystack import Haystack
from sparse_attn.evals.kept import counting_kept
from sparse_attn.hf import CACHE_KEYWORD

SPAN = (0.5, 0.9)  # of the sample
MAX_COMPARED = 2048  # positions of a sample whose logits are kept, since vocabularies are large
CHUNK = 512  # on a CPU dense MLA builds its score matrix, and on a GPU dense attention in float32 does


class Reading(NamedTuple):
    """What a model made of the tokens in ``SPAN`` that are not planted."""

    cache: Any  # of the whole sample
    losses: Tensor  # of each of them
    logits: Tensor  # [positions, vocabulary], for evenly spaced ones
    kept: float  # tokens for a query, on average


def judged_span(length: int) -> range:
    return range(int(SPAN[0] * length), int(SPAN[1] * length))


@torch.no_grad()
def read(model: Any, haystack: Haystack, chunk: int | None = None) -> Reading:
    """Prefill the sample, ``chunk`` tokens at a time. By default a GPU takes it in one pass, its fastest."""
    ids = haystack.ids.to(model.device)
    chunk = chunk or (len(ids) if ids.is_cuda and model.dtype != torch.float32 else CHUNK)
    span = judged_span(len(ids))
    scored = span.start + (~haystack.planted[span.start : span.stop]).nonzero()[:, 0].to(model.device)
    compared = scored[:: max(1, -(-len(scored) // MAX_COMPARED))]
    cache, losses, logits = None, [], []
    with counting_kept(model, span) as kept:
        for start in range(0, len(ids), chunk):
            predicted = scored[(scored > start) & (scored <= start + chunk)]
            step = model(
                ids[None, start : start + chunk],
                use_cache=True,
                logits_to_keep=predicted - 1 - start,
                **{CACHE_KEYWORD: cache},
            )
            cache = step[CACHE_KEYWORD]
            losses.append(
                torch.nn.functional.cross_entropy(step.logits[0].float(), ids[predicted], reduction="none")
            )
            logits.append(step.logits[0, torch.isin(predicted, compared)])
    return Reading(cache, torch.cat(losses), torch.cat(logits), kept())
