"""DeepSeek's lightning indexer: a few narrow FP8 heads that choose the tokens worth attending to."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn.batch import Batch, join
from sparse_attn.cache import Buffers, LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.introspection import plain
from sparse_attn.modules.layer import Layer
from sparse_attn.ops import cache as cache_ops
from sparse_attn.ops.checks import check_states
from sparse_attn.ops.hadamard import quantize_heads, read_heads
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors.indexer import Index, IndexerSelector


class LayerInputs(NamedTuple):
    """What an indexer reads of its layer's call."""

    x: Tensor
    q_latent: Tensor
    rotation: Rotation
    batch: Batch
    buffers: Buffers
    pooling: Any = None  # for an indexer whose keys stand for several tokens


class Indexer(Layer):
    """Selects the ``config.index_topk`` best tokens for each query. Parameter names are the checkpoint's.

    Args:
        config: That of its layer.
        backend: Handed to the ops.
    """

    cache_type = LatentCache
    fusable = True  # whether a kernel may stand in for its norm and RoPE
    config: SparseMLAConfig
    selector: IndexerSelector

    def __init__(self, config: SparseMLAConfig, *, backend: str = "auto") -> None:
        super().__init__()
        if config.index_topk is None:
            raise ValueError("an indexer's config must have an index_topk, got None")
        self.config, self.backend = config, backend
        self.budget, self.q_lora_rank = config.index_topk, config.q_lora_rank or config.hidden_size
        self.wq_b = nn.Linear(self.q_lora_rank, config.index_n_heads * config.index_head_dim, bias=False)
        self.wk = nn.Linear(config.hidden_size, config.index_head_dim, bias=False)
        self.k_norm = nn.LayerNorm(config.index_head_dim, eps=1e-6)
        self.weights_proj = nn.Linear(config.hidden_size, config.index_n_heads, bias=False)
        self.selector = IndexerSelector(self.budget, config.index_head_dim, backend)

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        q_latent: Tensor,
        *,
        cache: LatentCache | None = None,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Select for each token of ``x``.

        Args:
            x: [batch, seq, hidden], the attention's input.
            q_latent: [batch, seq, q_lora_rank], its normed query latent, or ``x`` if it has none.
            cache: One of its own, as for ``SparseMLA``.
            mask: As for ``SparseMLA``.
            position_ids: As for ``SparseMLA``.

        Returns:
            int32 [batch, seq, index_topk]: tokens, numbered among the real ones of their row or sequence,
            and then -1.
        """
        check_states("x", x, self.config.hidden_size)
        check_states("q_latent", q_latent, self.q_lora_rank)
        if q_latent.shape[:2] != x.shape[:2]:
            raise ValueError(f"q_latent must begin {list(x.shape[:2])} like x, got {list(q_latent.shape)}")
        return self._call([x, q_latent], cache, mask, position_ids)

    def run(self, x: Tensor, q_latent: Tensor, batch: Batch, buffers: Buffers) -> Tensor:
        rotation = Rotation.at(batch.positions, self.config)
        index = self.prepare(LayerInputs(x, q_latent, rotation, batch, buffers))
        columns = (self.selector.best(index, batch, group, buffers, slots=False) for group in batch.groups)
        return join(columns, batch.ends.new_empty(0, self.budget))

    def keys(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Return the keys [T, 1, D] of the tokens ``x``, after RoPE and before Hadamard."""
        return self._finish_keys(self.wk(x), rotation)

    def queries(self, x: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Return the queries [T, H, D], after RoPE and before Hadamard, and their unscaled weights [T, H]."""
        q, weights = self._project_queries(x, q_latent, rotation)
        return self._rotate(q, rotation), weights

    @torch.no_grad()
    def prepare(self, inputs: LayerInputs, queries: bool = True, for_gate: bool = False) -> Index:
        """Cache the tokens' keys, and make their queries: of no heads, unless ``queries`` are needed."""
        x, q_latent, rotation, batch, buffers, _ = inputs
        config, norm, projected = self.config, self.k_norm, self.wk(x)
        keys, pages = projected.flatten(0, -2), (buffers["index_keys"], buffers["index_scale"])
        if queries:
            q, weights = self._project_queries(x, q_latent, rotation)
        else:
            q, weights = keys[:, None][:, :0], keys[:, :0].float()
        served = self.fusable and config.index_head_dim in plain.INDEX_WIDTHS and pages[1][:1].is_contiguous()
        if served and plain.fuses(config, norm, self.backend, pages[0][:1], keys, q):
            normed = keys, norm.weight, norm.bias, plain.epsilon(norm)
            rope = *rotation.tables(), config.indexer_rope_interleave
            results = cache_ops.store_index_keys(*normed, q, weights, *rope, for_gate, batch.slots, *pages)
            return Index._make((*results, weights, functools.partial(read_heads, *pages), None))
        keys, q = self._finish_keys(projected, rotation), self._rotate(q, rotation)
        return self._index(keys, batch.slots, q, weights, buffers)

    def _index(self, keys: Tensor, slots: Tensor, q: Tensor, weights: Tensor, buffers: Buffers) -> Index:
        """Quantise ``keys`` and ``q``, and cache the keys at ``slots``."""
        (values, scale), (quantized_q, q_scale) = (quantize_heads(part, self.backend) for part in (keys, q))
        buffers.write("index_keys", slots, values[:, 0], self.backend)
        buffers.write("index_scale", slots, scale[:, 0], self.backend)
        read_keys = functools.partial(read_heads, buffers["index_keys"], buffers["index_scale"])
        # The model's constant factor (heads * width) ** -0.5 changes no ranking, so it is left out.
        return Index(keys, q, quantized_q, (weights * q_scale).float(), weights, read_keys)

    def _finish_keys(self, projected: Tensor, rotation: Rotation) -> Tensor:
        return self._rotate(self.k_norm(projected).flatten(0, -2)[:, None], rotation)

    def _project_queries(self, x: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        q = self.wq_b(q_latent).flatten(0, -2).unflatten(1, (self.config.index_n_heads, -1))
        stored = self.weights_proj.weight.dtype  # some models keep it in float32
        return q, self.weights_proj(x.to(stored) if stored.itemsize > 1 else x).flatten(0, -2)

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        width = self.config.qk_rope_head_dim
        rotated = rotation.apply(heads[..., :width], interleaved=self.config.indexer_rope_interleave)
        return torch.cat([rotated.to(heads.dtype), heads[..., width:]], -1)
