"""Asking for a planted fact at the end of a sample. Both ways leave the sample's cache as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicLayer

from sparse_attn.evals.haystack import Fact, Haystack
from sparse_attn.hf import CACHE_KEYWORD
from sparse_attn.hf.cache import PagedLayer


def forced_answer(model: Any, cache: Any, fact: Fact) -> list[int]:
    """Return the top prediction for each token of the answer, given the true ones before it."""
    ids = torch.tensor([fact.question + fact.answer[:-1]], device=model.device)
    with _restored(cache) as scratch:
        step = model(ids, use_cache=True, logits_to_keep=len(fact.answer), **{CACHE_KEYWORD: scratch})
    return step.logits[0].argmax(-1).tolist()


def generated_answer(model: Any, cache: Any, haystack: Haystack, fact: Fact) -> list[int]:
    """Return what greedy ``generate()`` says."""
    ids = torch.cat([haystack.ids, torch.tensor(fact.question)])[None].to(model.device)
    with _restored(cache) as scratch:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=fact.reply_tokens,
            do_sample=False,
            cache_implementation=None,
            **{CACHE_KEYWORD: scratch},
        )
    return output[0, ids.shape[1] :].tolist()


@contextmanager
def _restored(cache: Any) -> Iterator[Any]:
    """Yield a cache to add to: a copy, if a sliding window or a recurrent state could not be cropped."""
    if any(not isinstance(layer, DynamicLayer | PagedLayer) or layer.is_sliding for layer in cache.layers):
        yield copy.deepcopy(cache)
        return
    length = cache.get_seq_length()
    yield cache
    cache.crop(length - cache.get_seq_length())
