"""``distill_gate``, ``distill_indexers`` and ``evaluate`` on loaded models."""

import functools
import json
from dataclasses import asdict

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

from sparse_attn import sparsify
from sparse_attn.distill import api, distill_gate, distill_indexers, distiller, loop
from sparse_attn.evals import evaluate
from sparse_attn.gates import MeanGate, load_gate
from sparse_attn.hf import describe, load_model


@pytest.fixture(autouse=True)
def _validate_once(monkeypatch):
    monkeypatch.setattr(loop, "VALIDATIONS", 1)


def state_of(model):
    weights = [(weight.sum().item(), weight.requires_grad) for weight in model.parameters()]
    return str(model), model.config.to_dict(), model.training, weights, torch.get_rng_state().tolist()


def test_a_gate_comes_back_with_its_provenance_and_the_model_stays_as_it_was(
    make_model, tokenizer, text, tmp_path
):
    Accelerator(mixed_precision="bf16", cpu=True)  # as an earlier Trainer leaves it
    model = get_peft_model(make_model().requires_grad_(), LoraConfig(target_modules=["q_proj"])).train()
    before = state_of(model)
    done = distill_gate(model, tmp_path, text=text, tokenizer=tokenizer, length=512, steps=2, seed=5)
    assert state_of(model) == before
    assert (done.file, done.steps) == (tmp_path / "gate.safetensors", 2)
    gate = load_gate(done.file)
    assert (gate.budget, gate.block_size, gate.curve.length) == ("auto", 16, 512)
    assert [row.attention for row in done.evaluation.results] == ["dense", "gate.safetensors", "keys"]
    provenance = gate.provenance
    assert provenance.training == {"length": 512, "steps": 2, "batch": 1, "seed": 5}
    report = json.loads((tmp_path / "results.json").read_text())
    assert provenance.quality["results"] == report["results"] and str(tmp_path) not in str(asdict(provenance))
    assert [row["perplexity"] for row in report["results"]] == [r.perplexity for r in done.evaluation.results]

    unrelated = make_model()
    for weight in unrelated.parameters():
        weight.normal_()
    with pytest.raises(ValueError, match="another model"):
        evaluate(unrelated, text=text, tokenizer=tokenizer, gates=[done.file], lengths=[512])


@pytest.mark.parametrize("text", [None, "Some prose. " * 999], ids=["default", "prose"])
def test_every_fourth_sample_is_of_the_other_kind_and_not_what_calibration_reads(
    make_model, tokenizer, text, tmp_path, monkeypatch
):
    drawn_from, draw = [], distiller.draw_sample
    monkeypatch.setattr(distiller, "draw_sample", lambda *args: drawn_from.append(args[1]) or draw(*args))
    monkeypatch.setattr(distiller, "STEPS_PER_SAMPLE", 1)
    monkeypatch.setattr(distiller, "REPLAY_SAMPLES", 1)
    monkeypatch.setattr(distiller.Distiller, "validate", lambda _: {})
    monkeypatch.setattr(api, "_finish_gate", lambda run, gate, _: run.calibrator("gqa").samples[-1])
    calibrated = distill_gate(make_model(), tmp_path, text=text, tokenizer=tokenizer, length=512, steps=8)
    own, other = drawn_from[0], drawn_from[3]
    assert drawn_from == [own, own, own, other] * 2
    assert ("\nimport os\n" in other) == (text is not None)
    assert tokenizer.decode(calibrated.ids[-200:]) not in other


def test_a_gate_for_an_indexer_is_compared_with_dense_attention_and_the_indexer(
    make_model, tokenizer, text, tmp_path
):
    sizes = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "index_head_dim": 32, "index_n_heads": 4}
    model = make_model("deepseek_v32", **sizes)
    done = distill_gate(model, tmp_path, text=text, tokenizer=tokenizer, length=512, steps=1)
    rows = [(row.attention, row.budget, row.candidates) for row in done.evaluation.results]
    assert rows == [("dense", None, None), ("indexer", 64, None), ("gate.safetensors", 64, "auto")]
    assert done.verdict.rival == "indexer"
    assert load_gate(done.file).provenance.fingerprint["indexers"]


@pytest.mark.parametrize(
    ("family", "fields", "width"),
    [
        ("deepseek_v32", {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "index_n_heads": 2}, 64),
        ("deepseek_v3", {"kv_lora_rank": 112, "qk_rope_head_dim": 16}, 64),
        ("llama", {"head_dim": 64}, 32),
    ],
)
def test_a_new_run_has_wide_codes_and_a_resumed_one_keeps_its_own(
    make_model, tokenizer, text, tmp_path, monkeypatch, family, fields, width
):
    monkeypatch.setattr(api, "_finish_gate", lambda run, gate, progress: (gate.width, progress.step))
    model = make_model(family, **fields)
    distil = functools.partial(distill_gate, model, text=text, tokenizer=tokenizer, length=512)
    assert distil(tmp_path / "new", steps=1) == (width, 1)
    with monkeypatch.context() as patch:
        patch.setattr(api, "_default_width", lambda _: None)  # as in a run that left the width to MLPGate
        assert distil(tmp_path / "earlier", steps=1) == (width // 2, 1)
    assert distil(tmp_path / "earlier", steps=2) == (width // 2, 2)


def test_a_loaded_model_is_converted_and_exported_and_stays_as_it_was(mla_folder, text, tmp_path):
    model = load_model(mla_folder, device="cpu")
    before = state_of(model)[:-1]
    done = distill_indexers(model, tmp_path, text=text, length=512, steps=1, budget=16, heads=3, export=True)
    assert state_of(model)[:-1] == before
    assert load_model(done.exported, device="cpu").config.index_n_heads == 3
    assert sparsify(model, indexer=done.file).config.index_topk == 16


def test_a_budget_that_covers_the_sample_gives_dense_results(make_model, tokenizer, text):
    model = make_model()
    gate, before = MeanGate(describe(model), block_size=16), str(model)
    sizes = {"lengths": [400], "budgets": [400, 192], "samples": 1, "tasks": ["single"]}
    dense, starved, covered = evaluate(model, text=text, tokenizer=tokenizer, gates=[gate], **sizes).results
    assert (dense.attention, starved.attention, starved.budget) == ("dense", "gate 1", 192)
    assert covered.perplexity_ratio == pytest.approx(1, abs=1e-4) != starved.perplexity_ratio
    assert str(model) == before


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (distill_gate, {"steps": 0}, "steps must be a positive integer"),
        (distill_gate, {"minutes": -1}, "minutes must be a positive number"),
        (distill_gate, {"kind": "mean"}, "kind must be"),
        (distill_gate, {"block_size": 48}, "block_size"),
        (distill_gate, {"tokenizer": None}, "pass tokenizer="),
        (distill_indexers, {}, "use a gate"),
        (evaluate, {"gates": "mean"}, "gates must be a list"),
        (evaluate, {"tasks": ["needle"]}, "tasks must list some of"),
        (evaluate, {"budgets": [0]}, "each of budgets"),
    ],
)
def test_bad_arguments_leave_nothing_behind(make_model, tokenizer, tmp_path, function, arguments, reason):
    with pytest.raises(ValueError, match=reason):
        function(make_model(), out=tmp_path / "out", **{"tokenizer": tokenizer} | arguments)
    assert not any(tmp_path.iterdir())


def test_a_sparsified_model_and_one_without_weights_are_refused(make_model, tokenizer):
    with pytest.raises(ValueError, match="on meta"):
        evaluate(make_model().to("meta"), tokenizer=tokenizer, gates=["mean"])
    with pytest.raises(ValueError, match="got a sparsified one"):
        evaluate(sparsify(make_model(), gate="mean"), tokenizer=tokenizer, gates=["mean"])
