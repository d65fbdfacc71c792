"""Grouped-query attention over the blocks that a gate picks: the attention layer of Llama and its kin."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.cache import KVCache
from sparse_attn.config import SparseGQAConfig
from sparse_attn.gates import Gate
from sparse_attn.gates.selection import Selection
from sparse_attn.gates.spec import GateInputs
from sparse_attn.modules.batching import call_layer
from sparse_attn.modules.dense import causal_attention
from sparse_attn.modules.gating import make_gating
from sparse_attn.modules.plan import Chunk, Plan, output_dtype, own_cache, tokens_of
from sparse_attn.modules.rope import Rotation
from sparse_attn.reference.quantization import dequantize

DENSE_BLOCK = 128  # dense attention over a cache is block-sparse attention with every block listed


class _Cached(NamedTuple):
    """The pages of all keys or of all values, and in an FP8 cache those of their scales."""

    pages: Tensor
    scales: Tensor | None
    dtype: torch.dtype  # of attention

    def read(self, slots: Tensor) -> Tensor:
        if self.scales is None:
            return self.pages.flatten(0, 1)[slots]
        rows = self.pages.view(torch.uint8).flatten(0, 1)[slots].view(self.pages.dtype)
        return dequantize(rows, self.scales.flatten(0, 1)[slots], self.dtype)


class SparseGQA(nn.Module):
    """Causal sparse attention. Parameter names are Llama's; ``backend`` is handed to the ops.

    Layer ``layer_idx`` of ``gate`` keeps ``selection``, by default the gate's budget. Without a gate,
    attention is dense.
    """

    def __init__(
        self,
        config: SparseGQAConfig,
        *,
        gate: Gate | None = None,
        layer_idx: int = 0,
        selection: Selection | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        hidden, width, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * width, bias=bias)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=bias)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=bias)
        self.o_proj = nn.Linear(config.num_attention_heads * width, hidden, bias=bias)
        self.q_norm: nn.Module = nn.Identity()  # Qwen3 has norms here
        self.k_norm: nn.Module = nn.Identity()
        self.gating = make_gating(config, gate, layer_idx, selection, backend)

    def forward(
        self,
        x: Tensor,
        *,
        cache: KVCache | None = None,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the attention output [batch, seq, hidden]. The arguments are those of ``SparseMLA``."""
        own = own_cache(cache, KVCache)
        return call_layer(
            self.config, self.backend, x, own, mask, position_ids, lambda x, plan: self._run(x, plan, own)
        )

    def extra_repr(self) -> str:
        return f"backend={self.backend!r}"

    def _gate_inputs(self, tokens: Tensor, rotation: Rotation, rows: Tensor | slice) -> GateInputs:
        """Return what a gate sees: the keys of all ``tokens`` [T, hidden], and the queries of ``rows``."""
        q = self._queries(tokens[rows], rotation.part(lambda table: table[rows]))
        return GateInputs(q, self._keys(tokens, rotation))

    def _run(self, x: Tensor, plan: Plan, cache: KVCache) -> Tensor:
        ops.resolve_backend(x.device, self.backend)
        gating, length = self.gating, plan.history.length
        dense = gating is None or length <= gating.dense_up_to(plan.seq)
        plain = dense and plan.is_plain_prompt()
        if plain:
            chunks = plan.split(plan.seq)
        else:
            chunks = plan.chunks(length // DENSE_BLOCK if gating is None else gating.blocks_per_token(plan))
        mixed = ((chunk, self._attend(tokens, chunk, cache, plain)) for chunk, tokens in tokens_of(chunks, x))
        parts = ((chunk, self.o_proj(heads.flatten(1).to(output_dtype(x)))) for chunk, heads in mixed)
        return cache.guard(plan.join(x, parts))

    def _attend(self, tokens: Tensor, chunk: Chunk, cache: KVCache, plain: bool) -> Tensor:
        """Cache ``tokens`` and return their attention [T, H, D], by PyTorch's own if it is ``plain``."""
        q, keys = self._queries(tokens, chunk.rotation), self._keys(tokens, chunk.rotation)
        values = self._heads(self.v_proj(tokens)).to(keys.dtype)
        all_keys, all_values = (
            self._store("keys", keys, chunk, cache),
            self._store("values", values, chunk, cache),
        )
        gating = self.gating
        if gating is not None:
            codes = gating.store_codes(keys, all_keys.read, chunk, cache)
        if plain:
            if cache.kv_cache == "fp8":  # as every later query will see them
                keys, values = all_keys.read(chunk.slots), all_values.read(chunk.slots)
            return causal_attention(q, keys, values, chunk.history.batch)
        if gating is None or gating.keeps_all(chunk):
            every = torch.arange(-(-chunk.length // DENSE_BLOCK), dtype=torch.int32, device=q.device)
            blocks, block_size = every.expand(len(q), keys.shape[1], -1), DENSE_BLOCK
        else:
            blocks, block_size = gating.select(q, codes, chunk), gating.block_size
        return ops.block_sparse_attention(
            q,
            all_keys.pages,
            all_values.pages,
            blocks,
            block_size,
            starts=chunk.starts,
            ends=chunk.ends,
            page_table=chunk.page_table,
            key_scale=all_keys.scales,
            value_scale=all_values.scales,
            backend=self.backend,
        )[0]

    def _store(self, name: str, heads: Tensor, chunk: Chunk, cache: KVCache) -> _Cached:
        if cache.kv_cache != "fp8":
            return _Cached(chunk.store(cache, name, heads), None, heads.dtype)
        rows, scales = ops.act_quant(heads.detach(), block_size=heads.shape[2], backend=self.backend)
        pages = chunk.store(cache, name, rows)
        return _Cached(pages, chunk.store(cache, f"scales of {name}", scales[..., 0]), heads.dtype)

    def _queries(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        return _rotate(self.q_norm(self._heads(self.q_proj(tokens))), rotation)

    def _keys(self, tokens: Tensor, rotation: Rotation) -> Tensor:
        return _rotate(self.k_norm(self._heads(self.k_proj(tokens))), rotation)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(1, (-1, self.config.head_dim))


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Apply RoPE, and give the result the dtype of attention: on CUDA, one that the kernels serve."""
    dtype = torch.bfloat16 if heads.is_cuda and heads.dtype != torch.float16 else heads.dtype
    return rotation.apply(heads, interleaved=False).to(dtype)
