"""Caches with a capacity, against those that grow: eagerly, replayed from a CUDA graph, and compiled."""

import pytest
import torch

from sparse_attn import KVCache, LatentCache, SparseGQA, SparseGQAConfig, ops
from sparse_attn.gates import MeanGate, MLPGate, Sampling
from sparse_attn.gates.mlp import Encoder
from sparse_attn.ops import attention, blocks, quantization, sampling, selection
from sparse_attn.ops.rope import Rotation

LAYERS = {
    "indexer": None,
    "gated indexer": ("indexer", 208, MLPGate),
    "gated mla": ("mla", 208, MLPGate),
    "gated gqa": ("gqa", 208, MLPGate),
    "pooled gqa": ("gqa", 208, MeanGate),
    "sampled mla": ("mla", Sampling(0.1), MLPGate),
    "sampled gqa": ("gqa", Sampling(0.1), MLPGate),
}


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def any_layer(request, make_layer, make_gated):
    def make(device):
        if request.param is None:
            return make_layer(device, index_topk=208)
        target, *rule_and_kind = request.param
        return make_gated(target, device, *rule_and_kind)

    return make


def cache_for(layer, capacity=None):
    return (
        KVCache(capacity=capacity) if isinstance(layer, SparseGQA) else LatentCache("fp8", capacity=capacity)
    )


def decode(step, x, prompt):
    return torch.cat([step(token.contiguous()).clone() for token in x[:, prompt:].split(1, 1)], 1)


def prefilled(layer, x, prompt, capacity=None):
    cache = cache_for(layer, capacity)
    layer(x[:, :prompt], cache=cache)
    return cache


def test_steps_match_a_growing_cache(any_layer, states, assert_same, device):
    """From below the budget to above it, over page ends, with padding and a new document."""
    layer, x = any_layer(device), states(2, 320, device)
    mask = torch.ones(2, 320, dtype=torch.bool, device=device)
    mask[0, :5] = mask[1, 255:258] = False
    positions = torch.arange(320, device=device).repeat(2, 1)
    positions[0, 300:] -= 300

    def run(cache):
        spans = [slice(0, 190), *(slice(t, t + 1) for t in range(190, 310)), slice(310, 319), slice(319, 320)]
        parts = [layer(x[:, s], cache=cache, mask=mask[:, s], position_ids=positions[:, s]) for s in spans]
        assert cache.length == 320
        return torch.cat(parts, 1)[mask]

    assert_same(run(cache_for(layer, 320)), run(cache_for(layer)))


def test_a_static_cache_stays_in_place(make_layer, states, assert_same, device):
    layer, x = make_layer(device), states(2, 80, device)
    static, growing = prefilled(layer, x, 70, 100), prefilled(layer, x, 70)
    held = static.buffers["latents"].data_ptr(), static.nbytes
    for cache in (static, growing):
        cache.truncate(65)
        cache.select([1, 1])
    assert_same(*(decode(lambda token, c=cache: layer(token, cache=c), x, 70) for cache in (static, growing)))
    static.truncate(0)
    assert_same(
        decode(lambda token: layer(token, cache=static), x, 70), layer(x[:, 70:], cache=cache_for(layer))
    )
    assert (static.buffers["latents"].data_ptr(), static.nbytes) == held

    static.select([0, 1, 0])
    assert static.length == 10 and layer(states(3, 1, device), cache=static).isfinite().all()
    static.truncate(0)
    assert_same(layer(x[:1], cache=static), layer(x[:1], cache=cache_for(layer)))


def test_a_cache_made_in_inference_mode_works_outside_it(make_layer, states, assert_same):
    layer, x = make_layer(), states(1, 12)
    with torch.inference_mode():
        cache = prefilled(layer, x, 11, 16)
    assert_same(layer(x[:, 11:], cache=cache), layer(x, cache=cache_for(layer))[:, 11:])


def test_a_full_cache_refuses_more_and_keeps_what_it_has(make_layer, states, assert_same, device):
    layer, x = make_layer(device), states(1, 65, device)
    cache = prefilled(layer, x, 63, 64)
    with pytest.raises(ValueError, match="capacity of 64, got 63 cached and 2 new"):
        layer(x[:, 63:], cache=cache)
    last = layer(x[:, 63:64], cache=cache)
    with pytest.raises(ValueError, match="capacity of 64, got 64 cached and 1 new"):
        layer(x[:, 64:], cache=cache)
    cache.truncate(63)
    assert torch.equal(layer(x[:, 63:64], cache=cache), last)


@pytest.mark.parametrize("capacity", [0, -1, 1.5, True, 2**24 + 1])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises(ValueError, match="capacity must be an integer from 1"):
        LatentCache(capacity=capacity)


def captured(layer, cache, token):
    """A step as a function that replays one graph. Capturing fails if anything waits for the GPU."""
    length, token = cache.length, token.clone()
    layer(token, cache=cache)
    cache.truncate(length)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(token, cache=cache)

    def step(new):
        token.copy_(new)
        graph.replay()
        return y

    return step


@pytest.mark.gpu
def test_one_graph_replays_as_the_lengths_grow(any_layer, states):
    layer, x = any_layer("cuda"), states(2, 320, "cuda")
    cache, eager = prefilled(layer, x, 190, 320), prefilled(layer, x, 190, 320)
    step = captured(layer, cache, x[:, :1])
    expected = decode(lambda token: layer(token, cache=eager), x, 190)
    assert torch.equal(decode(step, x, 190), expected) and cache.length == 320

    assert step(x[:, :1]).isnan().all() and step(x[:, :1]).isnan().all() and cache.length == 320
    cache.truncate(300)
    assert torch.equal(decode(step, x, 300), expected[:, -20:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "any_layer", [LAYERS[name] for name in ("indexer", "gated indexer", "sampled mla")], indirect=True
)
def test_a_compiled_step_matches(any_layer, states, assert_same):
    layer, x = any_layer("cuda"), states(2, 320, "cuda")
    cache, eager = prefilled(layer, x, 190, 320), prefilled(layer, x, 190, 320)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = decode(lambda token: compiled(token, cache=cache), x, 190)
    assert_same(found, decode(lambda token: layer(token, cache=eager), x, 190))


def test_a_step_traces_to_one_graph_of_kernels(any_layer, states, monkeypatch):
    """Meta tensors have no values to wait for, and take the kernels' path without running them."""
    for module in (ops, attention, blocks, quantization, sampling, selection):
        monkeypatch.setattr(module, "resolve_backend", lambda *_: "hopper")
    monkeypatch.setattr(Encoder, "has_kernel", lambda _: True)
    layer, x, graphs = any_layer("meta").bfloat16(), states(2, 303, "meta").bfloat16(), []
    cache = prefilled(layer, x, 300, 1000)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    decode(lambda token: compiled(token, cache=cache), x, 300)
    (graph,) = graphs
    assert "sparse_mla" in graph.code or "block_sparse_attention" in graph.code


def test_layers_with_different_rope_are_each_compiled_whole():
    """The second compilation makes the number that changed a symbol."""
    torch.compiler.reset()
    positions = torch.arange(5)
    rotate = torch.compile(lambda config: Rotation.at(positions, config).cos, fullgraph=True, backend="eager")
    for theta in (1e4, 5e5, 1e6):
        config = SparseGQAConfig(head_dim=4, rope_parameters={"rope_type": "default", "rope_theta": theta})
        Rotation.at(positions, config)
        torch.testing.assert_close(rotate(config)[:, 0, 0, 1], (positions / theta**0.5).cos())
