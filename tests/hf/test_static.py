"""``generate()`` with a static cache, against the default one."""

import pytest
import torch
from transformers import CompileConfig, StaticCache

from sparse_attn import sparsify
from sparse_attn.hf import CACHE_KEYWORD, describe, prefill

REPORT = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(graph) or replay(graph))
    return seen


@pytest.fixture
def sparse_model(make_model):
    def make(architecture, device):
        model = make_model(architecture, device)
        model.set_experts_implementation("batched_mm")  # which does not wait for the GPU
        return sparsify(model, gate=None if describe(model).target == "indexer" else "mean")

    return make


def forced_logits(model, out, mask):
    """The logits behind each generated token, from one pass without a cache."""
    mask = torch.nn.functional.pad(mask, (0, len(out.logits) - 1), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(out.sequences[:, :-1], attention_mask=mask, position_ids=positions, use_cache=False).logits
    return logits[:, -len(out.logits) :]


def test_generation_replays_one_graph(sparse_model, tokens, assert_same, replays, architecture, device):
    model, ids = sparse_model(architecture, device), tokens(2, 60, device)
    mask = torch.ones_like(ids)
    mask[0, :7] = 0
    out = model.generate(ids, attention_mask=mask, cache_implementation="static", **REPORT)
    assert_same(torch.stack(out.logits, 1), forced_logits(model, out, mask))
    assert isinstance(out[CACHE_KEYWORD], StaticCache) and out[CACHE_KEYWORD].get_seq_length() == 67
    assert (len(replays), len(set(replays))) == ((6, 1) if device.type == "cuda" else (0, 0))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prefill_chunk_size": 11}])
def test_beams_and_chunks(sparse_model, tokens, assert_same, device, options):
    model, ids = sparse_model("deepseek_v32", device), tokens(2, 12, device)
    static = model.generate(ids, cache_implementation="static", **REPORT, **options)
    growing = model.generate(ids, **REPORT, **options)
    assert_same(torch.stack(static.logits[:3]), torch.stack(growing.logits[:3]))


def test_a_prefilled_cache_goes_on_until_it_is_full(sparse_model, tokens, assert_same, device):
    model, ids = sparse_model("deepseek_v32", device), tokens(1, 12, device)
    cache, mask = prefill(model, ids, chunk=5, capacity=19), torch.ones_like(ids)
    out = model.generate(ids, attention_mask=mask, **{CACHE_KEYWORD: cache}, **REPORT)
    assert_same(torch.stack(out.logits, 1), forced_logits(model, out, mask))
    cache.reset()
    with pytest.raises(ValueError, match="capacity of 19, got 19 cached and 1 new"):
        model.generate(ids, attention_mask=mask, **{CACHE_KEYWORD: cache}, **REPORT | {"max_new_tokens": 9})


def test_steps_without_positions_or_a_mask(sparse_model, tokens, assert_same, device):
    model, ids = sparse_model("glm_moe_dsa", device), tokens(2, 12, device)
    cache = StaticCache(model.config, 12)
    parts = [model(part, **{CACHE_KEYWORD: cache}).logits for part in ids.split([1, 7, 1, 1, 2], 1)]
    assert_same(torch.cat(parts, 1), model(ids).logits)


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_decodes_without_a_graph(make_model, tokens, assert_same, replays):
    model, ids = sparsify(make_model("deepseek_v32", "cuda")), tokens(1, 12, "cuda")  # its experts are eager
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        out = model.generate(ids, cache_implementation="static", **REPORT)
    assert_same(torch.stack(out.logits, 1), forced_logits(model, out, torch.ones_like(ids)))
    assert not replays


@pytest.mark.gpu
def test_generation_compiles_whole_if_asked_to(sparse_model, tokens, assert_same):
    model, ids = sparse_model("glm_moe_dsa", "cuda"), tokens(1, 12, "cuda")
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    out = model.generate(ids, cache_implementation="static", compile_config=config, **REPORT)
    assert_same(torch.stack(out.logits, 1), forced_logits(model, out, torch.ones_like(ids)))
