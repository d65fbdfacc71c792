"""The layer on the kernels, with the paper's sizes."""

import importlib

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sparse_attn import KVCache, NativeSparseAttention, NSAConfig, SequencePool
from sparse_attn.nsa import selector

pytestmark = pytest.mark.gpu
HIDDEN = 256


def make(heads=16, groups=1, backend="auto", **fields):
    config = NSAConfig(hidden_size=HIDDEN, num_attention_heads=heads, num_key_value_heads=groups, **fields)
    return randomise(NativeSparseAttention(config, backend=backend))


def randomise(layer):
    for weight in layer.parameters():
        weight.data = torch.randn_like(weight) * weight.shape[-1] ** -0.5
    return layer.to("cuda", torch.bfloat16)


def states(*shape):
    return torch.randn(*shape, HIDDEN).to("cuda", torch.bfloat16)


def error(actual, expected, dim=None):
    return (actual.double() - expected.double()).norm(dim=dim) / expected.double().norm(dim=dim)


def assert_same_but_for_ties(actual, expected):
    """Rounding can swap two blocks of nearly equal rank, which changes those few tokens by more."""
    errors = error(actual, expected, dim=-1).flatten()
    assert errors.quantile(0.8) < 0.02
    assert errors.max() < 0.5


@pytest.mark.parametrize(
    ("heads", "groups", "dtype"),
    [(16, 1, torch.bfloat16), (8, 2, torch.bfloat16), (2, 2, torch.bfloat16), (16, 1, torch.float16)],
    ids=str,
)
def test_outputs_and_gradients_equal_the_reference_on_the_same_blocks(heads, groups, dtype, monkeypatch):
    layer, x = make(heads, groups).to(dtype), states(2, 2500).to(dtype).requires_grad_()
    twin = NativeSparseAttention(layer.config, backend="reference").cuda().double()
    twin.load_state_dict(layer.state_dict())
    monkeypatch.setattr(twin, "kernel_dtypes", (torch.float64,))
    monkeypatch.setattr("sparse_attn.reference.chunks.CHUNK_ELEMENTS", 1 << 25)
    position_ids = torch.stack([torch.arange(2500), torch.cat([torch.arange(n) for n in (37, 2203, 260)])])
    call = {"position_ids": position_ids, "mask": torch.rand(2, 2500) > 0.02 * (position_ids > 0)}
    choose_blocks, choices = selector.choose_blocks, []

    def first_choice(*arguments, **options):
        choices.append(choose_blocks(*arguments, **options))
        return choices[0]

    monkeypatch.setattr(selector, "choose_blocks", first_choice)
    actual, expected, upstream = layer(x, **call), twin(x.double(), **call), states(2, 2500).to(dtype)
    assert (choices[0] != choices[1]).any(-1).float().mean() < 0.15  # near ties
    assert error(actual, expected) < 0.01
    gradients = torch.autograd.grad(actual, [x, *layer.parameters()], upstream)
    exact = torch.autograd.grad(expected, [x, *twin.parameters()], upstream.double())
    assert max(map(error, gradients, exact)) < 0.03


def test_compiled_gradients_equal_eager_ones():
    layer, x, upstream = make(), states(1, 2500).requires_grad_(), states(1, 2500)
    eager, compiled = (
        torch.autograd.grad(forward(x), [x, *layer.parameters()], upstream)
        for forward in (layer, torch.compile(layer, backend="aot_eager"))
    )
    assert max(map(error, compiled, eager)) < 0.01


def test_later_tokens_never_change_an_earlier_output():
    layer, x = make(), states(1, 2500)
    changed = torch.cat([x[:, :2077], 9 * states(1, 423)], 1)
    assert error(layer(changed)[:, :2077], layer(x)[:, :2077], dim=-1).max() < 0.01


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_replayed_or_compiled_step_equals_prefill(compiled):
    layer, x, cache = make(), states(2, 2100), KVCache(capacity=4096)
    layer(x[:, :2029], cache=cache)
    token = x[:, 2029:2030].clone()
    layer(token, cache=cache)
    if compiled:
        step = torch.compile(layer, fullgraph=True, backend="aot_eager")
        outputs = [step(part, cache=cache) for part in x[:, 2030:].split(1, 1)]
    else:
        graph, outputs = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            y = layer(token, cache=cache)
        for part in x[:, 2030:].split(1, 1):
            token.copy_(part)
            graph.replay()
            outputs.append(y.clone())
    assert_same_but_for_ties(torch.cat(outputs, 1), layer(x)[:, 2030:])


@torch.no_grad()
def test_a_pool_s_steps_equal_prefill():
    layer, x, pool = make(), states(1, 2100), SequencePool(8192)
    cache, first, second = KVCache(pool=pool), pool.add(), pool.add()
    with pool.step({first: 2060}):
        layer(x[:, :2060], cache=cache)
    with pool.step({first: 40, second: 2100}):
        actual = layer(torch.cat([x[:, 2060:], x], 1), cache=cache)
    assert_same_but_for_ties(actual, torch.cat([layer(x)[:, 2060:], layer(x)], 1))


def test_deterministic_mode_repeats_the_gradients(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    layer, x = make(), states(1, 1500).requires_grad_()
    usual = torch.autograd.grad(layer(x).square().sum(), x)[0]
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(layer(x).square().sum(), x)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert first.equal(second)
    assert error(first, usual) < 0.01


@torch.no_grad()
def test_a_state_dict_of_flash_linear_attention_gives_its_outputs(monkeypatch):
    def window_attention(q, k, v, causal, window_size):
        """In the place of flash-attn, which it would need for this branch."""
        distance = torch.arange(q.shape[1], device="cuda")[:, None] - torch.arange(q.shape[1], device="cuda")
        heads, seen = (x.transpose(1, 2) for x in (q, k, v)), (distance >= 0) & (distance <= window_size[0])
        return scaled_dot_product_attention(*heads, seen, enable_gqa=True).transpose(1, 2)

    sizes = {"hidden_size": HIDDEN, "num_heads": 64, "num_kv_heads": 4, "head_dim": 128, "qkv_bias": True}
    theirs = randomise(pytest.importorskip("fla.layers.nsa").NativeSparseAttention(**sizes))
    monkeypatch.setattr(importlib.import_module("fla.ops.nsa.parallel"), "flash_attn_func", window_attention)
    ours, x = NativeSparseAttention(NSAConfig.from_fla(**sizes)).to("cuda", torch.bfloat16), states(1, 2100)
    ours.load_state_dict(theirs.state_dict())
    actual, expected = ours(x), theirs(x)[0]
    assert_same_but_for_ties(actual, expected)
