"""Multi-head latent attention over the tokens that an indexer, a gate, or one after the other picks."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import LatentCache
from sparse_attn.cache.history import History
from sparse_attn.cache.host import fetch
from sparse_attn.config import SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.gates.spec import GateInputs
from sparse_attn.modules import fused
from sparse_attn.modules.absorb import effective_weight, project_heads
from sparse_attn.modules.batching import call_layer
from sparse_attn.modules.dense import causal_attention
from sparse_attn.modules.gating import make_gating
from sparse_attn.modules.indexer import Indexer
from sparse_attn.modules.ledger import Ledger
from sparse_attn.modules.lesson import Attended, Lesson
from sparse_attn.modules.plan import Chunk, Plan, own_cache, tokens_of
from sparse_attn.modules.rope import Rotation

DENSE_FROM = 192  # tokens of a prompt from which expanding its latents is the faster way to attend to all

Picks = Sequence[Tensor | None]  # for each chunk its slots [T, k], or None where it fits the budget


class SparseMLA(nn.Module):
    """Causal sparse attention. Parameter names are the checkpoint's; ``backend`` is handed to the ops.

    Layer ``layer_idx`` of ``gate`` keeps ``selection``, by default the gate's budget: the indexer's
    candidates, or without an indexer the tokens to attend to. With neither, attention is dense.

    In training mode a backward pass through the output also trains the indexer, on its own loss.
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
        self._ledger: Ledger | None = None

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
        With the cache of a ``SequencePool``, ``x`` is the open step's tokens, in one row.
        """
        own = own_cache(cache, LatentCache)

        def run(x: Tensor, plan: Plan) -> Tensor:
            return self._run(x, plan, own, self._open_ledger())[0]

        return call_layer(self.config, self.backend, x, own, mask, position_ids, run)

    def extra_repr(self) -> str:
        return f"index_topk={self.config.index_topk}, backend={self.backend!r}"

    def _gate_inputs(self, tokens: Tensor, rotation: Rotation, rows: Tensor | slice) -> GateInputs:
        """Return what a gate sees: the keys of all ``tokens`` [T, hidden], and the queries of ``rows``."""
        q_latent, q_rotation = self._q_latent(tokens[rows]), rotation.part(lambda table: table[rows])
        if self.indexer is not None:
            with torch.no_grad():
                q, weights = self.indexer.queries(tokens[rows], q_latent, q_rotation)
                return GateInputs(q, self.indexer.keys(tokens, rotation), weights)
        q = self._absorbed(self._query_heads(q_latent), self._up_projections(tokens)[0], q_rotation)
        return GateInputs(q, self._keys(self.kv_a_proj_with_mqa(tokens), rotation)[:, None])

    def _open_ledger(self) -> Ledger | None:
        """Begin a forward pass. Return where its indexer's loss goes, if the indexer is to learn from it."""
        if not torch.is_grad_enabled():
            return None
        weights = self.indexer.parameters() if self.training and self.indexer is not None else ()
        learns = any(weight.requires_grad for weight in weights)
        if learns or self._ledger is not None:
            self._ledger = Ledger() if learns else None
        return self._ledger

    def _lesson(
        self, ledger: Ledger | None, plan: Plan, chunks: list[Chunk], cache: LatentCache
    ) -> Lesson | None:
        """The loss needs unquantised latents, and the index keys of all tokens, which a cache has in FP8."""
        if ledger is None or self.indexer is None or not chunks or not torch.is_grad_enabled():
            return None
        whole = isinstance(plan.history, History) and plan.history.length == plan.seq
        return Lesson(self.indexer, ledger, chunks) if whole and not cache.bars_gradients else None

    def _run(
        self,
        x: Tensor,
        plan: Plan,
        cache: LatentCache,
        ledger: Ledger | None,
        borrowed: Picks | None = None,
        lend: bool = False,
    ) -> tuple[Tensor, Picks | None]:
        """Attend chunk by chunk, with another layer's picks if ``borrowed``; return ours too if ``lend``."""
        ops.resolve_backend(x.device, self.backend)
        cache.check_fits(self.config)
        head = plan.dense_head(self._dense_up_to(plan), DENSE_FROM)
        chunks, up_projections = plan.chunks(self._picks_per_token(plan), head), self._up_projections(x)
        lent: list[Tensor | None] = []
        lesson = self._lesson(ledger, plan, chunks, cache)
        if lesson is not None and torch.compiler.is_compiling():  # a trace would fix the ledger's factor at 1
            return torch.compiler.disable(self._run)(x, plan, cache, ledger, borrowed, lend)

        def attend(number: int, chunk: Chunk, tokens: Tensor) -> tuple[Chunk, Tensor]:
            q_latent = self._q_latent(tokens)
            answer = None if lesson is None else lesson.ask(tokens, q_latent, chunk)
            picks = self._index(tokens, q_latent, chunk, cache) if borrowed is None else borrowed[number]
            if lend:
                lent.append(picks)
            heads = self._query_heads(q_latent)
            if chunk.span.stop <= head:
                values, latents = self._attend_densely(tokens, heads, chunk, cache)
                if lesson is not None:
                    q = self._absorbed(heads.detach(), up_projections[0].detach(), chunk.rotation)
                    attended = Attended(q.to(latents.dtype), latents)
            else:
                values, attended = self._attend(tokens, heads, picks, chunk, cache, *up_projections)
            if lesson is not None and answer is not None:
                values = lesson.mark(answer, attended, chunk, values)
            return chunk, self.o_proj(values.flatten(1))

        y = plan.join(x, (attend(number, *part) for number, part in enumerate(tokens_of(chunks, x))))
        return cache.guard(y), lent if lend else None

    @property
    def _rope(self) -> slice:
        """The channels of a query that RoPE turns, absorbed or not."""
        return slice(-self.config.qk_rope_head_dim, None)

    def _dense_up_to(self, plan: Plan) -> int:
        """Return the longest context of which nothing is left out."""
        if self.config.index_topk is None and self.gating is not None:
            return self.gating.dense_up_to(plan.seq)
        return self.config.index_topk or plan.seq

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

    def _query_heads(self, q_latent: Tensor) -> Tensor:
        """Return the queries [T, H, nope + rope], before RoPE."""
        project = self.q_proj if self.config.q_lora_rank is None else self.q_b_proj
        return project(q_latent).unflatten(1, (self.config.num_attention_heads, -1))

    def _absorb(self, heads: Tensor, key_up: Tensor) -> Tensor:
        """Return queries over latents [T, H, rank + rope], whose RoPE part is still to be written."""
        config = self.config
        q = heads.new_empty(*heads.shape[:2], config.kv_lora_rank + config.qk_rope_head_dim)
        project_heads(heads[..., : config.qk_nope_head_dim], key_up, q[..., : config.kv_lora_rank])
        return q

    def _absorbed(self, heads: Tensor, key_up: Tensor, rotation: Rotation) -> Tensor:
        """Like ``_absorb``, with the RoPE part."""
        q = self._absorb(heads, key_up)
        q[..., self._rope] = self._rotate(heads[..., self._rope], rotation)
        return q

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        return rotation.apply(heads, interleaved=self.config.rope_interleave)

    def _keys(self, projected: Tensor, rotation: Rotation) -> Tensor:
        """Return each token's normed latent and rotated key [T, rank + rope]."""
        rank = self.config.kv_lora_rank
        keys = torch.empty_like(projected, dtype=_attention_dtype(projected))
        keys[:, :rank] = self.kv_a_layernorm(projected[:, :rank])
        keys[:, None, rank:] = self._rotate(projected[:, None, rank:], rotation)
        return keys

    def _store(
        self, tokens: Tensor, heads: Tensor, q: Tensor, chunk: Chunk, cache: LatentCache
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Write the RoPE part of ``heads``, rotated, to the end of ``q``, and cache the keys of ``tokens``.

        Returns those keys, the pages of all keys, and the pages of codes if a gate picks from them.
        """
        config, norm, rope = self.config, self.kv_a_layernorm, self._rope
        projected = self.kv_a_proj_with_mqa(tokens)
        if fused.serves(config, norm, self.backend, projected, heads, q):
            keys, latents = fused.store_latents(
                config, norm, projected, heads[..., rope], q[..., rope], chunk, cache
            )
        else:
            q[..., rope] = self._rotate(heads[..., rope], chunk.rotation)
            keys = self._keys(projected, chunk.rotation)
            rows = ops.pack_kv(keys, backend=self.backend) if cache.kv_cache == "fp8" else keys
            latents = chunk.store(cache, "latents", rows)
        if self.gating is None or config.index_topk is not None:
            return keys, latents, None
        read_keys = functools.partial(self._read_keys, latents)
        return keys, latents, self.gating.store_codes(keys[:, None], read_keys, chunk, cache)

    def _index(self, tokens: Tensor, q_latent: Tensor, chunk: Chunk, cache: LatentCache) -> Tensor | None:
        """Return the slots that the indexer picks, or None if there is no indexer or nothing to leave out."""
        indexer, gating = self.indexer, self.gating
        if indexer is None:
            return None
        scoring = chunk.length > indexer.budget
        index = indexer.prepare(tokens, q_latent if scoring else None, chunk, cache, gating is not None)
        if gating is not None:
            codes = gating.store_codes(index.keys, index.read_keys, chunk, cache)
        if not scoring:
            return None
        if gating is None or gating.keeps_all(chunk):
            return indexer.select(index, chunk, slots=True)
        blocks = gating.select(index.q, codes, chunk, index.weights)[:, 0]
        return indexer.select(index, chunk, slots=True, blocks=blocks, block_size=gating.block_size)

    def _gate(self, q: Tensor, codes: Tensor | None, chunk: Chunk) -> Tensor:
        """Return the slots to attend to where no indexer has picked: those that the gate keeps, or all."""
        if self.gating is None or codes is None or self.gating.keeps_all(chunk):
            return chunk.window_slots()
        return chunk.block_slots(self.gating.select(q, codes, chunk)[:, 0], self.gating.block_size)

    def _read_keys(self, latents: Tensor, slots: Tensor) -> Tensor:
        rows = latents.flatten(0, 1)[slots]
        return (rows if rows.is_floating_point() else ops.unpack_kv(rows, backend=self.backend))[:, None]

    def _attend(
        self,
        tokens: Tensor,
        heads: Tensor,
        picks: Tensor | None,
        chunk: Chunk,
        cache: LatentCache,
        key_up: Tensor,
        value_up: Tensor,
    ) -> tuple[Tensor, Attended]:
        config, q = self.config, self._absorb(heads, key_up)
        _, latents, codes = self._store(tokens, heads, q, chunk, cache)
        picks = self._gate(q, codes, chunk) if picks is None else picks
        if cache.offload:
            latents, picks = fetch(latents, picks, chunk.page_table)
        inputs = q.to(_attention_dtype(q)), latents, picks
        mixed, lse = ops.sparse_mla(
            *inputs, config.softmax_scale, value_dim=config.kv_lora_rank, backend=self.backend
        )
        values = q.new_empty(*q.shape[:2], config.v_head_dim)
        project_heads(mixed, value_up, values)
        return values, Attended(*inputs, lse)

    def _attend_densely(
        self, tokens: Tensor, heads: Tensor, chunk: Chunk, cache: LatentCache
    ) -> tuple[Tensor, Tensor]:
        """Attend within the chunk, to keys and values of each head's own: under a third of the arithmetic.

        Returns the result and the pages of all keys.
        """
        config, q = self.config, heads.clone()
        keys, latents, _ = self._store(tokens, heads, q, chunk, cache)
        if cache.kv_cache == "fp8":
            keys = self._read_keys(latents, chunk.slots)[:, 0]
        latent, rotated = keys.to(q.dtype).split([config.kv_lora_rank, config.qk_rope_head_dim], 1)
        expanded = self.kv_b_proj(latent).unflatten(1, (config.num_attention_heads, -1))
        keys, values = expanded.split([config.qk_nope_head_dim, config.v_head_dim], 2)
        keys = torch.cat([keys, rotated[:, None].expand(-1, keys.shape[1], -1)], 2)
        q, keys, values = (part.to(_attention_dtype(q)) for part in (q, keys, values))
        mixed = causal_attention(q, keys, values, chunk.history.batch, config.softmax_scale)
        return mixed.to(heads.dtype), latents


def _attention_dtype(like: Tensor) -> torch.dtype:
    return torch.bfloat16 if like.is_cuda else like.dtype
