import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparse_attn import sparsify
from sparse_attn.cli import main
from sparse_attn.evals import EXAMPLE_GATE, EXAMPLE_MODEL, calibrate, calibration
from sparse_attn.evals.calibration import Calibrator, calibration_samples
from sparse_attn.evals.corpus import default_held_out_text
from sparse_attn.evals.text import standard_library_text
from sparse_attn.gates import Curve, KeysGate, MLPGate, Sampling, Threshold, load_gate
from sparse_attn.gates.selection import resolve
from sparse_attn.hf import describe, load_model, load_tokenizer

LENGTH = 640
COMMAND = ["calibrate", "--model", str(EXAMPLE_MODEL), "--length", str(LENGTH), "--windows", "1"]


@torch.no_grad()
def test_a_calibrated_gate_meets_each_tolerance_without_keeping_everything(llama_folder, tmp_path, capsys):
    assert main([*COMMAND, "--model", str(llama_folder), "--dtype", "float32", "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith(f"sparsify(model, gate={str(tmp_path)!a})\n")
    assert load_gate(tmp_path).provenance.model == llama_folder.name

    model = load_model(llama_folder, device="cpu")
    ids = torch.tensor([load_tokenizer(EXAMPLE_MODEL).encode(default_held_out_text())[:LENGTH]])

    def log_probabilities():
        return model(ids).logits[0, LENGTH // 2 : LENGTH * 9 // 10].log_softmax(1)

    dense = log_probabilities()
    for tolerance in (0.001, 0.003):
        sparsify(model, gate=tmp_path, tolerance=tolerance)
        kl = torch.nn.functional.kl_div(log_probabilities(), dense, reduction="batchmean", log_target=True)
        assert tolerance / 4 < kl < tolerance


def test_a_gate_before_an_indexer_is_measured_against_that_and_left_as_it_was():
    gate = load_gate(EXAMPLE_GATE)
    gate.curve, gate.budget = None, 2048
    model = load_model(EXAMPLE_MODEL, device="cpu", dtype=torch.float32)
    model.config.index_topk = 64  # far from dense attention
    calibrated = calibrate(model, gate, length=512, samples=1)
    assert (gate.curve, gate.budget, calibrated.budget) == (None, 2048, "auto")
    assert calibrated.threshold_for(0.001) > 0


def test_samples_that_an_indexer_covers_do_not_raise_the_threshold(make_model, tokenizer, text):
    narrow = {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "index_head_dim": 32, "index_n_heads": 2}
    model = make_model("deepseek_v32", **narrow, index_topk=512)
    gate = calibrate(model, MLPGate(describe(model)), text=text, tokenizer=tokenizer, length=512, samples=1)
    assert gate.threshold_for(0.003) == gate.guess_threshold(0.003, sampled=False)


def test_mla_is_calibrated_for_sampling_whatever_curve_it_had():
    model = load_model(EXAMPLE_MODEL, dense=True, device="cpu", dtype=torch.float32)
    gate = KeysGate(describe(model))
    guess, gate.curve = gate.guess_threshold(0.003, sampled=True), Curve(512, 1, [(0.6, 0.002, 300)])
    calibrated = calibrate(model, gate, length=512, samples=1)
    # So short a sample is read whole, which must not pass for a low error.
    assert resolve(calibrated, "auto") == Sampling(guess) and not gate.curve.sampled


def calibrated_by_formula(model, gate, length, monkeypatch):
    """Calibrate ``gate`` where a rule's KL is half its share. Return the kinds of rule that were tried."""
    rules = []
    reading = SimpleNamespace(logits=torch.zeros(1), kept=0)
    monkeypatch.setattr(calibration, "install", lambda _, settings: rules.append(settings.budget))
    monkeypatch.setattr(calibration, "read", lambda *_: reading)
    monkeypatch.setattr(calibration, "gap", lambda *_: SimpleNamespace(mean_kl=rules[-1].share / 2))
    gate.curve = Calibrator(model, model, [SimpleNamespace(ids=range(length))], context_limit=16384).curve(
        gate
    )
    return set(map(type, rules))


def test_a_cautious_first_guess_for_many_heads_is_raised_to_the_measured_share(make_model, monkeypatch):
    model = make_model("deepseek_v3", num_attention_heads=128, num_key_value_heads=128, kv_lora_rank=16)
    gate = KeysGate(describe(model))
    assert gate.threshold_for(0.003) < 0.0004
    calibrated_by_formula(model, gate, 32768, monkeypatch)
    assert gate.threshold_for(0.003) == pytest.approx(0.0048)


@pytest.mark.parametrize(
    ("block_size", "length", "rule"), [(16, 16384, Sampling), (16, 8192, Threshold), (64, 16384, Threshold)]
)
def test_gqa_samples_small_blocks_at_the_limit(make_model, monkeypatch, tmp_path, block_size, length, rule):
    model = make_model()
    gate = KeysGate(describe(model), block_size=block_size)
    assert type(resolve(gate, "auto")) is Threshold
    assert calibrated_by_formula(model, gate, length, monkeypatch) == {rule}
    assert type(resolve(load_gate(gate.save(tmp_path)), "auto")) is rule


@pytest.mark.parametrize("is_default", [False, True])
def test_a_sample_of_another_kind_is_added(tokenizer, is_default):
    own, other = calibration_samples(
        tokenizer, "gqa", "Some prose. " * 999, 512, 1, is_default=is_default, limit=4096
    )
    assert "Some prose" in tokenizer.decode(own.ids) and len(other.ids) == 512
    assert (tokenizer.decode(other.ids[9:]) in standard_library_text()) != is_default


def test_in_front_of_an_indexer_hard_code_is_added_too(tokenizer):
    *_, code = calibration_samples(
        tokenizer, "indexer", "Some prose. " * 999, 512, 1, is_default=True, limit=4096
    )
    assert tokenizer.decode(code.ids[9:]) in Path(asyncio.__file__).with_name("windows_utils.py").read_text()


@pytest.mark.parametrize(
    ("limit", "lengths"), [(512, [512, 512]), (800, [512, 512, 800]), (4096, [512, 512, 1024])]
)
@pytest.mark.parametrize("sentences", [200, 999])  # the first are too few for the longer sample
def test_dense_mla_is_also_tested_at_twice_the_length(tokenizer, limit, lengths, sentences):
    text = "Some prose. " * sentences
    samples = calibration_samples(tokenizer, "mla", text, 512, 1, is_default=False, limit=limit)
    assert [len(sample.ids) for sample in samples] == lengths


def test_gqa_is_not_tested_at_twice_the_length(tokenizer, text):
    samples = calibration_samples(tokenizer, "gqa", text, 8192, 1, is_default=False, limit=32768)
    assert [len(sample.ids) for sample in samples] == [8192, 8192]


def test_another_gate_is_not_replaced(tmp_path, capsys):
    file = MLPGate(describe(load_model(EXAMPLE_MODEL, dense=True))).save(tmp_path)
    before = file.read_bytes()
    assert main([*COMMAND, "--without-indexer", "--out", str(tmp_path)]) == 1
    assert "holds another gate" in capsys.readouterr().err and file.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "for a model without an indexer"),
        (["--length", "100"], "at least 512"),
        (["--gate", "no"], "--gate must"),
    ],
)
def test_bad_flags_are_one_line(tmp_path, capsys, flags, reason):
    assert main([*COMMAND, *flags, "--out", str(tmp_path)]) == 1
    assert reason in capsys.readouterr().err and not any(tmp_path.iterdir())
