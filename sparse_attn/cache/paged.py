"""The paged caches of one layer."""

from collections.abc import Sequence
from typing import NoReturn, cast

import torch
from torch import Tensor

from sparse_attn.cache.append import append
from sparse_attn.cache.fixed import Advance, FixedHistory, check_room
from sparse_attn.cache.history import MAX_LENGTH, History
from sparse_attn.cache.host import host_zeros
from sparse_attn.cache.pages import PAGE_SIZE, pages_for, select_rows
from sparse_attn.cache.sequences import SequencePool
from sparse_attn.cache.step import Rows
from sparse_attn.config import SparseMLAConfig, check_count, python_number
from sparse_attn.layout import LATENT_DIM, ROPE_DIM

FORMATS = ("auto", "fp8")

Extent = History | Advance | Rows  # each tells the batch and the length that a call leaves


class PagedCache:
    """Named pools of pages, and the history of the tokens in them. The first call fixes batch and device.

    With a ``capacity`` the cache is static: it takes all its memory at the first call and keeps it in
    place, and a one-token step neither reads nor depends on its length on the host. With a ``pool`` it holds
    that pool's sequences, and has no history of its own.

    Public: ``kv_cache``, ``capacity``, ``length``, ``nbytes``, ``truncate`` and ``select``. The rest serves
    the layers, which ``begin`` or step in place, then ``write`` beyond the cached tokens, and ``commit`` once
    nothing can fail.
    """

    def __init__(
        self, kv_cache: str = "auto", *, capacity: int | None = None, pool: SequencePool | None = None
    ) -> None:
        if kv_cache not in FORMATS:
            raise ValueError(f'kv_cache must be "auto" or "fp8", got {kv_cache!r}')
        if capacity is not None:
            capacity = check_count("capacity", capacity, 1, MAX_LENGTH)
        if pool is not None:
            if not isinstance(pool, SequencePool):
                raise ValueError(f"pool must be a SequencePool, got {type(pool).__name__}")
            if capacity is not None:
                raise ValueError(f"a pool has a size of its own, got capacity={capacity} too; leave it out")
            pool._attach(self)
        self._kv_cache, self._capacity, self._offload, self.sequences = kv_cache, capacity, False, pool
        self._history: History | FixedHistory | None = None
        self._pools: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        size = {"length": self.length} if self.sequences is None else {"pool": self.sequences}
        chosen = {"capacity": self.capacity, "offload": self._offload}
        fields = {"kv_cache": self.kv_cache} | size | {name: value for name, value in chosen.items() if value}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @property
    def kv_cache(self) -> str:
        return self._kv_cache

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def length(self) -> int:
        """Positions cached in each row, padding included. A static cache waits for the GPU to tell."""
        self._check_own_history("length")
        return 0 if self._history is None else self._history.length

    @property
    def nbytes(self) -> int:
        """Bytes that the pages take, those reserved for growth included."""
        return sum(pool.nbytes for pool in self._pools.values())

    def truncate(self, length: int) -> None:
        """Keep the first ``length`` positions. At 0 a cache that is not static releases its memory."""
        self._check_own_history("truncate")
        length = python_number(length)
        if type(length) is not int or not 0 <= length <= self.length:
            raise ValueError(f"length must be an integer from 0 to the {self.length} cached, got {length!r}")
        if self._history is not None and (length or self.capacity):
            history = _read(self._history)
            if length < history.length:  # new tokens will replace some that a backward pass may need
                torch.autograd.graph.increment_version(list(self._pools.values()))
            if not length:
                self._pools |= {name: p.detach() for name, p in self._pools.items() if p.requires_grad}
            self.commit(history.truncate(length))
        else:
            self._history, self._pools = None, {}

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Make ``rows``, which may reorder, repeat or leave out rows of the batch, the new batch.

        A static cache stays in place if the batch keeps its size.
        """
        self._check_own_history("select")
        if self._history is None:
            return
        history, batch = _read(self._history), self.batch
        rows = torch.as_tensor(rows, device=history.device)
        listed = rows.ndim == 1 and len(rows) and rows.dtype in (torch.int32, torch.int64)
        if not listed or ((rows < 0) | (rows >= batch)).any():
            raise ValueError(f"rows must list one or more integers from 0 to {batch - 1}, got {rows}")
        if self.capacity and len(rows) == batch:
            for pool in self._pools.values():
                pool.copy_(select_rows(pool, batch, rows))
        else:
            with torch.inference_mode(False):
                chosen = ((name, select_rows(pool, batch, rows)) for name, pool in self._pools.items())
                self._pools = {
                    name: host_zeros(pool, pool.shape).copy_(pool) if self._on_host(name) else pool
                    for name, pool in chosen
                }
            self._history = None
        self.commit(history.select(rows))

    @property
    def batch(self) -> int:
        return 0 if self._history is None else self._history.batch

    @property
    def bars_gradients(self) -> str | None:
        """The option, if any, that no gradient passes through."""
        if self.kv_cache == "fp8":
            return 'kv_cache="fp8"'
        return "offload=True" if self._offload else None if self.sequences is None else "a pool's cache"

    def guard(self, y: Tensor) -> Tensor:
        """Return a layer's output ``y``, which refuses a backward pass if this cache would falsify it."""
        if y.requires_grad and (option := self.bars_gradients):

            def refuse(_: Tensor) -> NoReturn:
                raise NotImplementedError(f"no gradient passes through {option}; train without it")

            y.register_hook(refuse)
        return y

    def steps_in_place(self, batch: int, seq: int, device: torch.device) -> FixedHistory | None:
        """Return the history to ``advance``, if a call of this shape is a step of a static cache."""
        history = self._history
        if isinstance(history, FixedHistory) and (seq, batch, device) == (1, history.batch, history.device):
            return history
        return None

    def begin(self, batch: int, seq: int, device: torch.device) -> History:
        """Return the history that a call with ``seq`` positions in ``batch`` rows on ``device`` continues."""
        self._check_own_history("this layer")
        history = None if self._history is None else _read(self._history)
        if self.capacity:
            check_room(self.capacity, 0 if history is None else history.length, seq)
        fits = history is not None and (batch, device) == (history.batch, history.device)
        if history is None or not (history.length or (fits and self.capacity)):
            self._history, self._pools = None, {}  # a first call that failed may have left other pools
            return History.empty(batch, device)
        if not fits:
            raise ValueError(
                f"the input must have the cache's {self.batch} rows and be on {history.device}, "
                f"got {batch} rows on {device}; select or repeat the cache's rows, or start a new cache"
            )
        return history

    def write(
        self, name: str, values: Tensor, slots: Tensor, history: Extent, page_rows: int = PAGE_SIZE
    ) -> Tensor:
        """Store ``values`` [n, ...] at ``slots`` of pool ``name``, grown to fit ``history``; return it."""
        pool = self.pool(name, values, history, page_rows)
        if self.bars_gradients:
            values = values.detach()
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            pool = self._pools[name] = append(pool, slots, values)
        else:
            pool.flatten(0, 1).index_copy_(0, slots, values)
        return pool

    def pool(self, name: str, values: Tensor, history: Extent, page_rows: int = PAGE_SIZE) -> Tensor:
        """Return pool ``name``, for rows like those of ``values``, grown to fit ``history`` and writable."""
        pool = self._pools.get(name)
        if pool is None and self._is_empty():
            pool = values.new_empty(0, page_rows, *values.shape[1:])
        if pool is None or _describe(pool, 2) != _describe(values, 1):
            raise ValueError(
                f"the cache must hold {name} of {_describe(values, 1)} for this layer, "
                f"got {'none' if pool is None else _describe(pool, 2)}; start a new cache"
            )
        if self.sequences is not None:
            rows, length = 1, self.sequences.tokens
        elif self.capacity is not None:
            rows, length = history.batch, self.capacity + 1  # a spare column takes a step too many
        else:
            pool = self._pools[name] = self._writable(name, pool, history.batch, pages_for(history.length))
            return pool
        if not len(pool):
            with torch.inference_mode(False):
                pool = self._pools[name] = self._writable(name, pool, rows, pages_for(length))
        return pool

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for pool in self._pools.values():
            pool.index_copy_(0, targets.to(pool.device), pool.index_select(0, sources.to(pool.device)))

    def commit(self, history: Extent) -> None:
        if isinstance(history, Rows):  # the pool commits them, at the end of its step
            return
        if isinstance(history, Advance):
            cast(FixedHistory, self._history).commit(history)
        elif self.capacity is None:
            self._history = history
        else:
            if not isinstance(self._history, FixedHistory):
                self._history = FixedHistory(history.batch, self.capacity, history.device)
            self._history.write(history)

    def _check_own_history(self, use: str) -> None:
        if self.sequences is not None:
            raise ValueError(
                f"{use} does not serve a pool's cache, whose sequences the pool keeps and changes"
            )

    def _is_empty(self) -> bool:
        sequences = self.sequences
        return not self.length if sequences is None else sequences.free_tokens == sequences.tokens

    def _on_host(self, name: str) -> bool:
        return self._offload and name == "latents"

    def _writable(self, name: str, pool: Tensor, batch: int, pages: int) -> Tensor:
        """Return ``pool``, or a copy of it, with ``pages`` pages a row that can be changed in place."""
        held = len(pool) // batch
        if held < pages:
            shape = batch * max(pages, held + held // 8), *pool.shape[1:]
            grown = host_zeros(pool, shape) if self._on_host(name) else pool.new_zeros(shape)
            grown[: len(pool)] = pool
            return grown
        return pool.clone() if pool.is_inference() and not torch.is_inference_mode_enabled() else pool


class KVCache(PagedCache):
    """The keys, values and gate codes of the tokens that one GQA layer has seen. Give each layer its own.

    ``kv_cache="fp8"`` keeps keys and values in FP8, with a scale for each token and head.
    """


class LatentCache(PagedCache):
    """The latents, index keys and gate codes that one MLA layer has seen. Give each layer its own.

    ``kv_cache="auto"`` keeps latents in the layer's dtype, or in bfloat16 on CUDA; ``"fp8"`` packs
    them into 656 bytes a token. With ``offload`` they are in pinned host memory.
    """

    def __init__(
        self,
        kv_cache: str = "auto",
        *,
        capacity: int | None = None,
        pool: SequencePool | None = None,
        offload: bool = False,
    ) -> None:
        if not isinstance(offload, bool):
            raise ValueError(f"offload must be True or False, got {offload!r}")
        super().__init__(kv_cache, capacity=capacity, pool=pool)
        self._offload = offload

    @property
    def offload(self) -> bool:
        return self._offload

    def check_fits(self, config: SparseMLAConfig) -> None:
        widths = config.kv_lora_rank, config.qk_rope_head_dim
        if self.kv_cache == "fp8" and widths != (LATENT_DIM, ROPE_DIM):
            raise ValueError(
                f'kv_cache="fp8" needs kv_lora_rank {LATENT_DIM} and qk_rope_head_dim {ROPE_DIM}, '
                f'got {widths[0]} and {widths[1]}; pass kv_cache="auto"'
            )


def _read(history: History | FixedHistory) -> History:
    return history.read() if isinstance(history, FixedHistory) else history


def _describe(tensor: Tensor, token_axes: int) -> tuple[list[int], torch.dtype, torch.device]:
    return list(tensor.shape[token_axes:]), tensor.dtype, tensor.device
