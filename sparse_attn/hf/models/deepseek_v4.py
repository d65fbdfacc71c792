"""DeepSeek-V4: all heads attend to rows that are key and value at once, in one softmax with a sink.

The rows are a window of tokens, which the layer's tail holds, and pooled rows, which are its latents:

    sliding layers               the window alone
    heavily compressed layers    the window and every pooled row
    compressed sparse layers     the window and the pooled rows that an indexer selects
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn import ops
from sparse_attn.batch import Batch, Group, join, split
from sparse_attn.cache import BufferSpec
from sparse_attn.families.indexer import PooledIndexer, PooledRowsLoss
from sparse_attn.families.pooling import Pooling, Tail, every_row, page_rows, softmax_pool
from sparse_attn.families.selectors import PooledRows
from sparse_attn.hf.models.base import FamilyConfig, FamilyIndexer, FamilyLayer, StockRotation, no_latents
from sparse_attn.hf.step import Step
from sparse_attn.introspection import plain
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.rope import Rotation
from sparse_attn.selectors import Inputs, Selector
from sparse_attn.selectors.base import every_block

CHUNK_TOKENS = 2048  # a token's queries alone take 64 KiB


class DeepseekV4Indexer(FamilyIndexer, PooledIndexer):
    """Computes with the stock indexer, which stays in the stock ``compressor``."""

    compressor: Any

    def __init__(self, compressor: nn.Module, config: FamilyConfig, backend: str) -> None:
        nn.Module.__init__(self)
        self.config, self.backend = config, backend
        vars(self)["compressor"] = compressor

    @property
    def span(self) -> int:
        return 2 * self.config.index_ratio

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self.compressor.indexer.parameters(recurse)

    def pooled_keys(self, x: Tensor, rotation: Rotation, pooling: Pooling) -> Tensor:
        return _compress(self.compressor.indexer, "index", x, pooling, self.config.rope_dim)

    def queries(self, x: Tensor, q_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        stock = self.compressor.indexer
        q = stock.q_b_proj(q_latent).flatten(0, -2).unflatten(1, (self.config.index_n_heads, -1))
        return _rotate(q, rotation), stock.scorer.weights_proj(x).flatten(0, -2)


class DeepseekV4Layer(FamilyLayer):
    loss_type = PooledRowsLoss
    shares_indices = False
    counts_positions = True
    q_a_norm: nn.Module
    q_b_norm: Any
    kv_proj: nn.Module
    kv_norm: nn.Module
    o_a_proj: nn.Module
    o_b_proj: nn.Module
    sinks: Tensor

    def __init__(self, attention: Any, family: Any, config: FamilyConfig, backend: str = "auto") -> None:
        super().__init__(attention, family, config, backend)
        self.compressor = compressor = attention.compressor
        self.ratio = 1 if compressor is None else compressor.compress_rate
        self.span = self.ratio
        widths = {"window": config.v_head_dim}  # the others are values and logits, side by side
        if compressor is not None:
            widths["pooled"] = 2 * compressor.position_bias.shape[1]
        if getattr(compressor, "indexer", None) is not None:
            indexer = vars(self)["indexer"] = DeepseekV4Indexer(compressor, config, backend)
            self.span = indexer.span
            widths["index"] = 2 * compressor.indexer.position_bias.shape[1]
        self.tail = Tail(self.layer_idx, max(self.stock.sliding_window, self.span), widths)

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        config, rope = stock.config, stock.config.qk_rope_head_dim
        if (kind := config.rope_parameters["compress"]["rope_type"]) not in ("default", "yarn"):
            raise ValueError(f'the RoPE of pooled rows must be "default" or "yarn", got {kind!r}')
        return super().dimensions(stock) | {
            "kv_lora_rank": stock.head_dim - rope,
            "qk_nope_head_dim": stock.head_dim - rope,
            "qk_rope_head_dim": rope,
            "v_head_dim": stock.head_dim,
            "index_ratio": config.compress_rates["compressed_sparse_attention"],
        }

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        indexer: Any = super().make_selector(stock, config, *arguments)
        return PooledRows(indexer, config.index_ratio)

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        x, pooling = inputs.x, self.pooling(inputs, step, self.ratio, self.span)
        inputs = inputs._replace(q_latent=self.query_latent(x), pooling=pooling)
        queries = self.q_b_proj(inputs.q_latent).flatten(0, 1).unflatten(1, (-1, self.config.v_head_dim))
        rows = self._store_rows(inputs)
        heads = self._attend_rows(inputs, queries, rows, step)
        grouped = heads.reshape(*x.shape[:2], self.stock.config.o_groups, -1)
        return self.o_b_proj(self.o_a_proj(grouped).flatten(2))

    def _store_rows(self, inputs: LayerInputs) -> Tensor:
        """Cache the tokens' rows, and the pooled rows that they finish. Return the former, [T, 1, D]."""
        x, pooling = inputs.x, inputs.pooling
        rows = _rotate(self.kv_norm(self.kv_proj(x)).flatten(0, 1)[:, None], inputs.rotation)
        pooling.tail.write("window", pooling.batch.slots, rows[:, 0], self.backend)
        if self.compressor is not None:
            pooled = _compress(self.compressor, "pooled", x, pooling, self.config.rope_dim)
            inputs.buffers.write("latents", pooling.groups.rows.slots, pooled, self.backend)
        return rows

    def _attend_rows(self, inputs: LayerInputs, queries: Tensor, rows: Tensor, step: Step) -> Tensor:
        """Select and attend, a chunk at a time. ``queries`` [T, H, D] still lack their norm and RoPE."""
        x, _, rotation, batch, buffers, pooling = inputs
        chunks, window = _chunks(batch), pooling.tail["window"]
        loss = self.open_loss(inputs, chunks, step)
        index = self.indexer and partial(self.indexer.prepare, inputs)
        state = self.selector.update(Inputs(rows, None, step.indices, index), batch, buffers)  # type: ignore[arg-type]
        sinks = self.sinks.to(torch.promote_types(window.dtype, torch.float32))

        def attend(group: Group, tail_group: Group, q: Tensor) -> Tensor:
            own = rotation.part(lambda table: table[group.tokens])
            q = _rotate(self._normed(q), own, in_place=True).to(window.dtype)
            slots = None if self.compressor is None else self._pooled_slots(q, state, inputs, group, step)
            out, _ = ops.sparse_mla(
                q,
                window,
                self._window_slots(pooling.batch, tail_group, step),
                self.config.scale,
                value_dim=self.config.v_head_dim,
                sinks=sinks,
                extra_kv=None if slots is None else buffers["latents"],
                extra_indices=slots,
                backend=self.backend,
            )
            out = _rotate(out, Rotation(own.cos, -own.sin), in_place=True)  # the values were rotated too
            out = out.to(compute_dtype(x))
            return loss.add(out, group, q, slots) if loss else out

        return join(map(attend, chunks, _chunks(pooling.batch), split(queries, chunks)), queries)

    def query_latent(self, x: Tensor) -> Tensor:
        return self.q_a_norm(self.q_a_proj(x))

    def _by_pair(self, tables: Any) -> list[Tensor]:
        return _by_pair(tables[self.stock.rope_layer_type], self.config.rope_dim)

    def _normed(self, q: Tensor) -> Tensor:
        norm = self.q_b_norm
        if plain.is_hooked(norm) or type(norm).__name__ != "DeepseekV4UnweightedRMSNorm":
            return norm(q).clone()
        epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
        return nn.functional.rms_norm(q, q.shape[-1:], eps=epsilon)  # one pass, where the module takes five

    def _window_slots(self, batch: Batch, group: Group, step: Step) -> Tensor:
        def work_out() -> Tensor:
            size = min(self.stock.sliding_window, group.length)
            starts = batch.starts[group.tokens].maximum(batch.ends[group.tokens] - size)
            return every_block(size, starts).to_slots(batch, group, self.backend)

        return step.once(("window", self.tail.size, group.tokens.start, batch.slots.device), work_out)

    def _pooled_slots(self, q: Tensor, state: Any, inputs: LayerInputs, group: Group, step: Step) -> Tensor:
        batch = inputs.batch
        if group.length > self.selector.dense_up_to(group):
            return self.selector.choose(q, state, batch, group, inputs.buffers).to_slots(batch, group)
        kind = "rows", self.ratio, group.tokens.start, q.device
        return step.once(kind, partial(every_row, batch, group, self.ratio))

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        if self.compressor is None:
            return no_latents(dtype)
        return {"latents": BufferSpec((self.config.v_head_dim,), dtype, page_rows(self.ratio))}


def _chunks(batch: Batch) -> list[Group]:
    return [chunk for group in batch.groups for chunk in group.chunks(CHUNK_TOKENS)]


def _compress(module: Any, name: str, x: Tensor, pooling: Pooling, rope_dim: int) -> Tensor:
    """Return the pooled rows [n, D] of a stock compressor or indexer.

    With overlap, a token's first D channels go into the next group's row, and the others into its own.
    """
    states = torch.cat([module.kv_proj(x), module.gate_proj(x)], -1)
    values, logits = pooling.members(name, states).chunk(2, 2)
    ratio, width, positions = module.compress_rate, module.head_dim, pooling.groups.rows.positions
    logits = (logits.unflatten(1, (-1, ratio)) + module.position_bias).flatten(1, 2)
    if values.shape[1] > ratio:
        earlier = logits[:, :ratio, :width].masked_fill(positions[:, None, None] == 0, -torch.inf)
        logits = torch.cat([earlier, logits[:, ratio:, width:]], 1)
        values = torch.cat([values[:, :ratio, :width], values[:, ratio:, width:]], 1)
    rows = module.kv_norm(softmax_pool(values, logits))
    tables = module.rotary_emb(rows, position_ids=positions[None], layer_type="compress")
    return _rotate(rows[:, None], StockRotation.of(*_by_pair(tables, rope_dim)))[:, 0]


def _by_pair(tables: Any, rope_dim: int) -> list[Tensor]:
    """Some releases give an entry for each pair, and others for each channel."""
    return [table[..., :: 2 * table.shape[-1] // rope_dim] for table in tables]


def _rotate(heads: Tensor, rotation: Rotation, in_place: bool = False) -> Tensor:
    """Rotate the last channels of ``heads`` [T, H, D], ``in_place`` if no gradient depends on them."""
    first = heads.shape[2] - 2 * rotation.cos.shape[-1]
    rotated = rotation.apply(heads[..., first:], interleaved=True)
    if in_place and not heads.requires_grad:
        heads[..., first:] = rotated
        return heads
    return torch.cat([heads[..., :first], rotated.to(heads.dtype)], 2)
