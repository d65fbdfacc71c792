"""Reading transformers' ways to mark padding and packed documents into a ``History``.

What a history cannot express is refused. Checking a mask waits for the GPU, once a forward pass.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor

from sparse_attn.cache.history import History

_HIDDEN = -1e4  # an additive mask at or below this leaves no weight after the softmax
_COMPARED_AT_ONCE = 1 << 22


def extend_history(past: History, position_ids: Tensor, arguments: Mapping[str, Any]) -> History:
    """Return ``past`` and the tokens at ``position_ids`` [batch, seq], as ``arguments`` mark them."""
    batch, seq = position_ids.shape
    mask, total = arguments.get("attention_mask"), past.length + seq
    opens = _packed_starts(past, position_ids, arguments)
    if mask is None:
        real = None
    elif isinstance(mask, Tensor) and mask.shape in ((batch, total), (1, total)):
        real = _read_padding(mask.to(position_ids.device).expand(batch, -1), past)
    elif isinstance(mask, Tensor) and mask.shape[2:] == (seq, total) and len(mask) in (1, batch):
        if opens is not None:
            raise ValueError("a 4-D attention_mask marks documents itself, got cu_seq_lens_q too; pass one")
        return _read_square(mask.to(position_ids.device).expand(batch, -1, -1, -1), past)
    else:
        raise ValueError(
            f"attention_mask must be a tensor [{batch}, {total}] or [{batch}, 1, {seq}, {total}], over "
            f"{past.length} cached and {seq} new tokens, got "
            f"{list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__}"
        )
    return past.extend(seq, real, position_ids == 0 if opens is None else opens)


def marks_new_token(mask: object, batch: int, seq: int) -> TypeGuard[Tensor]:
    """Whether ``mask`` covers just the one new token of each row. Nothing in it needs checking."""
    return seq == 1 and isinstance(mask, Tensor) and mask.shape in ((batch, 1), (1, 1))


def mask_for_generate(*, inputs_embeds: Tensor, attention_mask: Tensor | None, **_: object) -> Tensor | None:
    """Stands in for transformers' function, which expands the mask of a static cache to 4-D."""
    return (
        attention_mask[:, -1:]
        if attention_mask is not None and inputs_embeds.shape[1] == 1
        else attention_mask
    )


def _read_padding(mask: Tensor, past: History) -> Tensor:
    """Return which of the new tokens are real."""
    real = mask.bool()
    not_binary, changed = torch.stack(
        [(mask != real).any(), (real[:, : past.length] != past.real()).any()]
    ).tolist()
    if not_binary:
        raise ValueError(
            f"a 2-D attention_mask must hold 0 and 1 only, got values from {mask.min()} to {mask.max()}; "
            "mark packed documents with position_ids that restart at 0"
        )
    if changed:
        raise ValueError(
            f"attention_mask must mark the {past.length} cached tokens as it did when they were cached, "
            "got other padding; extend the earlier mask, or start a new cache"
        )
    return real[:, past.length :]


def _read_square(mask: Tensor, past: History) -> History:
    """Guess the history from each token's view of itself and its predecessors, then check all of the mask."""
    batch, heads, seq, total = mask.shape
    step = max(1, _COMPARED_AT_ONCE // (batch * heads * total))
    spans = [slice(first, first + step) for first in range(0, seq, step)]
    real = _visible(mask[:, 0].diagonal(past.length, 1, 2))
    seen = torch.cat([_visible(mask[:, 0, span]).sum(-1) for span in spans], 1)
    history = past.extend(seq, real, seen == 1)

    key_real, key_ends = history.real()[:, None], history.ends[:, None, 1:]
    starts, ends = history.starts[:, -seq:, None], history.ends[:, -seq:, None]
    for span in spans:
        expected = key_real & (key_ends > starts[:, span]) & (key_ends <= ends[:, span])
        blind_padding = ~real[:, span] & (seen[:, span] == 0)
        if (_visible(mask[:, :, span]) != (expected & ~blind_padding[..., None])[:, None]).any():
            raise ValueError(
                "a 4-D attention_mask must be causal and alike for all heads, hiding only padding and "
                "other documents, got another pattern (a sliding window, a prefix or a tree?); "
                "run such a mask on the stock model"
            )
    return history


def _visible(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point() or not ((mask == 0) | (mask <= _HIDDEN)).all():
        raise ValueError(
            "a 4-D attention_mask must be boolean, or floating with only 0 and -inf or its dtype's minimum, "
            f"got {mask.dtype} from {mask.min()} to {mask.max()}; for 0 and 1 pass attention_mask.bool()"
        )
    return mask == 0


def _packed_starts(past: History, position_ids: Tensor, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return bool [1, seq], true where ``cu_seq_lens_q`` begins a document, or None without it."""
    queries, keys = (arguments.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if queries is None and keys is None:
        return None
    batch, seq = position_ids.shape
    if batch != 1 or past.length:
        raise ValueError(
            f"cu_seq_lens_q needs one row and an empty cache, got {batch} rows and {past.length} cached "
            "tokens; mark the documents with position_ids that restart at 0"
        )
    bounds = [] if queries is None else torch.as_tensor(queries).flatten().tolist()
    if not bounds or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, seq):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the {seq} tokens, got {bounds}")
    if keys is not None and torch.as_tensor(keys).tolist() != bounds:
        raise ValueError(f"cu_seq_lens_k must equal cu_seq_lens_q ({bounds}), got {keys}")
    device = position_ids.device
    return torch.isin(torch.arange(seq, device=device), torch.tensor(bounds, device=device))[None]
