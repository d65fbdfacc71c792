from pathlib import Path

import pytest

from sparse_attn.gates import MLPGate, load_gate
from sparse_attn.hf import load_model, provenance_of

GATES = Path(__file__).parents[2] / "examples/gates"


@pytest.mark.parametrize(
    ("name", "target", "layers", "width", "budget"),
    [("tiny-dsa", "indexer", 4, 32, 2048), ("smollm2-135m", "gqa", 30, 16, 512)],
)
def test_an_example_gate_opens(name, target, layers, width, budget):
    gate = load_gate(GATES / name)
    assert isinstance(gate, MLPGate)
    assert (gate.spec.target, len(gate.spec.layers), gate.width, gate.budget) == (
        target,
        layers,
        width,
        budget,
    )


def test_the_example_gate_knows_the_example_model():
    provenance = load_gate(GATES / "tiny-dsa").provenance
    assert (provenance.model, provenance.training["steps"]) == ("tiny-dsa", 1000)
    assert provenance.fingerprint == provenance_of(load_model(GATES.parent / "tiny-dsa")).fingerprint


def test_the_gates_are_small():
    assert sum(file.stat().st_size for file in GATES.glob("*/gate.safetensors")) < 4_000_000
