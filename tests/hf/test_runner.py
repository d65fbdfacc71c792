"""Whole models in a ``SequencePool``."""

import random

import pytest
import torch

from sparse_attn import PoolFullError, SequencePool, sparsify
from sparse_attn.hf import ModelRunner, runner
from tests.hf.test_families import assert_near, make, with_budget


@pytest.fixture
def replays(monkeypatch):
    """A CPU runs the graph's padded batch too, eagerly. On a GPU the list gets the graph of each replay."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(runner, "can_replay", lambda model: True)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


@pytest.mark.parametrize("name", ["llama", "gemma3", "deepseek_v32"])
def test_eight_prompts_of_eight_lengths_are_projected_once(tokens, device, name):
    model, pool, calls = with_budget(make(name, device), 512), SequencePool(1024), []
    prompts = {pool.add(): tokens(1, length, seed=length)[0] for length in (5, 70, 1, 33, 9, 64, 2, 100)}
    expected = torch.stack([model(ids[None].to(device)).logits[0, -1] for ids in prompts.values()])
    last = [module for key, module in model.named_modules() if key.endswith("self_attn.o_proj")][-1]
    last.register_forward_hook(lambda _, inputs, __: calls.append(inputs[0].shape[1]))
    assert_near(ModelRunner(model, pool).step(prompts), expected)
    assert calls == [284]


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "glm_moe_dsa"])
def test_one_graph_serves_while_sequences_come_and_go(tokens, replays, device, name):
    model, rng = with_budget(make(name, device), 208), random.Random(0)
    graphed, eager = (
        ModelRunner(model, SequencePool(4096), max_sequences=6, max_length=512) for _ in range(2)
    )
    eager._graph = None
    texts, gaps = {}, []

    def both(call):
        return call(graphed), call(eager)

    for step in range(100):
        if len(texts) < 2 or (len(texts) < 6 and step % 9 == 0):
            sequence, _ = both(lambda one: one.pool.add())
            texts[sequence] = tokens(1, rng.choice([3, 60, 250]), seed=step)[0].tolist()
            both(lambda one, new={sequence: texts[sequence]}: one.step(new))
        elif len(texts) < 6 and step % 7 == 0:
            parent = rng.choice(list(texts))
            texts[both(lambda one, parent=parent: one.pool.fork(parent))[0]] = list(texts[parent])
        elif step % 5 == 0:
            gone = rng.choice(list(texts))
            both(lambda one, gone=gone: one.pool.free(gone))
            del texts[gone]
        new = {sequence: [rng.randrange(1, 96)] for sequence in texts}
        found, expected = both(lambda one, new=new: one.step(new))
        gaps += ((found - expected).abs().amax(1) / expected.abs().max()).tolist()
        for sequence, token in new.items():
            texts[sequence] += token
    assert max(gaps) < (0.03 if device.type == "cuda" else 1e-4)
    if device.type == "cuda":
        assert len(replays) >= 98 and len(set(replays)) == 1
    else:
        assert_near(
            found, torch.stack([model(torch.tensor([text])).logits[0, -1] for text in texts.values()])
        )


@pytest.mark.parametrize("max_sequences", [2, 8])  # eagerly, and by the graph's batch
def test_drafts_get_the_logits_of_their_paths(tokens, replays, device, max_sequences):
    model, pool, text = with_budget(make("qwen3", device), 512), SequencePool(1024), tokens(1, 70)[0].tolist()
    served, sequence, other = ModelRunner(model, pool, max_sequences=max_sequences), pool.add(), pool.add()
    served.step({sequence: text, other: text[:5]})
    found = served.step({other: [4], sequence: [7, 8, 9]}, drafts={sequence: [-1, 0, 0]})
    pool.accept(sequence, 2)
    found = torch.cat([found, served.step({sequence: [3]})])
    paths = [[*text[:5], 4], *(text + more for more in ([7], [7, 8], [7, 9], [7, 9, 3]))]
    assert_near(
        found, torch.stack([model(torch.tensor([path], device=device)).logits[0, -1] for path in paths])
    )


def test_bad_use_is_refused_and_changes_nothing():
    model, pool = sparsify(make("llama"), gate="mean"), SequencePool(128)
    served, sequence, other = ModelRunner(model, pool, max_length=100), pool.add(), pool.add()
    served.step({sequence: [1] * 70})
    for call, message in [
        (lambda: ModelRunner(make("llama"), SequencePool(64)), "must be sparsified"),
        (lambda: ModelRunner(model.model, SequencePool(64)), "a language head"),
        (lambda: ModelRunner(sparsify(make("minimax", num_local_experts=2)), SequencePool(64)), "of its own"),
        (lambda: ModelRunner(model, pool), "before the first step"),
        (lambda: served.step({}), "one or more sequences"),
        (lambda: served.step({sequence: []}), "one or more token ids"),
        (lambda: served.step({sequence: [0.5]}), "one or more token ids"),
        (lambda: served.step({sequence: [96]}), "from 0 to 95"),
        (lambda: served.step({sequence: [1] * 31}), "at most 100 tokens"),
        (lambda: served.step({sequence: [1, 2]}, drafts={sequence: [-1]}), "a parent for each"),
        (lambda: served.step({99: [1]}), "not freed"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(PoolFullError):
        served.step({sequence: [1], other: [1]})
    assert (pool.length(sequence), pool.length(other)) == (70, 0)
