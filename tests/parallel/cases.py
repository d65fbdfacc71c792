"""Seeded layers and inputs, the same on every rank."""

import copy

import torch
import torch.distributed as dist

from sparse_attn import SparseGQA, SparseGQAConfig, SparseMLA, SparseMLAConfig
from sparse_attn.gates import GateSpec

MLA = {
    "hidden_size": 64,
    "num_attention_heads": 6,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "index_n_heads": 16,
    "index_topk": 20,
}
GQA = {"hidden_size": 64, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 32}


def mla(gate=None, selection=None, **fields):
    return _seeded(SparseMLA, SparseMLAConfig(**MLA | fields), gate, selection)


def gqa(gate=None, selection=None, **fields):
    return _seeded(SparseGQA, SparseGQAConfig(**GQA | fields), gate, selection)


def _seeded(kind, config, gate, selection):
    """Activations are all of about unit size."""
    torch.manual_seed(0)
    if gate is not None:
        gate = gate(GateSpec.of(config), block_size=16)
        for weight in gate.parameters():
            weight.data += torch.randn_like(weight) * 0.03
    layer = kind(config, gate=gate, selection=selection)
    for weight in layer.parameters():
        noise = torch.randn_like(weight)
        weight.data = noise * weight.shape[1] ** -0.5 if weight.ndim == 2 else 1 + noise / 4
    return layer


def pair(shard, layer, **options):
    """Return a sharded copy of ``layer``, and ``layer``."""
    return shard(copy.deepcopy(layer), **options), layer


def states(batch, seq, width=64, seed=1):
    return torch.randn(batch, seq, width, generator=torch.Generator().manual_seed(seed))


def ragged(seq):
    """Four rows: whole, padded on the left, with holes and three documents, and of padding only."""
    mask = torch.ones(4, seq, dtype=torch.bool)
    mask[1, : seq // 2], mask[2, 5::7], mask[3] = False, False, False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for first in (seq // 3, seq // 3 + 2):
        mask[2, first], positions[2, first:] = True, torch.arange(seq - first)
    return {"mask": mask, "position_ids": positions}


def in_calls(layer, cache, lengths, *inputs, **marks):
    """Return the outputs for ``inputs``, fed in calls of ``lengths``."""
    outputs, first = [], 0
    for length in lengths:
        span, first = slice(first, first + length), first + length
        own = {name: mark[:, span] for name, mark in marks.items()}
        outputs.append(layer(*(part[:, span] for part in inputs), cache=cache, **own))
    return torch.cat(outputs, 1)


def assert_same(actual, expected):
    """Sums run in another order, which moves bfloat16 by a step or two. A wrong pick moves it by more."""
    coarse = actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual, expected, atol=0.03 if coarse else 1e-4, rtol=2**-6 if coarse else 0)
    assert_same_on_all_ranks(actual)


def assert_same_on_all_ranks(tensor):
    first = tensor.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)
