"""Asking for a planted fact at the end of a sample. Both ways leave the sample's cache as it was."""

from typing import Any

import torch

from sparse_attn.evals.haystack import Fact, Haystack
from sparse_attn.hf import CACHE_KEYWORD


def forced_answer(model: Any, cache: Any, fact: Fact) -> list[int]:
    """Return the top prediction for each token of the answer, given the true ones before it."""
    ids = torch.tensor([fact.question + fact.answer[:-1]], device=model.device)
    logits = model(ids, use_cache=True, logits_to_keep=len(fact.answer), **{CACHE_KEYWORD: cache}).logits
    cache.crop(-ids.shape[1])
    return logits[0].argmax(-1).tolist()


def generated_answer(model: Any, cache: Any, haystack: Haystack, fact: Fact) -> list[int]:
    """Return what greedy ``generate()`` says."""
    ids = torch.cat([haystack.ids, torch.tensor(fact.question)])[None].to(model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=len(fact.answer),
        do_sample=False,
        **{CACHE_KEYWORD: cache},
    )
    cache.crop(len(haystack.ids) - cache.get_seq_length())
    return output[0, ids.shape[1] :].tolist()
