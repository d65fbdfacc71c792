"""A planner and every layer's buffers, inside the cache that ``generate()`` makes, reorders and crops."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import CacheLayerMixin

from sparse_attn.batch import Plan
from sparse_attn.cache import GrowingPlanner, StaticPlanner
from sparse_attn.hf.ring import Ring
from sparse_attn.hf.step import Sparsified

HEADROOM = 1024  # positions reserved for the tokens that ``generate()`` is to add, or an eighth if more


class ModelCache:
    """One planner for all attention layers of a model. Unless it is ``lasting``, they keep nothing."""

    def __init__(self, sparsified: Sparsified, planner: Any, lasting: bool = True) -> None:
        self.planner, self.format = planner, _format(sparsified)
        self.buffers = {name: sparsified.new_buffers() for name in sparsified.stores if lasting}
        self.rings: dict[int | None, Any] = {}  # by window: a ``Ring``, or in a pool a ``PoolWindow``
        if lasting and isinstance(planner, GrowingPlanner):
            for window in set(sparsified.rings.values()):
                own = [self.buffers[name] for name, size in sparsified.rings.items() if size == window]
                self.rings[window] = Ring(window, planner, own)
        self.in_pass = False  # whether the sparsified model is running, and not one with stock attention
        self.touched = False  # whether a pass has begun since this was last cleared
        self.spoiled = False  # whether a pass that raised has changed what cannot be changed back
        self._limit, self._backend = sparsified.limit, sparsified.backend

    @property
    def moves(self) -> int:
        return sum(buffers.moves for buffers in self.buffers.values())

    def reserve(self, rows: int, length: int, device: torch.device, expected: int = 0) -> None:
        """Make room for ``length`` positions, and for some more if ``expected`` says that they will come."""
        if self.spoiled:
            raise ValueError(
                "this cache is inconsistent, as a pass that wrote to it failed; start a new cache"
            )
        if self._limit is not None and length > self._limit:
            raise ValueError(f"a sequence must fit the sliding_window of {self._limit} tokens, got {length}")
        if length > self.planner.room and self.planner.capacity is None:
            length = max(length, min(expected, length + max(HEADROOM, length // 8)))
        self.planner.reserve(rows, length, device)

    def plan(
        self, shape: Sequence[int], device: torch.device, real: Tensor | None, opens: Tensor | None
    ) -> Plan:
        plan = self.planner.plan(shape, device, real=real, opens=opens, backend=self._backend)
        for ring in self.rings.values():
            ring.fit(shape[1])
        return plan

    def truncate(self, length: int) -> None:
        for ring in self.rings.values():
            if length:
                ring.check_holds(self.planner.windows[1, :, length])
            else:
                ring.reset()
        self.planner.truncate(length, list(self.buffers.values()))
        self.spoiled = self.spoiled and length > 0

    def hide(self, real: Tensor) -> None:
        """Turn each row's last tokens into padding. ``real`` [rows, length] marks those that stay."""
        for ring in self.rings.values():
            ring.check_holds(real.sum(1))
        for buffers in self.buffers.values():
            buffers.invalidate()
        self.planner.hide(real)

    def select(self, rows: Tensor) -> None:
        self.planner.select(rows, list(self.buffers.values()))
        for ring in self.rings.values():
            ring.select(rows)


class PagedLayer(CacheLayerMixin):
    """Our entry for one layer. transformers repeats each change for every layer, so only the first acts."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, shared: ModelCache, number: int, is_sliding: bool) -> None:
        super().__init__()
        self.shared, self.buffers, self.is_sliding = shared, shared.buffers[number], is_sliding
        self.is_compileable = shared.planner.capacity is not None
        self._acts = number == next(iter(shared.buffers))

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Hand the new tokens on to our attention function, which stores them."""
        if not self.shared.in_pass:
            self.lazy_initialization()
        return key_states, value_states

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache belongs to a sparsified model, and stock attention needs a new one")

    def get_seq_length(self) -> Any:
        planner = self.shared.planner
        return planner.next_position if self.shared.in_pass else planner.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return self.shared.planner.capacity or -1

    def reset(self) -> None:
        if self._acts:
            self.shared.truncate(0)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, got {tokens_to_remove}")
        if self._acts and tokens_to_remove:
            self.shared.truncate(max(0, self.shared.planner.length + int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._acts:
            self.shared.select(torch.as_tensor(beam_idx))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._acts and self.shared.planner.rows:
            self.shared.select(torch.arange(self.shared.planner.rows)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.shared.planner.rows).repeat_interleave(repeats))


def shared_of(cache: object) -> ModelCache | None:
    """Return our part of one of transformers' caches, if a sparsified model has used it."""
    layers = cache.layers if isinstance(cache, Cache) else ()
    return next((layer.shared for layer in layers if isinstance(layer, PagedLayer)), None)


def has_stock_state(cache: Cache) -> bool:
    """Whether ``cache`` also has layers of transformers' own, such as those of linear attention."""
    return not all(isinstance(layer, PagedLayer) for layer in cache.layers)


def can_rewind(cache: Cache) -> bool:
    """Whether ``crop`` can go far back. A ring has lost old tokens, linear attention old states."""
    shared = shared_of(cache)
    return shared is not None and not shared.rings and not has_stock_state(cache)


def adopt(cache: object, decoder: Any) -> tuple[ModelCache, dict[int, tuple[Tensor, Tensor]]]:
    """Return our part of ``cache``, which is put there if need be.

    The second result is the keys and values that stock attention had left in each layer, to be stored again.
    """
    if not isinstance(cache, DynamicCache | StaticCache) or cache.offloading:
        got = "an offloaded one" if isinstance(cache, DynamicCache | StaticCache) else type(cache).__name__
        raise ValueError(
            f"the cache of a sparsified model must be a DynamicCache or a StaticCache, got {got}; leave out "
            'the cache, and for a smaller one call sparsify(model, kv_cache="fp8")'
        )
    sparsified, shared = decoder.sparsified, shared_of(cache)
    if shared is not None and shared.format == _format(sparsified):
        return shared, {}
    if shared is not None and not shared.planner.is_empty:
        _refuse(sparsified, shared.format)
    prefix = {} if shared is not None else _stock_tokens(cache, sparsified)
    planner = GrowingPlanner()
    if isinstance(cache, StaticCache):
        full = [number for number in sparsified.layers if number not in sparsified.windows]
        # A stock sliding layer remembers only the smaller of its window and the capacity.
        stock = cache.layers[min(full or sparsified.layers)]
        capacity = getattr(stock, "max_compression_len", None) or stock.get_max_length()
        if full or capacity not in sparsified.windows.values():
            planner = StaticPlanner(capacity)
    shared = ModelCache(sparsified, planner)
    if cache.layer_class_to_replicate is not None:
        cache.layers, cache.layer_class_to_replicate = DynamicCache(config=decoder.config).layers, None
    for number in sparsified.layers:
        if number < len(cache.layers):  # layers that read another's keys may have no entry
            cache.layers[number] = PagedLayer(shared, number, number in sparsified.windows)
    return shared, prefix


def _stock_tokens(cache: Cache, sparsified: Sparsified) -> dict[int, tuple[Tensor, Tensor]]:
    """A GQA layer can take over a stock cache that has all its tokens, such as peft's learned prefix."""
    if not (length := int(cache.get_seq_length(min(sparsified.layers)))):
        return {}
    tokens = {}
    for number, layer in sparsified.layers.items():
        stock: Any = cache.layers[number] if number < len(cache.layers) else None
        keys = getattr(stock, "keys", None)
        if not hasattr(layer, "store") or keys is None or keys.shape[2] < length:
            _refuse(sparsified, "stock attention")
        tokens[number] = keys[:, :, :length], stock.values[:, :, :length]
    return tokens


def _refuse(sparsified: Sparsified, got: str) -> NoReturn:
    raise ValueError(
        f"the cache must be empty or filled by this model's {_format(sparsified)}, got one filled by {got}; "
        "start a new cache"
    )


def _format(sparsified: Sparsified) -> str:
    windows = f", windows {dict(sparsified.windows)}" if sparsified.windows else ""
    offloaded = ", offloaded" * sparsified.offload
    return f"{len(sparsified.layers)} layers with kv_cache={sparsified.kv_cache!r}{offloaded}{windows}"


def cache_bytes(cache: Cache) -> int:
    """Measure a cache.

    Args:
        cache: One that a sparsified or a stock model has filled.

    Returns:
        The bytes of its tensors.
    """
    shared = shared_of(cache)
    ours = 0 if shared is None else sum(buffers.nbytes for buffers in shared.buffers.values())
    return ours + sum(_bytes(vars(layer)) for layer in cache.layers)


def _bytes(held: object) -> int:
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return held.nbytes if isinstance(held, Tensor) else 0
