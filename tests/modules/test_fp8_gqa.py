"""A GQA layer whose cache is FP8."""

import pytest
import torch

from sparse_attn import KVCache
from sparse_attn.gates import MeanGate, MLPGate
from sparse_attn.selectors import Dense


def rounded(heads):
    """FP8 with a scale for each token and head."""
    scale = heads.abs().amax(-1, keepdim=True).float() / 448
    return (heads.float() / scale).to(torch.float8_e4m3fn).to(heads.dtype) * scale


def test_attention_is_to_the_rounded_keys_and_values(make_gated, states, monkeypatch):
    layer, x, cache = make_gated(selection=1600), states(1, 203), KVCache("fp8")
    found = torch.cat([layer(part, cache=cache) for part in x.split([200, 2, 1], 1)], 1)
    exact, attend = layer(x), layer.attend
    monkeypatch.setattr(layer, "attend", lambda q, k, v, *rest: attend(q, rounded(k), rounded(v), *rest))
    torch.testing.assert_close(found, layer(x), atol=1e-4, rtol=0)
    assert 1e-2 < (found - exact).abs().max() < 0.2


@pytest.mark.parametrize("kind", [MLPGate, MeanGate])
@pytest.mark.parametrize("capacity", [None, 400])
def test_decoding_agrees_with_one_prefill(make_gated, states, assert_same, device, kind, capacity):
    layer, x, cache = (
        make_gated("gqa", device, kind=kind),
        states(2, 340, device),
        KVCache("fp8", capacity=capacity),
    )
    found = torch.cat([layer(part, cache=cache) for part in x.split([100, 220, *[1] * 20], 1)], 1)
    assert_same(found, layer(x, cache=KVCache("fp8")))


def test_a_head_takes_a_byte_a_channel_and_a_scale(make_gated, states):
    layer, cache = make_gated(), KVCache("fp8")
    layer.selector = Dense()
    layer(states(1, 64), cache=cache)
    assert cache.nbytes == 64 * 2 * 2 * (64 + 4)


def test_no_gradient_passes(make_gated, states):
    y = make_gated().requires_grad_()(states(1, 9), cache=KVCache("fp8"))
    with pytest.raises(NotImplementedError, match='kv_cache="fp8"'):
        y.sum().backward()
