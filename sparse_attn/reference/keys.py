"""Keys in 4 bits, and block scores from them: a gate that needs no training.

A code has a nibble for each channel of the rotated key, two to a byte with the earlier one low. A nibble's
top bit is the sign, and the others number one of 8 magnitudes. Those follow as FP8 bytes, padded to 16.
"""

import functools

import torch
from torch import Tensor

from sparse_attn.layout import FP8, FP8_MAX, KEY_CODE_TAIL, MAX_SPREAD
from sparse_attn.reference.blocks import block_scores, causal_ends
from sparse_attn.reference.codes import to_codes
from sparse_attn.reference.paging import sequences

MAGNITUDES = 8
FP8_TINY = 2.0**-9


def key_codes(keys: Tensor) -> Tensor:
    """Return uint8 [N, G, D / 2 + 16] for ``keys`` [N, G, D]."""
    rotated = rotate(keys.detach())
    scale = rotated.abs().amax(-1, keepdim=True).clamp(FP8_TINY, FP8_MAX).to(FP8).float()
    levels = (rotated.abs() * (MAGNITUDES / scale)).nan_to_num().clamp(max=MAGNITUDES - 1).to(torch.uint8)
    nibbles = levels | (rotated < 0).to(torch.uint8) << 3
    middles = (torch.arange(MAGNITUDES, device=keys.device) + 0.5) / MAGNITUDES
    magnitudes = (scale * middles).to(FP8).view(torch.uint8)
    tail = torch.nn.functional.pad(magnitudes, (0, KEY_CODE_TAIL - MAGNITUDES))
    return torch.cat([nibbles[..., 0::2] | nibbles[..., 1::2] << 4, tail], -1)


def expand_codes(codes: Tensor) -> Tensor:
    """Return the rotated keys that ``codes`` [..., D / 2 + 16] stand for, as FP8 [..., D]."""
    packed, tail = codes.split([codes.shape[-1] - KEY_CODE_TAIL, KEY_CODE_TAIL], -1)
    magnitudes = tail[..., :MAGNITUDES]
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return torch.cat([magnitudes, magnitudes | 0x80], -1).gather(-1, nibbles.long()).view(FP8)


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

    A query is shrunk until its norm times the largest magnitude of its window's last key is at most
    ``MAX_SPREAD``. Keys with a large offset are mostly rounding error in 4 bits, and would else give
    confident but wrong scores. Shrinking flattens them, so that more blocks are kept.
    """
    codes = codes if codes.ndim == 4 else codes[None]
    columns = (len(codes) if page_table is None else page_table.shape[-1]) * codes.shape[1]
    ends = causal_ends(q, columns, page_table) if ends is None else ends
    scores = q.new_full((*q.shape[:2], -(-columns // block_size)), -torch.inf, dtype=torch.float16)
    for own, _, (own_codes,) in sequences(len(q), page_table, codes):
        last = own_codes[(ends[own] - 1).clamp(0, columns - 1).long(), :, MAGNITUDES - 1 - KEY_CODE_TAIL]
        largest = last.view(FP8).float().repeat_interleave(q.shape[1] // last.shape[1], 1)
        rotated = rotate(q[own].detach()) * scale
        spread = rotated.norm(dim=2) * largest
        queries = to_codes(rotated * (MAX_SPREAD / spread.clamp(min=MAX_SPREAD))[..., None])
        own_starts = None if starts is None else starts[own]
        scores[own] = block_scores(
            queries, expand_codes(own_codes), block_size, starts=own_starts, ends=ends[own]
        )
    return scores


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
