"""A CUDA graph for each layer's attention, for the steps of a model that cannot be replayed whole.

Those are the steps of beams, of drafts, and those that the user calls. Storing, selecting and attending take
eight launches, and so longer on the host than the rest of a layer.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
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
MOST_NEW_TOKENS = 32  # in each row of a step
DEVICES = ("cuda",)


@dataclass
class _Streak:
    """Steps in a row that differ only in their number of new tokens, and a graph for each usual number."""

    layout: tuple[object, ...]
    memory: Any  # which the graphs share
    steps: Counter[int] = field(default_factory=Counter)
    graphs: dict[int, DecodeGraph] = field(default_factory=dict)


# Kept apart from the cache and the model, both of which can be copied and pickled, as a graph cannot.
_streaks: "weakref.WeakKeyDictionary[Buffers, _Streak]" = weakref.WeakKeyDictionary()


def can_serve(q: Tensor, batch: Batch) -> bool:
    """Whether this step adds a few tokens to a cache, eagerly, on a GPU and without gradients."""
    if torch.is_grad_enabled() or is_recording(q) or q.device.type not in DEVICES or len(batch.groups) != 1:
        return False
    group = batch.groups[0]
    return group.new_tokens <= MOST_NEW_TOKENS and not group.prompts and not group.chunked


def attend(
    layer: GQAAttention, heads: dict[str, Any], batch: Batch, buffers: Buffers, options: dict[str, Any]
) -> Tensor:
    """Return ``layer.attend`` of the ``q``, ``keys`` and ``values`` in ``heads``: by a graph, if one pays."""
    q, group = heads["q"], batch.groups[0]
    rows, new_tokens, length = len(group.page_table), group.new_tokens, _rounded_up(group.length)
    fixed = [value.data_ptr() if isinstance(value, Tensor) else value for value in options.values()]
    modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
    layout = layer.selector, buffers.moves, rows, length, q.shape[1:], q.dtype, *fixed, *modes
    streak = _streaks.get(buffers)
    if streak is None or streak.layout != layout:
        streak = _streaks[buffers] = _Streak(layout, torch.cuda.graph_pool_handle() if q.is_cuda else None)
    streak.steps[new_tokens] += 1
    if streak.steps[new_tokens] <= STEADY_STEPS:
        return layer.attend(**heads, batch=batch, buffers=buffers, **options)
    if new_tokens not in streak.graphs:
        call = functools.partial(_call, layer.attend, weakref.ref(buffers), options)
        blank = Batch.for_graph(rows, length, q.device, new_tokens)
        streak.graphs[new_tokens] = DecodeGraph(call, blank, memory=streak.memory)
    return streak.graphs[new_tokens](batch, **heads).clone()  # a hook may keep it


def _call(
    attend: Callable[..., Tensor], buffers: Callable[[], Any], options: Any, batch: Batch, **heads: Tensor
) -> Tensor:
    return attend(**heads, batch=batch, buffers=buffers(), **options)


def _rounded_up(length: int) -> int:
    step = max(MIN_LENGTH_STEP, 1 << length.bit_length() >> 4)
    return min(-(-length // step) * step, MAX_LENGTH)
