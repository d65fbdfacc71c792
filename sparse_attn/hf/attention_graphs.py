"""A CUDA graph for each layer's attention, for the decode steps of a model that cannot be replayed whole.

Storing, selecting and attending take eight launches, and so longer on the host than the rest of a layer.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparse_attn.batch import MAX_LENGTH, Batch
from sparse_attn.cache import Buffers
from sparse_attn.hf.replay import DecodeGraph
from sparse_attn.modules import GQAAttention
from sparse_attn.ops.modes import is_recording

STEADY_STEPS = 8  # that must be alike before a capture, so that it is likely to pay
MIN_LENGTH_STEP = 512  # a graph serves lengths up to the next multiple of this, or of an eighth or so
DEVICES = ("cuda",)


@dataclass
class _Streak:
    """Decode steps in a row that one graph could serve."""

    layout: tuple[object, ...]
    steps: int = 0
    graph: DecodeGraph | None = None


# Kept apart from the cache and the model, both of which can be copied and pickled, as a graph cannot.
_streaks: "weakref.WeakKeyDictionary[Buffers, _Streak]" = weakref.WeakKeyDictionary()


def can_serve(q: Tensor, batch: Batch) -> bool:
    """Whether this is a decode step that runs eagerly on a GPU, without gradients."""
    if torch.is_grad_enabled() or is_recording(q):
        return False
    return q.device.type in DEVICES and len(batch.groups) == 1 and batch.groups[0].decoding


def attend(
    layer: GQAAttention, heads: dict[str, Any], batch: Batch, buffers: Buffers, options: dict[str, Any]
) -> Tensor:
    """Return ``layer.attend`` of the ``q``, ``keys`` and ``values`` in ``heads``: by a graph, if one pays."""
    q, length = heads["q"], _rounded_up(batch.groups[0].length)
    fixed = [value.data_ptr() if isinstance(value, Tensor) else value for value in options.values()]
    modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
    layout = layer.selector, buffers.moves, length, q.shape, q.dtype, *fixed, *modes
    streak = _streaks.get(buffers)
    if streak is None or streak.layout != layout:
        streak = _streaks[buffers] = _Streak(layout)
    streak.steps += 1
    if streak.steps <= STEADY_STEPS:
        return layer.attend(**heads, batch=batch, buffers=buffers, **options)
    if streak.graph is None:
        call = functools.partial(_call, layer.attend, weakref.ref(buffers), options)
        streak.graph = DecodeGraph(call, Batch.for_graph(len(q), length, q.device))
    return streak.graph(batch, **heads).clone()  # a hook may keep it


def _call(
    attend: Callable[..., Tensor], buffers: Callable[[], Any], options: Any, batch: Batch, **heads: Tensor
) -> Tensor:
    return attend(**heads, batch=batch, buffers=buffers(), **options)


def _rounded_up(length: int) -> int:
    step = max(MIN_LENGTH_STEP, 1 << length.bit_length() >> 4)
    return min(-(-length // step) * step, MAX_LENGTH)
