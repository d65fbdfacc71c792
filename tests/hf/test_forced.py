"""The two sides of ``sparse-attn bench``, for every family."""

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.hf import describe
from sparse_attn.hf.forced import ForcedRun
from sparse_attn.hf.settings import selection_sizes
from sparse_attn.hf.twin import dense_twin


def a_round(run, keep):
    run.reset()
    return torch.cat([run.prefill(keep), *run.decode()], 1)


def test_a_twin_shares_the_weights_and_stays_dense(make_model, tokens, assert_same, architecture):
    indexed = architecture in ("deepseek_v32", "glm_moe_dsa")
    model, ids = make_model(architecture, index_topk=300), tokens(1, 300)
    expected, twin = model(ids).logits, dense_twin(model)
    sparsify(model, budget=64, gate=None if indexed else "mean")
    assert {weight.data_ptr() for weight in twin.parameters()} <= {w.data_ptr() for w in model.parameters()}
    assert_same(twin(ids).logits, expected)
    assert (model(ids).logits - expected).abs().max() > 0.1


def test_each_round_gives_the_logits_of_one_pass(make_model, tokens, assert_same, architecture):
    model, ids = make_model(architecture), tokens(2, 14)
    twin = dense_twin(model)
    for side in (twin, sparsify(model, gate=None if describe(model).target == "indexer" else "mean")):
        run = ForcedRun(side, ids, prompt=11, chunk=9)  # the last chunk is shorter than what is kept
        for _ in range(2):
            assert_same(a_round(run, keep=4), side(ids).logits[:, 7:])


def test_dense_prefill_needs_no_mask(make_model, tokens, monkeypatch):
    """With one, PyTorch would pass over its causal kernels, and sparse attention would look too good."""
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, **kwargs):
        seen.append((kwargs["attn_mask"], kwargs["is_causal"]))
        return attend(*args, **kwargs)

    run = ForcedRun(dense_twin(make_model()), tokens(2, 14), prompt=11, chunk=11)
    run.warm_up()
    run.reset()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    run.prefill()
    assert seen == [(None, True)] * 2


@pytest.mark.parametrize(
    ("architecture", "settings", "sizes"),
    [
        ("glm_moe_dsa", {}, (4, None)),
        ("deepseek_v32", {"gate": "mean", "budget": 32}, (32, 128)),
        ("deepseek_v3", {"indexer": "new", "budget": 8}, (8, None)),
        ("llama", {"gate": "mean", "budget": 128}, (128, None)),
    ],
)
def test_the_sizes_are_those_in_force(make_model, architecture, settings, sizes):
    found = selection_sizes(sparsify(make_model(architecture), **settings))
    assert (found["budget"], found["candidates"]) == sizes
