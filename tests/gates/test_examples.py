from pathlib import Path

import pytest

from sparse_attn.gates import MLPGate, load_gate

GATES = Path(__file__).parents[2] / "examples/gates"


@pytest.mark.parametrize(
    ("name", "target", "layers", "width", "budget"),
    [("tiny-dsa", "indexer", 4, 32, 2048), ("smollm2-135m", "gqa", 30, 16, 512)],
)
def test_a_gate_stored_in_format_1_opens(name, target, layers, width, budget):
    gate = load_gate(GATES / name)
    assert isinstance(gate, MLPGate)
    assert (gate.spec.target, len(gate.spec.layers), gate.width, gate.budget) == (
        target,
        layers,
        width,
        budget,
    )


def test_the_gates_are_small():
    assert sum(file.stat().st_size for file in GATES.glob("*/gate.safetensors")) < 4_000_000
