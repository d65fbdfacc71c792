"""Keys in 4 bits, and block scores from them: a gate that needs no training.

A channel of the rotated key becomes a sign and a level from 0 to 7. As an FP8 byte ``s0000lll`` that reads
``level / 512``, so a kernel multiplies it as it is, and scales the sum. Eight channels share 32 bits: the
bytes of the first four, and in their gaps those of the others, rotated left by four bits.

The scale is a float16 without its sign and its last seven bits. Bit ``c`` of it is the lowest bit of channel
``c``'s level, so a code is a quarter of the size of its key, and keeps its alignment.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparse_attn.layout import CODE_SCALES, LEVEL_UNIT, LEVELS, MAX_SPREAD, SCALE_SHIFT, coded_channels
from sparse_attn.reference.blocks import block_scores, causal_ends
from sparse_attn.reference.codes import to_codes
from sparse_attn.reference.paging import sequences

SCALE_BITS = 8
LEVEL = 0x07
SIGN = 0x80


def key_codes(keys: Tensor) -> Tensor:
    """Return uint8 [N, G, ceil(D / 32) * 16] for ``keys`` [N, G, D]."""
    rotated = _padded(rotate(keys.detach()).nan_to_num())
    wanted = (rotated.abs().amax(-1, keepdim=True) * (1 / LEVELS / LEVEL_UNIT)).clamp(*CODE_SCALES)
    scale = wanted.half().view(torch.int16) + (1 << SCALE_SHIFT - 1) >> SCALE_SHIFT
    exact = rotated.abs() * (1 / (_as_float(scale) * LEVEL_UNIT))
    levels = exact.round().clamp(max=LEVEL)
    parity = scale >> torch.arange(SCALE_BITS, device=keys.device) & 1
    pairs = ((exact[..., :SCALE_BITS] - parity) / 2).round().clamp(0, LEVEL // 2)
    levels[..., :SCALE_BITS] = 2 * pairs + parity
    channels = levels.to(torch.uint8) | (rotated < 0).to(torch.uint8) * SIGN
    first, second = channels.unflatten(-1, (-1, 2, 4)).unbind(-2)
    return (first | second << 4 | (second >> 4).roll(1, -1)).flatten(-2)


def expand_codes(codes: Tensor) -> Tensor:
    """Return the rotated keys that ``codes`` [..., n] stand for, as float32 [..., 2 * n]."""
    words = codes.contiguous().view(torch.int32)
    rotated_back = (words >> 4).bitwise_and_(0x0FFFFFFF).bitwise_or_(words << 28)
    channels = torch.stack([words, rotated_back], -1).flatten(-2).view(torch.int8)
    levels = (channels & LEVEL).mul_(channels.sign_())  # a CPU converts integers far faster than FP8
    return levels.float().mul_(_scales(words) * LEVEL_UNIT)


def key_scores(
    q: Tensor,
    codes: Tensor,
    block_size: int,
    scale: float,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """``block_scores`` of the rotated and scaled ``q`` [T, H, D] with the expanded ``codes``.

    A query is shrunk until its norm times the largest channel of its window's last key is at most
    ``MAX_SPREAD``. Keys with a large offset are mostly rounding error in 4 bits, and would else give
    confident but wrong scores. Shrinking flattens them, so that more blocks are kept.
    """
    codes = codes if codes.ndim == 4 else codes[None]
    columns = (len(codes) if page_table is None else page_table.shape[-1]) * codes.shape[1]
    ends = causal_ends(q, columns, page_table) if ends is None else ends
    scores = q.new_full((*q.shape[:2], -(-columns // block_size)), -torch.inf, dtype=torch.float16)
    for own, _, (own_codes,) in sequences(len(q), page_table, codes):
        queries = query_codes(q[own], own_codes[(ends[own] - 1).clamp(0, columns - 1).long()], scale)
        own_starts = None if starts is None else starts[own]
        keys = expand_codes(own_codes.transpose(0, 1)).transpose(0, 1)  # each group's lie together
        scores[own] = block_scores(queries, keys, block_size, starts=own_starts, ends=ends[own])
    return scores


def query_codes(q: Tensor, own_codes: Tensor, scale: float) -> Tensor:
    """Return ``q`` [T, H, D] rotated, scaled and shrunk, in FP8. ``own_codes`` are its own keys'."""
    largest = _scales(own_codes.contiguous().view(torch.int32)) * (LEVELS * LEVEL_UNIT)
    rotated = _padded(rotate(q.detach())) * scale
    spread = rotated.norm(dim=2, keepdim=True) * largest.repeat_interleave(q.shape[1] // largest.shape[1], 1)
    return to_codes(rotated * (MAX_SPREAD / spread.clamp(min=MAX_SPREAD)))


def _padded(heads: Tensor) -> Tensor:
    return pad(heads, (0, coded_channels(heads.shape[-1]) - heads.shape[-1]))


def _scales(words: Tensor) -> Tensor:
    """The product moves the lowest bits of the first word's eight levels to its highest byte."""
    return _as_float(((words[..., :1] & 0x11111111) * 0x01020408 >> 24 & 0xFF).short())


def _as_float(scale: Tensor) -> Tensor:
    return (scale << SCALE_SHIFT).view(torch.float16).float()


def rotate(x: Tensor) -> Tensor:
    """Apply the orthonormal Hadamard transform to runs of the largest power of two that divides the width."""
    run = x.shape[-1] & -x.shape[-1]
    with torch.autocast(x.device.type, enabled=False):
        return (x.float().unflatten(-1, (-1, run)) @ hadamard(run, torch.float32, x.device)).flatten(-2)


@functools.cache
def hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix, its own inverse, that spreads an outlier over all channels, so that FP8 loses less."""
    matrix = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    with torch.inference_mode(False):
        return (matrix * width**-0.5).to(device, dtype).clone()
