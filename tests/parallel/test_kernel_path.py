"""The calls that only CUDA tensors make."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sparse_attn import LatentCache, ops
from sparse_attn.parallel import shard_context, shard_heads
from tests.parallel.cases import in_calls, mla, pair, ragged, states

pytestmark = pytest.mark.parametrize("shard", [shard_heads, shard_context])


@pytest.mark.parametrize("cache", [{}, {"kv_cache": "fp8", "capacity": 100}])
def test_a_step_passes_the_kernels_checks_and_reads_no_value(world, shard, cache):
    """Meta tensors have no values to wait for, and the kernel ops only allocate their results for them."""
    layer = shard(mla()).to("meta", torch.bfloat16)
    x, cache = states(2, 51).to("meta", torch.bfloat16), LatentCache(**cache)
    with ExitStack() as patches:
        for module in (ops, ops.attention, ops.selection):
            patches.enter_context(mock.patch.object(module, "resolve_backend", return_value="hopper"))
        layer(x[:, :50], cache=cache)
        assert layer(x[:, 50:], cache=cache).shape == (2, 1, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [{}, {"kv_cache": "fp8", "capacity": 200}])
def test_ranks_on_one_card_match_one_process(world, shard, cache):
    layers = pair(shard, mla().to("cuda", torch.bfloat16))
    x, calls = states(4, 200).to("cuda", torch.bfloat16), [1, 1, 130, 66, 1, 1]
    outputs = (in_calls(layer, LatentCache(**cache), calls, x, **ragged(200)) for layer in layers)
    torch.testing.assert_close(*outputs, atol=0.04, rtol=2**-6)


@pytest.mark.gpu
def test_a_step_over_nccl_replays_as_a_cuda_graph(world, shard):
    group = dist.new_group([0], backend="nccl")  # NCCL takes one rank a card
    if dist.get_rank():
        return
    sharded, whole = pair(shard, mla().to("cuda", torch.bfloat16), group=group)
    x, cache = states(2, 70).to("cuda", torch.bfloat16), LatentCache("fp8", capacity=100)
    expected = in_calls(whole, LatentCache("fp8"), [60] + [1] * 10, x)
    in_calls(sharded, cache, [60, 1], x)
    token, graph = x[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = sharded(token, cache=cache)
    for position in range(61, 70):
        token.copy_(x[:, position, None])
        graph.replay()
        torch.testing.assert_close(y[:, 0], expected[:, position], atol=0.04, rtol=2**-6)
