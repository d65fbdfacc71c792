"""Tensor parallelism: each rank computes some of the heads, and the ranks add up their outputs."""

from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparse_attn.gates.mlp import MLPGateLayer
from sparse_attn.gates.pooled import PooledGateLayer
from sparse_attn.modules import SparseGQA, SparseMLA
from sparse_attn.modules.mla import Picks
from sparse_attn.parallel._checks import check_inference, check_together
from sparse_attn.parallel._ranks import Ranks

_Layer = TypeVar("_Layer", SparseMLA, SparseGQA)


def shard_heads(layer: _Layer, *, group: "dist.ProcessGroup | None" = None) -> _Layer:
    """Keep this rank's share of the heads of ``layer``, in place, and return the layer.

    Every rank of ``group``, by default all, calls this with the same layer. They then call the layer with
    the same arguments, each with a cache of its own, and each gets the whole output.
    """
    ranks = Ranks.of(group)
    check_together("shard_heads", layer, (SparseMLA, SparseGQA), ranks, _check_divisible)
    for name in _projections(layer):
        _shard_linear(getattr(layer, name), ranks, by_input=name == "o_proj")
    heads = layer.config.num_attention_heads // ranks.count
    if isinstance(layer, SparseMLA):
        layer.config = replace(layer.config, num_attention_heads=heads)
        layer.__class__ = HeadShardedMLA
    else:
        groups = layer.config.num_key_value_heads // ranks.count
        layer.config = replace(layer.config, num_attention_heads=heads, num_key_value_heads=groups)
        if layer.gating is not None:
            gate = layer.gating.layer
            gate.spec = replace(gate.spec, heads=heads, groups=groups)
            for module in gate.modules():  # each of a gate's weights has the heads or the groups first
                for name, weight in list(module.named_buffers(recurse=False)):
                    setattr(module, name, _own_part(weight, 0, ranks))
        layer.__class__ = HeadShardedGQA
    vars(layer)["_ranks"] = ranks
    return layer


class HeadShardedMLA(SparseMLA):
    """Every rank runs the whole indexer on the same input, and so picks the same tokens."""

    _ranks: Ranks

    def _run(self, x: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, Picks | None]:
        check_inference(self, x)
        y, picks = super()._run(x, *rest, **options)
        return self._ranks.sum(y), picks


class HeadShardedGQA(SparseGQA):
    """A gate chooses for each group of heads alone, so a rank needs only its own groups' part of it."""

    _ranks: Ranks

    def _run(self, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        check_inference(self, x)
        return self._ranks.sum(super()._run(x, *rest, **options))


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
    if layer.gating is None:
        return
    gate = layer.gating.layer
    if gate.spec.target == "mla":
        raise ValueError(
            "an MLA layer's gate must stand in front of an indexer, got one that picks by all the attention "
            "heads, which no rank would have; add an indexer, or keep the layer on one device"
        )
    if gate.spec.target == "gqa" and type(gate) not in (MLPGateLayer, PooledGateLayer):
        raise ValueError(
            f"the gate must be an MLPGate, a PlasGate or a MeanGate to split, got a {type(gate).__name__}; "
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
