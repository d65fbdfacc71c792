"""Gates: cheap guesses at which blocks of keys a query needs."""

from sparse_attn.gates.base import Gate, GateLayer
from sparse_attn.gates.choosing import sample_blocks, select_blocks
from sparse_attn.gates.curve import Curve
from sparse_attn.gates.files import Provenance
from sparse_attn.gates.keys import KeysGate
from sparse_attn.gates.loading import load_gate
from sparse_attn.gates.mlp import MLPGate
from sparse_attn.gates.pooled import MeanGate, PlasGate
from sparse_attn.gates.selection import BlockRange, FixedBudget, Phases, Sampling, Threshold
from sparse_attn.gates.spec import GateSpec

__all__ = [
    "BlockRange",
    "Curve",
    "FixedBudget",
    "Gate",
    "GateLayer",
    "GateSpec",
    "KeysGate",
    "MLPGate",
    "MeanGate",
    "Phases",
    "PlasGate",
    "Provenance",
    "Sampling",
    "Threshold",
    "load_gate",
    "sample_blocks",
    "select_blocks",
]
