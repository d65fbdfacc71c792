"""The layer on the reference ops, in float64."""

import pytest
import torch

from sparse_attn import KVCache, LatentCache, NativeSparseAttention, NSAConfig, SequencePool, SparseGQAConfig
from sparse_attn.modules import layer as layers
from sparse_attn.nsa import selector
from tests.nsa import oracle

VARIANTS = {
    "groups of 4": {},
    "groups of 1": {"num_attention_heads": 2},
    "groups of 16": {"num_attention_heads": 16, "num_key_value_heads": 1},
    "groups of 3, shared": {"num_attention_heads": 6, "shared_kv": True, "attention_bias": True},
    "means of blocks": {"pooling": "mean", "compress_size": 16, "compress_stride": 16, "shared_kv": True},
    "long overlap, no window": {"compress_size": 12, "window_size": None, "block_count": 4},
    "the paper's rows": {"compress_size": 32, "compress_stride": 16, "block_size": 32, "block_count": 4},
}


def states(*shape):
    return torch.randn(*shape, 24, dtype=torch.float64)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-10, rtol=1e-10)


def expected_of(layer, x, lengths=None):
    weights = dict(layer.named_parameters())
    return torch.cat([oracle.document(part, weights, layer.config) for part in x.split(lengths or len(x))])


@pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)
def test_outputs_and_gradients_equal_dense_masks_over_packed_documents(make_layer, fields):
    layer, x = make_layer(**fields), states(2, 331).requires_grad_()
    lengths = [[3, 171, 1, 7, 149], [331]]
    position_ids = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    actual = layer(x, position_ids=position_ids)
    expected = torch.stack([expected_of(layer, *row) for row in zip(x, lengths, strict=True)])
    assert_equal(actual, expected)
    leaves, upstream = [x, *layer.parameters()], torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, leaves, upstream)
    assert_equal(gradients, torch.autograd.grad(expected, leaves, upstream))
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("tokens", [1, 7, 8, 80, 81])  # before a compressed row, and before a choice
def test_short_input_gives_every_weight_a_gradient(make_layer, tokens):
    layer, x = make_layer(), states(1, tokens)
    actual = layer(x)
    assert_equal(actual[0], expected_of(layer, x[0]))
    actual.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())  # as DDP needs


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_no_tokens_give_no_outputs(make_layer, shape):
    assert make_layer()(states(*shape)).shape == (*shape, 24)


def test_padding_anywhere_changes_nothing(make_layer):
    layer, x = make_layer(), states(2, 230)
    mask = torch.rand(2, 230) > 0.2
    mask[0, :37] = mask[1, -19:] = False
    actual = layer(x, mask=mask)
    for row in range(2):
        assert_equal(actual[row, mask[row]], expected_of(layer, x[row, mask[row]]))
    assert not actual[~mask].any()


@pytest.mark.parametrize("cut", [1, 97, 127, 128, 133])
def test_later_tokens_never_change_an_earlier_output(make_layer, cut):
    layer, x = make_layer(), states(1, 190)
    changed = torch.cat([x[:, :cut], 50 * states(1, 190 - cut)], 1)
    assert_equal(layer(changed)[:, :cut], layer(x)[:, :cut])


@pytest.mark.parametrize("capacity", [None, 200])
@pytest.mark.parametrize("variant", ["groups of 4", "means of blocks"])
@torch.no_grad()
def test_decoding_equals_prefill(make_layer, variant, capacity):
    layer, x, cache = make_layer(**VARIANTS[variant]), states(2, 170), KVCache(capacity=capacity)
    mask = torch.rand(2, 170) > 0.1
    sizes = [1, 2, 70, *[1] * 20, 45, *[1] * 32]
    steps = zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
    actual = torch.cat([layer(part, cache=cache, mask=real) for part, real in steps], 1)
    assert_equal(actual, layer(x, mask=mask))


def test_gradients_pass_through_a_cache(make_layer):
    layer, x, cache = make_layer(), states(1, 150).requires_grad_(), KVCache()
    parts = torch.cat([layer(part, cache=cache) for part in x.split([101, 1, 48], 1)], 1)
    leaves = [x, *layer.parameters()]
    expected = torch.autograd.grad(expected_of(layer, x[0]).square().sum(), leaves)
    assert_equal(torch.autograd.grad(parts.square().sum(), leaves), expected)


@torch.no_grad()
def test_chunks_change_nothing(make_layer, monkeypatch):
    layer, x = make_layer(), states(2, 210)
    expected = layer(x)
    monkeypatch.setattr(layers, "CHUNK_TOKENS", 75)
    monkeypatch.setattr(selector, "RANKS", 700)
    assert_equal(layer(x), expected)


@torch.no_grad()
def test_a_truncated_and_reordered_cache_continues(make_layer):
    layer, x, cache = make_layer(), states(2, 180), KVCache()
    layer(torch.cat([x[:, :131], states(2, 30)], 1), cache=cache)
    cache.truncate(131)
    cache.select([1, 1, 0])
    assert_equal(layer(x[[1, 1, 0], 131:], cache=cache), layer(x)[[1, 1, 0], 131:])


@torch.no_grad()
def test_a_pool_serves_forks_and_drafts_beside_a_prompt(make_layer):
    layer, pool = make_layer(), SequencePool(1024)
    cache, (prefix, own, drafts, prompt) = KVCache(pool=pool), states(273).split([130, 9, 4, 130])
    first = pool.add()
    with pool.step({first: 130}):
        layer(prefix[None], cache=cache)
    fork, new = pool.fork(first), pool.add()
    with pool.step({first: [-1, 0, 0, 2], fork: 9, new: 130}):
        actual = layer(torch.cat([drafts, own, prompt])[None], cache=cache)[0]
    for path in ([0, 1], [0, 2, 3]):  # each finishes a compressed row of its own
        assert_equal(actual[path], expected_of(layer, torch.cat([prefix, drafts[path]]))[130:])
    assert_equal(actual[4:13], expected_of(layer, torch.cat([prefix, own]))[130:])
    assert_equal(actual[13:], expected_of(layer, prompt))


@torch.no_grad()
def test_an_fp8_cache_is_close_and_decodes_as_it_prefills(make_layer):
    layer, x, cache = make_layer().float(), states(1, 150).float(), KVCache("fp8")
    whole = layer(x, cache=KVCache("fp8"))
    parts = torch.cat([layer(part, cache=cache) for part in x.split([130, *[1] * 20], 1)], 1)
    torch.testing.assert_close(parts, whole)
    assert 1e-4 < (whole - layer(x))[:, :80].abs().max() < 0.1  # before a choice can flip


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 100.0},
        {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8, "original_max_position_embeddings": 32},
    ],
)
@torch.no_grad()
def test_only_distances_matter(make_layer, rope):
    layer, x = make_layer(rope_parameters=rope), states(1, 150)
    shifted = layer(x, position_ids=torch.arange(150)[None] + 77)
    torch.testing.assert_close(shifted, layer(x), atol=1e-4, rtol=0)  # the angles are float32


def test_autocast_trains_float32_weights(make_layer):
    layer, x = make_layer().float(), states(1, 80).float()
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(x)
    actual.sum().backward()
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float(), layer(x), atol=0.05, rtol=0)
    assert all(weight.grad.any() for weight in layer.parameters())


def test_it_has_the_parameters_of_flash_linear_attention():
    config = NSAConfig.from_fla(hidden_size=24, num_heads=16, num_kv_heads=1, head_dim=16, qkv_bias=True)
    shapes = {name: list(weight.shape) for name, weight in NativeSparseAttention(config).state_dict().items()}
    assert shapes == {
        "q_proj.weight": [256, 24],
        "q_proj.bias": [256],
        "k_proj.weight": [16, 24],
        "k_proj.bias": [16],
        "v_proj.weight": [16, 24],
        "v_proj.bias": [16],
        "g_proj.weight": [48, 24],
        "o_proj.weight": [24, 256],
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pooling": "max"}, "pooling must be one of"),
        ({"compress_stride": 12}, "compress_stride must be one of"),
        ({"compress_size": 24}, r"multiple of compress_stride \(16\)"),
        ({"compress_size": 128}, r"at most block_size \(64\), got 128"),
        ({"block_size": 48}, "block_size must be one of"),
        ({"block_count": 2}, "block_count must be an integer of 3 or more"),
        ({"window_size": 0}, "window_size must be a positive integer"),
        ({"num_key_value_heads": 5}, "must divide num_attention_heads"),
    ],
)
def test_a_bad_config_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        NSAConfig(**fields)


def test_other_layers_configs_and_caches_are_refused(make_layer):
    with pytest.raises(ValueError, match="must be an NSAConfig, got SparseGQAConfig"):
        NativeSparseAttention(SparseGQAConfig())
    with pytest.raises(ValueError, match="must be a KVCache"):
        make_layer()(states(1, 3), cache=LatentCache())
    cache = KVCache()
    make_layer()(states(1, 3), cache=cache)
    with pytest.raises(ValueError, match="start a new cache"):
        make_layer(pooling="mean")(states(1, 3), cache=cache)
