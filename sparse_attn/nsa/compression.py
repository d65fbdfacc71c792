"""Pooling tokens into compressed rows, and which rows a call finishes. See ``reference/nsa.py``."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import silu

from sparse_attn.batch import Batch, Group, slots_of
from sparse_attn.nsa.config import NSAConfig
from sparse_attn.ops.rope import Rotation

EXPANSION = 2  # the MLP's hidden width, in head widths


class FinishedRows(NamedTuple):
    """The compressed rows whose last tokens are in a group."""

    token_slots: Tensor  # [rows, compress_size]
    slots: Tensor  # [rows], in the buffers of compressed rows
    positions: Tensor  # [rows], of their last tokens

    @classmethod
    def of(cls, batch: Batch, group: Group, config: NSAConfig) -> "FinishedRows":
        """Counting them would wait for the GPU, so a sequence takes all it could have, and spares slot -1."""
        size, stride = config.compress_size, config.compress_stride
        tensors = batch.starts, batch.ends, batch.positions
        starts, ends, positions = (tensor[group.tokens].view(-1, group.new_tokens) for tensor in tensors)
        lengths = ends - starts
        finishing = (lengths >= size) & (lengths % stride == 0)
        ends, tokens = ends.where(finishing, 0).topk(-(-group.new_tokens // stride))
        columns = (ends.view(-1, 1) + torch.arange(-size, 0, device=ends.device)).clamp(min=0)
        token_slots = slots_of(columns, group.page_table)
        slots = (token_slots[:, -1] // stride).where(ends.flatten() > 0, -1)
        return cls(token_slots, slots, positions.gather(1, tokens).flatten())


class MeanPooling(nn.Module):
    """Pools tokens [rows, compress_size, groups, width] into their mean."""

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return tokens.mean(1)


class MLPPooling(nn.Module):
    """Adds an MLP of a row's tokens, side by side, to their mean. All KV heads share it.

    Each place in the row has weights of its own, so the first bias is the paper's position encoding.

    Args:
        config: The layer's.
        rotated: Whether the tokens have had RoPE. The MLP then sees them as if the last were at position 0,
            and its output is rotated to that token's position, so that logits depend only on distances.
    """

    def __init__(self, config: NSAConfig, *, rotated: bool) -> None:
        super().__init__()
        self.config, self.rotated = config, rotated
        self.up_proj = nn.Linear(config.compress_size * config.head_dim, EXPANSION * config.head_dim)
        self.down_proj = nn.Linear(EXPANSION * config.head_dim, config.head_dim, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if not self.rotated:
            return tokens.mean(1) + self._mlp(tokens)
        rotation = Rotation.at(positions, self.config)
        cos, sin = rotation.cos.to(tokens.dtype), rotation.sin.to(tokens.dtype)
        squared_gain = cos.square() + sin.square()  # 1, but for YaRN
        inverse = Rotation(cos / squared_gain, -sin / squared_gain)
        relative = inverse.apply(tokens.flatten(1, 2), interleaved=False).view(tokens.shape)
        return tokens.mean(1) + rotation.apply(self._mlp(relative), interleaved=False)

    def _mlp(self, tokens: Tensor) -> Tensor:
        side_by_side = rearrange(tokens.to(self.up_proj.weight.dtype), "n t g d -> n g (t d)")
        return self.down_proj(silu(self.up_proj(side_by_side)))


def make_pooling(config: NSAConfig, *, rotated: bool) -> nn.Module:
    return MLPPooling(config, rotated=rotated) if config.pooling == "mlp" else MeanPooling()
