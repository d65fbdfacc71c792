"""The dimensions of the layers, and the check of every size and count in the package."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch

_ROPE_KEYS = {
    "default": ("rope_theta",),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
}


def _v32_rope() -> dict[str, Any]:
    return {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }


def _llama_rope() -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 500000.0}


class _WithRope:
    rope_parameters: Mapping[str, Any]
    rope_key: str  # the same as text, since torch.compile turns a float that it saw change into a symbol

    def _store_rope(self) -> None:
        rope = _check_rope(self.rope_parameters)
        object.__setattr__(self, "rope_parameters", rope)
        object.__setattr__(self, "rope_key", str(rope))


@dataclass(frozen=True, kw_only=True)
class SparseMLAConfig(_WithRope):
    """The dimensions of a ``SparseMLA``. Fields are named as in transformers, and default to DeepSeek-V3.2's.

    Args:
        hidden_size: The width of the layer's input and output.
        num_attention_heads: The number of query heads.
        q_lora_rank: The width of the query latent. With None there is one ``q_proj``, and an indexer reads
            the layer's input in the latent's place.
        kv_lora_rank: The width of the latent that is cached.
        qk_nope_head_dim: The channels of a query or key head without RoPE.
        qk_rope_head_dim: Those with RoPE, which may be none.
        v_head_dim: The width of a value head.
        index_n_heads: The indexer's query heads.
        index_head_dim: Their width, a power of two.
        index_topk: The budget: how many tokens a query attends to. With None there is no indexer.
        attention_bias: Whether ``q_a_proj``, ``kv_a_proj_with_mqa`` and ``o_proj`` have a bias.
        rope_interleave: Whether attention pairs RoPE channels as (2i, 2i + 1), and not as (i, i + half).
        indexer_rope_interleave: Whether the indexer does, as GLM's.
        rope_parameters: By default YaRN with factor 40. Plain RoPE is
            ``{"rope_type": "default", "rope_theta": 10000.0}``.
    """

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int | None = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int | None = 2048
    attention_bias: bool = False
    rope_interleave: bool = True
    indexer_rope_interleave: bool = False
    rope_parameters: Mapping[str, Any] = field(default_factory=_v32_rope, hash=False)

    def __post_init__(self) -> None:
        _check_sizes(self)
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim must be even, got {self.qk_rope_head_dim}")
        if self.index_topk is not None:
            self._check_indexer()
        self._store_rope()

    @property
    def softmax_scale(self) -> float:
        """The factor on attention logits, with YaRN's correction."""
        rope = self.rope_parameters
        scale = (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] == "yarn":
            scale *= yarn_gain(rope["factor"], rope.get("mscale_all_dim") or 0) ** 2
        return scale

    @property
    def rope_dim(self) -> int:
        return self.qk_rope_head_dim

    def _check_indexer(self) -> None:
        if self.index_head_dim.bit_count() != 1 or self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError(
                "index_head_dim must be a power of two, for the Hadamard transform, and at least "
                f"qk_rope_head_dim ({self.qk_rope_head_dim}), got {self.index_head_dim}"
            )


@dataclass(frozen=True, kw_only=True)
class SparseGQAConfig(_WithRope):
    """The dimensions of a ``SparseGQA``. Fields are named as in transformers, and default to Llama 3 8B's.

    Args:
        hidden_size: The width of the layer's input and output.
        num_attention_heads: The number of query heads.
        num_key_value_heads: The number of KV heads, which must divide it.
        head_dim: The width of a head.
        attention_bias: Whether the four projections have a bias.
        rope_parameters: Plain RoPE or YaRN, by default plain with a ``rope_theta`` of 500000. Channels pair
            as (i, i + half).
    """

    hidden_size: int = 4096
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    attention_bias: bool = False
    rope_parameters: Mapping[str, Any] = field(default_factory=_llama_rope, hash=False)

    def __post_init__(self) -> None:
        _check_sizes(self)
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even, got {self.head_dim}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads must divide num_attention_heads ({self.num_attention_heads}), "
                f"got {self.num_key_value_heads}"
            )
        self._store_rope()

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def rope_dim(self) -> int:
        return self.head_dim


LayerConfig = SparseMLAConfig | SparseGQAConfig


def yarn_gain(factor: float, mscale: float) -> float:
    """How much YaRN enlarges queries and keys when it stretches the context by ``factor``."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def python_number(value: Any) -> Any:
    """Return a NumPy scalar as Python's own, which JSON and kernel keys take, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return ``value``, a Python or NumPy integer from ``least`` to ``most``, as a Python ``int``.

    Raises:
        ValueError: For anything else, a bool included. The message calls it ``name``.
    """
    count = python_number(value)
    is_integer = isinstance(count, int | torch.SymInt) and not isinstance(count, bool)
    if is_integer and least <= count and (most is None or count <= most):
        return count
    if most is not None:
        rule = f"an integer from {least} to {most}"
    else:
        rule = "a positive integer" if least == 1 else f"an integer of {least} or more"
    raise ValueError(f"{name} must be {rule}, got {count!r}")


def store_counts(record: object, *names: str) -> None:
    """Check that the fields ``names`` of a frozen dataclass are positive, and keep them as Python ints."""
    for name in names:
        object.__setattr__(record, name, check_count(name, getattr(record, name)))


def _check_sizes(config: LayerConfig) -> None:
    for size in fields(config):
        value = getattr(config, size.name)
        if size.type is int or (size.type == int | None and value is not None):
            least = 0 if size.name == "qk_rope_head_dim" else 1
            object.__setattr__(config, size.name, check_count(size.name, value, least))


def _check_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checked copy of ``rope``, as the caller's may change."""
    if not isinstance(rope, Mapping) or rope.get("rope_type") not in _ROPE_KEYS:
        raise ValueError(
            f'rope_parameters must have a rope_type of "default" or "yarn", got {rope!r}; '
            'plain RoPE is {"rope_type": "default", "rope_theta": 10000.0}'
        )
    rope = {key: python_number(value) for key, value in rope.items()}
    for key in _ROPE_KEYS[rope["rope_type"]]:
        if not isinstance(rope.get(key), int | float) or not 0 < rope[key] < math.inf:
            raise ValueError(f"rope_parameters[{key!r}] must be a positive number, got {rope.get(key)!r}")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise ValueError(
            f"rope_parameters['partial_rotary_factor'] must be 1, got {rope['partial_rotary_factor']}; "
            "qk_rope_head_dim or head_dim says how many channels rotate"
        )
    return rope
