"""A model in another precision, to show how far rounding alone moves its logits."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.overrides import TorchFunctionMode

from sparse_attn.evals.haystack import Haystack
from sparse_attn.evals.reading import CHUNK, read


def logits_in(dtype: torch.dtype, model: Any, haystack: Haystack) -> Tensor:
    """Return the compared logits of a stock ``model`` in ``dtype``. Weights are cast as they are used."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for module in list(twin.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype == model.dtype:
                register_parametrization(module, name, _Cast(dtype), unsafe=True)
    with _ProductsInFloat32() if model.device.type == "cpu" else nullcontext():
        return read(twin, haystack, CHUNK).logits


class _Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype)


class _ProductsInFloat32(TorchFunctionMode):
    """Sums a linear layer in float32 and rounds once, as 16-bit hardware does and most CPUs do slowly."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not nn.functional.linear or kwargs:
            return func(*args, **kwargs or {})
        return func(*(None if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)
