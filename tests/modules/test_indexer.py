"""The indexer's recipe, step by step, on weights small enough to work out by hand."""

import pytest
import torch
from torch.nn import functional as F

from sparse_attn import Indexer, LatentCache, SparseMLA, SparseMLAConfig, ops
from sparse_attn.ops.rope import Rotation

PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
BY_HAND = {
    "hidden_size": 128,
    "q_lora_rank": 128,
    "num_attention_heads": 1,
    "index_n_heads": 1,
    "index_topk": 1,
    "rope_parameters": PLAIN,
}
E = torch.eye(128)


def pass_through(indexer):
    """Make the key equal to ``x``, the query equal to the latent, and the weight the sum of ``x``."""
    indexer.wk.weight.data, indexer.wq_b.weight.data = E.clone(), E[:, : indexer.wq_b.in_features].clone()
    indexer.weights_proj.weight.data.fill_(1)
    indexer.k_norm = torch.nn.Identity()
    return indexer


@pytest.fixture
def selections(monkeypatch):
    """The scores and the picks of each selection."""
    seen, select_tokens = [], ops.select_tokens

    def spy(q, keys, key_scale, weights, k, *, slots, blocks, block_size, **windows):
        picks = select_tokens(q, keys, key_scale, weights, k, slots=slots, **windows)
        seen.append((ops.index_scores(q, keys, key_scale, weights, **windows), picks))
        return picks

    monkeypatch.setattr(ops, "select_tokens", spy)
    return seen


@pytest.mark.parametrize(("interleaved", "dot"), [(False, 0.0), (True, 0.8415)])
def test_rope_pairing(selections, interleaved, dot):
    config = SparseMLAConfig(**BY_HAND, qk_rope_head_dim=4, indexer_rope_interleave=interleaved)
    pass_through(Indexer(config))(E[None, [1, 1]], E[None, [0, 0]])
    assert selections[0][0][1, 0].item() == pytest.approx(dot, abs=0.07)  # FP8 keeps three bits


def test_hadamard_turns_the_query_and_both_fresh_and_cached_keys(selections):
    indexer, cache = pass_through(Indexer(SparseMLAConfig(**BY_HAND))), LatentCache()
    for _ in range(2):
        indexer(E[None, :1], E[None, :1], cache=cache, position_ids=torch.tensor([[7]]))
    assert selections[1][0][0, :2].tolist() == pytest.approx([1, 1], abs=0.07)


def test_hadamard_spreads_an_outlier_before_quantising(monkeypatch):
    seen, act_quant = [], ops.act_quant
    monkeypatch.setattr(ops, "act_quant", lambda x, **options: seen.append(x) or act_quant(x, **options))
    pass_through(Indexer(SparseMLAConfig(**BY_HAND)))(E[None, 5:6], E[None, 9:10])
    torch.testing.assert_close(torch.cat(seen).abs(), torch.full((2, 1, 128), 128**-0.5))


def test_the_query_comes_from_the_normed_latent(selections):
    layer = SparseMLA(SparseMLAConfig(**BY_HAND | {"q_lora_rank": 2}))
    pass_through(layer.indexer)
    layer.q_a_proj.weight.data = torch.tensor([[1.0], [2.0]]).repeat(1, 128)
    layer.q_a_layernorm.weight.data = torch.tensor([4.0, 1.0])
    layer(E[None, :2], position_ids=torch.tensor([[5, 5]]))
    assert selections[0][1][1].tolist() == [0]


def test_the_key_norm_is_a_layer_norm(selections):
    indexer = Indexer(SparseMLAConfig(**BY_HAND))
    norm = indexer.k_norm
    norm.bias.data.fill_(0.5)
    pass_through(indexer).k_norm = norm
    indexer(torch.full((1, 1, 128), 3.0), E[None, :1])
    assert selections[0][0][0, 0].item() / (3 * 128) == pytest.approx(0.5, rel=0.1)  # an RMSNorm gives 1.5


def exact_scores(indexer, x, latent):
    """Float64, with neither Hadamard nor FP8: [seq, seq]."""
    weight = {name: value.cpu().double() for name, value in indexer.state_dict().items()}
    x, latent = x.cpu().double(), latent.cpu().double()
    angles = torch.arange(len(x)).double()[:, None, None] * 10000 ** (-torch.arange(32).double() / 32)
    interleaved = indexer.config.indexer_rope_interleave
    one, other = (slice(0, 64, 2), slice(1, 64, 2)) if interleaved else (slice(0, 32), slice(32, 64))

    def rope(heads):
        turned = torch.complex(heads[..., one], heads[..., other]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, heads[..., 64:]], -1)

    q = rope((latent @ weight["wq_b.weight"].T).unflatten(1, (-1, 128)))
    k = F.layer_norm(x @ weight["wk.weight"].T, [128], weight["k_norm.weight"], weight["k_norm.bias"], 1e-6)
    dots = torch.einsum("thd,sd->ths", q, rope(k[:, None])[:, 0]).relu()
    return torch.einsum("th,ths->ts", x @ weight["weights_proj.weight"].T, dots)


@pytest.mark.parametrize("interleaved", [False, True])
def test_picks_are_the_best_up_to_fp8_error(make_layer, states, device, interleaved):
    layer = make_layer(device, index_topk=8, indexer_rope_interleave=interleaved, rope_parameters=PLAIN)
    x, latent = states(1, 150, device), states(1, 150, device, width=32, seed=2)
    picks = layer.indexer(x, latent)[0].cpu().long()
    for t, scores in enumerate(exact_scores(layer.indexer, x[0], latent[0])):
        chosen = picks[t][picks[t] >= 0]
        assert len(chosen.unique()) == len(chosen) == min(8, t + 1) and chosen.max() <= t
        cut = scores[: t + 1].topk(len(chosen)).values[-1]
        assert scores[chosen].min() >= cut - 0.25 * scores.std()  # FP8 noise is about 0.04 deviations


def test_picks_count_real_tokens_and_padding_has_none(make_layer, states, device):
    indexer = make_layer(device).indexer
    x, latent = states(1, 12, device), states(1, 12, device, width=32)
    real = torch.tensor([0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0], dtype=torch.bool, device=device)
    picks = indexer(x, latent, mask=real[None])
    assert torch.equal(picks[:, real], indexer(x[:, real], latent[:, real]))
    assert (picks[:, ~real] == -1).all()


def test_a_latent_of_another_length_is_refused(make_layer, states):
    with pytest.raises(ValueError, match=r"q_latent must begin \[1, 5\]"):
        make_layer().indexer(states(1, 5), states(1, 6, width=32))


def test_keys_and_queries_are_differentiable():
    config = SparseMLAConfig(**BY_HAND)
    indexer, rotation = Indexer(config).double(), Rotation.at(torch.arange(3), config)
    x = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).double().requires_grad_()

    def project(x):
        return indexer.keys(x, rotation), *indexer.queries(x, x, rotation)

    with torch.no_grad():
        expected = project(x)
    assert all(part.requires_grad for part in project(x))
    assert all(map(torch.equal, project(x), expected))
    assert torch.autograd.gradcheck(project, x, fast_mode=True)
