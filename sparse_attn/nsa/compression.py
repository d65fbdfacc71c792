"""Pooling tokens into compressed rows. See ``reference/nsa.py``."""

from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import silu

from sparse_attn.nsa.config import NSAConfig
from sparse_attn.ops.rope import Rotation

EXPANSION = 2  # the MLP's hidden width, in head widths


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
