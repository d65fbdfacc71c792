"""What is not served raises on every rank, and leaves the group in step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from sparse_attn import Indexer, LatentCache, SequencePool
from sparse_attn.gates import MeanGate, MLPGate
from sparse_attn.gates.base import GateLayer
from sparse_attn.parallel import shard_context, shard_heads
from tests.parallel.cases import assert_same, gqa, mla, pair, states

both = pytest.mark.parametrize("shard", [shard_heads, shard_context])


class OwnIndexer(Indexer):
    pass


def test_layers_that_cannot_be_sharded_are_refused_and_left_whole(world):
    adapted, own_gate, own_indexer = mla(), gqa(MeanGate), mla()
    adapted.o_proj = nn.Sequential(adapted.o_proj)
    own_gate.selector.layer = GateLayer(own_gate.selector.layer.spec, 16, 1)
    own_indexer.indexer = OwnIndexer(own_indexer.config)
    for shard, layer, reason in [
        (shard_heads, mla(num_attention_heads=5), f"num_attention_heads .* of the {world} ranks, got 5"),
        (shard_heads, gqa(num_key_value_heads=1), f"num_key_value_heads .* of the {world} ranks, got 1"),
        (shard_heads, adapted, "o_proj must be a plain nn.Linear"),
        (shard_heads, own_gate, "must be an MLPGate.* got a GateLayer"),
        (shard_heads, nn.Sequential(mla()), "a SparseMLA or SparseGQA, got Sequential"),
        (shard_heads, mla().to("meta"), "on the meta device"),
        (shard_heads, shard_context(mla()), "got one that is sharded"),
        (shard_context, shard_heads(mla()), "got one that is sharded"),
        (shard_context, mla(MLPGate), "must have no gate"),
        (shard_context, gqa(), "a SparseMLA, got SparseGQA"),
        (shard_context, own_indexer, "plain Indexer, got OwnIndexer"),
    ]:
        before = repr(layer)
        with pytest.raises(ValueError, match=reason):
            shard(layer)
        assert repr(layer) == before


def test_one_ranks_mistake_raises_on_all(world):
    last, other_weights = dist.get_rank() == world - 1, mla()
    other_weights.indexer.wk.weight[3, 5] += 1e-6
    for shard, layer, reason in [
        (shard_context, other_weights, f"difference in indexer.wk.weight between ranks 0 and {world - 1}"),
        (shard_context, mla(index_topk=21), "difference in config"),
        (shard_context, mla(MeanGate), "must have no gate"),
        (shard_heads, mla(), "difference in the function called"),
    ]:
        with pytest.raises(ValueError, match=reason):
            shard(layer) if last else shard_context(mla())


@pytest.mark.parametrize(("shard", "make"), [(shard_heads, mla), (shard_heads, gqa), (shard_context, mla)])
def test_training_is_refused_and_a_frozen_layer_needs_no_no_grad(world, shard, make):
    (sharded, whole), x = pair(shard, make()), states(1, 30)
    with torch.enable_grad():
        with pytest.raises(ValueError, match="inference only, got weights"):
            sharded(x)
        with pytest.raises(ValueError, match="inference only, got an x"):
            sharded.requires_grad_(False)(x.clone().requires_grad_())
        y = sharded(x)
    assert_same(y, whole(x))


def test_a_share_of_a_cache_and_a_whole_one_do_not_mix(world):
    layers = pair(shard_context, mla())
    for filler, reader in (layers, layers[::-1]):
        cache = LatentCache()
        filler(states(1, 30), cache=cache)
        with pytest.raises(ValueError, match="start a new cache"):
            reader(states(1, 1), cache=cache)


def test_a_share_of_a_context_is_neither_offloaded_nor_pooled(world):
    layer, pool, x = shard_context(mla()), SequencePool(64), states(1, 3)
    pooled = LatentCache(pool=pool)
    for cache in (pooled, LatentCache(offload=True)):
        with pytest.raises(ValueError, match="without pool or offload"), pool.step({pool.add(): 3}):
            layer(x, cache=cache)


@both
def test_a_group_must_include_this_process(world, shard):
    group = dist.new_group([0])
    with pytest.raises(ValueError, match="group must be a ProcessGroup that this process belongs to"):
        shard(mla(), group=group if dist.get_rank() else [0])


@both
def test_sharding_needs_a_process_group(shard):
    with pytest.raises(ValueError, match="init_process_group"):
        shard(mla())
