from pathlib import Path

import pytest

from sparse_attn.gates import MLPGate, load_gate
from sparse_attn.hf import load_model, provenance_of

GATES = Path(__file__).parents[2] / "examples/gates"


@pytest.mark.parametrize(
    ("name", "target", "layers", "width"), [("tiny-dsa", "indexer", 4, 32), ("smollm2-135m", "gqa", 30, 16)]
)
def test_an_example_gate_opens(name, target, layers, width):
    gate = load_gate(GATES / name)
    assert isinstance(gate, MLPGate)
    assert (gate.spec.target, len(gate.spec.layers), gate.width) == (target, layers, width)


@pytest.mark.parametrize(("name", "length"), [("tiny-dsa", 32768), ("smollm2-135m", 4096)])
def test_an_example_gate_is_calibrated(name, length):
    gate = load_gate(GATES / name)
    assert (gate.budget, gate.curve.length) == ("auto", length)
    assert 0 < gate.threshold_for(0.001) < gate.threshold_for(0.003) < gate.threshold_for(0.01)


def test_the_example_gate_knows_the_example_model():
    provenance = load_gate(GATES / "tiny-dsa").provenance
    assert (provenance.model, provenance.training["steps"]) == ("tiny-dsa", 1000)
    assert provenance.fingerprint == provenance_of(load_model(GATES.parent / "tiny-dsa")).fingerprint


def test_the_gates_are_small():
    assert sum(file.stat().st_size for file in GATES.glob("*/gate.safetensors")) < 4_000_000
