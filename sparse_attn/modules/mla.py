"""Multi-head latent attention over the tokens that an indexer, a gate, or one after the other picks."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.config import SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.gates.spec import GateInputs
from sparse_attn.modules.absorb import effective_weight, project_heads
from sparse_attn.modules.gating import make_gating
from sparse_attn.modules.indexer import Indexer
from sparse_attn.modules.plan import Chunk, Plan, empty_output, own_cache, plan_call
from sparse_attn.modules.rope import Rotation

Picks = Sequence[Tensor | None]  # for each chunk its slots [T, k], or None where it fits the budget


class SparseMLA(nn.Module):
    """Causal sparse attention. Parameter names are the checkpoint's; ``backend`` is handed to the ops.

    Layer ``layer_idx`` of ``gate`` keeps ``selection``, by default the gate's budget: the indexer's
    candidates, or without an indexer the tokens to attend to. With neither, attention is dense.
    """

    def __init__(
        self,
        config: SparseMLAConfig,
        *,
        gate: Gate | None = None,
        layer_idx: int = 0,
        selection: Selection | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if config.q_lora_rank is None:
            self.q_proj = nn.Linear(hidden, heads * (nope + rope), bias=False)
        else:
            self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = nn.RMSNorm(config.q_lora_rank, eps=1e-6)
            self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (nope + rope), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, config.kv_lora_rank + rope, bias=bias)
        self.kv_a_layernorm = nn.RMSNorm(config.kv_lora_rank, eps=1e-6)
        self.kv_b_proj = nn.Linear(config.kv_lora_rank, heads * (nope + value), bias=False)
        self.o_proj = nn.Linear(heads * value, hidden, bias=bias)
        self.indexer = None if config.index_topk is None else Indexer(config, backend=backend)
        self.gating = make_gating(config, gate, layer_idx, selection, backend)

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
        cache = own_cache(cache, LatentCache)
        plan = plan_call(self.config, x, cache, mask, position_ids)
        y, _ = self._run(x, plan, cache)
        cache.commit(plan.history)
        return y

    def extra_repr(self) -> str:
        return f"index_topk={self.config.index_topk}, backend={self.backend!r}"

    def _gate_inputs(self, tokens: Tensor, rotation: Rotation, rows: Tensor | slice) -> GateInputs:
        """Return what a gate sees: the keys of all ``tokens`` [T, hidden], and the queries of ``rows``."""
        q_latent, q_rotation = self._q_latent(tokens[rows]), rotation.part(lambda table: table[rows])
        if self.indexer is not None:
            q, weights = self.indexer.queries(tokens[rows], q_latent, q_rotation)
            return GateInputs(q, self.indexer.keys(tokens, rotation), weights)
        q = self._queries(q_latent, q_rotation, self._up_projections(tokens)[0])
        return GateInputs(q, self._keys(tokens, rotation)[:, None])

    def _run(
        self, x: Tensor, plan: Plan, cache: LatentCache, borrowed: Picks | None = None, lend: bool = False
    ) -> tuple[Tensor, Picks | None]:
        """Attend chunk by chunk, with another layer's picks if ``borrowed``; return ours too if ``lend``."""
        ops.resolve_backend(x.device, self.backend)
        cache.check_fits(self.config)
        up_projections = self._up_projections(x)
        y, lent = empty_output(x), []
        for number, chunk in enumerate(plan.chunks(self._picks_per_token(plan))):
            tokens = chunk.tokens(x)
            q_latent = self._q_latent(tokens)
            picks = self._index(tokens, q_latent, chunk, cache) if borrowed is None else borrowed[number]
            if lend:
                lent.append(picks)
            part = self._attend(tokens, q_latent, picks, chunk, cache, *up_projections)
            y[:, chunk.span] = part.unflatten(0, (len(x), -1))
        if cache.kv_cache == "fp8" and y.requires_grad:
            y.register_hook(_refuse_fp8_backward)
        return y, lent if lend else None

    def _picks_per_token(self, plan: Plan) -> int:
        if self.config.index_topk is None and self.gating is not None:
            return self.gating.blocks_per_token(plan) * self.gating.block_size
        return min(self.config.index_topk or plan.history.length, plan.history.length)

    def _up_projections(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each head's maps from query to latent [H, nope, rank] and latent to value [H, rank, v]."""
        config = self.config
        weight = effective_weight(self.kv_b_proj, x, config.kv_lora_rank)
        heads = weight.unflatten(0, (config.num_attention_heads, -1))
        return heads[:, : config.qk_nope_head_dim], heads[:, config.qk_nope_head_dim :].mT

    def _q_latent(self, tokens: Tensor) -> Tensor:
        return tokens if self.config.q_lora_rank is None else self.q_a_layernorm(self.q_a_proj(tokens))

    def _queries(self, q_latent: Tensor, rotation: Rotation, key_up: Tensor) -> Tensor:
        """Return the absorbed queries [T, H, rank + rope]."""
        config = self.config
        rank, nope = config.kv_lora_rank, config.qk_nope_head_dim
        project = self.q_proj if config.q_lora_rank is None else self.q_b_proj
        heads = project(q_latent).unflatten(1, (config.num_attention_heads, -1))
        q = heads.new_empty(*heads.shape[:2], rank + config.qk_rope_head_dim)
        project_heads(heads[..., :nope], key_up, q[..., :rank])
        q[..., rank:] = rotation.apply(heads[..., nope:], interleaved=config.rope_interleave)
        return q

    def _keys(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        """Return each token's normed latent and rotated key [T, rank + rope]."""
        rank = self.config.kv_lora_rank
        projected = self.kv_a_proj_with_mqa(tokens)
        keys = torch.empty_like(projected, dtype=_attention_dtype(projected))
        keys[:, :rank] = self.kv_a_layernorm(projected[:, :rank])
        keys[:, None, rank:] = rotation.apply(
            projected[:, None, rank:], interleaved=self.config.rope_interleave
        )
        return keys

    def _index(self, tokens: Tensor, q_latent: Tensor, chunk: Chunk, cache: LatentCache) -> Tensor | None:
        """Return the slots that the indexer picks, or None if there is no indexer or nothing to leave out."""
        indexer, gating = self.indexer, self.gating
        if indexer is None:
            return None
        keys = indexer.keys(tokens, chunk.rotation)
        pages = indexer.store_keys(keys, chunk, cache)
        if gating is not None:
            codes = gating.store_codes(keys, functools.partial(indexer.read_keys, pages), chunk, cache)
        if chunk.length <= indexer.budget:
            return None
        q, weights = indexer.queries(tokens, q_latent, chunk.rotation)
        if gating is None or gating.keeps_all(chunk):
            return indexer.select(q, weights, pages, chunk, slots=True)
        blocks = gating.select(q, codes, chunk, weights)[:, 0]
        return indexer.select(
            q, weights, pages, chunk, slots=True, blocks=blocks, block_size=gating.block_size
        )

    def _gate(self, q: Tensor, keys: Tensor, latents: Tensor, chunk: Chunk, cache: LatentCache) -> Tensor:
        """Return the slots to attend to where no indexer has picked: those that the gate keeps, or all."""
        gating = self.gating
        if gating is None or self.indexer is not None:
            return chunk.window_slots()
        codes = gating.store_codes(keys[:, None], functools.partial(self._read_keys, latents), chunk, cache)
        if gating.keeps_all(chunk):
            return chunk.window_slots()
        return chunk.block_slots(gating.select(q, codes, chunk)[:, 0], gating.block_size)

    def _read_keys(self, latents: Tensor, slots: Tensor) -> Tensor:
        rows = latents.flatten(0, 1)[slots]
        return (rows if rows.is_floating_point() else ops.unpack_kv(rows, backend=self.backend))[:, None]

    def _attend(
        self,
        tokens: Tensor,
        q_latent: Tensor,
        picks: Tensor | None,
        chunk: Chunk,
        cache: LatentCache,
        key_up: Tensor,
        value_up: Tensor,
    ) -> Tensor:
        config = self.config
        keys = self._keys(tokens, chunk.rotation)
        rows = ops.pack_kv(keys, backend=self.backend) if cache.kv_cache == "fp8" else keys
        latents = chunk.store(cache, "latents", rows)
        q = self._queries(q_latent, chunk.rotation, key_up)
        mixed, _ = ops.sparse_mla(
            q.to(_attention_dtype(q)),
            latents,
            self._gate(q, keys, latents, chunk, cache) if picks is None else picks,
            config.softmax_scale,
            value_dim=config.kv_lora_rank,
            backend=self.backend,
        )
        values = q.new_empty(*q.shape[:2], config.v_head_dim)
        project_heads(mixed, value_up, values)
        return self.o_proj(values.flatten(1))


def _attention_dtype(like: Tensor) -> torch.dtype:
    return torch.bfloat16 if like.is_cuda else like.dtype


def _refuse_fp8_backward(_: Tensor) -> NoReturn:
    raise NotImplementedError('no gradient passes through kv_cache="fp8"; train with kv_cache="auto"')
