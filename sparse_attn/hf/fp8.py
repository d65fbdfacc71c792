"""Reading a checkpoint with block-wise FP8 weights into plain ones.

transformers can dequantise too, but it divides a weight evenly among its scales. That fails on a
partial last block, which the 576 rows of every ``kv_a_proj_with_mqa`` end in.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sparse_attn.layout import FP8

_SCALE_SUFFIX = "_scale_inv"  # despite its name, the scale multiplies


def read_dequantized(name_or_dir: str, block: Sequence[int], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the checkpoint's state dict, with each FP8 weight multiplied out in ``dtype``."""
    state: dict[str, Tensor] = {}
    for shard in _shards(name_or_dir):
        state |= load_file(str(cached_file(name_or_dir, shard)))
    for name in [name for name, weight in state.items() if weight.dtype == FP8]:
        weight, scale = state[name], state.pop(name + _SCALE_SUFFIX, None)
        grid = [-(-size // step) for size, step in zip(weight.shape[-2:], block, strict=True)]
        if scale is None or list(scale.shape[-2:]) != grid:
            raise ValueError(
                f"{name}{_SCALE_SUFFIX} must have shape {grid}, a scale for each block of {list(block)}, "
                f"got {'none' if scale is None else list(scale.shape)}; download the checkpoint again"
            )
        state[name] = (weight.float() * _per_element(scale, block, weight.shape)).to(dtype)
    return state


def _per_element(scale: Tensor, block: Sequence[int], shape: torch.Size) -> Tensor:
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()  # bare exponents
    return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., : shape[-2], : shape[-1]
    ]


def _shards(name_or_dir: str) -> list[str]:
    index = cached_file(name_or_dir, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    if index is None:
        return [SAFE_WEIGHTS_NAME]
    return sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
