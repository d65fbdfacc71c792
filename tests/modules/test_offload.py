"""Latents in host memory give the results of latents on the device."""

import pytest
import torch

from sparse_attn import LatentCache
from sparse_attn.gates import MeanGate, MLPGate


@pytest.mark.parametrize(
    ("target", "kind", "options"),
    [
        ("indexer", MLPGate, {}),
        ("indexer", MLPGate, {"kv_cache": "fp8", "capacity": 700}),
        ("mla", MeanGate, {"kv_cache": "fp8"}),
    ],
)
def test_results_do_not_change(make_gated, states, assert_same, device, target, kind, options):
    layer, x = make_gated(target, device, kind=kind), states(2, 650, device)
    mask = torch.arange(650) >= torch.tensor([[0], [70]])

    def run(cache):
        outputs = []
        for number, (part, real) in enumerate(
            zip(*(t.split([300, 346, 2, 1, 1], 1) for t in (x, mask)), strict=True)
        ):
            outputs.append(layer(part, cache=cache, mask=real))
            if number == 1:
                cache.truncate(600)
                cache.select([1, 0])
        return torch.cat(outputs, 1)

    assert_same(run(LatentCache(**options, offload=True)), run(LatentCache(**options)))


@pytest.mark.gpu
def test_the_gpu_holds_no_latents_and_a_step_replays(make_layer, states, assert_same):
    layer, x = make_layer("cuda"), states(1, 102, "cuda")
    expected, cache = layer(x, cache=LatentCache("fp8")), LatentCache("fp8", capacity=100_000, offload=True)
    before = torch.cuda.memory_allocated()
    layer(x[:, :100], cache=cache)
    assert torch.cuda.memory_allocated() - before < cache.nbytes / 4
    token, graph = x[:, 100:101].clone(), torch.cuda.CUDAGraph()
    layer(token, cache=cache)
    with torch.cuda.graph(graph):
        y = layer(token, cache=cache)
    token.copy_(x[:, 101:])
    graph.replay()
    assert_same(y, expected[:, 101:])


def test_no_gradient_passes(make_layer, states):
    y = make_layer().requires_grad_()(states(1, 9), cache=LatentCache(offload=True))
    with pytest.raises(NotImplementedError, match="offload=True"):
        y.sum().backward()
