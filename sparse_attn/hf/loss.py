"""Tying the indexers' loss to the one that a model computes from ``labels``.

A hook on the model would miss it, since peft calls the model's ``forward`` directly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.modules.aux_loss import tie_indexer_loss


class TiedLoss:
    """Stands in for a model's ``loss_function``, and returns the same."""

    def __init__(self, decoder: nn.Module, loss_function: Callable[..., Tensor]) -> None:
        self.decoder, self.loss_function = decoder, loss_function

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.loss_function(*args, **kwargs)
        if loss.requires_grad and loss.numel() == 1:
            tie_indexer_loss(self.decoder, loss, weight=_share(**kwargs))
        return loss


def _share(
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    **_: object,
) -> Tensor | float:
    """Return this batch's part of a step, if ``Trainer`` has a language model divide by the step's labels."""
    if num_items_in_batch is None or labels is None or vocab_size is None:
        return 1.0
    targets = labels[..., 1:] if shift_labels is None else shift_labels
    return targets.ne(ignore_index).sum() / torch.as_tensor(num_items_in_batch).to(targets.device).clamp(
        min=1
    )
