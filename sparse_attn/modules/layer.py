"""What the layers have in common: a selector, and a ``forward`` that plans a call for ``run``."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.batch import Batch, Group
from sparse_attn.cache import Buffers, BufferSpec, LayerCache
from sparse_attn.config import LayerConfig, SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection, resolve
from sparse_attn.ops.checks import INTEGERS, check_states, per_token
from sparse_attn.ops.modes import compute_dtype, needs_gradient
from sparse_attn.selectors import Dense, GatedIndexerSelector, GateSelector, IndexerSelector, Selector

CHUNK_TOKENS = 4096
CHUNK_INDICES = 1 << 24  # long lists shorten the chunks, so that their entries stay this few
CANDIDATES_PER_TOKEN = 4  # of an indexer's budget: the fewest that a gate passes on, unless told otherwise


class Attention:
    """What ``Buffers`` ask of whatever fills them."""

    selector: Selector
    backend: str
    kernel_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.bfloat16,)

    @property
    def identity(self) -> object:
        """What tells this layer from others of its kind."""
        return id(self)

    @property
    def stamp(self) -> str:
        """What decides the contents of its buffers, beside its weights."""
        return self.selector.stamp

    def pages_needed(self, planner: Any) -> int:
        return planner.pages

    def cache_spec(
        self, kv_cache: str = "auto", *, dtype: torch.dtype | None = None, device: Any = None
    ) -> dict[str, BufferSpec]:
        """Describe the buffers that it needs, its selector's included.

        Args:
            kv_cache: ``"auto"`` or ``"fp8"``.
            dtype: That of the projections, by default that of its weights, or without any PyTorch's default.
            device: Where it will run, with a like default.

        Returns:
            Each buffer's spec, by its name.
        """
        weights = self.parameters() if isinstance(self, nn.Module) else ()
        like = next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))
        dtype = self._attention_dtype(dtype or like.dtype, torch.device(device or like.device))
        return self._keys_spec(kv_cache, dtype) | self.selector.cache_spec(dtype)

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return {}

    def _attention_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype if device.type != "cuda" or dtype in self.kernel_dtypes else torch.bfloat16


class Layer(Attention, nn.Module):
    """A layer that can be called on its own, with a cache of ``cache_type``."""

    cache_type: ClassVar[type]
    config: Any
    run: Callable[..., Tensor]

    def extra_repr(self) -> str:
        return f"selector={self.selector}, backend={self.backend!r}"

    def _call(
        self, inputs: list[Tensor], cache: LayerCache | None, mask: Tensor | None, position_ids: Tensor | None
    ) -> Tensor:
        """Plan the call, hand ``run`` the tokens of ``inputs`` [rows, seq, n], and commit them."""
        if cache is None:
            cache = self.cache_type()
        elif not isinstance(cache, self.cache_type):
            raise ValueError(f"cache must be a {self.cache_type.__name__}, got {type(cache).__name__}")
        x, buffers = inputs[0], cache.buffers
        check_states("x", x, self.config.hidden_size)
        ops.resolve_backend(x.device, self.backend)
        shape, real, opens = x.shape[:2], None, None
        if mask is not None:
            real = per_token("mask", mask, shape, x.device, (torch.bool, *INTEGERS)).bool()
        if position_ids is not None:
            position_ids = per_token("position_ids", position_ids, shape, x.device)
            opens = position_ids == 0
        plan = cache.planner.plan(shape, x.device, real=real, opens=opens, backend=self.backend)
        batch = plan.batch if position_ids is None else plan.batch.at(position_ids.flatten())
        buffers.reserve(self, cache.planner, compute_dtype(x), x.device)
        if plan.copies is not None:
            buffers.copy_pages(*plan.copies)
        y = self._run_in_chunks([part.flatten(0, 1)[plan.inputs] for part in inputs], batch, buffers)
        cache.planner.commit(buffers)
        y = y if plan.overflow is None or not y.is_floating_point() else y + plan.overflow[0]
        return y[plan.outputs].unflatten(0, shape)

    def _run_in_chunks(self, inputs: list[Tensor], batch: Batch, buffers: Buffers) -> Tensor:
        """Bound the working memory of a long call, unless autograd would keep all of it anyway."""
        if len(batch) <= CHUNK_TOKENS or needs_gradient(inputs[0], *self.parameters()):
            return self.run(*inputs, batch, buffers)
        y = None
        for chunk in (chunk for group in batch.groups for chunk in self._call_chunks(group)):
            part = self.run(*(tokens[chunk.tokens] for tokens in inputs), batch.part(chunk), buffers)
            y = part.new_empty(len(batch), part.shape[1]) if y is None else y
            y[chunk.tokens] = part
        return y  # type: ignore[return-value]

    def _call_chunks(self, group: Group) -> Iterable[Group]:
        return group.chunks(CHUNK_TOKENS)


class AttentionLayer(Layer):
    """A layer whose ``run`` maps hidden states to the same."""

    def forward(
        self,
        x: Tensor,
        *,
        cache: LayerCache | None = None,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Attend each token of ``x`` to its selection of itself and the tokens before it.

        Args:
            x: [batch, seq, hidden]. With the cache of a ``SequencePool``, the open step's tokens in one row.
            cache: ``x`` continues its tokens and joins them. A call that raises adds none.
            mask: [batch, seq], false or 0 at the padding in ``x``.
            position_ids: [batch, seq], for RoPE; by default each token's number in its document. A real token
                at 0 opens a new document.

        Returns:
            [batch, seq, hidden].
        """
        return self._call([x], cache, mask, position_ids)


def make_selector(
    config: LayerConfig, gate: Gate | None, layer_idx: int, selection: Selection | str | None, backend: str
) -> Selector:
    """Check a layer's arguments, and return the selector that they describe."""
    if gate is None and selection is not None:
        raise ValueError(f"selection needs a gate to select with, got {selection!r} and no gate")
    gating, at_least = None, CANDIDATES_PER_TOKEN * (getattr(config, "index_topk", None) or 0)
    if gate is not None:
        if not isinstance(gate, Gate):
            raise ValueError(f"gate must be a Gate, got {type(gate).__name__}; read one with gates.load_gate")
        if (layer := gate.layer_for(config, layer_idx)) is not None:
            gating = GateSelector(layer, resolve(gate, selection, at_least=at_least), backend)
    if not isinstance(config, SparseMLAConfig) or config.index_topk is None:
        return gating or Dense()
    indexer = IndexerSelector(config.index_topk, config.index_head_dim, backend)
    return indexer if gating is None else GatedIndexerSelector(indexer, gating)
