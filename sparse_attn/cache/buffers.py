"""One layer's cached tensors, in pages. Buffers only store: a planner knows which slots mean something."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE
from sparse_attn.ops import host
from sparse_attn.ops.cache import store_rows
from sparse_attn.reference.cache import indexable

FORMATS = ("auto", "fp8")
OFFLOADED = "latents"  # the buffer that ``offload`` keeps in host memory


@dataclass(frozen=True)
class BufferSpec:
    """A tensor [pages, page_rows, *row] that a layer needs.

    Args:
        row: The shape of what is stored for a token.
        dtype: Its dtype.
        page_rows: The rows in a page: one for each token, or fewer for summaries of blocks.
        heads_first: Whether to keep each head's rows of a page together. Narrow rows then read faster.
    """

    row: tuple[int, ...]
    dtype: torch.dtype
    page_rows: int = PAGE_SIZE
    heads_first: bool = False


class Buffers:
    """The tensors that ``layer.cache_spec`` names. They belong to the first layer that runs on them.

    Args:
        tensors: By name, an engine's own tensors, which are used in place. Pages, rows and heads may have any
            strides. Without them, call ``reserve``.
        kv_cache: The format that was given to ``cache_spec``.
        offload: Whether ``reserve`` puts MLA's latents in pinned host memory.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor] | None = None, *, kv_cache: str = "auto", offload: bool = False
    ) -> None:
        if kv_cache not in FORMATS:
            raise ValueError(f'kv_cache must be "auto" or "fp8", got {kv_cache!r}')
        if not isinstance(offload, bool):
            raise ValueError(f"offload must be True or False, got {offload!r}")
        self.kv_cache, self.offload = kv_cache, offload
        self.no_gradient = 'kv_cache="fp8"' if kv_cache == "fp8" else "offload=True" if offload else None
        self._tensors = dict(tensors or {})
        self._spec: Mapping[str, BufferSpec] = {}
        self._content: tuple[str, torch.dtype, torch.device] | None = None  # see ``claim``
        self._owner: object = None
        self.moves = 0  # how often the tensors have been replaced, which a CUDA graph would not follow

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __getstate__(self) -> dict[str, Any]:
        """A copy may go to a copy of the layer."""
        return vars(self) | {"_owner": None}

    @property
    def pages(self) -> int:
        """The number of pages in each tensor."""
        return next((tensor.shape[0] for tensor in self._tensors.values()), 0)

    @property
    def nbytes(self) -> int:
        """The bytes of all pages."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def get(self, name: str) -> Tensor | None:
        return self._tensors.get(name)

    def reserve(self, layer: Any, planner: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Make room for what a planner has planned. Buffers without tokens take whatever the layer needs.

        Args:
            layer: The layer that is about to run.
            planner: A ``GrowingPlanner``, a ``StaticPlanner`` or a ``SequencePool``.
            dtype: That of the layer's projections.
            device: Where it runs.
        """
        pages = layer.pages_needed(planner)
        if not self._tensors or (not self._is_claimed_by(layer, dtype, device) and planner.is_empty):
            self.release()
            spec = layer.cache_spec(self.kv_cache, dtype=dtype, device=device)
            self._tensors = {name: self._zeros(name, one, pages, device) for name, one in spec.items()}
            self._spec, self._content, self._owner = spec, (layer.stamp, dtype, device), layer.identity
            self.moves += 1
        self.claim(layer, dtype, device)
        if pages != self.pages:
            kept = slice(0, min(pages, self.pages))
            self.rebuild(pages, kept, kept)

    def claim(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Refuse buffers that another layer, or this one with another selector, has filled."""
        if self._is_claimed_by(layer, dtype, device):
            return
        spec = layer.cache_spec(self.kv_cache, dtype=dtype, device=device)
        for name, one in spec.items():
            held, wanted = self.get(name), ([one.page_rows, *one.row], one.dtype, device)
            found = "none" if held is None else (list(held.shape[1:]), held.dtype, held.device)
            if found != wanted:
                raise ValueError(
                    f"the cache must hold {name} in pages of {wanted} for this layer, got {found}; "
                    "start a new cache"
                )
        if self._content is not None and self._content[0] != layer.stamp:
            raise ValueError(
                f"the cache must be filled by {layer.stamp}, as this layer is now, got one filled by "
                f"{self._content[0]}; start a new cache after changing the gate, the indexer or reuse"
            )
        if self._owner not in (None, layer.identity):
            raise ValueError("the cache belongs to another layer; start a new cache for each layer")
        self._spec, self._content, self._owner = spec, (layer.stamp, dtype, device), layer.identity

    def write(self, name: str, slots: Tensor, rows: Tensor, backend: str) -> None:
        """Store rows in one of the tensors.

        Args:
            name: Which one.
            slots: int64 [T], where they go. -1 is skipped.
            rows: [T, ...].
            backend: Handed to the ops.
        """
        pages = store_rows(rows.detach() if self.no_gradient else rows, slots, self[name], backend)
        if pages.requires_grad:
            self._tensors[name] = pages

    def fetch(self, name: str, slots: Tensor, page_table: Tensor) -> tuple[Tensor, Tensor]:
        """Return pages in the device's memory that hold the rows at ``slots``, and their slots there."""
        return host.fetch(self[name], slots, page_table) if self._on_host(name) else (self[name], slots)

    def guard(self, y: Tensor) -> Tensor:
        """Return a layer's output ``y``, which refuses a backward pass that these buffers would falsify."""
        if y.requires_grad and (reason := self.no_gradient):

            def refuse(_: Tensor) -> NoReturn:
                raise NotImplementedError(f"no gradient passes through {reason}; train without it")

            y.register_hook(refuse)
        return y

    def rebuild(self, pages: int, sources: Tensor | slice, targets: Tensor | slice) -> None:
        """Replace each tensor by one of ``pages`` pages, whose ``targets`` are the old one's ``sources``."""
        self.moves += 1
        for name, old in self._tensors.items():
            new = self._tensors[name] = self._zeros(name, self._spec[name], pages, old.device)
            _copy_pages(old, sources, new, targets)

    def copy_pages(self, sources: Tensor | slice, targets: Tensor | slice) -> None:
        for tensor in self._tensors.values():
            _copy_pages(tensor, sources, tensor, targets)

    def invalidate(self, everything: bool = False) -> None:
        """Tell autograd that tokens will be replaced, so that a backward pass that needs them raises."""
        torch.autograd.graph.increment_version(list(self._tensors.values()))
        if everything:
            self._tensors |= {name: t.detach() for name, t in self._tensors.items() if t.requires_grad}

    def release(self) -> None:
        self._tensors, self._content, self._owner = {}, None, None

    def _is_claimed_by(self, layer: Any, dtype: torch.dtype, device: torch.device) -> bool:
        return self._owner == layer.identity and self._content == (layer.stamp, dtype, device)

    def _on_host(self, name: str) -> bool:
        return self.offload and name == OFFLOADED

    def _zeros(self, name: str, spec: BufferSpec, pages: int, device: torch.device) -> Tensor:
        shape = pages, spec.page_rows, *spec.row
        with torch.inference_mode(False):  # so that they can be written in any mode
            if self._on_host(name) and pages and device.type == "cuda":
                return host.zeros(shape, spec.dtype, device)
            order = (0, 2, 1, 3) if spec.heads_first else range(len(shape))
            return torch.empty_permuted(shape, tuple(order), dtype=spec.dtype, device=device).zero_()


def _copy_pages(source: Tensor, sources: Tensor | slice, target: Tensor, targets: Tensor | slice) -> None:
    sources, targets = (at.to(source.device) if isinstance(at, Tensor) else at for at in (sources, targets))
    indexable(target)[targets] = indexable(source)[sources]
