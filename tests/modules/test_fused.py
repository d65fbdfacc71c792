"""The preprocessing kernels against the layers' own PyTorch code."""

import pytest
import torch

from sparse_attn import LatentCache, ops
from sparse_attn.introspection import plain

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("tilelang_backend")]


@pytest.fixture
def observe(monkeypatch):
    """Run a layer; return its queries, and its cache as float32."""
    seen, sparse_mla, select_tokens = {}, ops.sparse_mla, ops.select_tokens

    def attend(q, kv, *args, **options):
        seen["q"], seen["latents"] = q, ops.unpack_kv(kv) if kv.dtype == torch.uint8 else kv
        return sparse_mla(q, kv, *args, **options)

    def select(q, keys, key_scale, weights, *args, **options):
        seen["index q"], seen["index keys"] = (
            q.float() * weights[..., None],
            keys.float() * key_scale[..., None],
        )
        return select_tokens(q, keys, key_scale, weights, *args, **options)

    monkeypatch.setattr(ops, "sparse_mla", attend)
    monkeypatch.setattr(ops, "select_tokens", select)

    def run(layer, x, kv_cache="auto"):
        cache = LatentCache(kv_cache)
        layer(x[:, :3], cache=cache)  # within the budget, so without index queries
        layer(x[:, 3:], cache=cache)
        return {name: value.float().clone() for name, value in seen.items()}

    return run


@pytest.mark.parametrize(
    ("dtype", "kv_cache", "fields"),
    [
        (torch.float32, "auto", {}),
        (torch.float32, "fp8", {"num_attention_heads": 41, "index_n_heads": 3, "rope_interleave": False}),
        (torch.float32, "auto", {"index_head_dim": 64, "indexer_rope_interleave": True}),
        (torch.bfloat16, "fp8", {}),
        (torch.float16, "auto", {"indexer_rope_interleave": True}),
    ],
)
def test_queries_and_caches_match(make_layer, states, observe, monkeypatch, dtype, kv_cache, fields):
    layer, x = make_layer("cuda", **fields).to(dtype), states(3, 71, "cuda").to(dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = observe(layer, x, kv_cache)
    assert {"sparse_attn::store_latents", "sparse_attn::store_index_keys"} <= {
        e.name for e in profile.events()
    }
    monkeypatch.setattr(plain, "fuses", lambda *_: False)
    for name, expected in observe(layer, x, kv_cache).items():
        # Sums in another order move a few values to the next one that can be stored: by an eighth, in FP8.
        # In 16 bits the two norms also round at different places, so many more move.
        error = (found[name] - expected).norm() / expected.norm()
        assert error < (1e-3 if dtype == torch.float32 else 0.02), name
        torch.testing.assert_close(found[name], expected, rtol=0.15, atol=0.02 * expected.abs().max().item())


def test_a_hooked_norm_still_runs(make_layer, states, assert_same):
    hooked, halved, x = make_layer("cuda"), make_layer("cuda"), states(1, 20, "cuda")
    hooked.kv_a_layernorm.register_forward_hook(lambda module, args, result: result / 2)
    halved.kv_a_layernorm.weight /= 2
    assert_same(hooked(x), halved(x))
