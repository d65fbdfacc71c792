"""Distilling and evaluating work on the natively sparse families, which have no stock dense form."""

import math

import pytest

from sparse_attn.distill import distill_gate, loop, run
from sparse_attn.evals import calibration, evaluate
from sparse_attn.evals.facts import tasks_for
from sparse_attn.gates import load_gate
from tests.hf.test_sparse_families import make

ONE_LAYER = {
    "num_hidden_layers": 1,
    "layer_types": ["compressed_sparse_attention"],
    "mlp_layer_types": ["moe"],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 128},
}


@pytest.mark.parametrize(
    ("name", "fields"),
    [("deepseek_v4", ONE_LAYER), ("axk2", {})],
)
def test_a_gate_is_distilled_and_judged(name, fields, tokenizer, text, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "VALIDATIONS", 0)
    monkeypatch.setattr(calibration, "HALVINGS", 0)
    monkeypatch.setattr(run, "MIN_LENGTH", 320)
    monkeypatch.setattr(run, "EVAL_SAMPLES", 1)
    monkeypatch.setattr(run, "tasks_for", lambda tokenizer: tasks_for(tokenizer)[:2])
    monkeypatch.setattr(run, "write_report", lambda *_: None)
    model = make(name, vocab_size=len(tokenizer), **fields)
    done = distill_gate(model, tmp_path, text=text, tokenizer=tokenizer, length=480, steps=1, budget=64)
    dense, indexer, gated, _ = done.evaluation.results
    assert (dense.attention, indexer.attention) == ("dense", "indexer")
    assert all(0 < row.kl < math.inf and row.kept < dense.kept for row in (indexer, gated))
    assert load_gate(done.file).curve.points


def test_an_indexer_that_takes_no_gate_is_evaluated_and_not_distilled(tokenizer, text, tmp_path):
    model = make("minimax_m3_vl", vocab_size=len(tokenizer))
    dense, indexer = evaluate(
        model, text=text, tokenizer=tokenizer, lengths=[320], samples=1, tasks=["single"]
    ).results
    assert 0 < indexer.kl < math.inf and indexer.kept < dense.kept
    with pytest.raises(ValueError, match="with a gate"):
        distill_gate(model, tmp_path, text=text, tokenizer=tokenizer, length=512, steps=1)
