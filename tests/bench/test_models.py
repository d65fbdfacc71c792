"""The model, layer and quality suites at small sizes, through to their tables."""

import functools

import pytest
import torch

from bench import layer, models
from bench.case import OURS, Options
from bench.layer import stock_layer_cost
from bench.report.records import Record
from bench.report.tables import suite_table
from bench.suites import SUITES
from sparse_attn import SparseMLAConfig
from sparse_attn.evals.layer import layer_cost
from sparse_attn.evals.text import standard_library_text

SMALL = SparseMLAConfig(hidden_size=64, num_attention_heads=2, q_lora_rank=32, index_n_heads=2, index_topk=8)


def table(suite, results):
    return suite_table([Record(suite, "case", {}, results, "card", "backend", {}, "commit", "date")], {})


@pytest.fixture
def small_llama(monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    monkeypatch.setitem(models.SHAPES, "llama", sizes)
    monkeypatch.setattr(models, "NEW_TOKENS", 5)
    monkeypatch.setattr(models, "POOL_STEPS", 16)
    monkeypatch.setattr(models, "SECONDS", 0)
    yield
    models.random_model.cache_clear()


def test_generate_is_set_against_stocks_fastest_mode_of_each_phase(small_llama, device):
    results = SUITES["generate"][1].measure(Options(device), layers=2, tokens=2200)
    assert all(figures["first_token_us"] > 0 and figures["step_us"] > 0 for figures in results.values())
    for figures, (first, step) in zip(results.values(), [(2, 5), (1, 4), (3, 40), (4, 20)], strict=True):
        figures.update(first_token_us=first * 1e6, step_us=step * 1e3, working_bytes=1 << 29)
    assert "| sparse_attn | 2.000 s | 1.50 | 200 | 4.00 | 0.5 GiB |" in table("generate", results)


def test_both_sides_also_decode_in_a_static_cache(small_llama):
    results = SUITES["generate"][0].measure(Options(torch.device("cpu")), layers=2, tokens=64, compiled=1)
    assert len(results) == 6 and all(figures["step_us"] > 0 for figures in results.values())


@torch.no_grad()
def test_a_pool_is_timed_sparse_and_dense(small_llama, device):
    results = SUITES["pool"][0].measure(Options(device), layers=2, sequences=2, tokens=2304)
    assert len(results) == 3 and all(figures["us"] > 0 for figures in results.values())


@torch.no_grad()
def test_an_eager_step_is_timed_beside_stocks(small_llama, device):
    results = SUITES["eager_step"][0].measure(Options(device), layers=1, tokens=70)
    assert len(results) == 2 and all(figures["us"] > 0 for figures in results.values())


@torch.no_grad()
def test_a_mixed_step_is_timed_in_one_launch_and_in_several(small_llama, monkeypatch, device):
    monkeypatch.setattr(models, "POOL_STEPS", 2)
    results = SUITES["mixed_step"][0].measure(Options(device), layers=1, decodes=1, chunks=1, tokens=2304)
    assert len(results) == 2 and all(figures["us"] > 0 for figures in results.values())


@torch.no_grad()
def test_local_selections_reach_the_attention(small_llama, monkeypatch):
    monkeypatch.setitem(models.SHAPES["llama"], "num_attention_heads", 8)
    model, ids = models.random_model("llama", 1, torch.device("cpu")).float(), torch.arange(2560)[None] % 64
    sparse = functools.partial(models._sparse, backend="auto")
    own, local = (
        one(ids).logits[0]
        for one in (sparse(model), models._local(model, sparse=sparse, tokens=2560, union=120))
    )
    torch.testing.assert_close(local[: models.BUDGET], own[: models.BUDGET])
    assert not torch.equal(local[-1], own[-1])


def test_both_layers_are_measured_at_the_stock_layers_longest_length(monkeypatch, device):
    def within_memory(config, tokens, device):
        if tokens > 45:
            raise torch.OutOfMemoryError
        return stock_layer_cost(config, tokens, device)

    monkeypatch.setattr(layer, "CONFIG", SMALL)
    monkeypatch.setattr(layer, "STEP", 8)
    monkeypatch.setattr(layer, "stock_layer_cost", within_memory)
    results = SUITES["layer"][-1].measure(Options(device), up_to=128)
    assert {side: figures["tokens"] for side, figures in results.items()} == {OURS: 40, "transformers": 40}
    results[OURS]["working_bytes"] = results["transformers"]["working_bytes"] = 3 << 29
    assert table("layer", results).count("| 1.50 GiB |") == 2


@pytest.mark.gpu
def test_working_memory_is_counted_on_a_gpu():
    assert 0 < layer_cost(SMALL, 256, torch.device("cuda")).peak_bytes < 256 << 20


def test_quality_compares_sparse_with_dense(tmp_path, device):
    (tmp_path / "a|b.txt").write_text(standard_library_text(2000), encoding="utf-8")
    options = Options(device, text=tmp_path / "a|b.txt")
    results = SUITES["quality"][0].measure(options, tokens=200, windows=1, facts=1, budget=64)
    assert results[OURS]["perplexity"] != results["dense"]["perplexity"]
    assert results[OURS]["perplexity"] == pytest.approx(results["dense"]["perplexity"], rel=0.2)
    rows = table("quality", results)
    assert rows.count("| a\\|b.txt |") == rows.count("| 1 of 1 | 1 of 1 |") == 2


def test_training_is_measured_with_the_indexers_loss(monkeypatch):
    layers, make = [], layer.SparseMLA
    monkeypatch.setattr(layer, "SparseMLA", lambda *a, **k: layers.append(make(*a, **k)) or layers[-1])
    monkeypatch.setattr(layer, "CONFIG", SMALL)
    monkeypatch.setattr(layer, "STEP", 16)
    results = layer.beside_stock(Options(torch.device("cpu")), up_to=32, backward=1)
    assert {side: figures["tokens"] for side, figures in results.items()} == {OURS: 32, "transformers": 32}
    assert all(weight.grad.any() for weight in layers[0].parameters())
