"""The cache of a layer that is called on its own: a planner and buffers."""

from collections.abc import Sequence

from torch import Tensor

from sparse_attn.cache.buffers import Buffers
from sparse_attn.cache.planners import GrowingPlanner, StaticPlanner
from sparse_attn.cache.pool import SequencePool


class LayerCache:
    """What ``KVCache`` and ``LatentCache`` have in common. The first call fixes batch size and device."""

    offload = False

    def __init__(
        self, kv_cache: str = "auto", *, capacity: int | None = None, pool: SequencePool | None = None
    ) -> None:
        self.buffers = Buffers(kv_cache=kv_cache, offload=self.offload)
        self.planner: GrowingPlanner | SequencePool
        if pool is None:
            self.planner = GrowingPlanner() if capacity is None else StaticPlanner(capacity)
        elif not isinstance(pool, SequencePool):
            raise ValueError(f"pool must be a SequencePool, got {type(pool).__name__}")
        elif capacity is not None:
            raise ValueError(f"a pool has a size of its own, got capacity={capacity} too; leave it out")
        else:
            self.planner = pool
            pool.attach(self.buffers)

    def __repr__(self) -> str:
        size = {"pool": self.planner} if isinstance(self.planner, SequencePool) else {"length": self.length}
        chosen = {"capacity": self.capacity, "offload": self.offload}
        fields = {"kv_cache": self.kv_cache} | size | {name: value for name, value in chosen.items() if value}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    @property
    def kv_cache(self) -> str:
        """Its format: ``"auto"`` or ``"fp8"``."""
        return self.buffers.kv_cache

    @property
    def capacity(self) -> int | None:
        """The most positions in a row of a static cache, else None."""
        return self.planner.capacity

    @property
    def length(self) -> int:
        """The positions in each row, padding included."""
        return self._own_planner("length").length

    @property
    def nbytes(self) -> int:
        """The bytes that the pages take, those reserved for growth included."""
        return self.buffers.nbytes

    def truncate(self, length: int) -> None:
        """Drop the last positions of every row.

        Args:
            length: How many to keep. At 0, a cache that is not static releases its memory.
        """
        self._own_planner("truncate").truncate(length, [self.buffers])

    def select(self, rows: Tensor | Sequence[int]) -> None:
        """Reorder, repeat or drop rows. A static cache stays in place if the batch keeps its size.

        Args:
            rows: The new batch, as numbers of the old one's rows.
        """
        self._own_planner("select").select(rows, [self.buffers])

    def _own_planner(self, use: str) -> GrowingPlanner:
        if isinstance(self.planner, SequencePool):
            raise ValueError(f"{use} does not serve a pool's cache, whose sequences the pool keeps")
        return self.planner


class KVCache(LayerCache):
    """The keys, values and gate codes of the tokens that one GQA layer has seen. Give each layer its own.

    Args:
        kv_cache: ``"auto"``, or ``"fp8"`` for keys and values in FP8, with a scale for each token and head.
        capacity: Makes the cache static: it takes room for that many positions a row at the first call.
        pool: Makes the cache hold that pool's sequences.
    """


class LatentCache(LayerCache):
    """The latents, index keys and gate codes that one MLA layer has seen. Give each layer its own.

    Args:
        kv_cache: ``"auto"`` for the layer's dtype, on CUDA bfloat16, or ``"fp8"`` for 656 bytes a token.
        capacity: Makes the cache static: it takes room for that many positions a row at the first call.
        pool: Makes the cache hold that pool's sequences.
        offload: Whether to keep the latents in pinned host memory.
    """

    def __init__(
        self,
        kv_cache: str = "auto",
        *,
        capacity: int | None = None,
        pool: SequencePool | None = None,
        offload: bool = False,
    ) -> None:
        self.offload = offload
        super().__init__(kv_cache, capacity=capacity, pool=pool)
