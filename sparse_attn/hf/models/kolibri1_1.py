"""Kolibri 1.1: sliding layers with RoPE, and sparse ones without, which search with their own first heads.

Sparse layers round keys and values to NVFP4, and may share them. Some make a shortlist of blocks, which
the following ones search too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_attn import ops
from sparse_attn.batch import Batch, Group, slots_of
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.families.pooling import Tail, in_rows, page_rows
from sparse_attn.families.selectors import in_whole_pages
from sparse_attn.hf.models.base import FamilyConfig, no_latents
from sparse_attn.hf.models.grouped import GroupedLayer, rotate_first
from sparse_attn.hf.step import Step
from sparse_attn.layout import native_fp8
from sparse_attn.modules.indexer import LayerInputs
from sparse_attn.ops.hadamard import quantize_heads
from sparse_attn.selectors import Inputs, Selector, Tokens

RATIOS = (16, 32, 64)  # sizes of blocks that the ops can search, and that divide a page


class Search(NamedTuple):
    """What a sparse layer searches with."""

    q: Tensor  # FP8 [T, I, D]
    weights: Tensor  # [T, I]
    shortlists: dict[int, Tensor]  # by each chunk's first token


class Shortlisted(Selector):
    """Keeps a document's first tokens, the latest ones, and the best others in a shortlist of blocks."""

    stamp = "a shortlist and an indexer"
    block_size = 1

    def __init__(self, stock: Any, budget: int, backend: str) -> None:
        config = stock.config
        self.budget, self.backend, self.ratio = budget, backend, config.index_compression
        self.first, self.latest = config.index_num_sink_tokens, config.index_num_local_tokens
        self.total = self.first + budget + self.latest
        self.shortlist = config.index_pool_size
        self.source = max(number for number in config.index_layers if number <= stock.layer_idx)
        self.makes_shortlist, self.stores = self.source == stock.layer_idx, not stock.is_kv_shared_layer
        self.width = stock.head_dim
        if self.ratio not in RATIOS or self.latest < self.ratio:
            raise ValueError(
                f"index_compression must be one of {RATIOS}, and at most index_num_local_tokens "
                f"({self.latest}), got {self.ratio}"
            )
        if self.shortlist < (least := self.first + config.index_topk + self.latest):
            raise ValueError(f"index_pool_size must hold the {least} tokens of a query, got {self.shortlist}")

    def __repr__(self) -> str:
        return f"shortlist({self.shortlist}) -> indexer(budget={self.budget})"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        specs = {}
        for name, ratio in (("index", 1), ("summary", self.ratio)) if self.stores else ():
            specs[f"{name}_keys"] = BufferSpec((self.width,), native_fp8(), page_rows(ratio))
            specs[f"{name}_scale"] = BufferSpec((), torch.float32, page_rows(ratio))
        return specs

    def dense_up_to(self, group: Group) -> int:
        return self.total

    def entries(self, group: Group) -> int:
        return min(self.total, group.length)

    def update(self, inputs: Inputs, batch: Batch, buffers: Buffers) -> Search:
        q, scale = quantize_heads(inputs.index(), self.backend)
        return Search(q, scale.float(), inputs.indices(self.source))

    def choose(self, q: Tensor, state: Search, batch: Batch, group: Group, buffers: Buffers) -> Tokens:
        starts, ends = batch.starts[group.tokens], batch.ends[group.tokens]
        blocks = self._blocks(state, batch, group, buffers) if group.length > self._listed else None
        older = (ends - self.latest).maximum(starts)
        windows = {"starts": starts, "ends": older, "page_table": group.page_table}
        best = self._best(
            "index", self.budget, state, group, buffers, **windows, blocks=blocks, block_size=self.ratio
        )
        starts, older, ends = starts[:, None], older[:, None], ends[:, None]
        first = starts + torch.arange(self.first, dtype=torch.int32, device=q.device)
        latest = older + torch.arange(self.latest, dtype=torch.int32, device=q.device)
        columns = torch.cat([first, best, latest], 1)
        seen = torch.cat([first < older, best >= starts + self.first, latest < ends], 1)
        return Tokens(slots_of(columns * seen, group.page_table).where(seen, -1))

    @property
    def _listed(self) -> int:
        """The tokens in a shortlist. It grows with a budget beyond the model's own."""
        return max(self.shortlist, -(-self.total // self.ratio) * self.ratio)

    def _blocks(self, state: Search, batch: Batch, group: Group, buffers: Buffers) -> Tensor:
        if self.makes_shortlist:
            if not group.decoding:
                buffers, group = in_whole_pages(buffers, ["summary_keys", "summary_scale"], group)
            windows = in_rows(batch, self.ratio).windows(group)
            rows = self._best("summary", self._listed // self.ratio, state, group, buffers, **windows)
            state.shortlists[group.tokens.start] = (rows - windows["starts"][:, None]).clamp(min=-1)
        return state.shortlists[group.tokens.start].to(state.q.device)

    def _best(
        self, name: str, k: int, state: Search, group: Group, buffers: Buffers, **options: Any
    ) -> Tensor:
        keys = buffers[f"{name}_keys"], buffers[f"{name}_scale"]
        q, weights = state.q[group.tokens], state.weights[group.tokens]
        return ops.select_tokens(q, *keys, weights, k, **options, backend=self.backend)


class Kolibri1_1Layer(GroupedLayer):
    has_deepseek_scores = False

    @classmethod
    def dimensions(cls, stock: Any) -> dict[str, Any]:
        config = stock.config
        return super().dimensions(stock) | {
            "qk_rope_head_dim": stock.head_dim if stock.is_sliding else 0,
            "index_n_heads": config.index_num_heads,
            "index_head_dim": stock.head_dim,
            "index_topk": config.index_topk,
        }

    @classmethod
    def window(cls, stock: Any) -> int | None:
        return stock.sliding_window if stock.is_sliding else None

    @classmethod
    def make_selector(cls, stock: Any, config: FamilyConfig, *arguments: Any) -> Selector:
        return Shortlisted(stock, config.index_topk or 0, arguments[-1])

    @property
    def tail(self) -> Tail | None:
        if self.stock.is_sliding or self.stock.is_kv_shared_layer:
            return None
        return Tail(self.layer_idx, self.stock.config.index_compression, {"keys": self.config.v_head_dim})

    def wire(self, inputs: LayerInputs, step: Step) -> Tensor:
        x, stock = inputs.x, self.stock
        q = self._normed(self.q_norm, self.q_proj(x))
        if stock.is_kv_shared_layer:
            inputs = inputs._replace(buffers=self.shared_latents(step, stock.kv_source_layer).buffers)
        else:
            keys = self._normed(self.k_norm, self.k_proj(x))
            values = self.by_head(self.v_proj(x)).flatten(0, 1)
            if stock.is_sliding:
                q, keys = rotate_first(q, inputs.rotation), rotate_first(keys, inputs.rotation)
            else:
                self._store_index(inputs, keys[:, 0].detach(), step)
                keys, values = (heads + (nvfp4(heads) - heads).detach() for heads in (keys, values))
            self.store_heads(inputs, keys, values)
            if stock.store_full_length_kv:
                self.share_latents(step, keys, inputs.buffers)
        heads = self.attend_heads(inputs, q, step, lambda: nvfp4(q[:, : self.config.index_n_heads]))
        return self.o_proj(heads)

    def _normed(self, norm: Any, projected: Tensor) -> Tensor:
        return norm(self.by_head(projected).transpose(1, 2)).transpose(1, 2).flatten(0, 1)

    def _store_index(self, inputs: LayerInputs, keys: Tensor, step: Step) -> None:
        """Cache the first KV head's ``keys`` [T, D] in FP8, and the mean of each finished block."""
        batch, config = inputs.batch, self.stock.config
        pooling = self.pooling(inputs, step, config.index_compression, config.index_compression)
        means = pooling.members("keys", keys).float().mean(1)
        # The first tokens are kept anyway. A negative scale puts them last in the search.
        signs = 1 - 2 * (batch.ends - batch.starts <= config.index_num_sink_tokens).int()
        for name, rows, slots, sign in (
            ("index", keys, batch.slots, signs),
            ("summary", means, pooling.groups.rows.slots, 1),
        ):
            values, scale = quantize_heads(nvfp4(rows).to(keys.dtype)[:, None], self.backend)
            inputs.buffers.write(f"{name}_keys", slots, values[:, 0], self.backend)
            inputs.buffers.write(f"{name}_scale", slots, scale[:, 0] * sign, self.backend)

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        return no_latents(dtype) if self.stock.is_kv_shared_layer else super()._keys_spec(kv_cache, dtype)


def nvfp4(heads: Tensor) -> Tensor:
    """Round to NVFP4 by the model's own function."""
    from transformers.models.kolibri1_1.modeling_kolibri1_1 import nvfp4_fake_quantize  # not in every release

    return nvfp4_fake_quantize(heads.detach())
