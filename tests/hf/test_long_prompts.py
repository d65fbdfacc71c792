"""Chunked prefill of the whole model, and the bounded caches of sliding-window layers."""

import copy

import pytest
import torch
from transformers import DynamicCache

from sparse_attn import sparsify
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes, forward, ring
from tests.hf.test_families import assert_near, make, with_budget


@pytest.fixture
def chunks(monkeypatch):
    """Chunks of 128 positions for two rows. The list gets the length of each."""
    lengths, run = [], forward.Step.run
    monkeypatch.setattr(forward, "CHUNK_TOKENS", 256)
    monkeypatch.setattr(
        forward.Step, "run", lambda step, *given: lengths.append(len(step._batch) // 2) or run(step, *given)
    )
    return lengths


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5", "glm_moe_dsa"])
@torch.no_grad()
def test_chunks_change_no_result(tokens, chunks, name):
    model, ids = with_budget(make(name), 208), tokens(2, 385)
    mask = (torch.arange(385) >= torch.tensor([[0], [140]])).long()
    found = model(ids, attention_mask=mask)
    assert chunks == [128, 128, 129] and found[CACHE_KEYWORD].get_seq_length() == 385
    assert_near(
        found.logits[mask.bool()], model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
    )


@torch.no_grad()
def test_nobody_who_could_tell_is_shown_chunks(tokens, chunks):
    model, ids = with_budget(make("llama"), 208), tokens(2, 300)
    assert model(ids, output_hidden_states=True).hidden_states[1].shape == (2, 300, 64)
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: None):
        model(ids)
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    with_budget(make("llama", rope_parameters=rope, max_position_embeddings=200), 208)(ids)
    assert model.model(ids, return_dict=False)[0].shape == (2, 300, 64)
    assert chunks == [300, 300, 300, 128, 128, 44]


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@torch.no_grad()
def test_a_chunk_that_raises_adds_no_token_or_spoils_the_cache_openly(tokens, chunks, monkeypatch, name):
    model, ids, cache = with_budget(make(name), 208), tokens(2, 320), {CACHE_KEYWORD: DynamicCache()}
    model(ids[:, :20], **cache)
    norm = model.model.norm.forward
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.model.norm, "forward", lambda x: norm(x) if len(chunks) < 3 else 1 / 0)
        model(ids[:, 20:].flip(1), **cache)
    if name == "llama":
        assert_near(model(ids[:, 20:], **cache).logits, model(ids).logits[:, 20:])
    else:  # the state of linear attention has moved on
        with pytest.raises(ValueError, match="a pass that wrote to it failed"):
            model(ids[:, 20:], **cache)


@pytest.mark.parametrize("name", ["gpt_oss", "mistral"])
@torch.no_grad()
def test_a_sliding_layer_keeps_its_results_and_a_bounded_cache(tokens, monkeypatch, device, name):
    monkeypatch.setattr(ring, "SPARE_TOKENS", 16)
    every_layer = {"layer_types": ["sliding_attention"] * 2} if name == "gpt_oss" else {}
    stock, ids = make(name, device, sliding_window=70, **every_layer), tokens(2, 900, device)
    mask = (torch.arange(900) >= torch.tensor([[0], [75]])).to(device)
    model, cache, sizes, logits = sparsify(copy.deepcopy(stock)), DynamicCache(), [], []
    for part in ids.split([300, 1, 1, 60, 400, *[1] * 70, 67, 1], 1):
        seen = mask[:, : cache.get_seq_length() + part.shape[1]]
        logits.append(model(part, attention_mask=seen, **{CACHE_KEYWORD: cache}).logits)
        sizes.append(cache_bytes(cache))
    expected = stock(ids, attention_mask=mask).logits
    assert_near(torch.cat(logits, 1)[mask], expected[mask])
    assert sizes[1] == sizes[-1] < sizes[4] / 2

    cache.crop(-16)
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    again = model(ids.flip(0)[:, -16:], attention_mask=mask.flip(0), **{CACHE_KEYWORD: cache}).logits
    assert_near(again, expected.flip(0)[:, -16:])
    with pytest.raises(ValueError, match="no more than those can be cropped"):
        cache.crop(-130)
    assert cache.get_seq_length() == 900
