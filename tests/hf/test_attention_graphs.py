"""Beams, drafts and steps that the user calls, in which each GQA layer replays its attention."""

import copy
import gc

import pytest
import torch

from sparse_attn.hf import CACHE_KEYWORD, attention_graphs
from sparse_attn.hf.replay import DecodeGraph
from tests.hf.test_families import assert_near, make, with_budget


@pytest.fixture
def calls(monkeypatch):
    """Gets the graph of each call. A CPU runs the graph's batch too, eagerly."""
    seen, call = [], DecodeGraph.__call__
    monkeypatch.setattr(attention_graphs, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(
        DecodeGraph, "__call__", lambda graph, *a, **k: seen.append(graph) or call(graph, *a, **k)
    )
    return seen


@torch.no_grad()
def decode(model, ids, prompt, cache=None):
    cache = model(ids[:, :prompt])[CACHE_KEYWORD] if cache is None else cache
    steps = [model(token, **{CACHE_KEYWORD: cache}).logits for token in ids[:, prompt:].split(1, 1)]
    return torch.cat(steps, 1), cache


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_replays_give_the_eager_logits_while_the_cache_grows(tokens, calls, monkeypatch, device, name):
    model, ids = with_budget(make(name, device), 208), tokens(2, 530, device)
    found, _ = decode(model, ids, 495)
    assert len(set(calls)) == 2 * model.config.num_hidden_layers  # before token 512, and after it
    assert all(graph.captured == (device.type == "cuda") for graph in calls)
    monkeypatch.setattr(attention_graphs, "DEVICES", ())
    assert_near(found, decode(model, ids, 495)[0])


def test_a_copy_of_the_cache_and_a_new_budget_get_graphs_of_their_own(tokens, calls, monkeypatch, device):
    model, ids = with_budget(make("llama", device), 208), tokens(1, 354, device)
    _, cache = decode(model, ids[:, :342], 330)
    copied = copy.deepcopy(cache)
    found, _ = decode(with_budget(model, 512), ids, 342, cache)
    assert_near(decode(model, ids, 342, copied)[0], found)
    monkeypatch.setattr(attention_graphs, "DEVICES", ())
    cache.crop(-12)
    assert_near(decode(model, ids, 342, cache)[0], found)


def test_graphs_go_with_their_cache_and_can_be_turned_off(tokens, calls):
    model, ids = with_budget(make("llama", "cpu"), 208), tokens(1, 20)
    model.generate(ids, max_new_tokens=12, min_new_tokens=12, disable_compile=True)
    assert not calls
    decode(model, ids, 5)
    gc.collect()
    assert calls and not attention_graphs._streaks


def test_beams_replay_and_give_the_eager_scores(tokens, calls, device):
    model, ids = with_budget(make("llama", device), 208), tokens(1, 330, device)
    options = {"num_beams": 3, "max_new_tokens": 20, "min_new_tokens": 20, "do_sample": False}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    found, expected = (model.generate(ids, disable_compile=eager, **options) for eager in (False, True))
    assert len(set(calls)) == model.config.num_hidden_layers
    assert all(graph.captured == (device.type == "cuda") for graph in calls)
    assert_near(found.sequences_scores, expected.sequences_scores)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_drafts_of_each_usual_length_replay_and_give_the_eager_logits(
    tokens, calls, monkeypatch, device, name
):
    model, ids = with_budget(make(name, device), 208), tokens(1, 400, device)

    @torch.no_grad()
    def verify():
        cache, logits = model(ids[:, :330])[CACHE_KEYWORD], []
        for step, drafts in enumerate([5, 1] * 12 + [3]):
            logits.append(model(ids[:, 330 + step :][:, :drafts], **{CACHE_KEYWORD: cache}).logits)
            cache.crop(1 - drafts)
        return torch.cat(logits, 1)

    found = verify()
    assert len(set(calls)) == 2 * model.config.num_hidden_layers
    assert all(graph.captured == (device.type == "cuda") for graph in calls)
    monkeypatch.setattr(attention_graphs, "DEVICES", ())
    assert_near(found, verify())
