"""Our paged caches inside transformers' own, which ``generate()`` makes, reorders and crops."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import CacheLayerMixin

from sparse_attn.cache import LatentCache, PagedCache


class PagedLayer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, pages: PagedCache) -> None:
        super().__init__()
        self.pages = pages
        self.is_compileable = pages.capacity is not None

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache belongs to a sparsified model, and stock attention needs a new one")

    lazy_initialization = update

    def get_seq_length(self) -> int:
        return self.pages.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.pages.length + query_length, 0

    def get_max_length(self) -> int:
        return self.pages.capacity or -1

    def reset(self) -> None:
        self.pages.truncate(0)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, got {tokens_to_remove}")
        self.pages.truncate(max(0, self.pages.length + int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.pages.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.pages.length:
            self.pages.select(torch.arange(self.pages.batch)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.pages.select(torch.arange(self.pages.batch).repeat_interleave(repeats))


def adopt(cache: object, layers: int, new_cache: Callable[[int | None], PagedCache]) -> list[PagedCache]:
    """Return our cache of each layer in ``cache``, putting a ``new_cache(capacity)`` there if it is empty."""
    if not isinstance(cache, DynamicCache | StaticCache) or cache.offloading:
        got = "an offloaded one" if isinstance(cache, DynamicCache | StaticCache) else type(cache).__name__
        raise ValueError(
            f"the cache of a sparsified model must be a DynamicCache or a StaticCache, got {got}; leave out "
            'the cache, and for a smaller one call sparsify(model, kv_cache="fp8")'
        )
    static, wanted = isinstance(cache, StaticCache), _format(new_cache(None))
    ours = [layer.pages for layer in cache.layers if isinstance(layer, PagedLayer)]
    fits = len(ours) == layers and _format(ours[0]) == wanted
    if not (fits and static) and not cache.get_seq_length():  # a static one of ours must stay in place
        ours = [new_cache(cache.layers[0].get_max_length() if static else None) for _ in range(layers)]
        cache.layers, cache.layer_class_to_replicate = [PagedLayer(pages) for pages in ours], None
    elif not fits:
        got = f"{len(ours)} layers with {_format(ours[0])}" if ours else "stock attention"
        raise ValueError(
            f"the cache must be empty or filled by this model's {layers} layers with {wanted}, "
            f"got one filled by {got}; start a new cache"
        )
    return ours


def _format(cache: PagedCache) -> str:
    if isinstance(cache, LatentCache):
        return f"kv_cache={cache.kv_cache!r}" + ", offloaded" * cache.offload
    return f"keys and values in kv_cache={cache.kv_cache!r}"


def cache_bytes(cache: Cache) -> int:
    """Return the bytes that ``cache`` holds, whether a sparsified or a stock model filled it."""
    return sum(_bytes(vars(layer)) for layer in cache.layers)


def _bytes(held: object) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor | PagedCache) else 0
