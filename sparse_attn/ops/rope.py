"""Rotary position embedding, plain or YaRN, in both pairings."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_attn.config import LayerConfig, yarn_gain
from sparse_attn.ops.dispatch import kernel_for, kernel_op

# Not a buffer, which module.to(dtype) would round, nor functools.cache, which torch.compile ignores.
_FREQUENCIES: dict[tuple[int, str, str], tuple[Tensor, float]] = {}


@dataclass(frozen=True)
class Rotation:
    """The rotation of each of T tokens."""

    cos: Tensor  # [T, 1, 1, pairs]
    sin: Tensor  # [T, 1, 2, pairs]: -sin for the first channel of a pair, sin for the second

    @staticmethod
    def at(positions: Tensor, config: LayerConfig) -> "Rotation":
        """Return the rotations at ``positions``, in float32 whatever the model's dtype."""
        frequencies, gain = _frequencies(config, positions.device)
        angles = positions.reshape(-1, 1, 1, 1) * frequencies
        cos, sin = angles[:, :, 1:].cos(), angles.sin()
        return Rotation(cos, sin) if gain == 1 else Rotation(cos * gain, sin * gain)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines, [T, pairs] each."""
        return self.cos[:, 0, 0], self.sin[:, 0, 1]

    def part(self, pick: Callable[[Tensor], Tensor]) -> "Rotation":
        """Return the rotations of the tokens that ``pick`` takes from the first axis."""
        return Rotation(pick(self.cos), pick(self.sin))

    def apply(self, x: Tensor, *, interleaved: bool) -> Tensor:
        """Rotate ``x`` [T, heads, 2 * pairs], whose pairs are (2i, 2i + 1) or else (i, i + pairs)."""
        if interleaved:
            pairs = x.unflatten(-1, (-1, 2))
            return torch.addcmul(pairs * self.cos.mT, pairs.flip(-1), self.sin.mT).flatten(-2)
        pairs = x.unflatten(-1, (2, -1))
        return torch.addcmul(pairs * self.cos, pairs.flip(-2), self.sin).flatten(-2)


@kernel_op("tilelang_kernels.cache.rotate_heads")
def _rotate_heads(q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), keys.new_empty(keys.shape)


def rotate_heads(q: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """``reference.rope.rotate_heads`` on the kernel of a resolved ``backend``. It is internal."""
    return kernel_for(backend, _rotate_heads)(q, keys, cos, sin)


def _frequencies(config: LayerConfig, device: torch.device) -> tuple[Tensor, float]:
    key = config.rope_dim, config.rope_key, str(device)
    if key not in _FREQUENCIES:
        with torch.inference_mode(False):
            _FREQUENCIES[key] = _work_out_frequencies(config, device)
    return _FREQUENCIES[key]


def _work_out_frequencies(config: LayerConfig, device: torch.device) -> tuple[Tensor, float]:
    """Return float32 [2, pairs], each pair's frequency negated and as it is, and the gain on cos and sin."""
    rope, dim = config.rope_parameters, config.rope_dim
    pair = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
    frequencies, gain = 1 / rope["rope_theta"] ** (2 * pair / dim), 1.0
    if rope["rope_type"] == "yarn":
        low, high = _yarn_ramp(config)
        stretched = ((pair - low) / (high - low or 1e-3)).clamp(0, 1)
        frequencies = frequencies * (1 - stretched) + frequencies / rope["factor"] * stretched
        gain = _yarn_table_gain(config)
    return torch.stack([-frequencies, frequencies]).to(device), gain


def _yarn_ramp(config: LayerConfig) -> tuple[float, float]:
    """Return the pairs between which YaRN goes from keeping a frequency to dividing it by the factor."""
    rope, dim = config.rope_parameters, config.rope_dim

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return dim / 2 * math.log(wavelength / math.tau, rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, dim - 1)


def _yarn_table_gain(config: LayerConfig) -> float:
    rope = config.rope_parameters
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope["factor"], rope["mscale"]) / yarn_gain(rope["factor"], rope["mscale_all_dim"])
    return yarn_gain(rope["factor"], 1)
