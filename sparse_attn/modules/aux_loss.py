"""How an indexer's loss gets out of its layer: its value to a log, and its gradient into ``backward()``.

The loss rides on the layer's output and is differentiated whenever that is. So it needs no way out through
the model's own code, and checkpointing, DDP and FSDP treat it as a part of the layer. It only lacks the
factor that accumulation and loss scaling put on the model's loss, which a hook on that loss supplies.
"""

from typing import Any

import torch
from torch import Tensor, nn


class AuxLoss:
    """The indexer's loss in one forward pass of one layer. It holds no graph."""

    def __init__(self) -> None:
        self.loss: Tensor | None = None
        self.factor: Tensor | None = None  # on the gradient; None is 1
        self.source: object = None  # which hook sets it

    def carry(self, carrier: Tensor, loss: Tensor) -> Tensor:
        """Return ``carrier``, whose backward pass now differentiates ``loss`` too."""
        return _Carry.apply(carrier, loss, self)


def indexer_loss(model: nn.Module) -> Tensor | None:
    """Read the loss of a model's indexers, for logging.

    Args:
        model: A model or a layer. Under reentrant checkpointing, call this after ``backward()``.

    Returns:
        The sum over its layers in the last forward pass with gradients, or None if that trained no indexer.
    """
    losses = [aux_loss.loss for aux_loss in _aux_losses(model) if aux_loss.loss is not None]
    return torch.stack([loss.to(losses[0].device) for loss in losses]).sum() if losses else None


def tie_indexer_loss(model: nn.Module, loss: Tensor, *, weight: float | Tensor = 1.0) -> None:
    """Make ``loss`` differentiate like ``loss + weight * indexer_loss(model)``, however it is scaled later.

    Args:
        model: A model or a layer. A sparsified model ties the loss that it computes from ``labels``, and a
            later tie replaces that one.
        loss: One number, from the last forward pass of ``model``.
        weight: The factor on the indexers' loss.
    """
    for name, value in (("loss", loss), ("weight", torch.as_tensor(weight))):
        if not isinstance(value, Tensor) or value.numel() != 1:
            got = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{name} must be a tensor of one number, got {got}; reduce it first")
    if not loss.requires_grad or not (aux_losses := _aux_losses(model)):
        return

    def note(gradient: Tensor) -> None:
        factor = (gradient.float() * weight).detach().reshape(())
        for aux_loss in aux_losses:
            if aux_loss.source is source:
                aux_loss.factor = factor

    source = object()
    for aux_loss in aux_losses:
        aux_loss.source = source
    loss.register_hook(note)


def _aux_losses(model: nn.Module) -> list[AuxLoss]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a model or a layer, got {type(model).__name__}")
    found = (vars(module).get("aux_loss") for module in model.modules())
    return [aux_loss for aux_loss in found if isinstance(aux_loss, AuxLoss)]


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, aux_loss: AuxLoss) -> Tensor:
        ctx.aux_loss, ctx.dtype = aux_loss, loss.dtype
        return carrier

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        factor = gradient.new_ones(()) if ctx.aux_loss.factor is None else ctx.aux_loss.factor
        return gradient, factor.to(gradient.device, ctx.dtype), None
