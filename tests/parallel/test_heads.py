"""Tensor parallelism against one process."""

import pytest
import torch
import torch.distributed as dist

from sparse_attn import KVCache, LatentCache
from sparse_attn.gates import BlockRange, FixedBudget, MeanGate, MLPGate, PlasGate
from sparse_attn.parallel import shard_heads
from tests.parallel.cases import (
    assert_same,
    assert_same_on_all_ranks,
    gqa,
    in_calls,
    mla,
    pair,
    ragged,
    states,
)


@pytest.mark.parametrize(
    ("fields", "dtype", "cache"),
    [
        ({"attention_bias": True}, torch.float32, {}),
        ({"q_lora_rank": None}, torch.float32, {"kv_cache": "fp8", "capacity": 80}),
        ({"index_topk": None}, torch.float32, {}),
        ({}, torch.bfloat16, {}),
    ],
)
def test_mla_matches_one_process_in_prefill_chunks_and_decode(world, fields, dtype, cache):
    x, marks = states(4, 70).to(dtype), ragged(70)
    layers = pair(shard_heads, mla(**fields).to(dtype))
    assert_same(*(in_calls(layer, LatentCache(**cache), [1, 40, 27, 1, 1], x, **marks) for layer in layers))


@pytest.mark.parametrize(
    "fields",
    [
        {"index_topk": 200},
        {"gate": MLPGate, "selection": 208},
        {"gate": MLPGate, "selection": 208, "index_topk": None},
    ],
)
def test_mla_matches_after_a_dense_start_and_behind_a_gate(world, fields):
    layers = pair(shard_heads, mla(kv_lora_rank=32, **fields))
    assert_same(*(in_calls(layer, LatentCache(), [200, 99, 1], states(1, 300)) for layer in layers))


def test_every_rank_picks_what_one_process_does(world):
    layers = pair(shard_heads, mla(index_n_heads=1))  # half of one head's scores tie at 0
    picks, expected = (layer.indexer(states(2, 90), states(2, 90, 32)) for layer in layers)
    assert torch.equal(picks, expected)
    assert_same_on_all_ranks(picks)


@pytest.mark.parametrize(
    ("gate", "selection"),
    [
        (None, None),
        (MLPGate, 208),
        (MeanGate, FixedBudget(208)),
        (PlasGate, BlockRange(2, 4, head_union=True)),
    ],
)
def test_gqa_matches_one_process_with_its_share_of_the_cache(world, gate, selection):
    layers, caches = pair(shard_heads, gqa(gate, selection, attention_bias=True)), (KVCache(), KVCache())
    mask = torch.arange(300) >= torch.tensor([[0], [13]])
    outputs = (
        in_calls(layer, cache, [100, 198, 1, 1], states(2, 300), mask=mask)
        for layer, cache in zip(layers, caches, strict=True)
    )
    assert_same(*outputs)
    assert caches[0].nbytes * world == caches[1].nbytes


def test_a_rank_holds_only_its_heads_weights(world):
    layers = pair(shard_heads, mla())
    for name in ("q_b_proj", "kv_b_proj", "o_proj"):
        own, whole = (getattr(layer, name).weight.untyped_storage().nbytes() for layer in layers)
        assert own * world == whole
    assert layers[0].state_dict().keys() == layers[1].state_dict().keys()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens_give_no_output(world, shape):
    assert shard_heads(mla())(states(*shape)).shape == (*shape, 64)


def test_a_group_leaves_the_other_ranks_alone(world):
    group = dist.new_group(list(range(1, world)))
    if dist.get_rank():
        layers = pair(shard_heads, mla(attention_bias=True), group=group)
        torch.testing.assert_close(*(layer(states(1, 30)) for layer in layers), atol=1e-4, rtol=0)
