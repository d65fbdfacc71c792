"""What a sharded layer refuses. Every rank refuses alike, so none is left waiting for another."""

import zlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparse_attn.parallel.ranks import Ranks


def check_together(
    how: str, layer: Any, kinds: tuple[type, ...], ranks: Ranks, check: Callable[[Any, Ranks], None]
) -> None:
    """Raise on every rank unless all have the same ``layer``, of one of ``kinds``, that passes ``check``."""
    report: dict[str, object] | ValueError
    try:
        _check_kind(layer, kinds)
        check(layer, ranks)
        report = {"the function called": how} | _describe(layer)
    except ValueError as error:
        report = error
    reports = ranks.gather_objects(report)
    if isinstance(report, ValueError):
        raise report
    for rank, other in enumerate(reports):
        if isinstance(other, ValueError):
            raise ValueError(f"on rank {rank}, {other}")
    first = reports[0]
    for rank, other in enumerate(reports):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"layer must be the same on every rank, got a difference in {name} between ranks 0 and "
                    f"{rank}; make it with the same arguments, and load the same weights or set the same seed"
                )


def check_inference(layer: nn.Module, x: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in chain([x], layer.parameters())):
        raise ValueError(
            f"a sharded layer serves inference only, got {'an x' if x.requires_grad else 'weights'} with "
            "requires_grad; call it under torch.no_grad(), and train with DDP or FSDP"
        )


def _check_kind(layer: object, kinds: tuple[type, ...]) -> None:
    if isinstance(getattr(layer, "_ranks", None), Ranks):
        raise ValueError("layer must be whole, got one that is sharded; shard its heads or its context, once")
    if type(layer) not in kinds:
        raise ValueError(
            f"layer must be a {' or '.join(kind.__name__ for kind in kinds)}, got {type(layer).__name__}; "
            "subclasses are not served, and a whole model is sharded by loading it with transformers' tp_plan"
        )


def _describe(layer: Any) -> dict[str, object]:
    selector = f"{layer.selector} {layer.selector.stamp}"
    settings = {"config": layer.config, "backend": layer.backend, "the gate or selection": selector}
    weights = chain(layer.named_parameters(), layer.named_buffers())
    return settings | {name: _checksum(name, weight) for name, weight in weights}


def _checksum(name: str, weight: Tensor) -> int:
    if weight.is_meta:
        raise ValueError(f"layer must have its weights, got {name} on the meta device; load them first")
    return zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
