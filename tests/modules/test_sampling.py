"""Layers whose gate samples blocks, against attention in float64 with a weight for each token."""

import copy

import pytest
import torch

from sparse_attn import LatentCache
from sparse_attn.gates import MeanGate, MLPGate, Sampling
from sparse_attn.modules import layer as core
from sparse_attn.selectors import gate as gating
from tests.modules.test_gated import exact_gqa, new_cache
from tests.modules.test_mla import exact_attention, relative_error

RULE = Sampling(0.1)
both_targets = pytest.mark.parametrize("target", ["gqa", "mla"])


@pytest.fixture
def drawn(monkeypatch):
    """The lists and log weights of each call to the gate."""
    seen, sample_blocks = [], gating.sample_blocks
    monkeypatch.setattr(
        gating, "sample_blocks", lambda *a, **k: seen.append(sample_blocks(*a, **k)) or seen[-1]
    )
    return seen


def exact(layer, x, lists, log_weights):
    """A block of weight w is attended to as w copies of it."""
    position = torch.arange(len(x))
    inside = (lists.cpu()[..., None] == position // 16).any(3)
    copies = (inside * log_weights.cpu().double().exp()[:, :, None, None]).sum(0)
    if hasattr(layer, "q_proj"):
        return exact_gqa(layer, x, copies=copies)
    return exact_attention(layer, x, position.expand(len(x), -1).tril(), copies[:, 0])


@both_targets
def test_output_and_gradients_match_float64(make_gated, states, drawn, assert_same, device, target):
    layer, x = make_gated(target, device, RULE), states(1, 600, device).requires_grad_()
    found = layer(x)[0]
    assert all((lists >= 0).any() for lists in drawn[0][0]) and drawn[0][1].max() > 2
    wide = x[0].detach().cpu().double().requires_grad_()
    expected = exact(copy.deepcopy(layer).cpu().double(), wide, *drawn[0])
    assert_same(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), leaf)[0] for y, leaf in [(found, x), (expected, wide)])
    assert relative_error(next(gradients)[0], next(gradients)) < (0.02 if x.is_cuda else 1e-4)


@both_targets
@pytest.mark.parametrize("kind", [MLPGate, MeanGate])
def test_decoding_and_padding_agree_with_one_prefill(make_gated, states, assert_agree, device, target, kind):
    layer, x, cache = make_gated(target, device, RULE, kind), states(2, 500, device), new_cache(target)
    mask, sizes = torch.arange(500) >= torch.tensor([[0], [21]]), [250, *[1] * 20, 3, 217, *[1] * 10]
    steps = zip(x.split(sizes, 1), mask.split(sizes, 1), strict=True)
    y = torch.cat([layer(part, cache=cache, mask=real) for part, real in steps], 1)
    assert_agree(y[:1], layer, x[:1])
    assert_agree(y[1:, 21:], layer, x[1:, 21:])


@both_targets
def test_later_tokens_and_other_documents_change_nothing(make_gated, states, assert_same, target):
    layer, x = make_gated(target, selection=RULE), states(1, 1100)
    packed = layer(x, position_ids=torch.cat([torch.arange(481), torch.arange(619)])[None])
    assert_same(packed[:, :400], layer(x[:, :400]))
    assert_same(packed[:, 481:], layer(x[:, 481:]))


@both_targets
def test_chunks_and_slices_change_nothing(make_gated, states, assert_same, monkeypatch, target):
    layer, x = make_gated(target, selection=RULE), states(2, 600)
    whole = layer(x)
    monkeypatch.setattr("sparse_attn.gates.choosing.SCORES_AT_ONCE", 1)
    assert_same(layer(x), whole)
    monkeypatch.setattr(core, "CHUNK_TOKENS", 256)
    assert_same(layer(x), whole)


def test_a_gqa_layer_takes_no_more_queries_than_are_scored_at_once(make_gated, states, drawn, monkeypatch):
    monkeypatch.setattr("sparse_attn.gates.choosing.SCORES_AT_ONCE", 1)
    make_gated("gqa", selection=RULE)(states(1, 600))
    assert [lists.shape[1] for lists, _ in drawn] == [128, 128, 128, 88]  # the first tile is dense


def test_a_context_with_a_stride_of_one_is_dense(make_gated, make_layer, states, assert_same, drawn):
    layer, x = make_gated("mla", selection=Sampling(0.02)), states(1, 480)
    dense = make_layer(index_topk=None)(x)
    assert_same(layer(x[:, :400]), dense[:, :400])
    assert not drawn
    sampled = layer(x)
    assert_same(sampled[:, :416], dense[:, :416])
    assert (sampled - dense).abs().max() > 0.01


def test_an_offloaded_cache_and_a_projection_that_is_no_matrix(make_gated, states, assert_same, device):
    layer, x = make_gated("mla", device, RULE), states(1, 400, device)
    expected = layer(x)
    assert_same(layer(x, cache=LatentCache(offload=True)), expected)
    up_projection = layer.up_projection
    layer.up_projection = lambda *arguments: up_projection(*arguments)._replace(exact=False)
    assert_same(layer(x), expected)
