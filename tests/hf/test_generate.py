"""Caches and ``generate()``. Rounding may change which token wins, so the tests compare scores."""

import copy

import pytest
import torch
from transformers import Cache, DynamicCache

from sparse_attn import sparsify
from sparse_attn.hf import CACHE_KEYWORD, cache_bytes, prefill

REPORT = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}


def using(cache):
    return {CACHE_KEYWORD: cache}


def left_padded(ids, pads):
    mask = torch.ones_like(ids)
    mask[0, :pads] = 0
    return ids * mask, mask


def solo_logits(model, sequences, mask):
    """The logits behind each generated token, from each row alone: no padding and no cache."""
    new = sequences.shape[1] - mask.shape[1]
    real = torch.nn.functional.pad(mask, (0, new), value=1).bool()
    rows = [model(row[kept][None, :-1], use_cache=False) for row, kept in zip(sequences, real, strict=True)]
    return torch.cat([row.logits[:, -new:] for row in rows])


@pytest.mark.parametrize("budget", [4, 8])
def test_cached_steps_equal_one_call(make_model, tokens, assert_same, family, device, budget):
    model, ids = sparsify(make_model(family, device), budget=budget), tokens(2, 12, device)
    first = model(ids[:, :7])
    cache = first[CACHE_KEYWORD]
    rest = [model(part, **using(cache)).logits for part in ids[:, 7:].split([4, 1], 1)]
    assert_same(torch.cat([first.logits, *rest], 1), model(ids).logits)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 5}, {"use_cache": False}],
)
def test_left_padded_generation_equals_solo_runs(make_model, tokens, assert_same, family, device, options):
    model = sparsify(make_model(family, device))
    ids, mask = left_padded(tokens(2, 12, device), 7)
    torch.manual_seed(0)
    out = model.generate(ids, attention_mask=mask, **REPORT, **options)
    mask = mask.repeat_interleave(options.get("num_return_sequences", 1), 0)
    assert_same(torch.stack(out.logits, 1), solo_logits(model, out.sequences, mask))


def test_each_beam_scores_as_its_own_sequence(make_model, tokens, assert_same, family, device):
    model = sparsify(make_model(family, device))
    ids, mask = left_padded(tokens(2, 12, device), 7)
    out = model.generate(ids, attention_mask=mask, num_beams=3, num_return_sequences=3, **REPORT)
    assert (out.beam_indices[:, 2:] != out.beam_indices[:, 1:-1]).any()  # beams did change rows
    followed = torch.stack([logits[out.beam_indices[:, step]] for step, logits in enumerate(out.logits)], 1)
    assert_same(followed, solo_logits(model, out.sequences, mask.repeat_interleave(3, 0)))


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}])
def test_dense_generation_gives_the_stock_text(make_model, tokens, family, options):
    stock, texts = make_model(family, index_topk=20), []
    ids, mask = left_padded(tokens(2, 12), 7)
    for model in (sparsify(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        texts.append(model.generate(ids, attention_mask=mask, max_new_tokens=6, **options))
    assert torch.equal(*texts)


def test_a_second_turn_reuses_the_cache_with_padding_between(make_model, tokens, assert_same, family, device):
    model, cache = sparsify(make_model(family, device)), DynamicCache()
    ids, mask = left_padded(tokens(2, 12, device), 7)
    ids = model.generate(ids, attention_mask=mask, max_new_tokens=3, **using(cache))
    turn, turn_mask = left_padded(tokens(2, 6, device, seed=2), 4)
    ids, mask = torch.cat([ids, turn], 1), torch.cat([mask, torch.ones_like(mask[:, :3]), turn_mask], 1)
    out = model.generate(ids, attention_mask=mask, **REPORT, **using(cache))
    assert_same(torch.stack(out.logits, 1), solo_logits(model, out.sequences, mask))
    assert cache.get_seq_length() == 21 + 4


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_past_key_values_names_the_cache_in_every_release(make_model, tokens, assert_same):
    model, ids, cache = sparsify(make_model()), tokens(1, 12), DynamicCache()
    model(ids[:, :7], past_key_values=cache)
    assert_same(model(ids[:, 7:], past_key_values=cache).logits, model(ids).logits[:, 7:])


def test_crop_repeat_select_and_reset(make_model, tokens, assert_same, family, device):
    model, ids, cache = sparsify(make_model(family, device)), tokens(2, 12, device), DynamicCache()
    expected = model(ids).logits
    model(torch.cat([ids[:, :8], ids], 1), **using(cache))
    cache.crop(0)
    cache.crop(-12)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 1], device=device))
    assert_same(model(ids[[1, 0], 8:], **using(cache)).logits, expected[[1, 0], 8:])
    cache.reset()
    assert_same(model(ids[:1], **using(cache)).logits, expected[:1])


def test_drafts_that_are_rolled_back_do_not_change_the_text(make_model, tokens):
    model, ids = sparsify(make_model()), tokens(1, 12)
    assistant = sparsify(make_model(), budget=2)
    plain = model.generate(ids, max_new_tokens=10)
    assert not torch.equal(assistant.generate(ids, max_new_tokens=10), plain)
    assert torch.equal(model.generate(ids, max_new_tokens=10, assistant_model=assistant), plain)


@pytest.mark.parametrize("failing", ["model.layers.1.self_attn.o_proj", "lm_head"])
def test_a_pass_that_raises_leaves_the_cache_as_it_was(make_model, tokens, failing):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids, cache = sparsify(make_model()), tokens(1, 12), DynamicCache()
    model(ids[:, :7], **using(cache))
    untouched = copy.deepcopy(cache)
    with model.get_submodule(failing).register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens(1, 70, seed=2), **using(cache))
    assert [cache.get_seq_length(layer) for layer in range(2)] == [7, 7]
    assert torch.equal(model(ids[:, 7:], **using(cache)).logits, model(ids[:, 7:], **using(untouched)).logits)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("length", "reports"), [(1, []), (12, [(5, 11), (10, 11), (11, 11)])])
def test_generate_continues_a_prefill(make_model, tokens, assert_same, device, sparse, length, reports):
    model, ids, progress = make_model(device=device, index_topk=30), tokens(1, length, device), []
    model = sparsify(model, budget=4) if sparse else model
    cache = prefill(model, ids, chunk=5, on_progress=lambda *report: progress.append(report))
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **REPORT, **using(cache))
    assert_same(torch.stack(out.logits, 1), solo_logits(model, out.sequences, torch.ones_like(ids)))
    assert progress == reports


def test_cache_bytes(make_model, tokens):
    model, ids = make_model("glm_moe_dsa"), tokens(1, 64)
    stock = model(ids)[CACHE_KEYWORD]
    latents = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    assert cache_bytes(stock) == pytest.approx(latents + 64 * 2 * 128 * 4, rel=0.01)
    assert cache_bytes(sparsify(model, kv_cache="fp8")(ids)[CACHE_KEYWORD]) == 64 * (4 * 656 + 2 * 132)


def test_caches_that_do_not_fit_are_refused(make_model, tokens):
    stock, model, ids = make_model(), sparsify(make_model()), tokens(1, 5)
    theirs, ours = stock(ids)[CACHE_KEYWORD], model(ids)[CACHE_KEYWORD]
    for call, message in [
        (lambda: model(ids, **using(theirs)), "filled by stock attention"),
        (lambda: stock(ids, **using(ours)), "belongs to a sparsified model"),
        (lambda: model(tokens(2, 1), **using(ours)), "cache's 1 rows"),
        (lambda: model(ids, **using(Cache(layers=[]))), "a DynamicCache or a StaticCache, got Cache"),
        (lambda: ours.crop(3), "minus the number"),
        (lambda: sparsify(model, kv_cache="fp8")(ids, **using(ours)), "kv_cache='auto'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_default_gate_decodes_from_a_graph(make_model, tokens, monkeypatch, family):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, exact = (make_model(family, "cuda").bfloat16() for _ in range(2))
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    found = sparsify(model).generate(tokens(2, 2000, "cuda"), **options)
    assert len(replays) >= 4
    expected = sparsify(exact, backend="reference")(found.sequences[:, :-1]).logits[:, -8:].float()
    torch.testing.assert_close(torch.stack(found.logits, 1), expected, atol=0.15, rtol=0)
