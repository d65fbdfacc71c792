"""Number formats and byte layouts that the reference, the kernels and the caches share."""

import torch

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_FNUZ = torch.float8_e4m3fnuz  # MI300's: a byte means half as much, and 0x80 is NaN and not -0
# What a block's largest value is scaled to. FNUZ could hold 240, but SGLang scales to 224.
FP8_LIMITS = {FP8: FP8_MAX, FP8_FNUZ: FP8_MAX / 2}
AMAX_FLOOR = 1e-4  # keeps the scale of a block of zeros positive

LATENT_DIM = 512
ROPE_DIM = 64
KEY_DIM = LATENT_DIM + ROPE_DIM

# A packed token: 512 FP8 latents, a float32 scale for each 128 of them, 64 bfloat16 RoPE values.
SCALE_BLOCK = 128
SCALES_AT = LATENT_DIM
ROPE_AT = SCALES_AT + 4 * (LATENT_DIM // SCALE_BLOCK)
PACKED_BYTES = ROPE_AT + 2 * ROPE_DIM

BLOCK_SIZES = (16, 32, 64, 128)
FORCED_SPAN = 64  # a gate always keeps the query's own, the first and the previous span of this many tokens
STRATA = 3  # of a sample of blocks
SECTOR = 16  # on CUDA, rows of block scores and ranks are padded to a multiple of this: 32 bytes of float16

# Keys in 4 bits: see ``reference/keys.py``.
LEVELS = 7.5  # steps from 0 to a key's largest channel
LEVEL_UNIT = 2.0**-9  # what level 1 reads as in FP8
SCALE_SHIFT = 7  # from a scale's 8 bits to its float16
CODE_SCALES = (2.0**-14, 61440.0)  # the least and the greatest
MAX_SPREAD = 20.0  # of a query's norm times a key's largest channel; 4 bits then move a score by about 0.8

assumed_fp8: torch.dtype | None = None  # that of another GPU, while kernels are compiled for it


def native_fp8() -> torch.dtype:
    """Return the format to which layers quantise on this machine. As in SGLang, its first GPU decides."""
    if assumed_fp8 is not None:
        return assumed_fp8
    on_amd = torch.version.hip is not None and torch.cuda.is_available()
    return FP8_FNUZ if on_amd and torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx94") else FP8


def packed_dtype(fp8: torch.dtype) -> torch.dtype:
    """Return the dtype of packed tokens with values in ``fp8``. Plain bytes stand for ``FP8``."""
    return FP8_FNUZ if fp8 == FP8_FNUZ else torch.uint8


def fp8_format(packed: torch.dtype) -> torch.dtype:
    """Return the format of the values in tokens of the one-byte dtype ``packed``."""
    return FP8_FNUZ if packed == FP8_FNUZ else FP8


def coded_channels(width: int) -> int:
    """Return how many channels the 4-bit code of a key has: a multiple of 32, which is 16 bytes."""
    return -(-width // 32) * 32


def code_bytes(width: int) -> int:
    """Return the size of that code."""
    return coded_channels(width) // 2
