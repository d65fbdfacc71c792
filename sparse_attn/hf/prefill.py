"""Reading a long prompt into a cache, a chunk at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache

from sparse_attn.config import check_count
from sparse_attn.hf.versions import CACHE_KEYWORD


@torch.no_grad()
def prefill(
    model: Any,
    input_ids: Tensor,
    *,
    chunk: int,
    capacity: int | None = None,
    on_progress: Callable[[int, int], object] | None = None,
) -> Cache:
    """Read a prompt into a new cache, a chunk at a time.

    Args:
        model: A sparsified or a stock model.
        input_ids: [batch, seq], without padding.
        chunk: The positions that one call reads.
        capacity: Makes the cache static, with room for that many positions.
        on_progress: After each chunk, gets the number of tokens read and the number to read.

    Returns:
        The cache. It lacks the last token, because ``generate()`` must have one to read: go on with
        ``model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **{CACHE_KEYWORD: cache})``.
    """
    chunk = check_count("chunk", chunk)
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [batch, seq] and not empty, got {list(input_ids.shape)}")
    cache = DynamicCache(config=model.config) if capacity is None else StaticCache(model.config, capacity)
    input_ids = input_ids[:, :-1].to(model.device)
    total = input_ids.shape[1]
    for first in range(0, total, chunk):
        model.base_model(input_ids[:, first : first + chunk], use_cache=True, **{CACHE_KEYWORD: cache})
        if on_progress is not None:
            if input_ids.is_cuda:  # report work that is done, not work that is queued
                torch.cuda.synchronize(input_ids.device)
            on_progress(min(first + chunk, total), total)
    return cache
