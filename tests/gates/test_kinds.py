"""What each kind of gate computes."""

import pytest
import torch
from torch.nn.functional import silu

from sparse_attn import SparseGQAConfig, SparseMLAConfig
from sparse_attn.gates import GateSpec, MeanGate, MLPGate, PlasGate

GQA = GateSpec(target="gqa", layers=range(3), heads=4, groups=2, head_dim=64, scale=0.125)
INDEXER = GateSpec(target="indexer", layers=range(2), heads=4, groups=1, head_dim=64, scale=0.0625)


def inputs(spec, queries=5, keys=40):
    weights = torch.randn(queries, spec.heads) if spec.target == "indexer" else None
    return torch.randn(queries, spec.heads, 64), torch.randn(keys, spec.groups, 64), weights


def code(encoder, x, head):
    return x @ encoder.linear[head] + silu(x @ encoder.up[head]) @ encoder.down[head]


@pytest.mark.parametrize("spec", [GQA, INDEXER], ids=["gqa", "indexer"])
def test_mlp_logits_are_products_of_codes(scramble, spec):
    layer = scramble(MLPGate(spec)).layer(0)
    q, keys, weights = inputs(spec)
    groups = [head * spec.groups // 4 for head in range(4)]
    heads = [code(layer.query, q[:, h], h) @ code(layer.key, keys[:, g], g).T for h, g in enumerate(groups)]
    expected = torch.stack(heads, 1)
    if weights is not None:
        expected = (expected * weights[..., None]).sum(1, keepdim=True)
    torch.testing.assert_close(layer(q, keys, weights), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [MeanGate, PlasGate])
@pytest.mark.parametrize("spec", [GQA, INDEXER], ids=["gqa", "indexer"])
def test_pooled_logits_score_whole_blocks_by_their_summary(scramble, kind, spec):
    layer = scramble(kind(spec, block_size=16)).layer(0)
    q, keys, weights = inputs(spec)
    pooling = layer.weight if kind is PlasGate else torch.full((spec.groups, 16, 64), 1 / 16)
    summaries = torch.einsum("gjd,njgd->ngd", pooling, keys[:32].view(2, 16, -1, 64))
    expected = torch.einsum("thd,nhd->thn", q, summaries.repeat_interleave(4 // spec.groups, 1)) * spec.scale
    if weights is not None:
        expected = (expected.relu() * weights[..., None]).sum(1, keepdim=True)
    torch.testing.assert_close(layer(q, keys, weights), expected, atol=1e-4, rtol=1e-4)


def test_an_untrained_plas_gate_is_the_mean():
    q, keys, _ = inputs(GQA, keys=128)
    torch.testing.assert_close(PlasGate(GQA).layer(0)(q, keys), MeanGate(GQA).layer(0)(q, keys))


@pytest.mark.parametrize("kind", [MLPGate, PlasGate])
@pytest.mark.parametrize("autocast", [False, True])
def test_every_weight_gets_a_gradient(scramble, device, kind, autocast):
    layer = scramble(kind(INDEXER, block_size=16)).layer(0).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        logits = layer(*(part.to(device, torch.bfloat16) for part in inputs(INDEXER)))
    logits.float().square().sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in layer.parameters())


def test_codes_are_unscaled_bytes_that_saturate(device):
    layer = MLPGate(GQA, width=32).layer(0).to(device)
    layer.key.linear.data = torch.eye(64, 32, device=device).repeat(2, 1, 1)
    keys = torch.zeros(1, 2, 64, device=device)
    keys[0, 1, :4] = torch.tensor([1.5, -0.25, 1e4, -1e4])
    codes = layer.encode_keys(keys)
    assert codes.dtype == torch.float8_e4m3fn and codes.nbytes == 2 * 32
    assert codes.float()[0, 1, :4].tolist() == [1.5, -0.25, 448, -448]


@pytest.mark.parametrize(("head_dim", "width"), [(32, 16), (64, 16), (128, 32), (256, 32)])
def test_the_default_width_is_a_quarter_within_bounds(head_dim, width):
    assert MLPGate(GateSpec.of(SparseGQAConfig(head_dim=head_dim))).width == width


def test_only_the_last_of_several_gqa_layers_is_dense_by_default():
    assert MeanGate(GQA).dense_layers == (2,) and MeanGate(GQA).layer(2) is None
    assert MeanGate(GQA, dense_layers=[0]).layer(2) is not None
    assert MeanGate(INDEXER).dense_layers == MeanGate(GateSpec.of(SparseGQAConfig())).dense_layers == ()


def test_specs_of_the_three_families():
    specs = [GateSpec.of(c) for c in (SparseGQAConfig(), SparseMLAConfig(index_topk=None), SparseMLAConfig())]
    assert [(spec.target, spec.heads, spec.groups, spec.head_dim) for spec in specs] == [
        ("gqa", 32, 8, 128),
        ("mla", 128, 1, 576),
        ("indexer", 64, 1, 128),
    ]
    assert [spec.scale for spec in specs] == pytest.approx([128**-0.5, 0.135234, 8192**-0.5], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 24}, "width must be one of"),
        ({"block_size": 8}, "block_size must be one of"),
        ({"budget": 0}, "budget must be a positive"),
        ({"key_hidden": 0}, "key_hidden must be a positive"),
        ({"dense_layers": [3]}, r"dense_layers must list some of \[0, 1, 2\]"),
        ({"dense_layers": 1}, "dense_layers must list"),
        ({"spec": "llama"}, "spec must be a GateSpec"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MLPGate(**{"spec": GQA} | options)
