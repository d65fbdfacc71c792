"""DeepSeek's lightning indexer: a few narrow FP8 heads that choose the tokens worth attending to."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.modules import fused
from sparse_attn.modules.plan import Chunk, Plan, check_states, own_cache, plan_call
from sparse_attn.modules.rope import Rotation


class Prepared(NamedTuple):
    """What the indexer has made of a chunk's T tokens."""

    pages: Tensor  # of all FP8 keys so far
    page_scales: Tensor
    keys: Tensor  # [T, 1, D], after RoPE and before Hadamard: what a gate sees
    q: Tensor  # [T, H, D] likewise, if they were prepared for a gate
    quantized_q: Tensor
    scaled_weights: Tensor  # float32 [T, H], with the queries' scales
    weights: Tensor

    def read_keys(self, slots: Tensor) -> Tensor:
        """Return the ``keys`` that were cached at ``slots`` [n], up to FP8's rounding: float32 [n, 1, D]."""
        keys, scale = self.pages.flatten(0, 1), self.page_scales.flatten(0, 1)
        mixed = keys.view(torch.uint8)[slots].view(keys.dtype).float() * scale[slots, None]
        return (mixed @ _hadamard(mixed.shape[1], mixed.dtype, mixed.device)).float()[:, None]


class Indexer(nn.Module):
    """Picks the ``config.index_topk`` best tokens for each query. Parameter names are the checkpoint's."""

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

    def forward(
        self,
        x: Tensor,
        q_latent: Tensor,
        *,
        cache: LatentCache | None = None,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Return int32 [batch, seq, index_topk]: each query's picks, numbered among its row's real tokens.

        -1 pads. ``x`` is the attention's input, and ``q_latent`` [batch, seq, q_lora_rank] its query
        latent after the norm: ``x`` again if the config has no ``q_lora_rank``. The other arguments are
        those of ``SparseMLA``.
        """
        cache = own_cache(cache, LatentCache)
        plan = plan_call(self.config, self.backend, x, cache, mask, position_ids)
        check_states("q_latent", q_latent, self.q_lora_rank)
        if q_latent.shape[:2] != x.shape[:2]:
            raise ValueError(f"q_latent must begin {list(x.shape[:2])} like x, got {list(q_latent.shape)}")
        picks = self._run(x, q_latent, plan, cache)
        cache.commit(plan.history)
        return picks

    def _run(self, x: Tensor, q_latent: Tensor, plan: Plan, cache: LatentCache) -> Tensor:
        picks = x.new_empty(*x.shape[:2], self.budget, dtype=torch.int32)
        for chunk in plan.chunks(min(self.budget, plan.history.length)):
            index = self.prepare(chunk.tokens(x), chunk.tokens(q_latent), chunk, cache)
            picks[:, chunk.span] = self.select(index, chunk, slots=False).unflatten(0, (len(x), -1))
        return picks

    def keys(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        """Return the keys [T, 1, D] of ``tokens`` [T, hidden], after RoPE and before Hadamard."""
        return self._rotate(self.k_norm(self.wk(tokens))[:, None], rotation)

    def queries(self, tokens: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Return the queries [T, H, D], after RoPE and before Hadamard, and their unscaled weights [T, H]."""
        q, weights = self._project_queries(tokens, q_latent)
        return self._rotate(q, rotation), weights

    @torch.no_grad()
    def prepare(
        self, tokens: Tensor, q_latent: Tensor | None, chunk: Chunk, cache: LatentCache, gated: bool = False
    ) -> Prepared:
        """Cache the keys of ``tokens``, and make their queries: without a ``q_latent``, of no heads."""
        config, keys = self.config, self.wk(tokens)
        if q_latent is None:
            q, weights = keys[:, None][:, :0], keys[:, :0].to(self.weights_proj.weight.dtype)
        else:
            q, weights = self._project_queries(tokens, q_latent)
        served = config.index_head_dim in fused.INDEX_WIDTHS
        if served and fused.serves(config, self.k_norm, self.backend, keys, q):
            results = fused.store_index_keys(config, self.k_norm, keys, q, weights, gated, chunk, cache)
            return Prepared._make((*results, weights))
        keys, q = self._rotate(self.k_norm(keys)[:, None], chunk.rotation), self._rotate(q, chunk.rotation)
        (values, scale), (quantized_q, q_scale) = (quantize_heads(part, self.backend) for part in (keys, q))
        pages = chunk.store(cache, "index keys", values[:, 0])
        page_scales = chunk.store(cache, "index scales", scale[:, 0])
        # The model's constant factor (heads * width) ** -0.5 changes no ranking, so it is left out.
        return Prepared(pages, page_scales, keys, q, quantized_q, (weights * q_scale).float(), weights)

    def select(
        self,
        index: Prepared,
        chunk: Chunk,
        *,
        slots: bool,
        blocks: Tensor | None = None,
        block_size: int = 64,
    ) -> Tensor:
        """Return int32 [T, index_topk]: the best keys in each window, or in its ``blocks`` [T, n]."""
        return ops.select_tokens(
            index.quantized_q,
            index.pages,
            index.page_scales,
            index.scaled_weights,
            self.budget,
            starts=chunk.starts,
            ends=chunk.ends,
            page_table=chunk.page_table,
            slots=slots,
            blocks=blocks,
            block_size=block_size,
            backend=self.backend,
        )

    def _project_queries(self, tokens: Tensor, q_latent: Tensor) -> tuple[Tensor, Tensor]:
        q = self.wq_b(q_latent).unflatten(1, (self.config.index_n_heads, -1))
        return q, self.weights_proj(tokens.to(self.weights_proj.weight.dtype))

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        width = self.config.qk_rope_head_dim
        rotated = rotation.apply(heads[..., :width], interleaved=self.config.indexer_rope_interleave)
        if rotated.requires_grad:
            return torch.cat([rotated.to(heads.dtype), heads[..., width:]], -1)
        heads[..., :width] = rotated
        return heads


def quantize_heads(heads: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Apply Hadamard to ``heads`` [T, H, D]; return FP8 values and scales [T, H]."""
    width = heads.shape[2]
    mixed = heads @ _hadamard(width, heads.dtype, heads.device)
    values, scale = ops.act_quant(mixed, block_size=width, scale_fmt="ue8m0", backend=backend)
    return values, scale[..., 0]


@functools.cache
def _hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix, its own inverse, that spreads an outlier over all channels, so that FP8 loses less."""
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (matrix * width**-0.5).to(device, dtype)
