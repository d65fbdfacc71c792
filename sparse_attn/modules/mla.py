"""Multi-head latent attention over the tokens that an indexer, a gate, or one after the other selects."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparse_attn import ops
from sparse_attn.batch import TILE, Batch, Group, join, split
from sparse_attn.cache import Buffers, BufferSpec, LatentCache, formats
from sparse_attn.config import SparseMLAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.introspection import plain
from sparse_attn.introspection.absorb import Absorber, UpProjection, project_heads
from sparse_attn.layout import STRATA
from sparse_attn.modules import layer
from sparse_attn.modules.aux_loss import AuxLoss
from sparse_attn.modules.forward_pass import ForwardPass
from sparse_attn.modules.indexer import Indexer, LayerInputs
from sparse_attn.modules.indexer_loss import IndexerLoss, has_loss
from sparse_attn.modules.layer import AttentionLayer, make_selector
from sparse_attn.ops import cache as cache_ops
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.prompts import causal_attention
from sparse_attn.ops.rope import Rotation
from sparse_attn.reference.masked import masked_attention
from sparse_attn.selectors import Inputs, Strata

DENSE_FROM = 512  # tokens of a prompt from which expanding its latents is the faster way to attend to all


class SparseMLA(AttentionLayer):
    """Causal sparse attention with the parameter names of DeepSeek's checkpoints.

    With neither a gate nor an indexer, attention is dense. In training mode, a backward pass through the
    output also trains the indexer, on its own loss.

    Args:
        config: Its dimensions.
        gate: The layer takes a copy of one of its layers.
        layer_idx: Which one.
        selection: What the gate keeps, by default its budget: the indexer's candidates, or without an indexer
            the tokens to attend to.
        backend: Handed to the ops.
    """

    cache_type = LatentCache
    indexer_type = Indexer
    loss_type = IndexerLoss
    config: SparseMLAConfig

    def __init__(
        self,
        config: SparseMLAConfig,
        *,
        gate: Gate | None = None,
        layer_idx: int = 0,
        selection: Selection | str | None = None,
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
        self.indexer = None if config.index_topk is None else self.indexer_type(config, backend=backend)
        self.selector = make_selector(config, gate, layer_idx, selection, backend)
        self.aux_loss: AuxLoss | None = None  # of the last forward pass with gradients
        self._absorber = Absorber()

    def run(self, x: Tensor, batch: Batch, buffers: Buffers, shared: ForwardPass | None = None) -> Tensor:
        """Project, cache, select, attend and project out.

        Args:
            x: [T, hidden], or T tokens in more axes.
            batch: Describes the T tokens.
            buffers: Those of ``cache_spec``.
            shared: What all layers of a model share in this pass.

        Returns:
            A tensor of the shape of ``x``.
        """
        batch.check_tokens(x)
        shared = shared or ForwardPass([self])
        if shared.aux_losses.get(self.identity) and torch.compiler.is_compiling():  # a trace fixes its factor
            return torch.compiler.disable(SparseMLA.run)(self, x, batch, buffers, shared)
        rotation = shared.rotation(batch.positions, self.config)
        buffers.claim(self, compute_dtype(x), x.device)

        q_latent = self.query_latent(x)
        q_nope, q_rope = self.query_heads(q_latent)
        keys, q_rope = self._store(self.kv_a_proj_with_mqa(x), q_rope, rotation, batch, buffers)
        inputs = LayerInputs(x, q_latent, rotation, batch, buffers)
        values = self._select_and_attend(inputs, q_nope, q_rope, keys, shared)
        return buffers.guard(self.o_proj(values.flatten(-2)))

    def _select_and_attend(
        self, inputs: LayerInputs, q_nope: Tensor, q_rope: Tensor, keys: Tensor, shared: ForwardPass
    ) -> Tensor:
        """Select and attend, after ``_store``. Return [..., H, v_head_dim], with ``x``'s token axes."""
        aux_loss = shared.aux_losses.get(self.identity)
        x, batch, buffers = inputs.x, inputs.batch, inputs.buffers
        groups = self.selector.arrange(batch, 1).batch.groups  # the heads of one query fill a tile
        chunks = [chunk for group in groups for chunk in self._chunks(group)]
        # The loss comes before the selector, as autocast may keep weights that it casts without a graph.
        learns = aux_loss is not None and torch.is_grad_enabled() and has_loss(batch, buffers)
        loss = self.loss_type(self.indexer, aux_loss, inputs, chunks) if learns else None  # type: ignore[arg-type]
        index = self.indexer and partial(self.indexer.prepare, inputs)
        read_keys = partial(formats.read_latents, buffers, self.backend)
        state = self.selector.update(Inputs(keys[:, None], read_keys, shared.indices, index), batch, buffers)
        up = self.up_projection(keys, x, any(group.length == group.new_tokens for group in batch.groups))

        def attend(group: Group, q_nope: Tensor, q_rope: Tensor) -> Tensor:
            if self._dense_head(group) == group.new_tokens:
                values = self._attend_densely(q_nope, q_rope, read_keys(batch.slots[group.tokens]), up, group)
                return loss.add(values, group, self.absorb(q_nope, q_rope, up)) if loss else values
            q = self.absorb(q_nope, q_rope, up)
            chosen = self.selector.select(q, state, batch, group, buffers)
            slots = chosen.to_slots(batch, group, self.backend)
            repeat = chosen.repeat if isinstance(chosen, Strata) else lambda rows: rows
            if up.exact:
                values, lse = self._attend(repeat(q), q_nope, slots, up, group, buffers)
            else:
                values, lse = self._attend_expanded(repeat(q_nope), repeat(q_rope), slots, buffers)
            if isinstance(chosen, Strata):
                values, lse = chosen.merge(values, lse, self.backend)
            values = self._finish(values, lse)
            return loss.add(values, group, q, slots, lse if up.exact else None) if loss else values

        values = map(attend, chunks, split(q_nope, chunks), split(q_rope, chunks))
        joined = join(values, q_nope.new_empty(0, q_nope.shape[1], self.config.v_head_dim))
        return joined.unflatten(0, x.shape[:-1])

    def open_aux_loss(self) -> AuxLoss | None:
        """Begin a forward pass with gradients. Return where its indexer's loss goes, if that is to learn."""
        weights = self.indexer.parameters() if self.training and self.indexer is not None else ()
        learns = any(weight.requires_grad for weight in weights)
        if learns or self.aux_loss is not None:
            self.aux_loss = AuxLoss() if learns else None
        return self.aux_loss

    def query_latent(self, x: Tensor) -> Tensor:
        return x if self.config.q_lora_rank is None else self.q_a_layernorm(self.q_a_proj(x))

    def query_heads(self, q_latent: Tensor) -> tuple[Tensor, ...]:
        """Return the two parts of the queries, [T, H, nope] and [T, H, rope], before RoPE."""
        widths = [self.config.qk_nope_head_dim, self.config.qk_rope_head_dim]
        project = self.q_proj if self.config.q_lora_rank is None else self.q_b_proj
        heads = project(q_latent).flatten(0, -2)
        return heads.unflatten(1, (heads.shape[1] // sum(widths), sum(widths))).split(widths, 2)

    def keys(self, projected: Tensor, rotation: Rotation) -> Tensor:
        """Return each token's normed latent and rotated key, [T, rank + rope]."""
        latent, rope = projected.split([self.config.kv_lora_rank, self.config.qk_rope_head_dim], -1)
        latent = self.kv_a_layernorm(latent).flatten(0, -2)
        rope = self.rotate(rope.flatten(0, -2)[:, None], rotation)[:, 0]
        dtype = self._attention_dtype(projected.dtype, projected.device)
        return torch.cat([latent.to(dtype), rope.to(dtype)], 1)

    def rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        return rotation.apply(heads, interleaved=self.config.rope_interleave).to(heads.dtype)

    def up_projection(self, keys: Tensor, x: Tensor, new_prompt: bool = True) -> UpProjection:
        """Return ``kv_b_proj`` as a matrix. ``keys`` are those of the tokens ``x``."""
        module = self.kv_b_proj
        if plain.is_linear(module) and not plain.is_hooked(module):
            return UpProjection(module.weight, module.bias, exact=True)
        latents = keys.detach()[:, : self.config.kv_lora_rank].to(compute_dtype(x))
        stock_shape = x.shape[:-2].numel(), 1, x.shape[-2], latents.shape[1]
        return self._absorber(module, latents.reshape(stock_shape), new_prompt)

    def absorb(self, q_nope: Tensor, q_rope: Tensor, up: UpProjection) -> Tensor:
        """Return queries over latents, [T, H, rank + rope]. A key's bias would change no softmax."""
        rank, nope = self.config.kv_lora_rank, self.config.qk_nope_head_dim
        q = q_nope.new_empty(*q_nope.shape[:2], rank + q_rope.shape[2])
        project_heads(q_nope, up.weight.unflatten(0, (q.shape[1], -1))[:, :nope], q[..., :rank])
        q[..., rank:] = q_rope
        return q.to(self._attention_dtype(q.dtype, q.device))

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return formats.latents_spec(kv_cache, self.config, dtype)

    def _store(
        self, projected: Tensor, q_rope: Tensor, rotation: Rotation, batch: Batch, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        """Cache the tokens' keys. Return those, and the rotated ``q_rope``."""
        norm, pages = self.kv_a_layernorm, buffers["latents"]
        if not plain.fuses(self.config, norm, self.backend, pages, projected, q_rope):
            keys = self.keys(projected, rotation)
            formats.write_latents(buffers, batch.slots, keys, self.backend)
            return keys, self.rotate(q_rope, rotation)
        rotated, rope = q_rope.new_empty(q_rope.shape), (*rotation.tables(), self.config.rope_interleave)
        inputs = projected.flatten(0, -2), norm.weight, plain.epsilon(norm), q_rope
        return cache_ops.store_latents(*inputs, *rope, batch.slots, rotated, pages), rotated

    def _dense_head(self, group: Group) -> int:
        """Return how many tokens at the start of each of the group's prompts take dense attention."""
        most = min(self.selector.dense_up_to(group), layer.CHUNK_TOKENS)
        head = group.new_tokens if group.new_tokens <= most else most // TILE * TILE
        return head if group.prompts and head >= DENSE_FROM else 0

    def _chunks(self, group: Group) -> list[Group]:
        copies = STRATA if self.selector.samples else 1  # of each query, each with a list of its own
        indices = min(group.length, self.selector.entries(group) * self.selector.block_size // copies)
        most = max(1, min(layer.CHUNK_TOKENS // copies, layer.CHUNK_INDICES // max(1, indices)))
        head = self._dense_head(group)
        return list(group.chunks(layer.CHUNK_TOKENS if head == group.new_tokens else most, head))

    def _attend(
        self, q: Tensor, q_nope: Tensor, slots: Tensor, up: UpProjection, group: Group, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        config, heads = self.config, (q.shape[1], -1)
        latents, slots = buffers.fetch("latents", slots, group.page_table)
        mixed, lse = ops.sparse_mla(
            q,
            latents,
            slots,
            config.softmax_scale,
            value_dim=config.kv_lora_rank,
            mostly_padding=self.selector.samples,
            backend=self.backend,
        )
        values = q_nope.new_empty(*q.shape[:2], config.v_head_dim)
        project_heads(mixed, up.weight.unflatten(0, heads)[:, config.qk_nope_head_dim :].mT, values)
        if up.bias is not None:
            values = values + up.bias.unflatten(0, heads)[:, config.qk_nope_head_dim :].to(values.dtype)
        return values, lse

    def _finish(self, values: Tensor, lse: Tensor) -> Tensor:
        """A layer that holds only some of the keys merges its part with the others' here."""
        return values

    def _expand(self, keys: Tensor, up: UpProjection | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return each head's keys and values for ``keys`` [N, 1, rank + rope]: by ``up``, or the module."""
        config = self.config
        latent, rope = keys.to(dtype).split([config.kv_lora_rank, config.qk_rope_head_dim], 2)
        if up is None:
            expanded = self.kv_b_proj(latent[None, None, :, 0])[0, 0]
        else:
            expanded = linear(latent[:, 0], up.weight, up.bias)
        widths = [config.qk_nope_head_dim, config.v_head_dim]
        nope, values = expanded.unflatten(1, (-1, sum(widths))).split(widths, 2)
        return torch.cat([nope, rope.expand(-1, nope.shape[1], -1)], 2), values

    def _attend_densely(
        self, q_nope: Tensor, q_rope: Tensor, keys: Tensor, up: UpProjection, group: Group
    ) -> Tensor:
        """Attend within whole prompts, to each head's own keys and values: a third of the arithmetic."""
        parts = torch.cat([q_nope, q_rope], 2), *self._expand(keys, up if up.exact else None, q_nope.dtype)
        q, keys, values = (part.to(self._attention_dtype(part.dtype, part.device)) for part in parts)
        out = causal_attention(q, keys, values, len(group.page_table), self.config.softmax_scale)
        return out.to(q_nope.dtype)

    def _attend_expanded(
        self, q_nope: Tensor, q_rope: Tensor, slots: Tensor, buffers: Buffers
    ) -> tuple[Tensor, Tensor]:
        """Attend through a ``kv_b_proj`` that no matrix can stand for, called on the selected latents."""
        used, places = slots.where(slots >= 0, slots.amax().clamp(min=0)).unique(return_inverse=True)
        seen = slots.new_zeros(len(slots), len(used)).scatter_add_(1, places, (slots >= 0).int()).bool()
        keys, values = self._expand(formats.read_latents(buffers, self.backend, used), None, q_nope.dtype)
        return masked_attention(torch.cat([q_nope, q_rope], 2), keys, values, seen, self.config.softmax_scale)
