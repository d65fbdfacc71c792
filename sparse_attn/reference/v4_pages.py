"""The FP8 cache of DeepSeek-V4, as FlashMLA lays it out: [pages, page_size, 584] bytes.

That shape is nominal. A page holds its rows, each 448 FP8 values and then 64 in bfloat16. After them come
8 bytes for each row: the float32 exponent of a scale for each 64 FP8 values, and one byte unused.
"""

import torch
from torch import Tensor

from sparse_attn.layout import FP8, LATENT_DIM, ROPE_DIM

V4_FP8_CHANNELS = LATENT_DIM - ROPE_DIM
V4_SCALE_BLOCK = 64
V4_ROW_BYTES = V4_FP8_CHANNELS + 2 * ROPE_DIM
V4_SCALE_BYTES = 8
V4_BYTES = V4_ROW_BYTES + V4_SCALE_BYTES
_MANTISSA_BITS = 23


def is_v4(kv: Tensor) -> bool:
    return kv.element_size() == 1 and kv.shape[-1] == V4_BYTES


def unpack_v4_pages(pages: Tensor) -> Tensor:
    """Return ``pages`` as bfloat16 [pages, page_size, 512]."""
    page_size = pages.shape[1]
    parts = pages.view(torch.uint8).flatten(1).tensor_split([page_size * V4_ROW_BYTES], dim=1)
    rows = parts[0].unflatten(1, (page_size, V4_ROW_BYTES))
    exponents = parts[1].unflatten(1, (page_size, V4_SCALE_BYTES))[..., : V4_FP8_CHANNELS // V4_SCALE_BLOCK]
    scales = (exponents.int() << _MANTISSA_BITS).view(torch.float32)
    values = rows[..., :V4_FP8_CHANNELS].view(FP8).float().unflatten(2, (-1, V4_SCALE_BLOCK))
    scaled = (values * scales[..., None]).flatten(2).bfloat16()
    return torch.cat([scaled, rows[..., V4_FP8_CHANNELS:].contiguous().view(torch.bfloat16)], dim=2)
