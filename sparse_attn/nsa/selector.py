"""The selector of NSA's selected branch."""

import torch
from torch import Tensor

from sparse_attn.batch import PAGE_SIZE, Batch, Group
from sparse_attn.cache import Buffers, BufferSpec
from sparse_attn.nsa.config import NSAConfig
from sparse_attn.ops.nsa import choose_blocks
from sparse_attn.selectors import Blocks, Selector

RANKS = 1 << 27  # the most that are held at once


class CompressedSelector(Selector):
    """Keeps the blocks that the compressed branch attends to most. Its state is that branch's LSE."""

    def __init__(self, config: NSAConfig, backend: str) -> None:
        self.config, self.backend, self.block_size = config, backend, config.block_size
        self.stamp = f"NSA with the {config.pooling} of {config.compress_size} tokens as a compressed row"

    def __repr__(self) -> str:
        return f"CompressedSelector(block_size={self.block_size}, block_count={self.config.block_count})"

    def cache_spec(self, dtype: torch.dtype) -> dict[str, BufferSpec]:
        config = self.config
        rows = BufferSpec(
            (config.num_key_value_heads, config.head_dim), dtype, PAGE_SIZE // config.compress_stride
        )
        return {"pooled_keys": rows, "pooled_values": rows}

    def dense_up_to(self, group: Group) -> int:
        return self.config.block_count * self.block_size

    def choose(self, q: Tensor, state: Tensor, batch: Batch, group: Group, buffers: Buffers) -> Blocks:
        config, lists = self.config, []
        for chunk in group.chunks(max(1, RANKS // (config.num_key_value_heads * self.entries(group)))):
            own = slice(chunk.tokens.start - group.tokens.start, chunk.tokens.stop - group.tokens.start)
            blocks = choose_blocks(
                q[own],
                buffers["pooled_keys"],
                state[own],
                config.block_count,
                self.block_size,
                size=config.compress_size,
                stride=config.compress_stride,
                **batch.windows(chunk),
                backend=self.backend,
            )
            lists.append(blocks)
        return Blocks(torch.cat(lists), self.block_size, batch.starts[group.tokens])
