"""What a gate knows of its model, and the tensors that it is shown."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sparse_attn.config import LayerConfig, SparseGQAConfig, python_number, store_counts

TARGETS = ("gqa", "mla", "indexer")


class GateInputs(NamedTuple):
    """What one layer shows its gate. All of it is after RoPE, and none of it is scaled or quantised.

    RoPE turns each pair of channels where it stands, so channels keep the checkpoint's order.

    - ``"gqa"``: the attention's own queries and keys, after Qwen3's norms.
    - ``"mla"``: absorbed queries ``[q_nope @ W_UK, rope(q_pe)]``, and keys ``[normed latent, rope(k_pe)]``.
    - ``"indexer"``: its queries and normed keys before the Hadamard transform, and ``weights_proj(x)``.

    The logits to estimate are ``scale * q[t, h] . keys[s, h // (H / G)]`` for each head, and over an
    indexer ``scale * sum_h weights[t, h] * relu(q[t, h] . keys[s, 0])``, with ``GateSpec.scale``.
    """

    q: Tensor  # [T, H, D]
    keys: Tensor  # [N, G, D]
    weights: Tensor | None = None  # [T, H], over an indexer only


@dataclass(frozen=True, kw_only=True)
class GateSpec:
    """The dimensions of what is gated. A gate fits the models that have its spec.

    Args:
        target: ``"gqa"``, ``"mla"`` or ``"indexer"``.
        layers: The numbers of the layers that choose their own keys.
        heads: The number of query heads.
        groups: The number of groups of heads that share their keys.
        head_dim: The width of a query and a key.
        scale: The factor on the logits. It is not compared, as stretching a model's RoPE may change it.
    """

    target: str
    layers: tuple[int, ...]
    heads: int
    groups: int
    head_dim: int
    scale: float = field(compare=False)

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise ValueError(f"target must be one of {TARGETS}, got {self.target!r}")
        store_counts(self, "heads", "groups", "head_dim")
        if self.heads % self.groups or (self.target != "gqa" and self.groups != 1):
            raise ValueError(
                f'groups must divide the {self.heads} heads, and be 1 unless the target is "gqa", '
                f"got {self.groups}"
            )
        layers = tuple(map(python_number, self.layers)) if isinstance(self.layers, Iterable) else ()
        if not layers or any(type(n) is not int or n < 0 for n in layers) or len(set(layers)) < len(layers):
            raise ValueError(f"layers must list distinct layer numbers, like range(4), got {self.layers!r}")
        object.__setattr__(self, "scale", python_number(self.scale))
        if not isinstance(self.scale, int | float) or not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be a positive number, got {self.scale!r}")
        object.__setattr__(self, "layers", tuple(sorted(layers)))

    @classmethod
    def of(cls, config: LayerConfig, layers: Iterable[int] = (0,)) -> "GateSpec":
        """Describe layers that are all alike.

        Args:
            config: Their dimensions.
            layers: Their numbers.

        Returns:
            The spec of a gate for them.
        """
        heads, groups, scale = config.num_attention_heads, 1, config.softmax_scale
        if isinstance(config, SparseGQAConfig):
            target, groups, width = "gqa", config.num_key_value_heads, config.head_dim
        elif config.index_topk is None:
            target, width = "mla", config.kv_lora_rank + config.qk_rope_head_dim
        else:
            target, heads, width = "indexer", config.index_n_heads, config.index_head_dim
            scale = (heads * width) ** -0.5
        return cls(
            target=target, layers=tuple(layers), heads=heads, groups=groups, head_dim=width, scale=scale
        )

    def __str__(self) -> str:
        regular = self.layers == tuple(range(len(self.layers)))
        layers = f"{len(self.layers)} layers" if regular else f"layers {list(self.layers)}"
        return f"{self.target} in {layers} of {self.heads}/{self.groups} heads x {self.head_dim}"
