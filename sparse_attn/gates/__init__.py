"""Gates: cheap learned guesses at which blocks of keys a query needs."""

from sparse_attn.gates.base import Gate, GateLayer
from sparse_attn.gates.files import Provenance
from sparse_attn.gates.loading import load_gate
from sparse_attn.gates.mlp import MLPGate
from sparse_attn.gates.pooled import MeanGate, PlasGate
from sparse_attn.gates.selection import BlockRange, FixedBudget, Phases, select_blocks
from sparse_attn.gates.spec import GateSpec

__all__ = [
    "BlockRange",
    "FixedBudget",
    "Gate",
    "GateLayer",
    "GateSpec",
    "MLPGate",
    "MeanGate",
    "Phases",
    "PlasGate",
    "Provenance",
    "load_gate",
    "select_blocks",
]
