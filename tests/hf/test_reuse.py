"""``reuse``: neighbouring layers attend to one indexer's picks."""

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes

FOUR = {"num_hidden_layers": 4, "mlp_layer_types": ["dense"] * 4}


@pytest.mark.parametrize(
    ("family", "reuse", "lenders"),
    [
        ("deepseek_v32", 1, [0, 1, 2, 3]),
        ("deepseek_v32", 2, [0, 0, 2, 2]),
        ("deepseek_v32", 3, [0, 0, 0, 3]),
        ("deepseek_v32", 9, [0, 0, 0, 0]),
        ("glm_moe_dsa", 1, [0, 1, 1, 1]),
        ("glm_moe_dsa", 2, [0, 0, 0, 0]),
    ],
)
def test_layers_attend_to_the_picks_of_the_last_indexer_that_ran(
    make_model, tokens, attended, family, reuse, lenders
):
    sparsify(make_model(family, **FOUR), reuse=reuse)(tokens(1, 40))
    assert [next(n for n, other in enumerate(attended) if other.equal(own)) for own in attended] == lenders


def test_reuse_is_what_glm_calls_shared_layers(make_model, tokens, assert_same, device):
    full = make_model("glm_moe_dsa", device, indexer_types=["full"] * 4)
    shared = make_model("glm_moe_dsa", device, indexer_types=["full", "shared"] * 2)
    shared.load_state_dict(full.state_dict(), strict=False)
    ids = tokens(2, 30, device)
    assert_same(sparsify(full, reuse=2)(ids).logits, sparsify(shared)(ids).logits)


@pytest.mark.parametrize("gate", [None, "mean"])
def test_cached_steps_equal_one_call_and_resting_indexers_cache_nothing(
    make_model, tokens, assert_same, device, gate
):
    model, ids = make_model("deepseek_v32", device, **FOUR), tokens(2, 30, device)
    plain = cache_bytes(sparsify(model, gate=gate)(ids)[CACHE_KEYWORD])
    cache = sparsify(model, gate=gate, reuse=2)(ids[:, :29])[CACHE_KEYWORD]
    assert_same(model(ids[:, 29:], **{CACHE_KEYWORD: cache}).logits, model(ids).logits[:, 29:])
    assert cache_bytes(cache) < plain


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_checkpointing_gives_the_same_gradients_with_two_passes_open(make_model, tokens):
    model = sparsify(make_model("deepseek_v32", **FOUR), reuse=2).train().requires_grad_()

    def gradients():
        losses = [model(ids, labels=ids).loss for ids in (tokens(1, 12), tokens(1, 12, seed=2))]
        return [torch.autograd.grad(loss, model.get_input_embeddings().weight) for loss in losses]

    expected = gradients()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(), expected)


def test_bad_reuse_is_refused(make_model):
    with pytest.raises(ValueError, match="reuse must be a positive integer"):
        sparsify(make_model(), reuse=0)
    with pytest.raises(ValueError, match="reuse is for a model with indexers"):
        sparsify(make_model("llama"), gate="mean", reuse=2)
