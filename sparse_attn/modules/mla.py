"""Multi-head latent attention over the tokens that an indexer picks: DeepSeek-V3.2's attention layer."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.modules.absorb import effective_weight, project_heads
from sparse_attn.modules.indexer import Indexer
from sparse_attn.modules.plan import Chunk, plan_call

Picks = Sequence[Tensor | None]  # for each chunk its slots [T, k], or None where it fits the budget


class SparseMLA(nn.Module):
    """Causal sparse attention. Parameter names are the checkpoint's; ``backend`` is handed to the ops."""

    def __init__(self, config: SparseMLAConfig, *, backend: str = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=bias)
        self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, eps=1e-6)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (nope + rope), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, config.kv_lora_rank + rope, bias=bias)
        self.kv_a_layernorm = nn.RMSNorm(config.kv_lora_rank, eps=1e-6)
        self.kv_b_proj = nn.Linear(config.kv_lora_rank, heads * (nope + value), bias=False)
        self.o_proj = nn.Linear(heads * value, hidden, bias=bias)
        self.indexer = Indexer(config, backend=backend)

    def forward(
        self,
        x: Tensor,
        *,
        cache: LatentCache | None = None,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output [batch, seq, hidden] for ``x`` of that shape.

        With a ``cache``, ``x`` continues the cached tokens and joins them; a call that raises adds none.
        ``mask`` [batch, seq] is false or 0 at the padding in ``x``. ``position_ids`` [batch, seq] are RoPE
        positions, by default each token's number in its document; a real token at 0 opens a new document.
        """
        cache = LatentCache() if cache is None else cache
        history, chunks = plan_call(self.config, x, cache, mask, position_ids)
        y, _ = self._run(x, chunks, cache)
        cache.commit(history)
        return y

    def extra_repr(self) -> str:
        return f"budget={self.config.index_topk}, backend={self.backend!r}"

    def _run(
        self,
        x: Tensor,
        chunks: Sequence[Chunk],
        cache: LatentCache,
        borrowed: Picks | None = None,
        lend: bool = False,
    ) -> tuple[Tensor, Picks | None]:
        """Attend chunk by chunk, with another layer's picks if ``borrowed``; return ours too if ``lend``."""
        ops.resolve_backend(x.device, self.backend)
        cache.check_fits(self.config)
        key_up, value_up = self._up_projections(x)
        y, lent = x.new_empty(x.shape, dtype=_output_dtype(x)), []
        for number, chunk in enumerate(chunks):
            tokens = chunk.tokens(x)
            q_latent = self.q_a_layernorm(self.q_a_proj(tokens))
            picks = self._pick(tokens, q_latent, chunk, cache) if borrowed is None else borrowed[number]
            if lend:
                lent.append(picks)
            latents = self._store_latents(tokens, chunk, cache)
            part = self._attend(q_latent, latents, picks, chunk, key_up, value_up)
            y[:, chunk.span] = part.unflatten(0, (len(x), -1))
        if cache.kv_cache == "fp8" and y.requires_grad:
            y.register_hook(_refuse_fp8_backward)
        return y, lent if lend else None

    def _up_projections(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's maps from query to latent [H, nope, rank] and latent to value [H, rank, v]."""
        config = self.config
        weight = effective_weight(self.kv_b_proj, x, config.kv_lora_rank)
        heads = weight.unflatten(0, (config.num_attention_heads, -1))
        return heads[:, : config.qk_nope_head_dim], heads[:, config.qk_nope_head_dim :].mT

    def _pick(self, tokens: Tensor, q_latent: Tensor, chunk: Chunk, cache: LatentCache) -> Tensor | None:
        keys = self.indexer.store_keys(tokens, chunk, cache)
        if chunk.length <= self.config.index_topk:
            return None
        return self.indexer.select(tokens, q_latent, keys, chunk, slots=True)

    def _store_latents(self, tokens: Tensor, chunk: Chunk, cache: LatentCache) -> Tensor:
        """Cache each token's normed latent and rotated key; return the pages of all tokens."""
        rank = self.config.kv_lora_rank
        projected = self.kv_a_proj_with_mqa(tokens)
        rows = torch.empty_like(projected, dtype=_attention_dtype(projected))
        rows[:, :rank] = self.kv_a_layernorm(projected[:, :rank])
        rows[:, None, rank:] = chunk.rotation.apply(projected[:, None, rank:], interleaved=True)
        if cache.kv_cache == "fp8":
            rows = ops.pack_kv(rows, backend=self.backend)
        return chunk.store(cache, "latents", rows)

    def _attend(
        self,
        q_latent: Tensor,
        latents: Tensor,
        picks: Tensor | None,
        chunk: Chunk,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        config = self.config
        rank, nope = config.kv_lora_rank, config.qk_nope_head_dim
        heads = self.q_b_proj(q_latent).unflatten(1, (config.num_attention_heads, -1))
        q = heads.new_empty(*heads.shape[:2], rank + config.qk_rope_head_dim)
        project_heads(heads[..., :nope], key_up, q[..., :rank])
        q[..., rank:] = chunk.rotation.apply(heads[..., nope:], interleaved=True)
        mixed, _ = ops.sparse_mla(
            q.to(_attention_dtype(q)),
            latents,
            chunk.window_slots() if picks is None else picks,
            config.softmax_scale,
            value_dim=rank,
            backend=self.backend,
        )
        values = heads.new_empty(*heads.shape[:2], config.v_head_dim)
        project_heads(mixed, value_up, values)
        return self.o_proj(values.flatten(1))


def _attention_dtype(like: Tensor) -> torch.dtype:
    return torch.bfloat16 if like.is_cuda else like.dtype


def _output_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _refuse_fp8_backward(_: Tensor) -> NoReturn:
    raise NotImplementedError('no gradient passes through kv_cache="fp8"; train with kv_cache="auto"')
