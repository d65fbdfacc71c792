"""The layer: three branches of attention over one cache, added with learned gates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparse_attn.batch import PAGE_SIZE, Batch, Group, finished_blocks, join, split
from sparse_attn.cache import Buffers, BufferSpec, KVCache, formats
from sparse_attn.modules.layer import AttentionLayer
from sparse_attn.nsa.compression import make_pooling
from sparse_attn.nsa.config import NSAConfig
from sparse_attn.nsa.selector import CompressedSelector
from sparse_attn.ops.modes import compute_dtype
from sparse_attn.ops.nsa import Branch, GatedAttention
from sparse_attn.ops.rope import Rotation
from sparse_attn.reference.nsa import compressed_windows

BRANCHES = 3  # compressed, selected and window, which is the order of each head's gates


class NativeSparseAttention(AttentionLayer):
    """Attends each query to compressed rows, to the blocks that those favour, and to a window.

    It is called like ``SparseGQA``, and learns from the model's loss alone.

    Args:
        config: Its dimensions.
        backend: Handed to the ops.
    """

    cache_type = KVCache
    kernel_dtypes = (torch.bfloat16, torch.float16)
    selector: CompressedSelector

    def __init__(self, config: NSAConfig, *, backend: str = "auto") -> None:
        nn.Module.__init__(self)
        if not isinstance(config, NSAConfig):
            raise ValueError(f"config must be an NSAConfig, got {type(config).__name__}")
        self.config, self.backend, self.selector = config, backend, CompressedSelector(config, backend)
        # A branch's prefix names its projections and its buffers. The selected branch has none.
        self._compress = "" if config.shared_kv else "compress_"
        self._window = "" if config.shared_kv or config.window_size is None else "window_"
        self._prefixes = list(dict.fromkeys([self._compress, "", self._window]))
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        self.q_proj = nn.Linear(hidden, heads * width, bias=config.attention_bias)
        for name in (f"{prefix}{kind}_proj" for prefix in self._prefixes for kind in "kv"):
            self.add_module(
                name, nn.Linear(hidden, config.num_key_value_heads * width, config.attention_bias)
            )
        self.g_proj = nn.Linear(hidden, heads * BRANCHES, bias=False)
        self.o_proj = nn.Linear(heads * width, hidden, bias=False)
        self.k_pool = make_pooling(config, rotated=True)
        self.v_pool = make_pooling(config, rotated=False)

    def run(self, x: Tensor, batch: Batch, buffers: Buffers) -> Tensor:
        """Project, attend and project out.

        Args:
            x: [T, hidden].
            batch: Describes the T tokens.
            buffers: Those of ``cache_spec``.

        Returns:
            [T, hidden].
        """
        batch.check_tokens(x)
        rotation, dtype = Rotation.at(batch.positions, self.config), compute_dtype(x)

        def project(name: str) -> Tensor:
            return self.get_submodule(name)(x).unflatten(1, (-1, self.config.head_dim))

        q = rotation.apply(project("q_proj"), interleaved=False)
        keys = [rotation.apply(project(f"{prefix}k_proj"), interleaved=False) for prefix in self._prefixes]
        values = [project(f"{prefix}v_proj").to(dtype) for prefix in self._prefixes]
        logits = self.g_proj(x).unflatten(1, (-1, BRANCHES))
        gates = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
        return self.o_proj(self.attend(q, keys, values, gates, batch, buffers).flatten(1))

    def attend(
        self,
        q: Tensor,
        keys: Sequence[Tensor],
        values: Sequence[Tensor],
        gates: Tensor,
        batch: Batch,
        buffers: Buffers,
    ) -> Tensor:
        """The part between the projections: cache, compress, select, attend, and add the branches.

        Args:
            q: [T, heads, head_dim], after RoPE.
            keys: [T, groups, head_dim] after RoPE, for the compressed, the selected and any window branch.
                With ``shared_kv`` there is only one.
            values: Like ``keys``.
            gates: float32 [T, heads, 3], the weights of those three branches.
            batch: Describes the T tokens.
            buffers: Those of ``cache_spec``.

        Returns:
            [T, heads, head_dim], in the dtype of ``values``.
        """
        if not len(keys) == len(values) == len(self._prefixes):
            raise ValueError(
                f"keys and values must be lists of {len(self._prefixes)} tensors each for this config, "
                f"got {len(keys)} and {len(values)}"
            )
        given = values[0].dtype
        buffers.claim(self, given, q.device)
        dtype = self._attention_dtype(given, q.device)
        for prefix, own_keys, own_values in zip(self._prefixes, keys, values, strict=True):
            heads = own_keys.to(dtype), own_values.to(dtype)
            formats.write_heads(buffers, batch.slots, *heads, self.backend, prefix)
        for group in batch.groups:
            self._store_compressed(batch, group, buffers, dtype)

        def attend_group(group: Group, q: Tensor, gates: Tensor) -> Tensor:
            attention = self._branches(q, batch, group, buffers)
            return attention.sum(gates[..., : len(attention.branches)])

        q, groups = q.to(dtype), list(batch.groups)
        parts = map(attend_group, groups, split(q, groups), split(gates, groups))
        return buffers.guard(join(parts, q).to(given))

    def _store_compressed(self, batch: Batch, group: Group, buffers: Buffers, dtype: torch.dtype) -> None:
        size, stride = self.config.compress_size, self.config.compress_stride
        blocks = finished_blocks(batch, group, stride, size, PAGE_SIZE // stride)
        rows = blocks.rows.where(blocks.ends - blocks.starts >= size, -1)
        for name, pool in (("key", self.k_pool), ("value", self.v_pool)):
            tokens = formats.read_heads(buffers, self._compress + name, dtype, blocks.slots.flatten())
            pooled = pool(tokens.unflatten(0, blocks.slots.shape), blocks.positions)
            buffers.write(f"pooled_{name}s", rows, pooled, self.backend)

    def _branches(self, q: Tensor, batch: Batch, group: Group, buffers: Buffers) -> GatedAttention:
        config, starts, ends = self.config, batch.starts[group.tokens], batch.ends[group.tokens]

        def over(prefix: str, starts: Tensor, ends: Tensor, blocks: Tensor | None = None) -> Branch:
            heads = buffers[f"{prefix}keys"], buffers[f"{prefix}values"]
            scales = buffers.get(f"{prefix}key_scale"), buffers.get(f"{prefix}value_scale")
            return Branch(*heads, *scales, starts, ends, blocks)

        attention = GatedAttention(q, group.page_table, config.block_size, self.backend)
        rows = compressed_windows(starts, ends, config.compress_size, config.compress_stride)
        lse = attention.attend(over("pooled_", *rows))
        blocks, _, _, whole = self.selector.select(q, lse, batch, group, buffers)  # type: ignore[misc]
        attention.attend(over("", starts, ends, None if whole else blocks))
        if config.window_size is not None:
            attention.attend(over(self._window, starts.maximum(ends - config.window_size), ends))
        return attention

    def _keys_spec(self, kv_cache: str, dtype: torch.dtype) -> dict[str, BufferSpec]:
        specs = formats.heads_spec(kv_cache, self.config.num_key_value_heads, self.config.head_dim, dtype)
        return {prefix + name: spec for prefix in self._prefixes for name, spec in specs.items()}
