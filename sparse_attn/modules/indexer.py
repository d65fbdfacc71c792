"""DeepSeek's lightning indexer: a few narrow FP8 heads that choose the tokens worth attending to."""

import functools

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.layout import FP8
from sparse_attn.modules.plan import Chunk, check_states, plan_call


class Indexer(nn.Module):
    """Picks the ``config.index_topk`` best tokens for each query. Parameter names are the checkpoint's."""

    def __init__(self, config: SparseMLAConfig, *, backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.wq_b = nn.Linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim, bias=False)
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
        latent after the norm. The other arguments are those of ``SparseMLA``.
        """
        cache = LatentCache() if cache is None else cache
        history, chunks = plan_call(self.config, x, cache, mask, position_ids)
        check_states("q_latent", q_latent, self.config.q_lora_rank)
        if q_latent.shape[:2] != x.shape[:2]:
            raise ValueError(f"q_latent must begin {list(x.shape[:2])} like x, got {list(q_latent.shape)}")
        picks = x.new_empty(*x.shape[:2], self.config.index_topk, dtype=torch.int32)
        for chunk in chunks:
            tokens = chunk.tokens(x)
            keys = self.store_keys(tokens, chunk, cache)
            best = self.select(tokens, chunk.tokens(q_latent), keys, chunk, slots=False)
            picks[:, chunk.span] = best.unflatten(0, (len(x), -1))
        cache.commit(history)
        return picks

    @torch.no_grad()
    def store_keys(self, tokens: Tensor, chunk: Chunk, cache: LatentCache) -> tuple[Tensor, Tensor]:
        """Cache the keys of ``tokens`` [T, hidden]; return the pages of all keys, and of their scales."""
        keys, scale = self._quantize(self.k_norm(self.wk(tokens))[:, None], chunk)
        pages = chunk.store(cache, "index keys", keys[:, 0].view(torch.uint8))  # FP8 has no index_copy
        return pages.view(FP8), chunk.store(cache, "index scales", scale[:, 0])

    @torch.no_grad()
    def select(
        self, tokens: Tensor, q_latent: Tensor, keys: tuple[Tensor, Tensor], chunk: Chunk, *, slots: bool
    ) -> Tensor:
        """Return int32 [T, index_topk]: the best of ``keys`` in each token's window, as slots or columns."""
        config = self.config
        q, q_scale = self._quantize(self.wq_b(q_latent).unflatten(1, (config.index_n_heads, -1)), chunk)
        # The model's constant factor (heads * width) ** -0.5 changes no ranking, so it is left out.
        weights = self.weights_proj(tokens.to(self.weights_proj.weight.dtype)) * q_scale
        return ops.select_tokens(
            q,
            *keys,
            weights.float(),
            config.index_topk,
            starts=chunk.starts,
            ends=chunk.ends,
            page_table=chunk.page_table,
            slots=slots,
            backend=self.backend,
        )

    def _quantize(self, heads: Tensor, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Apply RoPE, in place, and Hadamard to ``heads`` [T, H, D]; return FP8 values and scales [T, H]."""
        width = self.config.index_head_dim
        rope = heads[..., : self.config.qk_rope_head_dim]
        rope.copy_(chunk.rotation.apply(rope, interleaved=self.config.indexer_rope_interleave))
        mixed = heads @ _hadamard(width, heads.dtype, heads.device)
        values, scale = ops.act_quant(mixed, block_size=width, scale_fmt="ue8m0", backend=self.backend)
        return values, scale[..., 0]


@functools.cache
def _hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An orthogonal matrix that spreads an outlier over all channels, so that FP8 loses less."""
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (matrix * width**-0.5).to(device, dtype)
