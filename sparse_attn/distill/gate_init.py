"""An ``MLPGate``'s initialisation: the best linear codes, with its inputs standardised."""

from itertools import product

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparse_attn.gates.mlp import Encoder, MLPGateLayer
from sparse_attn.gates.spec import GateInputs

_WEIGHTS = ("linear", "up", "down")


class _Standardized(nn.Module):
    """Divides a weight by the size of what it multiplies, so that one learning rate suits all models."""

    size: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("size", torch.ones_like(weight[..., :1]))

    def forward(self, weight: Tensor) -> Tensor:
        return weight / self.size

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight * self.size


def standardize(layer: MLPGateLayer) -> None:
    for encoder, name in product((layer.query, layer.key), _WEIGHTS):
        parametrize.register_parametrization(encoder, name, _Standardized(getattr(encoder, name)))


def fold(layer: MLPGateLayer) -> None:
    """Undo ``standardize``, keeping what the layer computes."""
    for encoder, name in product((layer.query, layer.key), _WEIGHTS):
        parametrize.remove_parametrizations(encoder, name)


@torch.no_grad()
def fit(layer: MLPGateLayer, inputs: GateInputs) -> None:
    """Start a standardised ``layer`` from the SVD of the whitened product of these queries and keys."""
    spec, width = layer.spec, layer.key.linear.shape[2]
    q, keys, scale, head_weight = inputs.q.float(), inputs.keys.float(), spec.scale, 1.0
    if inputs.weights is not None:  # the best linear stand-in for ReLU is a half
        q, scale = inputs.weights[:, None].float() @ q, scale / 2
        head_weight = max(inputs.weights.float().abs().sum(1).mean().item(), 1e-6)
    q_linear, key_linear = factor_product(
        rearrange(q, "t (g h) d -> g (t h) d", g=spec.groups), keys.transpose(0, 1), scale
    )
    q_linear = q_linear.repeat_interleave(spec.heads // spec.groups, 0)
    _initialize(layer.query, inputs.q, q_linear[..., :width], head_weight)
    _initialize(layer.key, keys, key_linear[..., :width])


def factor_product(q: Tensor, keys: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return maps [groups, D, D] of ``q`` and ``keys`` [groups, n, D], in float64 on the CPU.

    For any number of channels, their first columns give the best linear codes for ``scale * q . keys``.
    """
    (q_root, q_whiten), (key_root, key_whiten) = _roots(q), _roots(keys)
    left, values, right = torch.linalg.svd(q_root @ key_root * scale)
    root = values[:, None].sqrt()
    return q_whiten @ left * root, key_whiten @ right.mT * root


def _initialize(encoder: Encoder, x: Tensor, linear: Tensor, gain: float = 1.0) -> None:
    """Set the linear map, and size the weights for inputs like ``x`` and codes multiplied by ``gain``."""
    size = x.float().square().mean(0).sqrt()[..., None]
    size = size.maximum(size.median(1, keepdim=True).values).clamp(min=1e-6)  # quiet channels stay quiet
    for name, value in {"linear": size * gain, "up": size, "down": torch.tensor(gain)}.items():
        encoder.get_buffer(f"parametrizations.{name}.0.size").copy_(value)
    missing = encoder.linear.shape[2] - linear.shape[2]  # where a code is wider than a head
    encoder.linear = nn.functional.pad(linear, (0, missing)).to(size)  # type: ignore[assignment]


def _roots(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the square root of the second moment of ``x`` [groups, n, D], and its inverse."""
    values, vectors = torch.linalg.eigh((x.mT @ x / x.shape[1]).cpu().double())
    roots = values.maximum(1e-3 * values.median(1, keepdim=True).values).clamp(min=1e-12).sqrt()[:, None]
    return vectors * roots @ vectors.mT, vectors / roots @ vectors.mT
