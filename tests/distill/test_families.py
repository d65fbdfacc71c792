"""Distilling, calibrating and evaluating work on every served family."""

import math

from sparse_attn.distill import distill_gate, loop, run
from sparse_attn.evals import calibration
from sparse_attn.evals.facts import tasks_for
from sparse_attn.gates import load_gate
from tests.hf.test_families import INDEXED, TEXT, WRAPPERS, every_family, make

NARROW_MLA = {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 2}


@every_family
def test_a_gate_is_distilled_calibrated_and_judged(name, tokenizer, text, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "VALIDATIONS", 0)
    monkeypatch.setattr(calibration, "HALVINGS", 0)
    monkeypatch.setattr(run, "MIN_LENGTH", 320)
    monkeypatch.setattr(run, "EVAL_SAMPLES", 1)
    monkeypatch.setattr(run, "tasks_for", lambda tokenizer: tasks_for(tokenizer)[:2])
    monkeypatch.setattr(run, "write_report", lambda *_: None)  # plots take longer than all the rest
    is_mla = "q_lora_rank" in TEXT[WRAPPERS.get(name, [name])[0]]
    narrow = NARROW_MLA if is_mla else {}
    indexer = (
        {"index_topk": 16, "index_n_heads": 2, "index_head_dim": 32} if TEXT.get(name) is INDEXED else {}
    )
    model = make(name, vocab_size=len(tokenizer), **narrow, **indexer)

    done = distill_gate(model, tmp_path, text=text, tokenizer=tokenizer, length=320, steps=1, budget=64)
    dense, *sparse = done.evaluation.results
    fixed, auto = (row for row in sparse if row.attention == done.file.name)
    assert fixed.kept < auto.kept <= dense.kept
    assert 0 < fixed.kl < math.inf and 0 < done.evaluation.rounding[0].kl < math.inf
    if not indexer:
        assert auto.kl < fixed.kl
    assert load_gate(done.file).curve.points and done.verdict.rival == ("indexer" if indexer else "keys")
