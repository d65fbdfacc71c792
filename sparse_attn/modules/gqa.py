"""Grouped-query attention over selected blocks: the attention layer of Llama and its kin."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.batch import Batch, Group, join, split
from sparse_attn.cache import Buffers, BufferSpec, KVCache, formats
from sparse_attn.config import SparseGQAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.modules import layer
from sparse_attn.modules.layer import Attention, AttentionLayer, make_selector
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.prompts import causal_attention, with_sinks
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Blocks, Inputs, Selector, Strata

LIST_ROOM = 4  # blocks take less working memory than MLA's single tokens, so a chunk lists more of them
TILE_ROWS = 128  # the (query, head) pairs that a thread block of the prefill kernels takes


class GQAAttention(Attention):
    """The part of a GQA layer between its projections: store, select, attend. It has no weights.

    Args:
        groups: The number of KV heads.
        head_dim: Their width.
        selector: What decides which blocks a query reads.
        backend: Handed to the ops.
    """

    kernel_dtypes = (torch.bfloat16, torch.float16)

    def __init__(self, groups: int, head_dim: int, selector: Selector, backend: str = "auto") -> None:
        self.groups, self.head_dim, self.selector, self.backend = groups, head_dim, selector, backend

    def store(
        self, keys: Tensor, values: Tensor, batch: Batch, buffers: Buffers
    ) -> tuple[Tensor, Tensor, Any]:
        """Cache tokens. Return their keys and values in the dtype of attention, and the selector's state."""
        buffers.claim(self, values.dtype, values.device)
        dtype = self._attention_dtype(values.dtype, values.device)
        keys, values = keys.to(dtype), values.to(dtype)
        formats.write_heads(buffers, batch.slots, keys, values, self.backend)
        inputs = Inputs(keys, partial(formats.read_heads, buffers, "key", dtype))
        return keys, values, self.selector.update(inputs, batch, buffers)

    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        buffers: Buffers,
        *,
        scale: float | None = None,
        logit_cap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Cache the batch's tokens, and attend each to what the selector chooses.

        Args:
            q: [T, heads, head_dim], after RoPE.
            keys: [T, groups, head_dim], after RoPE.
            values: [T, groups, head_dim].
            batch: Describes the T tokens.
            buffers: Those of ``cache_spec``.
            scale: The factor on the logits, by default ``head_dim ** -0.5``.
            logit_cap: If positive, tanh bounds the scaled logits by it.
            sinks: [heads], a logit that joins each head's softmax and has no value.

        Returns:
            [T, heads, head_dim], in the dtype of ``values``.
        """
        given, selector = values.dtype, self.selector
        keys, values, state = self.store(keys, values, batch, buffers)
        batch, inputs, outputs, *_ = selector.arrange(batch, max(1, TILE_ROWS * self.groups // q.shape[1]))

        def is_dense_prompt(group: Group) -> bool:
            return self._fits(group) and not logit_cap and sinks is None

        def chunks_of(group: Group) -> list[Group]:
            if is_dense_prompt(group):
                return [group]
            return list(group.chunks(selector.chunk_size(group, LIST_ROOM * layer.CHUNK_INDICES)))

        def attend_chunk(group: Group, q: Tensor) -> Tensor:
            if is_dense_prompt(group):
                slots = batch.slots[group.tokens]
                own_keys = formats.as_stored(buffers, "key", keys[inputs][group.tokens], slots)
                own_values = formats.as_stored(buffers, "value", values[inputs][group.tokens], slots)
                return causal_attention(q, own_keys, own_values, len(group.page_table), scale)
            chosen = selector.select(q, state, batch, group, buffers)
            assert isinstance(chosen, Blocks | Strata)
            results = ops.block_sparse_attention(
                chosen.repeat(q) if isinstance(chosen, Strata) else q,
                buffers["keys"],
                buffers["values"],
                self._lists(chosen),
                chosen.size,
                **chosen.windows(batch, group),
                scale=scale,
                logit_cap=logit_cap,
                key_scale=buffers.get("key_scale"),
                value_scale=buffers.get("value_scale"),
                trailing_padding=True,
                backend=self.backend,
            )
            if isinstance(chosen, Strata):
                results = chosen.merge(*results, self.backend)
            return results[0] if sinks is None else with_sinks(*results, sinks)

        q, chunks = q[inputs].to(keys.dtype), [chunk for group in batch.groups for chunk in chunks_of(group)]
        return buffers.guard(join(map(attend_chunk, chunks, split(q, chunks)), q)[outputs].to(given))

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return formats.heads_spec(kv_cache, self.groups, self.head_dim, dtype)

    def _lists(self, chosen: Blocks | Strata) -> Tensor | None:
        """Return the ``blocks`` of ``block_sparse_attention``."""
        if isinstance(chosen, Strata):
            return chosen.blocks.flatten(0, 1)
        return (
            None if chosen.whole else chosen.blocks.expand(-1, max(self.groups, chosen.blocks.shape[1]), -1)
        )

    def _fits(self, group: Group) -> bool:
        """Whether the group is whole prompts, of which nothing is left out."""
        return group.prompts and group.new_tokens <= self.selector.dense_up_to(group)


class SparseGQA(GQAAttention, AttentionLayer):
    """Causal sparse attention with Llama's parameter names. Without a gate, attention is dense.

    Args:
        config: Its dimensions.
        gate: The layer takes a copy of one of its layers.
        layer_idx: Which one.
        selection: What the gate keeps, by default its budget.
        backend: Handed to the ops.
    """

    cache_type = KVCache

    def __init__(
        self,
        config: SparseGQAConfig,
        *,
        gate: Gate | None = None,
        layer_idx: int = 0,
        selection: Selection | str | None = None,
        backend: str = "auto",
    ) -> None:
        nn.Module.__init__(self)
        selector = make_selector(config, gate, layer_idx, selection, backend)
        super().__init__(config.num_key_value_heads, config.head_dim, selector, backend)
        self.config = config
        hidden, width, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * width, bias=bias)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=bias)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=bias)
        self.o_proj = nn.Linear(config.num_attention_heads * width, hidden, bias=bias)

    def run(self, x: Tensor, batch: Batch, buffers: Buffers) -> Tensor:
        """Project, cache, select, attend and project out.

        Args:
            x: [T, hidden].
            batch: Describes the T tokens.
            buffers: Those of ``cache_spec``.

        Returns:
            [T, hidden].
        """
        batch.check_tokens(x)
        rotation = Rotation.at(batch.positions, self.config)
        q, keys, values = (
            project(x).unflatten(1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, keys = (rotation.apply(heads, interleaved=False) for heads in (q, keys))
        return self.o_proj(self.attend(q, keys, values.to(compute_dtype(x)), batch, buffers).flatten(1))

    def _call_chunks(self, group: Group) -> Iterable[Group]:
        return [group] if self._fits(group) else super()._call_chunks(group)
