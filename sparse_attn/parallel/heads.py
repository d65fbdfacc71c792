"""Tensor parallelism: each rank computes some of the heads, and the ranks add up their outputs."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparse_attn.gates.keys import KeysGateLayer
from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.pooled import PooledGateLayer
from sparse_attn.modules import SparseGQA, SparseMLA
from sparse_attn.parallel.checks import check_inference, check_together
from sparse_attn.parallel.ranks import Ranks
from sparse_attn.selectors import Blocks, GateSelector, Selector, Strata

_Layer = TypeVar("_Layer", SparseMLA, SparseGQA)


def shard_heads(layer: _Layer, *, group: "dist.ProcessGroup | None" = None) -> _Layer:
    """Keep this rank's share of a layer's heads, in place.

    Every rank calls this with the same layer. They then call the layer with the same arguments, each with a
    cache of its own, and each gets the whole output.

    Args:
        layer: A ``SparseGQA`` or a ``SparseMLA``.
        group: The ranks, by default all.

    Returns:
        The layer.
    """
    ranks = Ranks.of(group)
    check_together("shard_heads", layer, (SparseMLA, SparseGQA), ranks, _check_divisible)
    for name in _projections(layer):
        _shard_linear(getattr(layer, name), ranks, by_input=name == "o_proj")
    layer.selector = shard_selector(layer.selector, ranks)
    heads = layer.config.num_attention_heads // ranks.count
    if isinstance(layer, SparseMLA):
        layer.config = replace(layer.config, num_attention_heads=heads)
        layer.__class__ = HeadShardedMLA
    else:
        layer.groups //= ranks.count
        layer.config = replace(layer.config, num_attention_heads=heads, num_key_value_heads=layer.groups)
        layer.__class__ = HeadShardedGQA
    vars(layer)["_ranks"] = ranks
    return layer


def shard_selector(selector: Selector, ranks: Ranks) -> Selector:
    """Return what selects for this rank's share of the attention heads.

    A GQA gate chooses for each group of heads alone, so a rank needs only its own groups' part of it. Every
    rank runs a whole indexer on the same input, and so selects the same tokens.
    """
    if not isinstance(selector, GateSelector):
        return selector
    if selector.layer.spec.target == "mla":
        return _GateOfAllHeads(selector, ranks)
    gate = copy.deepcopy(selector.layer)
    gate.spec = replace(
        gate.spec, heads=gate.spec.heads // ranks.count, groups=gate.spec.groups // ranks.count
    )
    for weight in gate.parameters():  # each has the heads or the groups first
        weight.data = _own_part(weight, 0, ranks)
    return GateSelector(gate, selector.selection, selector.backend)


class _GateOfAllHeads(GateSelector):
    """MLA's heads share one list, which all of them vote on. So the ranks exchange their queries."""

    def __init__(self, whole: GateSelector, ranks: Ranks) -> None:
        super().__init__(whole.layer, whole.selection, whole.backend)
        self._ranks = ranks

    def choose(self, q: Tensor, *arguments: Any, **options: Any) -> Blocks | Strata:
        if q.shape[1] < self.layer.spec.heads:
            q = self._ranks.gather(q.detach()).transpose(0, 1).flatten(1, 2)
        return super().choose(q, *arguments, **options)


class _SumsOutputs:
    _ranks: Ranks

    def run(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        check_inference(self, x)  # type: ignore[arg-type]
        return self._ranks.sum(super().run(x, *arguments, **options))  # type: ignore[misc]


class HeadShardedMLA(_SumsOutputs, SparseMLA):
    pass


class HeadShardedGQA(_SumsOutputs, SparseGQA):
    pass


def _projections(layer: SparseMLA | SparseGQA) -> tuple[str, ...]:
    """Return the names of the linear layers that have weights for each head."""
    if isinstance(layer, SparseGQA):
        return "q_proj", "k_proj", "v_proj", "o_proj"
    return "q_proj" if layer.config.q_lora_rank is None else "q_b_proj", "kv_b_proj", "o_proj"


def _check_divisible(layer: SparseMLA | SparseGQA, ranks: Ranks) -> None:
    field = "num_key_value_heads" if isinstance(layer, SparseGQA) else "num_attention_heads"
    if (heads := getattr(layer.config, field)) % ranks.count:
        raise ValueError(
            f"{field} must be a multiple of the {ranks.count} ranks, got {heads}; "
            f"pass a group whose size divides {heads}"
        )
    for name in _projections(layer):
        if (kind := type(getattr(layer, name))) is not nn.Linear:
            raise ValueError(
                f"{name} must be a plain nn.Linear to be split, got {kind.__module__}.{kind.__name__}; "
                "merge its adapter or dequantise it first"
            )
    gate = layer.selector.layer if isinstance(layer.selector, GateSelector) else None
    if (
        gate is not None
        and gate.spec.target == "gqa"
        and not isinstance(gate, MLPGateLayer | KeysGateLayer | PooledGateLayer)
    ):
        raise ValueError(
            f"the gate must be an MLPGate, KeysGate, PlasGate or MeanGate to split, "
            f"got a {type(gate).__name__}; "
            "use one of those, or keep the layer on one device"
        )


def _shard_linear(linear: nn.Linear, ranks: Ranks, *, by_input: bool) -> None:
    weight, bias = linear.weight, linear.bias
    linear.weight = nn.Parameter(_own_part(weight, int(by_input), ranks), weight.requires_grad)
    linear.out_features, linear.in_features = linear.weight.shape
    if bias is not None and not by_input:
        linear.bias = nn.Parameter(_own_part(bias, 0, ranks), bias.requires_grad)
    elif bias is not None and ranks.own:  # the sum takes rank 0's alone
        linear.bias = nn.Parameter(torch.zeros_like(bias), bias.requires_grad)


def _own_part(weight: Tensor, axis: int, ranks: Ranks) -> Tensor:
    """A copy, so that the whole can be freed."""
    return weight.detach().chunk(ranks.count, axis)[ranks.own].clone(memory_format=torch.contiguous_format)
