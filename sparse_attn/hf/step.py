"""One forward pass of a sparsified model, as its attention layers see it."""

from collections.abc import Callable, Collection, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from sparse_attn.batch import Batch
from sparse_attn.cache import Buffers
from sparse_attn.modules import SparseMLA
from sparse_attn.modules.forward_pass import ForwardPass

IMPLEMENTATION = "sparse_attn"  # our name in transformers' attention interface
STEP_KEYWORD = "sparse_step"  # transformers hands keywords that it does not know down to the attention
# For the few decoder layers that drop such keywords. Checkpointing, which runs a layer later, needs them.
RUNNING: ContextVar["Step | None"] = ContextVar("sparse_attn_step", default=None)


@dataclass(frozen=True)
class Sparsified:
    """What ``sparsify`` has made of a decoder, which keeps it as ``decoder.sparsified``."""

    layers: Mapping[int, Any]  # by number: a ``GQALayer`` or an ``MLASelfAttention``
    windows: Mapping[int, int]  # of the layers whose window slides
    limit: int | None  # the window of layers that count as full, being at least the model's longest context
    kv_cache: str
    offload: bool
    backend: str
    no_gradient: str | None  # what, if anything, rules out training
    settings: Any  # those of ``sparsify``, with their defaults worked out
    stock_implementation: str
    built: set[torch.device] = field(default_factory=set)  # the GPUs for which it has its kernels

    @property
    def stores(self) -> list[int | str]:
        """The names of all that has buffers: the layers, and then their tails."""
        return list(dict.fromkeys([*self.layers, *self.rings]))

    @property
    def rings(self) -> dict[int | str, int]:
        """For those that keep only their latest tokens, how many."""
        tails = [getattr(layer, "tail", None) for layer in self.layers.values()]
        return dict(self.windows) | {tail.identity: tail.size for tail in tails if tail is not None}

    def new_buffers(self) -> Buffers:
        buffers = Buffers(kv_cache=self.kv_cache, offload=self.offload)
        buffers.no_gradient = buffers.no_gradient or self.no_gradient
        return buffers


class Step(ForwardPass):
    """A batch, and where each layer keeps it.

    Args:
        sparsified: The model's layers.
        batch: The pass's tokens.
        cache: A ``ModelCache``. Without buffers, each layer has some for this call alone.
        recomputed: Whether checkpointing may run a layer again.
    """

    def __init__(self, sparsified: Sparsified, batch: Batch, cache: Any, recomputed: bool = False) -> None:
        super().__init__(
            [one for one in sparsified.layers.values() if isinstance(one, SparseMLA)], recomputed
        )
        self.layers = sparsified.layers
        self.keywords: Collection[str] = ()  # the caller's own, which attention modules hand on unread
        self._sparsified, self._batch, self._cache = sparsified, batch, cache
        self._views: dict[tuple[torch.device, int | None], Batch] = {}
        self.may_replay = True  # whether a layer may replay its attention from a graph of its own
        self._served: list[str] = []
        self._rings = sparsified.rings
        self._known: dict[Hashable, Any] = {}
        self.latents: dict[int, Any] = {}  # of the layers whose latents later ones read

    def once(self, key: Hashable, work_out: Callable[[], Any]) -> Any:
        """Return what all layers that ask for ``key`` have in common. It must need no gradient."""
        if key not in self._known:
            self._known[key] = work_out()
        return self._known[key]

    def open(
        self, number: int | str, layer: Any, dtype: torch.dtype, device: torch.device
    ) -> tuple[Batch, Buffers]:
        """Return the batch as layer ``number`` sees it, and its buffers, with room for it."""
        self._served.append(str(number))
        ring = self._cache.rings.get(self._rings.get(number))
        view = device, ring and ring.window
        if view not in self._views:
            self._views[view] = self._batch.to(device) if ring is None else ring.wrap(self._batch.to(device))
        buffers = self._cache.buffers.get(number) or self._sparsified.new_buffers()
        buffers.reserve(layer, ring or self._cache.planner, dtype, device)
        return self._views[view], buffers

    def run(self, forward: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call the stock decoder. A cache is right only if each layer then writes to it, and once."""
        self.keywords, self._served = tuple(arguments), []
        self._cache.in_pass, self._cache.touched = True, True
        running = None if torch.compiler.is_compiling() else RUNNING.set(self)
        try:
            output = forward(**arguments, **{STEP_KEYWORD: self})
        finally:
            if running is not None:
                RUNNING.reset(running)
            self._cache.in_pass = False
        if self._cache.buffers and sorted(self._served) != sorted(map(str, self._sparsified.stores)):
            raise ValueError(
                f"each of the layers {sorted(self.layers)} must attend once through sparse_attn to fill a "
                f"cache, got calls from {self._served}; this model is served only with use_cache=False"
            )
        return output


def is_selected(config: Any) -> bool:
    return config._attn_implementation == IMPLEMENTATION


def no_step() -> ValueError:
    return ValueError(
        f'"{IMPLEMENTATION}" attention runs only inside a model that sparse_attn.sparsify has prepared, and '
        "that hands its keywords down to its layers. Call sparsify(model), or for stock attention "
        'model.set_attn_implementation("sdpa"); a layer on its own is a SparseMLA or a SparseGQA'
    )
