"""``SparseMLA`` against float64 attention with expanded keys and values, and against itself."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

from sparse_attn import LatentCache, SparseMLA, SparseMLAConfig, ops
from sparse_attn.modules import layer as core
from sparse_attn.modules import mla


def v32_rope(x):
    """DeepSeek-V3.2's YaRN on interleaved pairs of ``x`` [seq, heads, 64]."""
    pair = torch.arange(32).double()
    stretched = ((pair - 10) / (23 - 10)).clamp(0, 1)
    frequencies = 10000 ** (-pair / 32) * (1 - stretched + stretched / 40)
    turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * frequencies)
    return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turn).flatten(-2)


def own_picks(layer, x):
    return layer.indexer(x, layer.q_a_layernorm(layer.q_a_proj(x)))[0].cpu().long()


def exact_attention(layer, x, picks, copies=None):
    """Attend ``x`` [seq, hidden] to ``picks`` [seq, k], with a float64 ``layer`` on the CPU.

    ``copies`` [seq, seq] says how many times each key counts.
    """
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).unflatten(1, (8, 80))
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([512, 64], 1)
    k, v = layer.kv_b_proj(layer.kv_a_layernorm(latent)).unflatten(1, (8, 40)).split([16, 24], 2)
    q = torch.cat([q[..., :16], v32_rope(q[..., 16:])], 2)
    k = torch.cat([k, v32_rope(k_rope[:, None]).expand(-1, 8, -1)], 2)
    logits = torch.einsum("thd,shd->hts", q, k) * 80**-0.5 * (1 + 0.1 * math.log(40)) ** 2
    logits = logits if copies is None else logits + copies.log()
    picked = (picks[:, :, None] == torch.arange(len(x))).any(1)
    weights = logits.masked_fill(~picked, -torch.inf).softmax(-1)
    return layer.o_proj(torch.einsum("hts,shd->thd", weights, v).flatten(1))


def expected_from(layer, x):
    return exact_attention(copy.deepcopy(layer).cpu().double(), x[0].cpu().double(), own_picks(layer, x))[
        None
    ]


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("budget", "bias"), [(4, False), (65, True), (500, False)])
def test_matches_float64_attention(make_layer, states, assert_same, device, budget, bias):
    layer, x = make_layer(device, index_topk=budget, attention_bias=bias), states(1, 131, device)
    assert_same(layer(x), expected_from(layer, x))


@pytest.mark.parametrize(("budget", "seq", "dense"), [(530, 530, 530), (530, 700, 512), (500, 700, 0)])
def test_the_start_of_a_prompt_that_fits_the_budget_is_attended_densely(
    make_layer, states, assert_same, monkeypatch, device, budget, seq, dense
):
    layer, x, queries, sparse_mla = (
        make_layer(device, index_topk=budget),
        states(1, seq, device),
        [],
        ops.sparse_mla,
    )
    monkeypatch.setattr(
        ops, "sparse_mla", lambda q, *a, **k: queries.append(len(q)) or sparse_mla(q, *a, **k)
    )
    assert_same(layer(x), expected_from(layer, x))
    assert sum(queries) == seq - dense


@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_the_dense_path_changes_no_result(make_layer, states, assert_same, monkeypatch, device, kv_cache):
    layer, x = make_layer(device, index_topk=384), states(2, 501, device)
    padded = torch.arange(500, device=device) >= torch.tensor([[0], [9]], device=device)

    def run(mask):
        cache = LatentCache(kv_cache)
        return torch.cat(
            [layer(x[:, :500], cache=cache, mask=mask)[:, 9:], layer(x[:, 500:], cache=cache)], 1
        )

    monkeypatch.setattr(mla, "DENSE_FROM", 64)
    found = run(None), run(padded)
    monkeypatch.setattr(mla, "DENSE_FROM", 10**6)
    for actual, expected in zip(found, (run(None), run(padded)), strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_layers_keep_their_dtype(make_layer, states, device, dtype):
    layer, x = make_layer(device, index_topk=16).to(dtype), states(1, 70, device).to(dtype)
    y = layer(x)
    assert y.dtype == dtype
    assert relative_error(y, expected_from(layer, x)) < 0.025  # some ten roundings of up to 2^-8 each


def test_fp8_cache_is_close_and_smaller(make_layer, states, assert_same, device):
    layer, x = make_layer(device, index_topk=16), states(1, 128, device)
    cache = LatentCache("fp8")
    y = layer(x, cache=cache)
    assert 0.01 < relative_error(y, expected_from(layer, x)) < 0.06  # FP8 rounds by 2.6% on average
    assert cache.nbytes == 128 * (656 + 128 + 4)
    cache.truncate(127)
    assert relative_error(layer(x[:, 127:], cache=cache), y[:, 127:].cpu().double()) < 0.02


@pytest.mark.parametrize("budget", [4, 8])
def test_cached_steps_equal_one_call(make_layer, states, assert_same, device, budget):
    layer, x, cache = make_layer(device, index_topk=budget), states(2, 12, device), LatentCache()
    assert_same(torch.cat([layer(part, cache=cache) for part in x.split([7, 4, 1], 1)], 1), layer(x))


def test_chunks_inside_the_layer_change_nothing(make_layer, states, assert_same, device, monkeypatch):
    layer, x = make_layer(device, index_topk=8), states(3, 70, device)
    mask = states(3, 70, device, seed=2)[..., 0] > -0.5
    whole = layer(x, mask=mask)
    monkeypatch.setattr(core, "CHUNK_TOKENS", 21)
    assert_same(layer(x, mask=mask), whole)


@pytest.mark.parametrize("budget", [4, 100])
def test_padding_anywhere_is_never_read(make_layer, states, assert_same, device, budget):
    layer, x, cache = make_layer(device, index_topk=budget), states(4, 16, device), LatentCache()
    rows = ["0000000111111111", "1111110000001111", "1010011101101101", "0000000000000001"]
    mask = torch.tensor([[digit == "1" for digit in row] for row in rows], device=device)
    x[~mask] = torch.nan
    y = torch.cat([layer(x[:, :15], mask=mask[:, :15], cache=cache), layer(x[:, 15:], cache=cache)], 1)
    for row, real in enumerate(mask):
        assert_same(y[row, real], layer(x[row, real][None])[0])


@pytest.mark.parametrize("budget", [4, 200])
def test_packed_documents_equal_their_solo_runs(make_layer, states, assert_same, device, budget):
    layer, x, cache = make_layer(device, index_topk=budget), states(1, 80, device), LatentCache()
    positions = torch.cat([torch.arange(64), torch.arange(1), torch.arange(12)])[None]
    packed = torch.cat(
        [layer(x[:, :77], position_ids=positions, cache=cache), layer(x[:, 77:], cache=cache)], 1
    )
    assert_same(packed, torch.cat([layer(document) for document in x.split([64, 1, 15], 1)], 1))


def test_absorbed_weights_are_never_stale(make_layer, states, assert_same, device):
    layer, other, x = make_layer(), make_layer(seed=5), states(1, 12)
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    layer.kv_b_proj.weight.data.mul_(2)
    layer, x = layer.to(device), x.to(device)
    assert_same(layer(x) / 2, expected_from(layer, x) / 2)


def test_an_adapter_on_kv_b_proj_is_not_bypassed(make_layer, states, assert_same, device):
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + F.linear(x, delta)

    layer, merged, x = make_layer(device), make_layer(device), states(1, 12, device)
    delta = layer.kv_b_proj.weight.flip(0) / 2
    layer.kv_b_proj.__class__ = Adapted
    merged.kv_b_proj.weight += delta
    assert_same(layer(x), merged(x))


def test_runs_with_gradients_enabled(make_layer, states, assert_same, device):
    layer, x = make_layer(device), states(2, 12, device)
    frozen = layer(x)
    assert_same(layer.requires_grad_()(x), frozen)


def test_gradients_match_float64_autograd(make_layer, states, monkeypatch):
    monkeypatch.setattr(core, "CHUNK_TOKENS", 5)
    layer, x = make_layer().double().requires_grad_(), states(1, 12).double().requires_grad_()
    leaves = [x, *(weight for name, weight in layer.named_parameters() if "indexer" not in name)]
    actual = torch.autograd.grad(layer(x).square().sum(), leaves)
    expected = torch.autograd.grad(exact_attention(layer, x[0], own_picks(layer, x)).square().sum(), leaves)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)  # the RoPE table is float32


def test_backward_through_an_fp8_cache_is_refused(make_layer, states):
    y = make_layer().requires_grad_()(states(1, 3), cache=LatentCache("fp8"))
    with pytest.raises(NotImplementedError, match="fp8"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:Mismatch dtype")  # torch's RMSNorm, about its float32 weight
def test_runs_under_autocast(make_layer, states, device):
    layer, x = make_layer(device, index_topk=100), states(1, 20, device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, expected_from(layer, x)) < 0.025


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_input_gives_empty_output(make_layer, states, shape):
    assert make_layer()(states(*shape)).shape == (*shape, 64)


@pytest.mark.gpu
@torch.no_grad()
def test_a_full_size_layer_prefills_128k_tokens_in_bounded_memory():
    with torch.device("cuda"):
        layer, cache = SparseMLA(SparseMLAConfig()).bfloat16(), LatentCache()
        x = torch.randn(1, 131072, 7168, dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = layer(x, cache=cache)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes - cache.nbytes < 4 * 2**30
    assert y.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_a_decode_step_never_waits_for_the_gpu(make_layer, states, kv_cache):
    layer, x, cache = make_layer("cuda"), states(2, 66, "cuda"), LatentCache(kv_cache)
    layer(x[:, :63], cache=cache)
    layer(x[:, 63:64], cache=cache)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x[:, 64:65], cache=cache)  # opens a new page
        layer(x[:, 65:], cache=cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(5, 64)}, r"x must be a floating tensor \[batch, seq, 64\]"),
        ({"x": torch.zeros(1, 5, 63)}, r"x must be .* got torch.float32 \[1, 5, 63\]"),
        ({"mask": torch.ones(1, 1, 5, 5, dtype=torch.bool)}, r"mask must be a tensor \[1, 5\]"),
        ({"mask": torch.zeros(1, 5)}, "mask must hold integers"),
        ({"position_ids": torch.arange(5)}, r"position_ids must be a tensor \[1, 5\]"),
        ({"cache": {}}, "cache must be a LatentCache"),
    ],
)
def test_bad_arguments_are_refused(make_layer, states, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_layer()(**{"x": states(1, 5)} | arguments)
