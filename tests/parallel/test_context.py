"""Context parallelism against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sparse_attn import LatentCache, ops
from sparse_attn.modules import layer as core
from sparse_attn.parallel import context, shard_context
from sparse_attn.parallel.ranks import Ranks
from sparse_attn.parallel.topk import global_topk
from tests.parallel.cases import assert_same, in_calls, mla, pair, ragged, states

CALLS = [1, 1, 9, 120, 1, 1, 0, 65, 1]  # a rank has no token, then fewer than k, at last two pages
TOKENS = sum(CALLS)


@pytest.mark.parametrize(
    ("fields", "dtype", "cache"),
    [
        ({"attention_bias": True}, torch.float32, {}),
        ({"index_topk": 2}, torch.float32, {"kv_cache": "fp8"}),
        ({"q_lora_rank": None}, torch.float32, {"capacity": TOKENS}),
        ({"index_topk": None, "kv_lora_rank": 32}, torch.float32, {"capacity": TOKENS}),
        ({}, torch.bfloat16, {}),
        ({}, torch.bfloat16, {"kv_cache": "fp8", "capacity": 384}),
    ],
)
def test_it_matches_one_process_in_prefill_chunks_and_decode(world, fields, dtype, cache):
    x, marks = states(4, TOKENS).to(dtype), ragged(TOKENS)
    layers = pair(shard_context, mla(**fields).to(dtype))
    assert_same(*(in_calls(layer, LatentCache(**cache), CALLS, x, **marks) for layer in layers))


def test_it_matches_the_dense_start_of_one_process(world):
    layers = pair(shard_context, mla(index_topk=200, num_attention_heads=1))
    assert_same(*(in_calls(layer, LatentCache("fp8"), [195, 9], states(1, 204)) for layer in layers))


def test_a_long_call_runs_in_chunks_and_scores_in_bounded_pieces(world):
    sharded, whole = pair(shard_context, mla())
    x, marks = states(4, 150), ragged(150)
    with (
        mock.patch.object(core, "CHUNK_TOKENS", 200),
        mock.patch.object(context, "SCORES_AT_ONCE", 50_000),
        mock.patch.object(ops, "index_scores", wraps=ops.index_scores) as scoring,
    ):
        y = sharded(x, **marks)
    assert_same(y, whole(x, **marks))
    assert max(len(call.args[0]) for call in scoring.call_args_list) < 100


@pytest.mark.parametrize("scores", ["distinct", "half tied", "all tied", "some NaN"])
def test_every_rank_picks_what_one_process_does(world, scores):
    layer, x = mla(index_n_heads=1 if scores == "half tied" else 16), states(4, TOKENS)
    if scores == "all tied":
        layer.indexer.weights_proj.weight.zero_()
    if scores == "some NaN":
        x[:, 3::4] = torch.nan
    inputs = x, states(4, TOKENS, 32, seed=2)
    picks = (
        in_calls(one.indexer, LatentCache(), CALLS, *inputs, **ragged(TOKENS))
        for one in pair(shard_context, layer)
    )
    assert torch.equal(*picks)


@pytest.mark.parametrize("k", [1, 7, 40, 100])
def test_the_global_top_k_orders_ties_infinities_and_nan_like_one_row(world, k):
    torch.manual_seed(k)
    values = torch.tensor([torch.nan, -torch.inf, -1, -0.0, 0.0, 1, 1 + 2**-23, torch.inf])
    scores = values[torch.randint(840, (400, 60)) % torch.randint(1, 9, (400, 1))]
    scores[:50, ::world] = torch.inf  # all the best are on one rank
    starts, ends = torch.randint(61, (2, 400), dtype=torch.int32).sort(0).values
    own = torch.arange(dist.get_rank(), 60, world)
    windows = ((own < bound[:, None]).sum(1, dtype=torch.int32) for bound in (starts, ends))
    picks = global_topk(scores[:, own], k, *windows, Ranks.of(None), "auto")
    assert torch.equal(picks, ops.topk(scores, k, starts=starts, ends=ends))


@pytest.mark.parametrize("cache", [{}, {"kv_cache": "fp8", "capacity": 760}])
def test_a_rank_stores_only_its_share(world, cache):
    caches = LatentCache(**cache), LatentCache(**cache)
    for layer, own in zip(pair(shard_context, mla(index_topk=2)), caches, strict=True):
        with torch.enable_grad():  # under which a cache writes in another way
            layer.requires_grad_(False)(states(1, 760), cache=own)  # 12 pages, spare columns included
    assert caches[0].length == 760
    assert caches[0].nbytes * world == caches[1].nbytes


@pytest.mark.parametrize("capacity", [None, 150])
def test_the_cache_can_be_truncated_and_reordered(world, capacity):
    def run(layer):
        cache = LatentCache(capacity=capacity)
        layer(states(4, 140), cache=cache, **ragged(140))
        cache.truncate(101)
        cache.select([2, 0, 0])
        return in_calls(layer, cache, [1, 30, 1], states(3, 32, seed=2))

    assert_same(*map(run, pair(shard_context, mla())))


def test_a_replayed_step_too_many_returns_nan_and_spoils_no_token(world):
    def run(layer):
        cache, x = LatentCache(capacity=128), states(1, 128)
        layer(x, cache=cache)
        with mock.patch("sparse_attn.cache.planners.is_recording", return_value=True):
            assert layer(states(1, 1, seed=2), cache=cache).isnan().all()
        cache.truncate(127)
        return layer(x[:, -1:], cache=cache)

    assert_same(*map(run, pair(shard_context, mla(index_topk=128))))


def test_a_call_that_raises_adds_no_token(world):
    (sharded, whole), cache, x = pair(shard_context, mla()), LatentCache(), states(2, 60)
    sharded(x[:, :31], cache=cache)
    with mock.patch.object(ops, "merge_attention", side_effect=MemoryError), pytest.raises(MemoryError):
        sharded(states(2, 100, seed=2), cache=cache)
    assert_same(sharded(x[:, 31:], cache=cache), whole(x)[:, 31:])


def test_a_group_leaves_the_other_ranks_alone(world):
    group = dist.new_group(list(range(1, world)))
    if dist.get_rank():
        layers = pair(shard_context, mla(), group=group)
        outputs = (in_calls(layer, LatentCache(), [64, 1], states(1, 65)) for layer in layers)
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
