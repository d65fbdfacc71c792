"""Which gate and selection are served, and what is refused. These tests need no vLLM."""

import importlib.metadata
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import sparse_attn.vllm
from sparse_attn import sparsify
from sparse_attn.cli import main, parse
from sparse_attn.gates import FixedBudget, KeysGate, MLPGate, Threshold
from sparse_attn.hf import describe, provenance_of
from sparse_attn.selectors import Dense
from sparse_attn.vllm.settings import ServedModel

EXAMPLES = Path(__file__).parents[2] / "examples"
INDEXED, INDEXER_GATE = str(EXAMPLES / "tiny-dsa"), str(EXAMPLES / "gates" / "tiny-dsa")
SIZES = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 3}


@pytest.fixture
def llama():
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, num_attention_heads=8, num_key_value_heads=2)
    return AutoModelForCausalLM.from_config(config)


def saved(model, folder):
    model.save_pretrained(folder)
    return str(folder)


def test_by_default_the_gate_needs_no_training_and_meets_the_tolerance(llama, tmp_path):
    served = ServedModel(saved(llama, tmp_path), {})
    assert isinstance(served.gate, KeysGate)
    assert served.selection == Threshold(served.gate.threshold_for(0.003))


def test_saved_settings_are_the_defaults_and_options_replace_them(llama, tmp_path):
    gate = MLPGate(describe(llama)).bfloat16()
    name = saved(sparsify(llama, gate=gate, budget=320), tmp_path)
    served = ServedModel(name, {})
    assert served.selector(1).selection == 320
    assert torch.equal(served.selector(1).layer.key.up, gate.layer(1).key.up.float())
    assert isinstance(served.selector(2), Dense)
    assert ServedModel(name, {"budget": 512}).selection == 512
    assert isinstance(ServedModel(name, {"gate": "keys"}).gate, KeysGate)


@pytest.mark.parametrize(
    ("rank", "ranks", "heads", "group"), [(1, 2, [4, 5, 6, 7], 1), (1, 4, [2, 3], 0), (6, 8, [6], 1)]
)
def test_a_rank_gets_the_gate_of_its_own_heads(llama, tmp_path, rank, ranks, heads, group):
    gate = MLPGate(describe(llama)).save(tmp_path / "gate")
    served = ServedModel(saved(llama, tmp_path), {"gate": str(gate)})
    q, keys, own = torch.randn(3, 8, 16), torch.randn(5, 2, 16), served.selector(0, rank, ranks).layer
    torch.testing.assert_close(own(q[:, heads], keys[:, [group]]), served.gate.layer(0)(q, keys)[:, heads])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": 2}, "some of gate, budget, tolerance, candidates, got {'reuse': 2}"),
        (["budget"], "some of gate"),
        ({"budget": 0}, "budget must be a positive integer"),
        ({"budget": 512, "tolerance": 0.01}, "pass one of them"),
        ({"candidates": 4096}, "candidates are for an indexer"),
        ({"gate": INDEXER_GATE}, "made for another model"),
    ],
)
def test_bad_options_are_refused(llama, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        ServedModel(saved(llama, tmp_path), options)


def test_the_gate_of_another_model_of_the_same_size_is_refused(llama, tmp_path):
    gate, other = MLPGate(describe(llama)), AutoModelForCausalLM.from_config(llama.config)
    gate.provenance = provenance_of(llama)
    options = {"gate": str(gate.save(tmp_path / "gate"))}
    ServedModel(saved(llama, tmp_path / "own"), options).check_weights()
    with pytest.raises(ValueError, match="a gate of another model"):
        ServedModel(saved(other, tmp_path / "other"), options).check_weights()


def test_a_saved_rule_that_looks_ahead_is_refused(llama, tmp_path):
    name = saved(sparsify(llama, budget=FixedBudget(512, shared=True)), tmp_path)
    with pytest.raises(ValueError, match=r"share cached prefixes, got FixedBudget.*shared=True"):
        ServedModel(name, {})


def test_an_indexer_needs_a_gate_and_keeps_its_budget():
    assert ServedModel(INDEXED, {"gate": INDEXER_GATE, "candidates": 4096}).selector(0).selection == 4096
    with pytest.raises(ValueError, match="needs a gate"):
        ServedModel(INDEXED, {})
    with pytest.raises(ValueError, match="index_topk of 512, got budget=256"):
        ServedModel(INDEXED, {"gate": INDEXER_GATE, "budget": 256})


@pytest.mark.parametrize(
    ("model_type", "message"), [("deepseek_v3", "deepseek_v3 with dense MLA"), ("mamba", "mamba")]
)
def test_a_model_that_is_not_served_is_refused_by_name(tmp_path, model_type, message):
    AutoConfig.for_model(model_type, **SIZES).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        ServedModel(str(tmp_path), {})


def test_the_command_keeps_its_own_flags_and_passes_on_the_others():
    command = parse(["serve", "M", "--port", "9000", "--budget", "512", "-tp", "2", "--enforce-eager"])
    assert (command.model, command.budget) == ("M", 512)
    assert command.vllm_flags == ("--port", "9000", "-tp", "2", "--enforce-eager")


@pytest.mark.parametrize(
    ("installed", "said"), [(None, "not installed"), ("0.3.6", "needs vLLM 0.36, got 0.3.6")]
)
def test_without_the_right_vllm_it_says_how_to_install_it(monkeypatch, capsys, installed, said):
    def version(name):
        if installed is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert main(["serve", INDEXED]) == 1
    assert f"{said}; run pip install 'vllm==0.36.*'" in capsys.readouterr().err
    with pytest.raises(ValueError, match=said):
        sparse_attn.vllm.SparseAttnBackend  # noqa: B018
