"""Reading transformers' ways to mark padding and packed documents, and building no mask ourselves.

What a batch cannot express is refused. Checking a mask waits for the GPU, once a forward pass.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from sparse_attn.hf.cache import ModelCache
from sparse_attn.hf.step import RUNNING, no_step

_HIDDEN = -1e4  # an additive mask at or below this leaves no weight after the softmax
_COMPARED_AT_ONCE = 1 << 22


class Marks(NamedTuple):
    """Bool [rows, seq] each: which new tokens are no padding, and which open a document."""

    real: Tensor | None
    opens: Tensor | None


class MaskRequest:
    """What our mask function returns in the place of a mask: what the model asked it for."""

    def __init__(self, padding: Tensor | None, window: int | None, at_least: int | None = None) -> None:
        self.padding, self.window = padding, window
        self.at_least = at_least  # if a pattern hides nothing so far, all that is known of its window

    def __getitem__(self, _: object) -> NoReturn:
        """A stock module that reads its mask does so before it calls any attention function."""
        raise no_step() if RUNNING.get() is None else _own_mask("the model")

    def agrees_with(self, window: int | None) -> bool:
        return self.window == window or (
            self.at_least is not None and (window or self.at_least) >= self.at_least
        )


def mask_function(
    *,
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., Tensor],
    q_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> MaskRequest:
    """Our entry in transformers' mask interface. A pattern that may not be causal is tried out."""
    if allow_is_causal_skip or (q_length == 1 and not use_vmap):
        return MaskRequest(attention_mask, local_size)
    rows = torch.arange(batch_size, device=device)[:, None]
    queries = torch.arange(q_length, device=device)[None] + q_offset
    if mask_function(rows, rows[:1], queries[:, :-1], queries[:, 1:]).any():
        raise ValueError(
            "the model lets some tokens, such as an image's, attend to later ones, and a sparsified model is "
            'causal; run such input after model.set_attn_implementation("sdpa")'
        )
    if use_vmap:  # the model has laid a pattern of its own over the causal one, which may be a window
        keys = torch.arange(int(q_offset) + q_length, device=device)[None]
        seen = mask_function(rows, rows[:1], queries[:, -1:], keys).expand(batch_size, -1)
        hidden = int((~seen[0]).sum())
        if (seen != (keys >= hidden)).any():
            raise _own_mask("the model")
        visible = keys.shape[1] - hidden
        return MaskRequest(attention_mask, visible, at_least=None if hidden else visible)
    return MaskRequest(attention_mask, local_size)


def finished_mask(rows: int, device: torch.device) -> Tensor:
    """Return an empty thing that a model takes for a finished mask, and hands down as it is."""
    return torch.empty(rows, 1, 0, 0, dtype=torch.bool, device=device)


def check_mask(mask: object, window: int | None, module: object) -> None:
    """Refuse a mask that an attention module has made or changed itself, or that lacks its window."""
    request = MaskRequest(padding=None, window=None) if mask is None else mask
    requested = isinstance(request, MaskRequest) and request.agrees_with(window)
    if not (requested or (isinstance(mask, Tensor) and not mask.numel())):
        raise _own_mask(type(module).__name__)


def _own_mask(owner: str) -> ValueError:
    return ValueError(f"{owner} has an attention mask of its own, which sparse_attn cannot honour")


def mask_for_generate(
    model: Any, stock: Any, *, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: object
) -> Tensor | None:
    """Stands in for transformers' function, which expands the mask of a static cache to 4-D."""
    one_token = attention_mask is not None and inputs_embeds.shape[1] == 1
    return attention_mask[:, -1:] if one_token else attention_mask  # type: ignore[index]


def given_mask(mask: object) -> Any:
    """Return the caller's own mask, where a multimodal wrapper has asked our mask function about it."""
    for one in mask.values() if isinstance(mask, dict) else [mask]:
        if isinstance(one, MaskRequest):
            return one.padding
    return mask


def read_marks(
    cache: ModelCache,
    shape: torch.Size,
    device: torch.device,
    restarts: Tensor | None,
    arguments: Mapping[str, Any],
) -> Marks:
    """Return the marks of a call of ``shape`` [rows, seq]. ``restarts`` is true where a position is 0."""
    (rows, seq), mask = shape, given_mask(arguments.get("attention_mask"))
    packed = any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if not packed and mask is None:
        return Marks(None, restarts)
    if not packed and seq == 1 and isinstance(mask, Tensor) and mask.shape in ((rows, 1), (1, 1)):
        return Marks(mask.to(device).bool().expand(shape), restarts)  # nothing in it needs checking
    past = cache.planner.length
    opens, total = _packed_starts(past, shape, device, arguments), past + seq
    if mask is None:
        return Marks(None, opens)
    if isinstance(mask, Tensor) and mask.shape in ((rows, total), (1, total)):
        real = _read_padding(mask.to(device).expand(rows, -1), cache)
        return Marks(real, restarts if opens is None else opens)
    if isinstance(mask, Tensor) and mask.shape[2:] == (seq, total) and len(mask) in (1, rows):
        if opens is not None:
            raise ValueError("a 4-D attention_mask marks documents itself, got cu_seq_lens_q too; pass one")
        return _read_square(mask.to(device).expand(rows, -1, -1, -1), cache.planner.windows)
    raise ValueError(
        f"attention_mask must be a tensor [{rows}, {total}] or [{rows}, 1, {seq}, {total}], over {past} "
        f"cached and {seq} new tokens, "
        f"got {list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__}"
    )


def _read_padding(mask: Tensor, cache: ModelCache) -> Tensor:
    """Return which of the new tokens are real, after hiding what the mask hides at the end of the cache.

    That is the filler behind a row that ended early, when a batch takes its next turn.
    """
    real, ends = mask.bool(), cache.planner.windows[1]
    past = ends.shape[1] - 1
    cached, kept = ends.diff() > 0, real[:, :past]
    only_the_end = kept == (cached & (ends[:, 1:] <= kept.sum(1, keepdim=True)))
    checks = torch.stack([(mask == real).all(), (kept == cached).all(), only_the_end.all()])
    binary, unchanged, cropped = checks.tolist()
    if not binary:
        raise ValueError(
            f"a 2-D attention_mask must hold 0 and 1 only, got values from {mask.min()} to {mask.max()}; "
            "mark packed documents with position_ids that restart at 0"
        )
    if not cropped:
        raise ValueError(
            f"attention_mask must mark the {past} cached tokens as it did when they were cached, or hide the "
            "last ones of a row, got other padding; extend the earlier mask, or start a new cache"
        )
    if not unchanged:
        cache.hide(kept)
    return real[:, past:]


def _read_square(mask: Tensor, marks: Tensor) -> Marks:
    """Guess the marks from each token's view of itself and its predecessors, then check all of the mask."""
    rows, heads, seq, total = mask.shape
    step = max(1, _COMPARED_AT_ONCE // (rows * heads * total))
    spans = [slice(first, first + step) for first in range(0, seq, step)]
    real = _visible(mask[:, 0].diagonal(total - seq, 1, 2))
    seen = torch.cat([_visible(mask[:, 0, span]).sum(-1) for span in spans], 1)
    key_real = torch.cat([marks[1].diff() > 0, real], 1)[:, None]
    key_ends = key_real.cumsum(2)
    ends = key_ends[:, 0, -seq:, None]
    starts = torch.where(real & (seen == 1), ends[..., 0] - 1, marks[0, :, -1:]).cummax(1).values[..., None]
    for span in spans:
        expected = key_real & (key_ends > starts[:, span]) & (key_ends <= ends[:, span])
        blind_padding = ~real[:, span] & (seen[:, span] == 0)
        if (_visible(mask[:, :, span]) != (expected & ~blind_padding[..., None])[:, None]).any():
            raise ValueError(
                "a 4-D attention_mask must be causal and alike for all heads, hiding only padding and "
                "other documents, got another pattern (a sliding window, a prefix or a tree?); "
                "run such a mask on the stock model"
            )
    return Marks(real, seen == 1)


def _visible(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point() or not ((mask == 0) | (mask <= _HIDDEN)).all():
        raise ValueError(
            "a 4-D attention_mask must be boolean, or floating with only 0 and -inf or its dtype's minimum, "
            f"got {mask.dtype} from {mask.min()} to {mask.max()}; for 0 and 1 pass attention_mask.bool()"
        )
    return mask == 0


def _packed_starts(
    past: int, shape: torch.Size, device: torch.device, arguments: Mapping[str, Any]
) -> Tensor | None:
    """Return bool [1, seq], true where ``cu_seq_lens_q`` begins a document, or None without it."""
    queries, keys = (arguments.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if queries is None and keys is None:
        return None
    batch, seq = shape
    if batch != 1 or past:
        raise ValueError(
            f"cu_seq_lens_q needs one row and an empty cache, got {batch} rows and {past} cached "
            "tokens; mark the documents with position_ids that restart at 0"
        )
    bounds = [] if queries is None else torch.as_tensor(queries).flatten().tolist()
    if not bounds or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, seq):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the {seq} tokens, got {bounds}")
    if keys is not None and torch.as_tensor(keys).tolist() != bounds:
        raise ValueError(f"cu_seq_lens_k must equal cu_seq_lens_q ({bounds}), got {keys}")
    return torch.isin(torch.arange(seq, device=device), torch.tensor(bounds, device=device))[None]
